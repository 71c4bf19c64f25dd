// Numbers and places in words.

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e9) return Math.round(value).toLocaleString("en");
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return String(Number(size < 1 ? value.toPrecision(3) : value.toPrecision(4)));
}

export function signed(value) {
  return (value > 0 ? "+" : "") + number(value);
}

export function count(amount, noun) {
  return `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
}

export function place({ split, step, source, task }) {
  return `${split} step ${step} · ${source} · task ${task}`;
}

/** A line's number is known once the file has been read up to it. */
export function placeInFile({ line, offset }) {
  return line ? `line ${line}` : `byte ${offset}`;
}

export function json(value) {
  return JSON.stringify(value, null, 2);
}

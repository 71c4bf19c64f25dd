// A line chart. A line is { label, colour, steps, values }, and `colour` is a class from the style sheet.

import { el, fill, set, svg } from "./dom.js";
import { number } from "./format.js";

const BOX = { width: 420, height: 200, left: 52, right: 410, top: 10, bottom: 178 };
const MAX_DOTS = 60;

/** `onPick(line, step)` is called for a click, or for Enter after the arrow keys. */
export function chart(title, lines, { smoothing = 0, onPick } = {}) {
  const x = axis(
    lines.flatMap((line) => line.steps),
    BOX.left,
    BOX.right,
    { isWhole: true },
  );
  const y = axis(
    lines.flatMap((line) => line.values),
    BOX.bottom,
    BOX.top,
    { isWhole: false },
  );
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, tabindex: 0, role: "img", "aria-label": title },
    grid(x, y),
    lines.map((line) => curve(line, x, y, smoothing)),
  );
  const readout = el("span.readout");
  followPointer(drawing, readout, lines, x, y, onPick);
  drawing.classList.toggle("pickable", Boolean(onPick));
  return el("figure.card.chart", el("figcaption", set(el("b", title), { title }), readout), drawing);
}

/** Round ticks, and a function from values to the stretch between `from` and `to`. */
function axis(values, from, to, { isWhole }) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= 1e-9 * Math.abs(high)) {
    const margin = isWhole ? 1 : Math.abs(high) / 10 || 1;
    [low, high] = [low === 0 ? 0 : low - margin, high + margin];
  }
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const roundGap = [1, 2, 5, 10].map((factor) => factor * power).find((each) => (high - low) / each <= 5.001);
  const gap = isWhole ? Math.max(1, roundGap) : roundGap;
  if (!isWhole) [low, high] = [Math.floor(low / gap) * gap, Math.ceil(high / gap) * gap];
  const ticks = [];
  for (let index = Math.ceil(low / gap - 1e-6); index <= high / gap + 1e-6; index++) ticks.push(index * gap + 0);
  return { ticks, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function grid(x, y) {
  return svg(
    "g",
    { class: "grid" },
    y.ticks.map((tick) => [
      svg("line", { x1: BOX.left, x2: BOX.right, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: BOX.left - 7, y: y.at(tick) + 4, "text-anchor": "end" }, number(tick)),
    ]),
    x.ticks.map((tick) => svg("text", { x: x.at(tick), y: BOX.height - 5, "text-anchor": "middle" }, number(tick))),
  );
}

function curve({ colour, steps, values }, x, y, smoothing) {
  const path = (heights, kind) =>
    svg("polyline", { class: kind, points: steps.map((step, i) => `${x.at(step)},${y.at(heights[i])}`).join(" ") });
  const dots =
    steps.length <= MAX_DOTS && steps.map((step, i) => svg("circle", { cx: x.at(step), cy: y.at(values[i]), r: 2.2 }));
  // A few points, such as a run's evals, would only be distorted.
  const isSmoothed = smoothing > 0 && steps.length > 10;
  const raw = svg("g", { class: isSmoothed ? "faint" : "" }, path(values, "line"), dots);
  return svg("g", { class: colour }, raw, isSmoothed && path(smoothed(values, smoothing), "line"));
}

/** An exponential moving average, corrected so that it does not start from zero. */
function smoothed(values, weight) {
  let sum = 0;
  return values.map((value, index) => (sum = sum * weight + value * (1 - weight)) / (1 - weight ** (index + 1)));
}

function followPointer(drawing, readout, lines, x, y, onPick) {
  const marker = drawing.appendChild(svg("circle", { r: 5, class: "marker" }));
  let point = null;
  const mark = (next) => {
    point = next;
    marker.setAttribute("class", point ? `marker shown ${point.line.colour}` : "marker");
    if (!point)
      return fill(
        readout,
        lines.map((line) => el(`span.${line.colour}`, number(line.values.at(-1)))),
      );
    const { line, index } = point;
    marker.setAttribute("cx", x.at(line.steps[index]));
    marker.setAttribute("cy", y.at(line.values[index]));
    fill(readout, `step ${line.steps[index]}`, el(`span.${line.colour}`, number(line.values[index])));
  };
  const pick = () => point && onPick && onPick(point.line, point.line.steps[point.index]);
  drawing.onpointermove = drawing.onpointerdown = (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(drawing.getScreenCTM().inverse());
    mark(nearest(lines, x, y, pointer));
  };
  drawing.onclick = pick;
  drawing.onpointerleave = drawing.onblur = () => mark(null);
  drawing.onkeydown = (event) => {
    if (event.key === "Enter") pick();
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    mark(point ? moved(lines, point, event.key) : { line: lines[0], index: 0 });
  };
  mark(null);
}

/** Distance along the steps counts for more, so sweeping the pointer visits each step in turn. */
function nearest(lines, x, y, pointer) {
  let best = { distance: Infinity };
  for (const line of lines) {
    line.steps.forEach((step, index) => {
      const distance = Math.hypot(8 * (x.at(step) - pointer.x), y.at(line.values[index]) - pointer.y);
      if (distance < best.distance) best = { distance, line, index };
    });
  }
  return best;
}

function moved(lines, point, key) {
  const line = lines.at((lines.indexOf(point.line) + ({ ArrowUp: -1, ArrowDown: 1 }[key] ?? 0)) % lines.length);
  const index = point.index + ({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0);
  return { line, index: Math.max(0, Math.min(index, line.steps.length - 1)) };
}

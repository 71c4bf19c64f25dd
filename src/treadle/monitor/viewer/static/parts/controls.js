// Inputs that are bound to a parameter of the address.

import { el, set } from "./dom.js";
import { count } from "./format.js";
import { change, currentRoute, link } from "./route.js";

export const ORDERS = [
  ["oldest", "oldest first"],
  ["newest", "newest first"],
  ["highest", "highest reward"],
  ["lowest", "lowest reward"],
];

/** An option is a value, or a value and its label. */
export function choice(label, name, options, value = currentRoute()[name]) {
  const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (value && !entries.some(([each]) => String(each) === value)) entries.push([value, value]);
  const select = el(
    "select",
    entries.map(([each, text]) => set(el("option", text), { value: each })),
  );
  if (value) select.value = value;
  return el("label", el("span", label), set(select, { name, onchange: () => change({ [name]: select.value }) }));
}

export function anyOf(label, name, options) {
  return choice(label, name, [["", "any"], ...options]);
}

export function field(label, name, properties) {
  const input = set(el("input"), { name, ...properties });
  set(input, {
    value: currentRoute()[name] ?? properties.value ?? "",
    onchange: () => change({ [name]: input.value }),
  });
  return el("label", el("span", label), input);
}

export function buttons(options, chosen, choose) {
  const button = ([value, label]) =>
    set(el("button", label), { name: `choose-${value}`, ariaPressed: value === chosen, onclick: () => choose(value) });
  return el("span.buttons", options.map(button));
}

export function crumbs(...parts) {
  return el(
    "h1",
    parts.map((part, position) => [position > 0 && el("span.muted", " / "), part]),
  );
}

export function pager({ total, next, page_size }, noun) {
  const route = currentRoute();
  const start = Number(route.start ?? 0);
  const range = `${(start + 1).toLocaleString("en")}–${(next ?? total).toLocaleString("en")} of `;
  // A search's pages cover uneven stretches, so the one before this is not known.
  const [back, backLabel] = route.text ? [0, "← First"] : [Math.max(0, start - page_size), "← Previous"];
  return el(
    "p.pager",
    el("span.muted", route.text && "Searched ", (start > 0 || next != null) && range, count(total, noun)),
    start > 0 && link({ ...route, start: back }, backLabel),
    next != null && link({ ...route, start: next }, "Next →"),
  );
}

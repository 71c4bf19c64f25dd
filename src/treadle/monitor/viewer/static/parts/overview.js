// Runs as wholes: their curves, warnings and settings. `pages` has one answer of api/curves for each run.

import { chart } from "./chart.js";
import { el, fold, notice, set, table } from "./dom.js";
import { count } from "./format.js";
import { canNavigate, go, link, to } from "./route.js";

const NUM_COLOURS = 8;

function colourOf(name, runs) {
  const position = runs.findIndex((run) => run.name === name);
  return position < 0 ? "muted" : `run-${position % NUM_COLOURS}`;
}

export function runChip(run, runs, checkbox) {
  const written = new Date(run.modified * 1000).toLocaleString();
  const mark = el(`span.${colourOf(run.name, runs)}`, checkbox ?? "●");
  const chip = el("label.chip", mark, el("b", run.name), el("span.muted", run.status));
  return set(chip, { title: `${run.path}\nLast written ${written}` });
}

export function charts(pages, runs, smoothing) {
  const linesByMetric = new Map();
  for (const { run, curves } of pages) {
    for (const { name, steps, values } of curves) {
      const line = { label: run, colour: colourOf(run, runs), steps, values };
      linesByMetric.set(name, [...(linesByMetric.get(name) ?? []), line]);
    }
  }
  const figures = [...linesByMetric].map(([name, lines]) => {
    const split = /^eval\/|^time\/eval$/.test(name) ? "eval" : "train";
    const onPick = (line, step) => go(to.step(line.label, { split, step }));
    return chart(name, lines, { smoothing, onPick: canNavigate && onPick });
  });
  return el("div.charts", figures);
}

export function warningList(pages) {
  const warnings = pages.flatMap(({ run, warnings }) => warnings.map((warning) => ({ run, ...warning })));
  const row = ({ run, step, text }) => [run, link(to.step(run, { split: "train", step }), step), text];
  const list = () => table(["Run", "Step", "Warning"], warnings.map(row));
  return warnings.length > 0 && fold(el("span.warning", count(warnings.length, "warning")), list, "warnings");
}

export function settingsTable(pages) {
  const keys = [...new Set(pages.flatMap((page) => Object.keys(page.settings)))];
  const values = (key) => pages.map(({ settings }) => (key in settings ? JSON.stringify(settings[key]) : "–"));
  const list = (chosen) =>
    table(
      ["Setting", ...pages.map((page) => page.run)],
      chosen.map((key) => [el("code", key), ...values(key).map((value) => el("code", value))]),
    );
  const differing = keys.filter((key) => new Set(values(key)).size > 1);
  const differences = differing.length ? list(differing) : notice("These runs have the same settings.");
  return [
    pages.length > 1 && el("section.differences", el("h2", "Settings that differ"), differences),
    fold("All settings", () => list(keys), "settings"),
  ];
}

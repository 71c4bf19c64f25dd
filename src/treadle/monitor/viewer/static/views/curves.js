// The first page: metrics with the chosen runs overlaid.

import { buttons, field } from "../parts/controls.js";
import { el, notice, set } from "../parts/dom.js";
import { charts, runChip, settingsTable, warningList } from "../parts/overview.js";
import { change, link } from "../parts/route.js";

export async function curvesView({ route, runs, shown, get }) {
  const pages = await get("curves", { run: shown.map((run) => run.name), metric: route.metric });
  const names = pages.flatMap((page) => page.names);
  const options = [["", "overview"], ...families(names).map((family) => [`${family}/*`, family]), ["*", "all"]];
  const controls = [
    el("div.bar", runPicker(runs, shown), el("span.aside.muted", "Click a point to see that step's groups")),
    el(
      "div.bar",
      buttons(options, route.metric ?? "", (metric) => change({ metric })),
      field("Metric", "metric", { type: "search", placeholder: "part of a name" }),
      field("Smoothing", "smoothing", { type: "range", min: 0, max: 0.98, step: 0.02, value: 0 }),
    ),
  ];
  const episodes = link({ view: "episodes", run: route.run }, "Episodes");
  const body = pages.some((page) => page.curves.length > 0)
    ? charts(pages, shown, Number(route.smoothing ?? 0))
    : notice(names.length > 0 ? "No metric matches." : ["No metrics yet. ", episodes, " appear as they finish."]);
  return {
    title: "Curves",
    key: JSON.stringify(pages),
    controls,
    content: [warningList(pages), body, settingsTable(pages)],
  };
}

/** The first parts that several metrics share, such as `trainer`. */
function families(names) {
  const byFamily = Map.groupBy(new Set(names), (name) => name.split("/")[0]);
  return [...byFamily.keys()].filter((family) => byFamily.get(family).length > 2).sort();
}

export function runPicker(runs, shown) {
  const chip = (run) => {
    const checked = shown.includes(run);
    const onchange = () =>
      change({ show: runs.filter((each) => shown.includes(each) !== (each === run)).map((each) => each.name) });
    const disabled = checked && shown.length === 1;
    return runChip(
      run,
      shown,
      runs.length > 1 ? set(el("input"), { type: "checkbox", name: run.name, checked, disabled, onchange }) : null,
    );
  };
  return el("div.bar.runs", runs.map(chip));
}

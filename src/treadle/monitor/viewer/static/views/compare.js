// Any two evals of the chosen runs.

import { comparison, evalName } from "../parts/comparison.js";
import { choice, pager } from "../parts/controls.js";
import { el, notice } from "../parts/dom.js";
import { runPicker } from "./curves.js";

const ORDERS = [
  ["changed", "most changed"],
  ["better", "most improved"],
  ["worse", "most worsened"],
];

export async function compareView({ route, runs, shown, get }) {
  const title = "Compare evals";
  const evals = await get("evals", { run: shown.map((run) => run.name) });
  if (evals.length < 2) {
    const advice = "A comparison needs two evals: two eval runs, or a training run with [orchestrator.eval].";
    return { title, controls: runPicker(runs, shown), content: notice(advice) };
  }
  const [first, second] = defaultPair(evals).map((each) => JSON.stringify(each));
  const { a = first, b = second, order, start } = route;
  const options = evals.map((each) => [JSON.stringify(each), evalName(each)]);
  const page = await get("comparison", { a, b, order, start });
  const pickers = el(
    "div.bar",
    choice("A", "a", options, a),
    choice("B", "b", options, b),
    choice("Order", "order", ORDERS),
  );
  return {
    title,
    controls: [runPicker(runs, shown), pickers],
    content: [comparison(page), pager(page, "paired task")],
  };
}

/** Before and after training if there is such a pair, or else two runs on one source. */
function defaultPair(evals) {
  const [first, ...others] = evals;
  const sameSource = others.filter((each) => each.source === first.source);
  return [first, sameSource.findLast((each) => each.run === first.run) ?? sameSource.at(-1) ?? others[0]];
}

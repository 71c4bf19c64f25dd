// Two evals: the paired statistics, and a row for each task.

import { excerpt, outcome, rewardText, shade } from "./badges.js";
import { el, notice, table } from "./dom.js";
import { count, number, signed } from "./format.js";
import { canNavigate, link, to } from "./route.js";

export function evalName({ run, source, step }) {
  return `${run} · ${source} · step ${step}`;
}

export function comparison(page) {
  const { a, b, statistics, unpaired, total, pairs } = page;
  const leftOut =
    unpaired.a + unpaired.b > 0 &&
    notice(
      `Left out: ${count(unpaired.a, "task")} scored only in A, and ${unpaired.b} only in B. Tasks pair by their content.`,
    );
  if (!statistics) return [notice("These evals have no scored task in common."), leftOut];
  const tiles = el(
    "div.tiles",
    tile("A", number(statistics.a), evalName(a)),
    tile("B", number(statistics.b), evalName(b)),
    tile("B − A", signed(statistics.change), verdict(statistics.interval)),
    tile(
      count(total, "paired task"),
      `${statistics.better} better, ${statistics.worse} worse`,
      `${statistics.same} the same`,
    ),
  );
  const cut = !canNavigate && pairs.length < total && el("p.muted", `The ${pairs.length} tasks that changed most.`);
  return [tiles, leftOut, cut, pairsTable(page)];
}

function tile(label, figure, note) {
  return el("div.card.tile", el("span.muted", label), el("b", figure), el("span.muted", note));
}

function verdict(interval) {
  if (!interval) return "An interval needs two tasks";
  const [low, high] = interval;
  return `95% paired interval ${signed(low)} to ${signed(high)}${low <= 0 && high >= 0 ? ", which includes 0" : ""}`;
}

function pairsTable({ a, b, pairs }) {
  const limit = Math.max(1e-9, ...pairs.map((pair) => Math.abs(pair.change)));
  const row = (pair) => {
    const groupIn = ({ run, ...where }) => to.group(run, { ...where, split: "eval", task: pair.task });
    return [
      pair.task,
      shade(el("span.cell", signed(pair.change)), pair.change / limit),
      excerpt(pair.a.prompt),
      link(groupIn(a), rewardText(pair.a.reward)),
      outcome(pair.a),
      link(groupIn(b), rewardText(pair.b.reward)),
      outcome(pair.b),
    ];
  };
  return table(["Task", "B − A", "Prompt", "A", "Reply", "B", "Reply"], pairs.map(row));
}

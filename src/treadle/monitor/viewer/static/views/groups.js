// Lists of groups: those of one step, and those of one task across training.

import { excerpt, outcome, rewardText, shade } from "../parts/badges.js";
import { chart } from "../parts/chart.js";
import { anyOf, choice, crumbs, ORDERS, pager } from "../parts/controls.js";
import { el, notice, set, table } from "../parts/dom.js";
import { number } from "../parts/format.js";

import { go, link, to } from "../parts/route.js";

export async function stepView({ route, get }) {
  const page = await get("groups", route);
  const step = Number(route.step);
  const neighbour = (other, label) => other !== undefined && link({ ...route, step: other, start: null }, label);
  const title = `${route.split} step ${step}`;
  const controls = [
    crumbs(link({ view: "curves" }, route.run), title),
    el(
      "div.bar",
      choice("Split", "split", ["train", "eval"]),
      choice("Step", "step", page.steps),
      anyOf("Source", "source", page.sources),
      choice("Order", "order", ORDERS),
      neighbour(
        page.steps.findLast((each) => each < step),
        "← Earlier step",
      ),
      neighbour(
        page.steps.find((each) => each > step),
        "Later step →",
      ),
    ),
  ];
  return {
    title,
    controls,
    content: groupsTable(route.run, page, "Group", (group) => `${group.source} · task ${group.task}`),
  };
}

export async function taskView({ route, get }) {
  const page = await get("task", route);
  const title = `${route.source} · task ${route.task}`;
  const line = {
    label: route.run,
    colour: "run-0",
    steps: page.rewards.map((point) => point.step),
    values: page.rewards.map((point) => point.reward),
  };
  const onPick = (_, step) => go(to.group(route.run, { ...route, step }));
  const content = [
    line.steps.length > 1 && el("div.charts", chart("mean reward on this task", [line], { onPick })),
    groupsTable(route.run, page, "When", (group) => `${group.split} step ${group.step}`),
  ];
  return { title, controls: crumbs(link({ view: "curves" }, route.run), `${title}, across training`), content };
}

function groupsTable(run, page, heading, label) {
  if (page.total === 0) return notice("No episodes here.");
  const gaps = page.groups.flatMap((group) =>
    group.episodes.map(({ reward }) => Math.abs((reward ?? group.reward) - group.reward)),
  );
  const limit = gaps.reduce((a, b) => Math.max(a, b), 1e-6);
  const row = (group) => [
    link(to.group(run, group), label(group)),
    rewardText(group.reward),
    el(
      "span.cells",
      group.episodes.map((episode) => rewardCell(run, episode, (episode.reward - group.reward) / limit)),
    ),
    excerpt(group.prompt),
    outcome(group),
  ];
  return [
    table([heading, "Mean", "Episodes", "Prompt", "Best reply"], page.groups.map(row)),
    pager(page, "group"),
    el("p.muted", "Blue is above its group's mean and orange below. A dashed episode was filtered or stale."),
  ];
}

function rewardCell(run, episode, strength) {
  const cell = set(link(to.episode(run, episode), episode.reward == null ? "failed" : number(episode.reward)), {
    className: "cell",
    title: episode.status,
  });
  cell.classList.toggle("untrained", ["filtered", "stale"].includes(episode.status));
  cell.classList.toggle("bad", episode.reward == null);
  return episode.reward == null ? cell : shade(cell, strength);
}

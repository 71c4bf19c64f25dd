// Every episode of a run, filtered.

import { excerpt, outcome, rewardText, STATUS_NAMES, statusBadge } from "../parts/badges.js";
import { anyOf, choice, field, ORDERS, pager } from "../parts/controls.js";
import { el, notice, table } from "../parts/dom.js";
import { placeInFile } from "../parts/format.js";
import { link, to } from "../parts/route.js";

export async function episodesView({ route, runs, get }) {
  const { run } = route;
  const page = await get("episodes", route);
  const controls = el(
    "div.bar",
    runs.length > 1 &&
      choice(
        "Run",
        "run",
        runs.map((each) => each.name),
        run,
      ),
    field("Text", "text", { type: "search", placeholder: "messages, errors" }),
    anyOf("Source", "source", page.sources),
    anyOf("Split", "split", ["train", "eval"]),
    anyOf("Status", "status", STATUS_NAMES),
    field("Step", "step", { type: "number", min: 0 }),
    el(
      "span.range",
      field("Reward from", "min_reward", { type: "number", step: "any" }),
      field("to", "max_reward", { type: "number", step: "any" }),
    ),
    choice("Order", "order", ORDERS),
  );
  const row = (episode) => [
    link(to.episode(run, episode), placeInFile(episode)),
    link(to.step(run, episode), `${episode.split} ${episode.step}`),
    link(to.task(run, episode), `${episode.source} · ${episode.task}`),
    statusBadge(episode.status),
    rewardText(episode.reward),
    excerpt(episode.prompt),
    outcome(episode),
  ];
  const headings = ["Episode", "Step", "Task", "Status", "Reward", "Prompt", "Last reply"];
  const list = page.episodes.length > 0 ? table(headings, page.episodes.map(row)) : notice("No episode matches.");
  return { title: "Episodes", controls, content: [list, pager(page, "episode")] };
}

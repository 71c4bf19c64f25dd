// A group's episodes side by side, and one episode in detail.

import { crumbs, pager } from "../parts/controls.js";
import { sideBySide, singleEpisode } from "../parts/conversation.js";
import { el } from "../parts/dom.js";
import { place, placeInFile } from "../parts/format.js";
import { change, link, to } from "../parts/route.js";
import { colouring, legend, modeButtons } from "../parts/tokens.js";

export async function groupView({ route, get }) {
  const page = await get("conversations", route);
  const colours = colouring(route.colour, page);
  const [first] = page.episodes;
  return {
    title: place(first),
    key: JSON.stringify(page.episodes.map(({ offset, record }) => [offset, record.traces[0]?.timing])),
    controls: controls(route, first, colours, `${first.source} · task ${first.task}`),
    content: [sideBySide(route.run, page, colours), pager(page, "episode")],
  };
}

export async function episodeView({ route, get }) {
  const page = await get("conversations", route);
  const colours = colouring(route.colour, page);
  const [episode] = page.episodes;
  const group = link(to.group(route.run, episode), `${episode.source} · task ${episode.task}`);
  return {
    title: place(episode),
    controls: controls(route, episode, colours, group, `${placeInFile(episode)} of traces.jsonl`),
    content: singleEpisode(route.run, episode, colours),
  };
}

function controls({ run, colour, start }, episode, colours, ...lastCrumbs) {
  const step = link(to.step(run, episode), `${episode.split} step ${episode.step}`);
  return [
    crumbs(link({ view: "curves" }, run), step, ...lastCrumbs),
    el(
      "div.bar",
      modeButtons(colour ?? "text", (mode) => change({ colour: mode, start })),
      legend(colours),
      el("span.aside", link(to.task(run, episode), "Follow this task across training →")),
    ),
  ];
}

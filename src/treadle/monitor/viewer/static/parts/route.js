// All that a view shows is named in the address, so every view can be bookmarked and Back works.

import { el, query, set } from "./dom.js";

// An exported report has no other views to lead to.
export const canNavigate = !document.querySelector("#report");

export function currentRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return { ...Object.fromEntries(parameters), show: parameters.has("show") ? parameters.getAll("show") : undefined };
}

/** The choice of runs and of token colours follows the reader from view to view. */
function address(route) {
  const { show, colour } = currentRoute();
  return `#${query({ show, colour, ...route })}`;
}

export function go(route) {
  location.hash = address(route);
}

/** Stays in the view, and returns to its first page. */
export function change(changes) {
  go({ ...currentRoute(), start: null, ...changes });
}

export function link(route, ...children) {
  return canNavigate ? set(el("a", children), { href: address(route) }) : el("span", children);
}

export const to = {
  step: (run, { split, step }) => ({ view: "step", run, split, step }),
  task: (run, { split, source, task }) => ({ view: "task", run, split, source, task }),
  group: (run, { split, step, source, task, group_id }) => ({
    view: "group",
    run,
    split,
    step,
    source,
    task,
    group_id,
  }),
  episode: (run, { step, offset }) => ({ view: "episode", run, step, offset }),
};

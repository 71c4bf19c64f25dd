// One message as text: its reasoning, content, images and tool calls.

import { el, set } from "./dom.js";
import { json } from "./format.js";

export function messageBody({ reasoning_content, content, tool_calls }) {
  const parts = Array.isArray(content) ? content.map(part) : content && el("div.text", content);
  const calls = tool_calls?.map(toolCall) ?? [];
  return [
    reasoning_content && el("div.reasoning", el("span.label", "reasoning"), el("div.text", reasoning_content)),
    parts || (calls.length === 0 && el("i.muted", "empty")),
    calls,
  ];
}

function part(content) {
  if (content?.type === "text") return el("div.text", content.text);
  if (content?.type === "image_url") return image(String(content.image_url?.url ?? content.image_url));
  return el("pre", json(content));
}

function image(url) {
  if (!url.startsWith("data:image/")) return el("div.text.muted", `Image, not fetched: ${url}`);
  const onclick = ({ target }) => target.classList.toggle("full-size");
  return set(el("img"), { src: url, alt: "An image in the message", onclick });
}

function toolCall(call) {
  const { name, arguments: given } = call.function ?? call;
  // Shown as the model wrote them: parsing would hide broken JSON, and round large numbers.
  const text = typeof given === "string" ? given : json(given);
  return el(
    "div.call",
    el("span.label", "calls "),
    el("b", name),
    el("span.muted", ` ${call.id ?? ""}`),
    el("pre", text),
  );
}

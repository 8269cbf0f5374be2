// The small pieces that several sections show. A `tone` is "good", "warn" or "bad".

import { html, svg } from "./dom.js";
import { percent } from "./format.js";

const STATUS_TONES = { ready: "good", pending: "warn", failed: "bad" };

export const code = (text) => html("code", {}, text);
export const quiet = (...text) => html("span", { class: "quiet" }, text);
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
export const statusBadge = (status) => badge(STATUS_TONES[status], status);
export const note = (tone, ...text) => html("p", { class: `note ${tone}` }, text);
export const fact = (term, ...value) => html("div", { "data-key": term }, html("dt", {}, term), html("dd", {}, value));

/** `snippet` is text to copy into a shell or a program. */
export const empty = (title, advice, snippet) =>
  html(
    "div",
    { class: "empty", "data-key": "empty" },
    html("strong", {}, title),
    html("p", {}, advice),
    snippet && html("pre", {}, snippet),
  );

export function meter(label, share) {
  const width = percent(Math.min(Math.max(share, 0), 1));
  return svg(
    "svg",
    { class: "meter", role: "meter", "aria-label": label, "aria-valuenow": parseInt(width) },
    svg("rect", { width, height: "100%" }),
  );
}

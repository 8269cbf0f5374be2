// The grid of augmented samples: the control plane's own picture, with each tile's whole name and label as text.

import { CallError, get, pipelinePath } from "../api.js";
import { moveWithArrows } from "../arrows.js";
import { byId, html, svg, update } from "../dom.js";
import { whole } from "../format.js";
import { code, empty, note, quiet, svgGroup } from "../widgets.js";

const COUNT = 16;

const [section, form, message] = ["samples", "which-samples", "samples-note"].map(byId);
const [picture, foot] = ["picture", "picture-foot"].map(byId);
const { epoch, seed, start, earlier, later } = form.elements;
let shown = null;
let fetching = null;

/** Another version of the same pipeline keeps the epoch, seed and start, so that the two can be compared. */
export function showSamples(version) {
  for (const control of [epoch, seed, start, earlier, later]) control.disabled = version?.status !== "ready";
  start.max = version?.samples ? version.samples - 1 : "";
  if (version?.name !== shown?.name || !form.checkValidity()) form.reset();
  shown = version;
  fetching?.abort();
  clear();
  if (!version) return;
  seed.placeholder = version.seed;
  if (version.status === "ready") load();
  else if (version.status === "failed") update(message, empty("No samples", "This version has failed."));
  else update(message, empty("No samples", "This version is not ready yet."));
}

function clear() {
  section.ariaBusy = "false";
  picture.replaceChildren();
  foot.hidden = true;
}

const hasLater = () => shown.samples === null || start.valueAsNumber + COUNT < shown.samples;

async function load() {
  if (!form.reportValidity()) return;
  fetching?.abort();
  const { signal } = (fetching = new AbortController());
  // Not `disabled`, which would drop the focus of the button that was just pressed.
  earlier.ariaDisabled = String(start.valueAsNumber === 0);
  later.ariaDisabled = String(!hasLater());
  section.ariaBusy = "true";
  const wait = empty("Making samples…", "The first time, a worker may need a minute to compile.");
  update(message, !picture.firstChild && wait);
  const which = { version: shown.version, count: COUNT, start: start.value, epoch: epoch.value, seed: seed.value };
  try {
    const preview = await get(`${pipelinePath(shown.name)}/preview`, which, signal);
    if (!signal.aborted) draw(preview);
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    if (signal.aborted) return;
    clear();
    update(message, note("bad", error.message), html("button", { type: "button" }, "Try again"));
  }
}

function draw({ png, width, height, tiles }) {
  const src = `data:image/png;base64,${png}`;
  const items = tiles.map((tile) => ({ element: frame(tile), x: tile.x, y: tile.y }));
  const frames = svgGroup("Tiles", width, height, items);
  moveWithArrows(frames, items);
  picture.replaceChildren(html("img", { src, width, height, alt: `Augmented samples of ${shown.name}` }), frames);
  Object.assign(byId("save"), { href: src, download: `${shown.name}.png` });
  update(byId("tile"), quiet("Point at a sample for its name and label."));
  update(message);
  foot.hidden = false;
  section.ariaBusy = "false";
}

function frame({ index, name, label, x, y, width, height }) {
  const number = `sample ${whole(index)}`;
  const spoken = [label, name, number].filter((part) => part !== null).join(", ");
  const element = svg("rect", { x, y, width, height, role: "img", "aria-label": spoken });
  const words = () => [label !== null && html("strong", {}, label), name !== null && code(name), quiet(number)];
  const describe = () => update(byId("tile"), words());
  element.addEventListener("pointerenter", describe);
  element.addEventListener("focus", describe);
  return element;
}

function turn(button, step) {
  button.addEventListener("click", () => {
    if (button.ariaDisabled === "true") return;
    start.value = Math.max(0, (start.valueAsNumber || 0) + step);
    load();
  });
}

turn(earlier, -COUNT);
turn(later, COUNT);
form.addEventListener("change", load);
message.addEventListener("click", (event) => event.target.closest("button") && load());

// The samples' panel: which positions are shown, fetching them, and fetching them again after a failure.

import { CallError, get, pipelinePath } from "../api.js";
import { byId, html, update } from "../dom.js";
import { empty, note } from "../widgets.js";
import { clearTiles, showTiles } from "./tiles.js";

const COUNT = 16;
// Longer than the control plane gives a preview, so this ends only a call that has lost its connection.
const PATIENCE_MS = 150_000;
const [FIRST_PAUSE_MS, LONGEST_PAUSE_MS] = [2000, 30_000];

const [section, form, message, grid] = ["samples", "which-samples", "samples-note", "picture"].map(byId);
const { epoch, seed, start, earlier, later } = form.elements;
let shown = null;
let fetching = null;
let failure = null; // of the last call: when to repeat it, and which workers there were
let fleet = "";

/** Another version of the same pipeline keeps the epoch, seed and start, so that the two can be compared. */
export function showSamples(version) {
  for (const control of [epoch, seed, start, earlier, later]) control.disabled = version?.status !== "ready";
  if (version?.name !== shown?.name || !form.checkValidity()) form.reset();
  shown = version;
  cancel();
  clear();
  if (!version) return;
  seed.placeholder = version.seed;
  if (version.status === "ready") load();
  else if (version.status === "failed") update(message, empty("No samples", "This version has failed."));
  else update(message, empty("No samples", "This version is not ready yet."));
}

/** For each refresh that the control plane has answered. Other workers may succeed wherever these have failed. */
export function retrySamples(workers) {
  fleet = String(workers.map(({ id }) => id).sort());
  if (!failure || !workers.length || !form.checkValidity()) return;
  if (fleet !== failure.fleet) load();
  else if (performance.now() >= failure.retryAt) load(Math.min(2 * failure.pause, LONGEST_PAUSE_MS));
}

function cancel() {
  fetching?.abort();
  failure = null;
}

function clear() {
  section.ariaBusy = "false";
  clearTiles();
}

/** How many the reader's shard has in this epoch, as `Sharding.bounds` has it. */
function positions() {
  const { samples, sharding } = shown;
  if (samples === null) return Number.MAX_SAFE_INTEGER;
  const turns = sharding.stick_to_shard ? 0 : epoch.valueAsNumber;
  const [all, own, shards] = [samples, sharding.shard_id, sharding.num_shards].map(BigInt);
  const part = (own + BigInt(turns)) % shards;
  return Number((all * (part + 1n)) / shards - (all * part) / shards);
}

/** `pause` is how long to wait if this call fails for a reason that may pass. */
async function load(pause = FIRST_PAUSE_MS) {
  if (!form.reportValidity()) return;
  cancel();
  const count = positions();
  if (start.valueAsNumber >= count) start.value = Math.max(0, count - COUNT);
  // Not `disabled`, which would drop the focus of the button that was just pressed.
  earlier.ariaDisabled = String(start.valueAsNumber === 0);
  later.ariaDisabled = String(start.valueAsNumber + COUNT >= count);
  if (!count) {
    clear();
    return update(message, empty("No samples", "The reader's shard is empty in this epoch."));
  }
  section.ariaBusy = "true";
  const wait = empty("Making samples…", "The first time, a worker may need a minute to compile.");
  update(message, !grid.firstChild && wait);
  const { signal } = (fetching = new AbortController());
  const which = { count: COUNT, start: start.valueAsNumber, epoch: epoch.valueAsNumber, seed: seed.value };
  const [path, asked] = [`${pipelinePath(shown.name)}/preview`, fleet];
  try {
    const limited = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
    const preview = await get(path, { version: shown.version, ...which, parts: true }, limited);
    if (!signal.aborted) draw(preview);
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    if (signal.aborted) return;
    failure = { fleet: asked, pause, retryAt: error.mayPass ? performance.now() + pause : Infinity };
    clear();
    const button = html("button", { type: "button" }, "Try again");
    update(message, note("bad", error.message, error.mayPass && " The page keeps trying."), button);
  }
}

function draw({ png, tiles }) {
  showTiles(tiles);
  Object.assign(byId("save"), { href: `data:image/png;base64,${png}`, download: `${shown.name}.png` });
  update(message);
  section.ariaBusy = "false";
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
form.addEventListener("change", () => load());
message.addEventListener("click", (event) => event.target.closest("button") && load());

// Refreshes the sections while the tab is in view, and says when that fails.

import { CallError, get } from "./api.js";
import { byId, update } from "./dom.js";
import { showLoaders } from "./sections/loaders.js";
import { showPipeline, showPipelines } from "./sections/pipeline.js";
import { retrySamples } from "./sections/samples.js";
import { showWorkers } from "./sections/workers.js";
import { linkTo, selection } from "./selection.js";
import { askForToken } from "./token.js";
import { note } from "./widgets.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10_000;

const main = document.querySelector("main");
let refreshedAt = null;
let wake = () => {};

async function refresh() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const lists = ["pipelines", "refusals", "workers", "loaders"].map((list) => get(`v1/${list}`, {}, signal));
  const [pipelines, refusals, workers, loaders] = await Promise.all(lists);
  const first = pipelines[0] ?? refusals[0];
  if (!selection().name && first) {
    const inUse = pipelines.find(({ name }) => loaders.some((loader) => loader.pipeline === name));
    history.replaceState(null, "", linkTo((inUse ?? first).name));
  }
  main.hidden = false;
  showLoaders(loaders, pipelines);
  showPipelines(pipelines, refusals);
  showWorkers(workers);
  retrySamples(workers);
  await showPipeline(pipelines, refusals, signal);
  refreshedAt = new Date();
}

function showConnection(tone, word, trouble) {
  byId("connection").className = `badge ${tone}`;
  update(byId("connection"), word);
  const since = refreshedAt && ` What you see is from ${refreshedAt.toLocaleTimeString()}.`;
  update(byId("trouble"), trouble && note("bad", trouble, since, " The page keeps trying."));
  main.classList.toggle("stale", Boolean(trouble));
}

addEventListener("hashchange", () => wake());
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  // Made first, so that a choice made during a refresh starts the next at once.
  const woken = new Promise((resolve) => (wake = resolve));
  if (document.hidden) {
    await woken;
    continue;
  }
  try {
    await refresh();
    showConnection("good", "Live");
  } catch (error) {
    if (error.status === 401) {
      main.hidden = true;
      showConnection("warn", "Locked");
      await askForToken();
      continue;
    }
    if (!(error instanceof CallError)) reportError(error);
    showConnection("bad", error.status === 403 ? "Refused" : "Away", error.message);
  }
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, REFRESH_MS))]);
}

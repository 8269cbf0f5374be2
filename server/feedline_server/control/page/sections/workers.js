// The workers that are up.

import { byId, html, update } from "../dom.js";
import { bytes, counted, whole } from "../format.js";
import { command, tokenAdvice } from "../snippets.js";
import { code, empty, meter, quiet } from "../widgets.js";

const COLUMNS = {
  Address: (worker) => code(worker.address),
  Host: (worker) => worker.host,
  Device: (worker) => html("span", { title: worker.device_reason }, device(worker)),
  Loaders: (worker) => whole(worker.loaders),
  Batches: ({ usage }) => [
    whole(usage.computed_batches ?? 0),
    usage.cache_hits > 0 && quiet(` + ${whole(usage.cache_hits)} shared`),
  ],
  Memory: ({ usage }) => [
    memory("memory", usage.memory_used, usage.memory_budget, ""),
    memory("GPU memory", usage.gpu_memory_used, usage.gpu_memory_budget, " on the GPU"),
  ],
};

function device(worker) {
  const detail = worker.device === "gpu" ? worker.device_reason : counted(worker.threads, "thread");
  return [worker.device.toUpperCase(), quiet(" · ", detail)];
}

function memory(label, used, budget, where) {
  const figures = () => html("span", {}, bytes(used), quiet(` of ${bytes(budget)}${where}`));
  return budget > 0 && html("div", { class: "memory" }, meter(label, used / budget), figures());
}

export function showWorkers(workers) {
  const sorted = workers.toSorted((a, b) => a.address.localeCompare(b.address, "en", { numeric: true }));
  const cells = (worker) =>
    Object.entries(COLUMNS).map(([title, cell]) => html("td", { "data-title": title }, cell(worker)));
  const headings = Object.keys(COLUMNS).map((title) => html("th", {}, title));
  const rows = sorted.map((worker) => html("tr", { "data-key": worker.id }, cells(worker)));
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows));
  const advice = ["Start one in the folder that holds your data sets.", tokenAdvice()];
  update(byId("workers-total"), workers.length > 1 && `${whole(workers.length)} up`);
  update(byId("workers"), workers.length ? table : empty("No worker is up", advice, command("worker --data-root .")));
}

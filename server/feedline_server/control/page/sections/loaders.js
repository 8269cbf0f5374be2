// The trainers that are reading now: how fast, and what holds each back.

import { byId, html, svg, update } from "../dom.js";
import { counted, percent, rate } from "../format.js";
import { linkTo, selection } from "../selection.js";
import { EXAMPLE, command, quoted, tokenAdvice } from "../snippets.js";
import { badge, empty, meter, quiet } from "../widgets.js";

const PYTHON = "python:"; // and the name of a function
// In the order that a batch passes them.
const STAGES = ["storage", PYTHON, "host", "cpu", "gpu", "network", "trainer"];
const LIMITS = {
  host: "the host stage",
  cpu: "CPU kernels",
  gpu: "the GPU",
  network: "the network",
  trainer: "the trainer",
};
const STALL_ADVICE =
  "No batch has arrived for a while. A new worker may be compiling, or its storage may hang: see the workers' logs.";
const TREND_POINTS = 30;

let trends = new Map();

export function showLoaders(loaders, pipelines) {
  const trendOf = (loader) =>
    isNew(loader) || isInLongStep(loader) ? [] : [...(trends.get(loader.id) ?? []), loader.samples_per_second];
  trends = new Map(loaders.map((loader) => [loader.id, trendOf(loader).slice(-TREND_POINTS)]));
  const newest = new Set(pipelines.map(({ version }) => version));
  const rows = loaders.toSorted(inOrder).map((loader) => row(loader, newest.has(loader.version)));
  const total = loaders.reduce((sum, loader) => sum + loader.samples_per_second, 0);
  const summary = [counted(rows.length, "loader"), total > 0 && `, ${rate(total)} samples/s in all`];
  update(byId("loaders-total"), rows.length > 1 && summary);
  update(byId("loaders"), rows.length ? html("ul", {}, rows) : noLoader(pipelines));
}

function noLoader(pipelines) {
  const readable = pipelines.filter(({ status, inputs }) => status === "ready" && !inputs.length);
  const { name } = readable.find((each) => each.name === selection().name) ?? readable[0] ?? { name: EXAMPLE };
  const when = readable.length ? "To try one:" : "To try one, once the example is registered:";
  const advice = [`A trainer appears here while it reads. ${when}`, tokenAdvice()];
  return empty("No trainer is reading", advice, command(`bench ${quoted(name)}`));
}

// Without a limit, a loader has either not measured anything yet, or waits all of the time.
const isNew = ({ limit, wait_share }) => !limit && wait_share < 1;

// A rate is measured when a step ends, so this trainer's is not known to be 0.
const isInLongStep = ({ limit, samples_per_second }) => limit === "trainer" && samples_per_second === 0;

const inOrder = (a, b) => a.pipeline.localeCompare(b.pipeline) || a.rank - b.rank || a.id.localeCompare(b.id);

function row(loader, isNewest) {
  const source = `${loader.transport} from ${counted(loader.workers.length, "worker")}`;
  const reading = `epoch ${loader.epoch} · batch ${loader.batch_size} · ${source}`;
  const where = html(
    "div",
    { class: "who" },
    html("a", { href: linkTo(loader.pipeline, !isNewest && loader.version) }, loader.pipeline),
    html("span", {}, loader.host, quiet(` · rank ${loader.rank} of ${loader.world_size}`)),
    html("span", { class: "quiet", title: loader.workers.join("\n") }, reading),
  );
  return html("li", { class: "loader", "data-key": loader.id }, where, figures(loader));
}

function figures(loader) {
  const instead = (text) => html("span", { class: "quiet instead" }, text);
  if (isNew(loader)) return instead("Waiting for its first figures.");
  if (isInLongStep(loader)) return instead("In a long step, or paused. Its rate shows when it takes its next batch.");
  return [speed(loader), stages(loader), verdict(loader)];
}

function speed(loader) {
  const trend = trends.get(loader.id);
  const top = Math.max(...trend) || 1;
  const points = (trend.length > 1 ? trend : [...trend, ...trend]).map(
    (value, at) => `${at},${(1.1 - value / top).toFixed(3)}`,
  );
  return html(
    "div",
    { class: "speed" },
    html("span", {}, html("strong", {}, rate(loader.samples_per_second)), quiet(" samples/s")),
    svg(
      "svg",
      { class: "trend", viewBox: `0 0 ${points.length - 1} 1.1`, preserveAspectRatio: "none", "aria-hidden": "true" },
      svg("polygon", { points: `0,1.1 ${points.join(" ")} ${points.length - 1},1.1` }),
      svg("polyline", { points: points.join(" ") }),
    ),
  );
}

function stages({ busy, limit }) {
  const bar = (stage) =>
    html(
      "div",
      { class: stage === limit && "limit", "data-key": stage },
      html("span", { title: stage }, stage.replace(PYTHON, "")),
      meter(`${stage} busy`, busy[stage]),
      html("span", {}, percent(busy[stage])),
    );
  const attributes = { class: `stages ${toneOf(limit)}`, title: "How busy each stage is" };
  const inOrder = STAGES.flatMap((start) => Object.keys(busy).filter((stage) => stage.startsWith(start)));
  return html("div", attributes, inOrder.map(bar));
}

const toneOf = (limit) => (limit === "trainer" ? "good" : limit ? "warn" : "bad");

function verdict({ limit, advice, wait_share }) {
  const words = limit ? `Limited by ${LIMITS[limit] ?? limit.replace(PYTHON, "Python in ")}` : "Stalled";
  const waits = html("span", { class: "waits" }, `waits ${percent(wait_share)} of the time`);
  const finding = html("div", { class: "controls" }, badge(toneOf(limit), words), waits);
  return html("div", { class: "verdict" }, finding, html("p", { class: "quiet" }, advice ?? STALL_ADVICE));
}

// The list of pipelines, and the chosen version. Its graph and samples are fetched once, and not on each refresh.

import { CallError, get, pipelinePath } from "../api.js";
import { byId, html, update } from "../dom.js";
import { facts } from "../facts.js";
import { counted, moment } from "../format.js";
import { clearGraph, showGraph } from "../graph/panel.js";
import { linkTo, selection } from "../selection.js";
import { callExample, registerExample, tokenAdvice } from "../snippets.js";
import { badge, empty, note, quiet, statusBadge } from "../widgets.js";
import { showSamples } from "./samples.js";

// `key` changes with the version and its status. `description` comes later, and `fetching` ends the wait for it.
let shown = {};
let roles = null; // of the operators, by name

/** A name whose only registration was refused has no version, and is listed all the same. */
export function showPipelines(pipelines, refusals) {
  const [newest, refused] = [byName(pipelines), byName(refusals)];
  const names = [...new Set([...newest.keys(), ...refused.keys()])].sort();
  const entries = names.map((name) => entry(name, newest.get(name), refused.has(name)));
  byId("pipelines").hidden = !entries.length;
  update(byId("pipelines"), entries);
}

const byName = (list) => new Map(list.map((each) => [each.name, each]));

function entry(name, pipeline, isRefused) {
  return html(
    "a",
    { href: linkTo(name), "data-key": name, "aria-current": name === selection().name && "true" },
    html("strong", {}, name),
    pipeline && state(pipeline),
    isRefused && badge("bad", pipeline ? "update refused" : "refused"),
  );
}

function state(pipeline) {
  const { status, warnings } = pipeline;
  if (status !== "ready") return statusBadge(status);
  return quiet(extent(pipeline), warnings.length > 0 && `, ${counted(warnings.length, "warning")}`);
}

function extent({ samples, inputs }) {
  if (inputs.length) return "takes your samples";
  return samples === null ? "an endless stream" : counted(samples, "sample");
}

export async function showPipeline(pipelines, refusals, signal) {
  const { name, version } = selection();
  const versions = pipelines.some((each) => each.name === name) ? await versionsOf(name, signal) : [];
  const chosen = version ? versions.find((each) => each.version === version) : versions[0];
  byId("pipeline").hidden = !chosen;
  byId("no-pipeline").hidden = Boolean(chosen);
  document.title = chosen ? `${name} · Feedline` : "Feedline";
  const key = chosen && `${chosen.version} ${chosen.status}`;
  if (key !== shown.key) {
    shown.fetching?.abort();
    shown = { key };
    clearGraph();
    showSamples(chosen?.inputs.length ? undefined : chosen);
  }
  const refusal = refusals.find((each) => each.name === name);
  if (!chosen) return update(byId("no-pipeline"), whyNone(pipelines, name, versions, refusal));
  shown.summary = chosen;
  update(byId("pipeline-name"), name);
  update(byId("pipeline-status"), statusBadge(chosen.status));
  update(byId("facts"), facts(chosen, shown.description));
  update(byId("refusal"), refusal && refusalNote(refusal));
  showCall(chosen, version);
  showVersions(versions, version);
  // Not awaited: a graph that names millions of files must not hold up the refreshes.
  if (!shown.fetching) describe(shown);
}

async function versionsOf(name, signal) {
  try {
    return await get(`${pipelinePath(name)}/versions`, {}, signal);
  } catch (error) {
    if (error.status === 404) return []; // deleted since the list was read
    throw error;
  }
}

async function describe(wanted) {
  const { name, version } = wanted.summary;
  wanted.fetching = new AbortController();
  try {
    roles ??= new Map((await get("v1/operators", {}, wanted.fetching.signal)).map(({ name, role }) => [name, role]));
    wanted.description = await get(pipelinePath(name), { version }, wanted.fetching.signal);
    if (wanted !== shown) return;
    update(byId("facts"), facts(wanted.summary, wanted.description));
    showGraph(wanted.description, roles);
  } catch (error) {
    if (!(error instanceof CallError)) throw error;
    wanted.fetching = null; // the next refresh asks again
    if (wanted === shown) clearGraph(note("bad", error.message));
  }
}

/** A pipeline that takes inputs has no samples of its own. How to call it stands in their place. */
function showCall(summary, pinned) {
  const isCalled = summary.inputs.length > 0;
  byId("samples").hidden = isCalled;
  byId("call").hidden = !isCalled;
  const advice = ["Give each input as a list, with an array or a file's bytes for each sample.", tokenAdvice()];
  const program = callExample(summary, pinned);
  update(byId("call-note"), isCalled && empty("It runs on samples that you send", advice, program));
}

function showVersions(versions, pinned) {
  const option = (value, text) => html("option", { value, "data-key": value }, text);
  const label = ({ version, created, status }) =>
    `${version} · ${moment(created)}${status === "ready" ? "" : ` · ${status}`}`;
  const options = versions.map((each) => option(each.version, label(each)));
  const menu = byId("version");
  update(menu, option("", `${versions[0].version} (newest)`), options);
  if (menu.value !== pinned) menu.value = pinned;
}

function refusalNote({ time, error, detail }) {
  const when = html("strong", {}, `The last registration, on ${moment(time)}, was refused.`);
  return note("bad", when, `\n${error}: ${detail}`);
}

function whyNone(pipelines, name, versions, refusal) {
  if (refusal && !versions.length) {
    const title = html("header", { class: "controls" }, html("h3", {}, name), badge("bad", "refused"));
    const advice = html("p", { class: "quiet" }, "It has no version. Fix the cause, and register it again.");
    return html("article", {}, title, refusalNote(refusal), advice);
  }
  if (!pipelines.length) {
    const advice = "Paste this into a shell, where Feedline is installed, to register one that needs no data.";
    return empty("No pipelines yet", [advice, tokenAdvice()], registerExample());
  }
  if (!versions.length)
    return empty(`No pipeline is named ${name}`, "It may have been deleted. Choose one from the list.");
  const newest = html("a", { href: linkTo(name) }, "Show the newest");
  return empty(`${name} has no such version`, ["It may have been deleted. ", newest, "."]);
}

byId("version").addEventListener("change", (event) => (location.hash = linkTo(selection().name, event.target.value)));

// The list to choose a pipeline from.

import { byId, html, update } from "../dom.js";
import { counted } from "../format.js";
import { linkTo, selection } from "../selection.js";
import { quiet, statusBadge } from "../widgets.js";

export function showPipelines(pipelines) {
  byId("pipelines").hidden = !pipelines.length;
  update(byId("pipelines"), pipelines.map(entry));
}

function entry(pipeline) {
  const { name, status, warnings } = pipeline;
  return html(
    "a",
    { href: linkTo(name), "data-key": name, "aria-current": name === selection().name && "true" },
    html("strong", {}, name),
    status === "ready"
      ? quiet(extent(pipeline), warnings.length > 0 && `, ${counted(warnings.length, "warning")}`)
      : statusBadge(status),
  );
}

function extent({ samples, inputs }) {
  if (inputs.length) return "takes your samples";
  return samples === null ? "an endless stream" : counted(samples, "sample");
}

// What a version is: its state, its data set, and what goes in and comes out.

import { html } from "./dom.js";
import { counted, percent, whole } from "./format.js";
import { code, fact, note, quiet } from "./widgets.js";

const MOST_CLASSES = 1000;

/** `description` has the classes, and may still be on its way. */
export function facts(summary, description) {
  const { status, reason, error, listed, warnings, samples, sources, independent, sharding, inputs, outputs } = summary;
  return [
    status === "failed" && note("bad", `${error}: ${reason}`),
    status === "pending" && note("warn", `Pending: ${reason}`, listed > 0 && ` ${counted(listed, "sample")} so far.`),
    warnings.map((warning) => note("warn", warning)),
    html(
      "dl",
      { class: "facts" },
      samples !== null && fact("Samples", whole(samples)),
      sources.length > 0 && fact("Sources", sources.map(source)),
      independent.length > 0 && fact("Independent", independent.map(goingRound)),
      description?.classes.length > 0 && fact("Classes", classes(description.classes)),
      fact("Batch", whole(summary.batch_size)),
      fact("Seed", summary.seed),
      sharding.num_shards > 1 && fact("Shard", `${sharding.shard_id} of ${sharding.num_shards}`),
      inputs.length > 0 && fact("Inputs", inputs.map(tensor)),
      fact("Outputs", outputs.map(tensor)),
    ),
  ];
}

function classes(names) {
  const items = names.slice(0, MOST_CLASSES).map((name) => html("li", {}, name));
  const more = names.length > MOST_CLASSES && quiet(`and ${whole(names.length - MOST_CLASSES)} more`);
  return html("details", {}, html("summary", {}, whole(names.length)), html("ol", { start: 0 }, items), more);
}

const source = ({ name, samples, share }, number) =>
  html(
    "span",
    { class: "tensor" },
    code(name ?? `source ${number}`),
    " ",
    quiet(`${percent(share)}, from ${counted(samples, "sample")}`),
  );

const goingRound = ({ readers, samples }) =>
  html("span", { class: "tensor" }, code(readers.join(", ")), " ", quiet(counted(samples, "sample")));

const tensor = (value) => html("span", { class: "tensor" }, code(value.name), " ", quiet(typeOf(value)));

/** As in "float16 [3, 224, 224] CHW", with ? for an extent that differs. What is not known is left out. */
export function typeOf({ dtype, shape, ndim, layout }) {
  const extents = shape ?? (Number.isInteger(ndim) ? Array(ndim).fill(null) : null);
  return [dtype, extents && `[${extents.map((extent) => extent ?? "?").join(", ")}]`, layout].filter(Boolean).join(" ");
}

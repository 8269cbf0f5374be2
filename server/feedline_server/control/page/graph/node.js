// Says what one box of a graph holds. A button's `data-box` is the place of the box that it leads to.

import { html } from "../dom.js";
import { counted, shortened } from "../format.js";
import { code, fact, quiet } from "../widgets.js";
import { readsOf } from "./model.js";

const MOST_ITEMS = 24;
const LONGEST_VALUE = 2000;

export function describeBox(box, view) {
  const link = (other) =>
    html("button", { type: "button", class: "link", "data-box": view.boxes.indexOf(other) }, other.title);
  const origin = (value) => {
    const { node, box: maker } = view.originOf(value);
    return maker ? link(maker) : code(constantOf(node));
  };
  const readers = view.edges.filter(({ from }) => from === box).map(({ to }) => link(to));
  const heading = (...more) => html("p", {}, html("strong", {}, box.title), box.caption && code(box.caption), more);
  const list = (...facts) => html("dl", {}, facts, readers.length > 0 && fact("feeds", readers));

  if (box.output) return [heading(quiet("output")), list(fact("from", origin(box.output.value)))];
  if (box.nodes.length > 1) {
    const unfold = html("button", { type: "button", class: "link at-end", "data-unfold": "" }, "Unfold");
    return [heading(unfold), list(fact("holds", operatorCounts(box.nodes)))];
  }
  const [node] = box.nodes;
  const { inputs = [], args = {}, source, device } = node;
  const perSample = new Map(readsOf(node).map(({ argument, value }) => [argument, value]));
  const argument = ([name, value]) =>
    fact(name, perSample.has(name) ? [origin(perSample.get(name)), quiet("for each sample")] : code(written(value)));
  return [
    heading(quiet([source, device && `device ${device}`].filter(Boolean).join(" · "))),
    list(Object.entries(args).map(argument), inputs.length > 0 && fact("reads", inputs.map(origin))),
  ];
}

const constantOf = ({ op, args = {} }) => written(args.fdata ?? args.idata ?? op);

function written(value) {
  if (!Array.isArray(value)) return shortened(JSON.stringify(value), LONGEST_VALUE);
  const items = value.slice(0, MOST_ITEMS).map(written).join(", ");
  return value.length > MOST_ITEMS ? `[${items}, …] (${counted(value.length, "item")})` : `[${items}]`;
}

function operatorCounts(nodes) {
  const counts = new Map();
  for (const { op } of nodes) counts.set(op, (counts.get(op) ?? 0) + 1);
  return code([...counts].map(([op, count]) => (count > 1 ? `${op}\u00a0×${count}` : op)).join(", "));
}

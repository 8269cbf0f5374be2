// Turns a pipeline's JSON form into the boxes and edges to draw, at several levels of detail.
//
// A box stands for one node, for the nodes of one line of source, or for an output. Boxes come producers first.

import { typeOf } from "../facts.js";
import { counted } from "../format.js";

// What tracing adds around the operators that an author thinks of: half of the nodes of a RandAugment.
const PLUMBING = new Set(["constant", "conditional.split"]);
// A line with fewer operators than this says more unfolded.
const FEWEST_TO_FOLD = 5;

/** What a node reads: `{ value, argument }`, where `argument` is the name of a per-sample one and null for an input. */
export function readsOf({ inputs = [], args = {} }) {
  const perSample = Object.entries(args).filter(([, given]) => typeof given?.ref === "string");
  return [
    ...inputs.map((value) => ({ value, argument: null })),
    ...perSample.map(([argument, { ref }]) => ({ value: ref, argument })),
  ];
}

/** The distinct views of a graph, from the fullest to the briefest. `roles` has each operator's, by name. */
export function viewsOf({ graph, outputs }, roles) {
  const producers = new Map(graph.nodes.flatMap((node) => node.outputs.map((value) => [value, node])));
  const nodes = producersFirst(graph.nodes, producers);
  const operators = nodes.filter((node) => !PLUMBING.has(node.op));
  const ends = outputs.map((output, place) => ({ ...output, value: graph.outputs[place] }));
  const alone = (node) => [node];
  const groupings = {
    "All nodes": nodes.map(alone),
    Operators: operators.map(alone),
    "Source lines": byLine(operators),
  };
  const views = Object.entries(groupings).map(([name, groups]) => view(name, groups, ends, producers, roles));
  return views.filter(({ boxes }, place) => place === 0 || boxes.length < views[place - 1].boxes.length);
}

/** The written order, where that is one that can run. There is no recursion, since a chain may be 10,000 long. */
function producersFirst(nodes, producers) {
  const done = new Set();
  const stack = nodes.toReversed();
  while (stack.length) {
    const missing = readsOf(stack.at(-1))
      .map(({ value }) => producers.get(value))
      .filter((node) => !done.has(node));
    if (missing.length) stack.push(...missing);
    else done.add(stack.pop());
  }
  return [...done];
}

/** Only neighbours in that order are folded, so folding cannot make a cycle. */
function byLine(nodes) {
  const runs = [];
  for (const node of nodes) {
    if (node.source && node.source === runs.at(-1)?.[0].source) runs.at(-1).push(node);
    else runs.push([node]);
  }
  return runs.flatMap((run) => (run.length < FEWEST_TO_FOLD ? run.map((node) => [node]) : [run]));
}

function view(name, groups, ends, producers, roles) {
  const boxes = [...groups.map((nodes) => boxOf(nodes, roles)), ...ends.map(outputBox)];
  const holders = new Map(boxes.flatMap((box) => box.nodes.map((node) => [node, box])));

  /** The node that makes a value, looking through splits that are not drawn, and its box if it has one. */
  function originOf(value) {
    let node = producers.get(value);
    while (!holders.has(node) && node.inputs) node = producers.get(node.inputs[0]);
    return { node, box: holders.get(node) };
  }

  const edges = boxes.flatMap((to) => {
    const reads = to.output ? [{ value: to.output.value, argument: null }] : to.nodes.flatMap(readsOf);
    const bySource = new Map();
    for (const { value, argument } of reads) {
      const from = originOf(value).box;
      if (from && from !== to) bySource.set(from, new Set(bySource.get(from)).add(argument));
    }
    // An edge that carries an input is drawn as one, whatever else it carries.
    return [...bySource].map(([from, names]) => ({
      from,
      to,
      argument: names.has(null) ? null : [...names].join(", "),
    }));
  });
  return { name, boxes, edges, originOf };
}

function boxOf(nodes, roles) {
  const [{ op, name, source }] = nodes;
  if (nodes.length > 1) return { kind: "folded", title: counted(nodes.length, "operator"), caption: source, nodes };
  return { kind: kindOf(op, roles.get(op)), title: op, caption: name ?? "", nodes };
}

const outputBox = (output) => ({ kind: "output", title: output.name, caption: typeOf(output), nodes: [], output });

function kindOf(op, role) {
  if (role === "reader" || op === "external_source") return "source";
  if (role === "random") return "random";
  return op === "constant" || role === "conditional" ? "plumbing" : "operator";
}

// Places boxes in layers from top to bottom, and finds each edge a way between them.
//
// An edge that skips layers runs in a lane, which takes a narrow slot in each. All edges from one box share a lane.

const LAYER_GAP = 30;
const SLOT_GAP = 16;
const MARGIN = 20;
const SWEEPS = 6;
// Lanes can need slots by the square of the nodes. Past this many, edges go straight, behind the boxes.
const MOST_LANE_SLOTS = 50_000;

/**
 * `boxes` come producers first, and `widthOf` measures one. Returns the extent, each box's `{ x, y, width }` with x at
 * its middle and y at its top, and for each edge the points that it passes.
 */
export function layOut({ boxes, edges }, widthOf, height) {
  const slots = new Map(boxes.map((box) => [box, slot(widthOf(box))]));
  const links = edges.map((edge) => ({ edge, from: slots.get(edge.from), to: slots.get(edge.to) }));
  const layers = assignLayers([...slots.values()], links);
  addLanes(layers, links);
  order(layers);
  position(layers);

  const all = layers.flat();
  const left = all.reduce((least, { x, width }) => Math.min(least, x - width / 2), Infinity);
  for (const each of all)
    Object.assign(each, { x: each.x - left + MARGIN, y: MARGIN + each.layer * (height + LAYER_GAP) });
  return {
    width: Math.ceil(all.reduce((most, { x, width }) => Math.max(most, x + width / 2), 0) + MARGIN),
    height: all.at(-1).y + height + MARGIN,
    places: slots,
    routes: routes(links, height),
  };
}

const slot = (width, layer = 0) => ({ width, layer, x: 0, above: [], below: [], lane: [] });

/** Each box goes as low as it can, so that a random draw sits just above what it steers. */
function assignLayers(slots, links) {
  // Links are in the order of their ends, so backwards each end's height is known before it is used.
  for (const { from, to } of links.toReversed()) from.layer = Math.max(from.layer, to.layer + 1);
  const top = slots.reduce((most, { layer }) => Math.max(most, layer), 0);
  const layers = Array.from({ length: top + 1 }, () => []);
  for (const each of slots) layers[(each.layer = top - each.layer)].push(each);
  return layers;
}

function addLanes(layers, links) {
  const spans = new Map();
  for (const { from, to } of links) spans.set(from, Math.max(spans.get(from) ?? 0, to.layer - from.layer - 1));
  const hasRoom = [...spans.values()].reduce((sum, span) => sum + span, 0) <= MOST_LANE_SLOTS;
  for (const [from, span] of hasRoom ? spans : []) {
    for (let step = 1; step <= span; step++) {
      const next = slot(0, from.layer + step);
      join(from.lane.at(-1) ?? from, next, step === 1 ? 0.5 : 4);
      from.lane.push(next);
      layers[next.layer].push(next);
    }
  }
  for (const link of links) {
    link.lane = link.from.lane.slice(0, link.to.layer - link.from.layer - 1);
    // The heavier a join, the straighter it ends up. The data's own way should be the straightest.
    join(link.lane.at(-1) ?? link.from, link.to, link.edge.argument || link.lane.length ? 0.5 : 3);
  }
}

function join(upper, lower, weight) {
  upper.below.push({ slot: lower, weight });
  lower.above.push({ slot: upper, weight });
}

const total = (items, valueOf) => items.reduce((sum, item) => sum + valueOf(item), 0);

/** Sorts each layer by the mean place of its slots' neighbours, upwards and downwards in turn, to undo crossings. */
function order(layers) {
  const number = (layer) => layer.forEach((each, place) => (each.x = place - layer.length / 2));
  layers.forEach(number);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const side = sweep % 2 ? "above" : "below";
    for (const layer of sweep % 2 ? layers : layers.toReversed()) {
      for (const each of layer)
        if (each[side].length) each.x = total(each[side], ({ slot }) => slot.x) / each[side].length;
      number(layer.sort((a, b) => a.x - b.x));
    }
  }
}

/** Moves slots towards their neighbours, first those on one side and at last those on both. */
function position(layers) {
  for (const layer of layers) pack(layer, () => []);
  for (let sweep = 0; sweep < 4 * SWEEPS; sweep++) {
    const side = sweep % 2 ? "below" : "above";
    const neighbours = sweep < SWEEPS ? (each) => each[side] : (each) => [...each.above, ...each.below];
    for (const layer of sweep % 2 ? layers.toReversed() : layers) pack(layer, neighbours);
  }
}

/** Puts each slot at its neighbours' median. Those that would overlap form a block, which moves as one. */
function pack(layer, neighboursOf) {
  const blocks = [];
  let taken = 0;
  for (const each of layer) {
    const offset = taken + each.width / 2;
    taken += each.width + SLOT_GAP;
    const pulls = neighboursOf(each).map(({ slot, weight }) => ({ at: slot.x - offset, weight }));
    let block = { members: [[each, offset]], pulls: pulls.length ? pulls : [{ at: each.x - offset, weight: 0.01 }] };
    while ((block.at = median(block.pulls)) < blocks.at(-1)?.at) {
      const before = blocks.pop();
      block = { members: before.members.concat(block.members), pulls: before.pulls.concat(block.pulls) };
    }
    blocks.push(block);
  }
  for (const { members, at } of blocks) for (const [each, offset] of members) each.x = at + offset;
}

function median(pulls) {
  pulls.sort((a, b) => a.at - b.at);
  let rest = total(pulls, ({ weight }) => weight) / 2;
  const middle = pulls.findIndex(({ weight }) => (rest -= weight) <= 0);
  return rest === 0 ? (pulls[middle].at + pulls[middle + 1].at) / 2 : pulls[middle].at;
}

/** An edge leaves and enters a box on the side of where it goes or comes from, so that edges do not cross there. */
function routes(links, height) {
  const port = (own, other) => own.x + (own.width / 2 - 12) * Math.tanh((other.x - own.x) / (1.5 * own.width));
  return links.map(({ edge, from, to, lane }) => ({
    edge,
    points: [
      [port(from, lane[0] ?? to), from.y + height],
      ...lane.flatMap(({ x, y }) => [
        [x, y],
        [x, y + height],
      ]),
      [port(to, lane.at(-1) ?? from), to.y],
    ],
  }));
}

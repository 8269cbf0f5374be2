// The graph's panel: the level of detail, zooming, widening, finding a node and choosing one.

import { moveWithArrows } from "../arrows.js";
import { byId, html, update } from "../dom.js";
import { uncover } from "../foot.js";
import { whole } from "../format.js";
import { quiet } from "../widgets.js";
import { draw } from "./drawing.js";
import { viewsOf } from "./model.js";
import { describeBox } from "./node.js";

// A graph opens in its fullest view that has at most this many boxes.
const COMFORTABLE_BOXES = 24;
const READABLE_SCALE = 0.7;
const [LEAST_SCALE, MOST_SCALE, ZOOM_STEP] = [0.1, 2, 1.3];
const HINT = "Choose a node for its arguments. A dashed edge is an argument that differs for each sample.";

const [canvas, about, detail, find] = ["canvas", "node", "detail", "find"].map(byId);
const wideners = document.querySelectorAll(".widen");
let views = [];
let drawing = null;
let chosen = null;
let scale = 1;

export function clearGraph(...message) {
  drawing = chosen = null;
  detail.hidden = true;
  find.value = "";
  canvas.replaceChildren(...message);
  update(about);
}

export function showGraph(description, roles) {
  views = viewsOf(description, roles);
  const size = ({ boxes }) => whole(boxes.filter((box) => !box.output).length);
  const options = views.map((view) => html("option", {}, `${view.name} (${size(view)})`));
  update(detail, options);
  detail.hidden = views.length === 1;
  const fitting = views.findIndex(({ boxes }) => boxes.length <= COMFORTABLE_BOXES);
  showView(fitting < 0 ? views.length - 1 : fitting);
}

/** Stays at the box that was chosen, or at the first operator in it, if this view has that. */
function showView(place) {
  const node = chosen?.box.nodes[0];
  detail.selectedIndex = place;
  drawing = draw(views[place]);
  moveWithArrows(drawing.picture, drawing.boxes);
  for (const item of drawing.boxes) item.element.addEventListener("focus", () => choose(item));
  canvas.replaceChildren(drawing.picture);
  fit();
  choose(drawing.boxes.find(({ box }) => box.nodes.includes(node)) ?? null);
  markMatches();
  reveal(chosen ?? drawing.boxes[0]);
}

function choose(item) {
  chosen = item;
  for (const { box, element } of drawing.boxes) element.classList.toggle("chosen", box === item?.box);
  for (const { edge, element } of drawing.edges)
    element.classList.toggle("chosen", [edge.from, edge.to].includes(item?.box));
  update(about, item ? describeBox(item.box, views[detail.selectedIndex]) : html("p", { class: "hint" }, quiet(HINT)));
  if (item) uncover(item.element, about);
}

/** Scrolls the canvas alone: `scrollIntoView` would move the page too. */
function reveal({ x, y }) {
  canvas.scrollTo(x * scale - canvas.clientWidth / 2, y * scale - canvas.clientHeight / 2);
}

function fit() {
  const across = Math.min(canvas.clientWidth / drawing.width, 1);
  const entire = Math.min(canvas.clientHeight / drawing.height, across);
  // One that has to scroll anyway may as well be large.
  zoomTo(Math.max(entire < READABLE_SCALE ? across : entire, READABLE_SCALE));
}

function zoomTo(wanted) {
  const middle = {
    x: (canvas.scrollLeft + canvas.clientWidth / 2) / scale,
    y: (canvas.scrollTop + canvas.clientHeight / 2) / scale,
  };
  scale = Math.min(Math.max(wanted, LEAST_SCALE), MOST_SCALE);
  for (const extent of ["width", "height"]) drawing.picture.setAttribute(extent, Math.floor(drawing[extent] * scale));
  reveal(middle);
}

function markMatches() {
  const sought = find.value.trim().toLowerCase();
  const words = (box) => [box.title, ...box.nodes.flatMap(({ op, name, source }) => [op, name, source])];
  const matches = ({ box }) => sought !== "" && words(box).some((word) => word?.toLowerCase().includes(sought));
  for (const item of drawing.boxes) item.element.classList.toggle("unmatched", sought !== "" && !matches(item));
  return drawing.boxes.filter(matches);
}

function goToMatch(after) {
  const matches = markMatches();
  choose(matches[(matches.indexOf(after) + 1) % matches.length] ?? null);
  if (chosen) reveal(chosen);
  else if (find.value.trim()) update(about, html("p", {}, quiet("No node has that in its operator, name or line.")));
}

/** Gives the samples and the graph each the whole width, or puts them side by side again. */
function toggleWide({ currentTarget }) {
  const isWide = byId("panels").classList.toggle("wide");
  for (const button of wideners) button.ariaPressed = String(isWide);
  if (drawing) {
    fit();
    reveal(chosen ?? drawing.boxes[0]);
  }
  currentTarget.closest("section").scrollIntoView({ block: "nearest" });
}

function listen(target, type, react) {
  target.addEventListener(type, (event) => drawing && react(event));
}

for (const button of wideners) button.addEventListener("click", toggleWide);
listen(detail, "change", () => showView(detail.selectedIndex));
listen(find, "input", () => goToMatch(null));
listen(find, "keydown", ({ key }) => key === "Enter" && goToMatch(chosen));
listen(byId("zoom-in"), "click", () => zoomTo(scale * ZOOM_STEP));
listen(byId("zoom-out"), "click", () => zoomTo(scale / ZOOM_STEP));
listen(about, "click", ({ target }) => {
  if ("unfold" in target.dataset) showView(detail.selectedIndex - 1);
  else if ("box" in target.dataset) choose(drawing.boxes[target.dataset.box]);
  else return;
  reveal(chosen);
  chosen.element.focus({ preventScroll: true });
});
// A mouse drags the canvas, as a finger does anyway.
listen(canvas, "pointermove", ({ pointerType, buttons, target, movementX, movementY }) => {
  if (pointerType === "mouse" && buttons === 1 && target !== canvas) canvas.scrollBy(-movementX, -movementY);
});

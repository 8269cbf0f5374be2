// Draws a view of a graph as SVG.

import { svg } from "../dom.js";
import { shortened } from "../format.js";
import { layOut } from "./layout.js";

const HEIGHT = 36;
const LONGEST_TEXT = 32;
// Of one letter at the sizes in graph.css. Monospaced fonts are all about 0.6 em wide.
const [TITLE_LETTER, CAPTION_LETTER] = [7.3, 6.1];

const textOf = (box) => [shortened(box.title, LONGEST_TEXT), shortened(box.caption, LONGEST_TEXT)];

function widthOf(box) {
  const [title, caption] = textOf(box);
  return Math.max(56, 24 + Math.ceil(Math.max(title.length * TITLE_LETTER, caption.length * CAPTION_LETTER)));
}

/** Returns the `picture` and its extent, `{ box, element, x, y }` for each box, and `{ edge, element }` for each edge. */
export function draw(view) {
  const { width, height, places, routes } = layOut(view, widthOf, HEIGHT);
  const boxes = [...places].map(([box, place]) => ({ box, element: drawBox(box, place), x: place.x, y: place.y }));
  const edges = routes.map(({ edge, points }) => ({ edge, element: drawEdge(edge, points) }));
  const elements = [...edges, ...boxes].map(({ element }) => element);
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "Nodes" }, elements);
  return { picture, width, height, boxes, edges };
}

function drawBox(box, { x, y, width }) {
  const [title, caption] = textOf(box);
  const rect = (shift) =>
    svg("rect", { x: shift - width / 2, y: shift, width, height: HEIGHT, rx: box.kind === "output" ? HEIGHT / 2 : 7 });
  const label = `${box.title} ${box.caption}`.trim();
  return svg(
    "g",
    { class: `box ${box.kind}`, transform: `translate(${x.toFixed(1)} ${y})`, role: "button", "aria-label": label },
    box.kind === "folded" && rect(4),
    rect(0),
    svg("text", { y: caption ? 16 : 22 }, title),
    caption && svg("text", { class: "caption", y: 28 }, caption),
  );
}

function drawEdge({ argument }, points) {
  const [[endX, endY], [beforeX, beforeY]] = [points.at(-1), points.at(-2)];
  const curves = points.slice(1).map(([x, y], place) => {
    const [lastX, lastY] = points[place];
    const bottom = y === endY ? y - 5 : y; // leaves room for the arrow's head
    const middle = (lastY + bottom) / 2;
    return `C${lastX.toFixed(1)} ${middle} ${x.toFixed(1)} ${middle} ${x.toFixed(1)} ${bottom}`;
  });
  const isLeft = beforeX < endX;
  const label = { x: beforeX + (isLeft ? -5 : 5), y: beforeY + 17, "text-anchor": isLeft ? "end" : "start" };
  return svg(
    "g",
    { class: argument ? "edge argument" : "edge", "aria-hidden": "true" },
    svg("path", { d: `M${points[0].join(" ")}${curves.join("")}` }),
    svg("polygon", { points: `${endX - 3.5},${endY - 6} ${endX + 3.5},${endY - 6} ${endX},${endY}` }),
    argument && svg("text", label, shortened(argument, LONGEST_TEXT)),
  );
}

// The grid of a preview's tiles. All words are the page's own text, so any script shows, at a size that can be read.

import { moveWithArrows } from "../arrows.js";
import { byId, html, update } from "../dom.js";
import { uncover } from "../foot.js";
import { whole } from "../format.js";
import { code, quiet } from "../widgets.js";

// A picture may shrink this far, unless its words would then have no room.
const LEAST_SCALE = 0.45;
const [NARROWEST, NARROWEST_WITH_WORDS] = [120, 200];

const [grid, foot, about] = ["picture", "picture-foot", "tile"].map(byId);

export function clearTiles() {
  grid.replaceChildren();
  foot.hidden = true;
}

export function showTiles(tiles) {
  const list = html("div", { class: "tiles" }, tiles.map(figure));
  const hasWords = tiles.some(({ parts }) => parts.tags.length || (!parts.png && !parts.bad));
  const widths = tiles.map(({ width }) => width * LEAST_SCALE);
  list.style.setProperty("--narrowest", `${Math.max(hasWords ? NARROWEST_WITH_WORDS : NARROWEST, ...widths)}px`);
  grid.replaceChildren(list);
  moveWithArrows(list, [...list.children].map(placed));
  update(about, html("span", { class: "quiet hint" }, "Choose a sample for its whole name and label."));
  foot.hidden = false;
}

/** How many tiles a row holds changes with the window. */
const placed = (element) => ({
  element,
  get x() {
    return element.offsetLeft;
  },
  get y() {
    return element.offsetTop;
  },
});

function figure(tile) {
  const { index, source, name, label, note, parts } = tile;
  const line = (kind, text) => html("div", { class: kind, title: text }, html("bdi", {}, text));
  const caption = [
    label !== null && !parts.bad && line("label", label),
    line("name quiet", name ?? `#${index}`),
    note !== undefined && line("thinned quiet", note),
  ];
  const content = parts.png ? picture(tile) : card(tile);
  const element = html("figure", { class: "tile" }, content, html("figcaption", {}, caption));
  const describe = () =>
    update(
      about,
      label !== null && html("strong", {}, label),
      name !== null && code(name),
      quiet(`sample ${whole(index)}${source === undefined ? "" : `, of source ${source}`}`),
    );
  const chosen = () => grid.querySelector(".chosen");
  element.addEventListener("pointerenter", () => chosen() || describe());
  element.addEventListener("focus", () => {
    chosen()?.classList.remove("chosen");
    element.classList.add("chosen");
    describe();
    uncover(element, foot);
  });
  return element;
}

function picture({ width, height, parts }) {
  const image = html("img", { src: `data:image/png;base64,${parts.png}`, width, height, alt: "" });
  const tags = parts.tags.map(({ name, colour, x, y }) => {
    const tag = html("div", { class: "tag" }, html("span", {}, name));
    const properties = { "--x": `${(100 * x) / width}%`, "--y": `${(100 * y) / height}%`, "--colour": colour };
    for (const [property, value] of Object.entries(properties)) tag.style.setProperty(property, value);
    return tag;
  });
  return html("div", { class: "picture" }, image, tags);
}

const card = ({ parts }) => html("div", { class: parts.bad ? "words bad" : "words" }, parts.lines.join("\n"));

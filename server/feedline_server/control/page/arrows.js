// Makes a group of items one stop for Tab, inside which the arrow keys move.

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** `items` are `{ element, x, y }`. Up and down go to the next row; left and right go on into it at a row's end. */
export function moveWithArrows(group, items) {
  const inOrder = items.toSorted((a, b) => a.y - b.y || a.x - b.x);
  const placeOf = (element) => inOrder.findIndex((item) => item.element === element);
  let stop = inOrder[0]?.element;
  for (const { element } of inOrder) {
    element.setAttribute("tabindex", element === stop ? 0 : -1);
    // On each item, because a listener for focus on an SVG element makes that a stop of its own in Chromium.
    element.addEventListener("focus", () => {
      stop.setAttribute("tabindex", -1);
      (stop = element).setAttribute("tabindex", 0);
    });
  }
  group.addEventListener("keydown", (event) => {
    const place = placeOf(event.target);
    if (!(event.key in DIRECTIONS) || place < 0 || event.altKey || event.metaKey) return;
    event.preventDefault();
    const [across, down] = DIRECTIONS[event.key];
    const { x, y } = inOrder[place];
    const beyond = inOrder.filter((item) => (item.y - y) * down > 0);
    const nearest = beyond.sort((a, b) => (a.y - b.y) * down || Math.abs(a.x - x) - Math.abs(b.x - x))[0];
    (across ? inOrder[place + across] : nearest)?.element.focus();
  });
}

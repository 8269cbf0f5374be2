// A panel's foot holds the details of what is chosen. It stays in the window, and so may lie over the panel.

const MARGIN = 8;

/** Scrolls the page if `foot` hides `element`, once the browser or the panel has done its own scrolling. */
export function uncover(element, foot) {
  requestAnimationFrame(() => {
    const [item, cover] = [element, foot].map((each) => each.getBoundingClientRect());
    const panelEnd = foot.previousElementSibling.getBoundingClientRect().bottom;
    // In a panel that has only just come into view, the foot has not reached its place yet.
    const footTop = Math.min(cover.top, document.documentElement.clientHeight - cover.height);
    const hidden = Math.min(item.bottom + MARGIN, panelEnd) - footTop;
    if (hidden >= 1) scrollBy(0, hidden);
  });
}

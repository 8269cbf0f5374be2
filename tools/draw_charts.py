"""Draws the charts of docs/reference/performance.md from its own tables, so that each figure is written down once.

An image `![TITLE](charts/NAME.svg)` shows the column TITLE of the table before it, as a bar for each row.
"""

import html
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "performance.md"
_CHART = re.compile(r"((?:^\|.*\n)+)\n!\[(.+)\]\((charts/.+\.svg)\)$", re.M)
_LABELS, _BARS, _VALUES, _ROW = 310, 340, 70, 26  # in pixels
_OURS, _PEERS = "#2f6fde", "#9aa3ad"
_PEER = re.compile("DALI|PyTorch|Bare|Python loop|Budget")


def charts(page: str) -> dict[str, str]:
    """The text of each chart, by its path from the page."""
    found = {}
    for table, title, path in _CHART.findall(page):
        heads, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        cells = {row[0].replace("`", ""): row[heads.index(title)].strip("*") for row in rows}
        found[path] = _bars(title, {label: cell for label, cell in cells.items() if cell})
    return found


def _bars(title: str, cells: dict[str, str]) -> str:
    values = {label: float(cell.replace(",", "")) for label, cell in cells.items()}
    size = f'width="{_LABELS + _BARS + _VALUES}" height="{_ROW * (len(cells) + 1) + 8}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="{_LABELS}" y="18" font-weight="bold">{html.escape(title)}</text>',
    ]
    for number, (label, value) in enumerate(values.items(), 1):
        top, length = _ROW * number, round(_BARS * value / max(values.values()))
        colour = _PEERS if _PEER.match(label) else _OURS
        lines += [
            f'<text x="{_LABELS - 8}" y="{top + 15}" text-anchor="end">{html.escape(label)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6}" y="{top + 15}">{cells[label]}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    for name, text in charts(PAGE.read_text(encoding="utf-8")).items():
        (PAGE.parent / name).write_text(text, encoding="utf-8")

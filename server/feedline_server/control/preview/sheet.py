"""Lays tiles out in a grid, each with its label and its name below it."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image, ImageDraw

from feedline_server.control.preview.depiction import Depiction
from feedline_server.control.preview.lettering import LINE_HEIGHT, fitted, font, wrapped
from feedline_server.control.preview.painting import CARD, Range, Tag, paint, shared_ranges, tags_of
from feedline_server.control.preview.panels import FRAME_SIDE, Panel

_BACKGROUND, _TEXT, _FAINT, _ALARM = (24, 26, 31), (235, 236, 240), (160, 164, 174), (110, 32, 36)
_GAP, _PANEL_GAP, _INSET = 8, 2, 6
_CAPTION_HEIGHT = 2 * LINE_HEIGHT + 2
_NARROWEST_CELL = 160
_CARD_WIDTH = 320
_FAULT_LINES = 8
# Small pictures are enlarged by a whole factor, up to this side.
_ENLARGED_SIDE = 256


@dataclass(frozen=True)
class Tile:
    index: int
    name: str | None
    depiction: Depiction
    fault: str | None = None
    source: int | None = None  # in a mix


class Place(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Picture(NamedTuple):
    """A tile's panels, without any letters."""

    image: Image.Image
    tags: list[Tag]


class Sheet(NamedTuple):
    png: bytes
    width: int
    height: int
    places: list[Place]  # of each tile's picture, without its caption
    pictures: list[Picture | None]  # None for a tile that has only text


def draw_sheet(tiles: Sequence[Tile]) -> Sheet:
    panels = [panel for tile in tiles for panel in tile.depiction.panels]
    ranges = shared_ranges(panels)
    zoom = _zoom(panels)
    sizes = [_size(tile.depiction, zoom) for tile in tiles if tile.depiction.panels]
    width = max(_NARROWEST_CELL, *(width for width, _ in sizes)) if sizes else _CARD_WIDTH
    most_lines = max(_FAULT_LINES if tile.fault else len(tile.depiction.lines) for tile in tiles)
    height = max([height for _, height in sizes] + [most_lines * LINE_HEIGHT + 2 * _INSET] * bool(most_lines))
    across = max((len(row) for tile in tiles for row in _rows(tile.depiction)), default=1)
    columns = math.ceil(math.sqrt(len(tiles) / across))
    step_x, step_y = width + _GAP, height + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * step_x + _GAP, math.ceil(len(tiles) / columns) * step_y + _GAP), _BACKGROUND)
    pen, places = ImageDraw.Draw(sheet), []
    pictures = [_picture(tile.depiction, ranges, zoom) if tile.depiction.panels else None for tile in tiles]
    for number, (tile, plain) in enumerate(zip(tiles, pictures, strict=True)):
        picture = _tagged(plain) if plain else _card(tile, width, height)
        x, bottom = _GAP + number % columns * step_x, _GAP + number // columns * step_y + height
        places.append(Place(x, bottom - picture.height, *picture.size))
        sheet.paste(picture, places[-1][:2])
        note = f"  ({tile.depiction.note})" if tile.depiction.note else ""
        name = fitted((tile.name or f"#{tile.index}") + note, width, keep_end=True)
        label = "" if tile.fault else fitted(tile.depiction.label or "", width)
        pen.text((x, bottom + 2), label, fill=_TEXT, font=font())
        pen.text((x, bottom + 2 + LINE_HEIGHT * bool(label)), name, fill=_FAINT, font=font())
    return Sheet(as_png(sheet), *sheet.size, places, pictures)


def as_png(image: Image.Image) -> bytes:
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue()


def _rows(depiction: Depiction) -> list[list[Panel]]:
    """A strip has a row of its own."""
    runs = itertools.groupby(depiction.panels, lambda panel: panel.output if panel.frame else None)
    return [list(row) for _, row in runs]


def _zoom(panels: Sequence[Panel]) -> int:
    fitting = ((FRAME_SIDE if panel.frame else _ENLARGED_SIDE) // max(panel.size) for panel in panels)
    return max(1, min(fitting, default=1))


def _row_size(row: Sequence[Panel], zoom: int) -> tuple[int, int]:
    widths, heights = zip(*(panel.size for panel in row), strict=True)
    return sum(widths) * zoom + _PANEL_GAP * (len(widths) - 1), max(heights) * zoom


def _size(depiction: Depiction, zoom: int) -> tuple[int, int]:
    widths, heights = zip(*(_row_size(row, zoom) for row in _rows(depiction)), strict=True)
    return max(widths), sum(heights) + _PANEL_GAP * (len(heights) - 1)


def _picture(depiction: Depiction, ranges: Mapping[int, Range], zoom: int) -> Picture:
    image, tags, bottom = Image.new("RGB", _size(depiction, zoom), _BACKGROUND), [], -_PANEL_GAP
    for row in _rows(depiction):
        x, bottom = 0, bottom + _PANEL_GAP + _row_size(row, zoom)[1]
        for panel in row:
            painted = paint(panel, ranges[panel.output], zoom)
            y = bottom - painted.height
            image.paste(painted, (x, y))
            tags += [tag._replace(x=x + tag.x, y=y + tag.y) for tag in tags_of(panel, painted.size)]
            x += painted.width + _PANEL_GAP
    return Picture(image, tags)


def _tagged(picture: Picture) -> Image.Image:
    image = picture.image.copy()
    pen = ImageDraw.Draw(image)
    for tag in picture.tags:
        text = fitted(tag.name, image.width - 4)
        width = round(font().getlength(text)) + 4
        # Above the box if there is room, so that a small object stays in sight.
        x, y = max(0, min(tag.x, image.width - width)), tag.y - LINE_HEIGHT if tag.y >= LINE_HEIGHT else tag.y
        pen.rectangle((x, y, x + width - 1, y + LINE_HEIGHT - 1), fill=tag.colour)
        pen.text((x + 2, y), text, fill="black", font=font())
    return image


def _card(tile: Tile, width: int, height: int) -> Image.Image:
    card, room = Image.new("RGB", (width, height), _ALARM if tile.fault else CARD), width - 2 * _INSET
    if tile.fault:
        lines = wrapped(tile.fault, room, (height - 2 * _INSET) // LINE_HEIGHT)
    else:
        lines = [fitted(line, room) for line in tile.depiction.lines]
    for number, line in enumerate(lines):
        ImageDraw.Draw(card).text((_INSET, _INSET + number * LINE_HEIGHT), line, fill=_TEXT, font=font())
    return card

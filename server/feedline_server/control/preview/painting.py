"""Turns a panel's numbers into pixels."""

import colorsys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from feedline_server.control.preview.boxes import Box
from feedline_server.control.preview.panels import Kind, Panel

Range = tuple[float, float]

CARD = (44, 47, 54)
_WAVE, _AXIS, _FRAME_TAG = (120, 200, 255), (90, 94, 104), (235, 236, 240)
# From quiet to loud, ever lighter.
_HEAT = np.array([(0, 0, 8), (70, 16, 110), (180, 50, 100), (248, 135, 40), (252, 250, 180)])
_MASK_OPACITY = 0.4
# Noise or a blend after the normalisation may take a restored image a little beyond 0 to 255.
_OVERSHOOT = 96
_GOLDEN_TURN = 0.618034


class Tag(NamedTuple):
    """A box's name and its top left corner in the picture, or a frame's and its bottom left corner."""

    name: str
    colour: tuple[int, ...]
    x: int
    y: int


def shared_ranges(panels: Iterable[Panel]) -> dict[int, Range]:
    """For each output, the values at the two ends of its scale. All tiles share them, so that a dark one looks dark."""
    ranges: dict[int, Range] = {}
    for panel in panels:
        low, high = ranges.get(panel.output, (np.inf, -np.inf))
        ranges[panel.output] = min(low, float(panel.values.min())), max(high, float(panel.values.max()))
    return ranges


def colour_of(label: int | None) -> tuple[int, ...]:
    """Neighbouring labels get hues that are far apart."""
    hue = 0.15 if label is None else label % 1000 * _GOLDEN_TURN % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.75, 1))


def paint(panel: Panel, span: Range, zoom: int) -> Image.Image:
    if panel.kind is Kind.WAVE:
        return Image.fromarray(_wave(panel, span))
    low, high = span
    if panel.kind is Kind.BYTES or (panel.kind is Kind.RESTORED and low > -_OVERSHOOT and 2 < high < 255 + _OVERSHOOT):
        low, high = 0, 255
    shares = ((panel.values.astype(np.float64) - low) / (high - low or 1)).clip(0, 1)
    if panel.kind is Kind.SPECTRUM:
        pixels = np.dstack([np.interp(shares[..., 0], np.linspace(0, 1, len(_HEAT)), stops) for stops in _HEAT.T])
    else:
        pixels = np.broadcast_to(shares * 255, (*shares.shape[:2], 3))
    pixels = _enlarged(pixels, zoom)
    if panel.mask is not None:
        pixels = _tinted(pixels, _enlarged(panel.mask, zoom))
    image = Image.fromarray(pixels.round().astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for box in panel.boxes:
        left, top, right, bottom = _corners(box, image.size)
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour_of(box.label), width=2)
    return image


def tags_of(panel: Panel, size: tuple[int, int]) -> list[Tag]:
    """Of a frame, and of the boxes that have a name and are in sight."""
    tags = [Tag(panel.frame, _FRAME_TAG, 0, size[1])] if panel.frame else []
    for box in panel.boxes:
        left, top, right, bottom = _corners(box, size)
        if box.name and left < size[0] and top < size[1] and min(right, bottom) > 0:
            tags.append(Tag(box.name, colour_of(box.label), max(left, 0), max(top, 0)))
    return tags


def _corners(box: Box, size: tuple[int, int]) -> list[int]:
    return (np.clip(box.corners, -1, 2) * np.tile(size, 2)).round().astype(int).tolist()


def _enlarged(array: np.ndarray, zoom: int) -> np.ndarray:
    return array.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _tinted(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Each region gets its label's colour, and a solid outline."""
    values, places = np.unique(mask % 1000, return_inverse=True)
    colours = np.array([colour_of(value) for value in values.tolist()])[places.reshape(mask.shape)]
    around = np.pad(mask, 1, mode="edge")
    inner = np.all(
        [mask == side for side in (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])], 0
    )
    opacity = np.where(mask == 0, 0, np.where(inner, _MASK_OPACITY, 1))[..., None]
    return pixels + (colours - pixels) * opacity


def _wave(panel: Panel, span: Range) -> np.ndarray:
    width, height = panel.size
    high = max(span[1], -span[0]) or 1
    low = -high if span[0] < 0 or span[1] == 0 else 0
    bottoms, tops = ((high - panel.values.astype(np.float64)) / (high - low) * (height - 1)).round()
    rows, pixels = np.arange(height)[:, None], np.full((height, width, 3), CARD, np.uint8)
    pixels[round(high / (high - low) * (height - 1))] = _AXIS
    pixels[(tops <= rows) & (rows <= bottoms)] = _WAVE
    return pixels

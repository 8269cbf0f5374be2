"""A channel at a time: first a table for each tile, and then each pixel's blend of four tables."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8, uint32, uint64

from feedline_server.native.primitives import inner, native, pointer
from feedline_server.ops.colour.clahe.lab import to_lab, to_rgb
from feedline_server.ops.colour.equalize import LEVELS
from feedline_server.ops.common.borders import REFLECT_101, fold

# Neighbours take turns among this many histograms, so that equal ones do not wait for each other.
_TURNS = 4


@inner
def _count(counts: np.ndarray, source: int, piece: Any, left: int, top: int) -> None:
    width, channels, across = piece.width, piece.channels, piece.tile[0]
    whole = max(min(across, width - left), 0) // _TURNS * _TURNS
    counts.fill(0)
    for y in range(top, top + piece.tile[1]):
        row = pointer(source + fold(REFLECT_101, y, piece.height) * width * channels, uint8)
        for x in range(left, left + whole, _TURNS):
            for turn in range(_TURNS):
                counts[turn, row[(x + turn) * channels]] += 1
        for x in range(left + whole, left + across):
            counts[0, row[fold(REFLECT_101, x, width) * channels]] += 1


@inner
def _fill_table(table: np.ndarray, counts: np.ndarray, limit: int, area: int) -> None:
    excess = area
    for level in range(LEVELS):
        count = 0
        for turn in range(_TURNS):
            count += counts[turn, level]
        counts[0, level] = min(count, limit)
        excess -= counts[0, level]
    # What does not divide goes to levels that lie evenly apart.
    for extra in range(excess % LEVELS):
        counts[0, extra * (LEVELS // (excess % LEVELS))] += 1
    total, scale = 0, float32(255) / float32(area)
    for level in range(LEVELS):
        total += counts[0, level] + excess // LEVELS
        table[level] = int32(np.rint(float32(total) * scale))


@inner
def _between(place: int, tile: int) -> tuple[int, Any]:
    """The first tile whose centre lies after a place, and its weight."""
    position = float32(place) * (float32(1) / float32(tile)) - float32(0.5)
    return int(np.floor(position)) + 1, position - np.floor(position)


@inner
def _gather_corners(corners: np.ndarray, tables: np.ndarray, band: int) -> None:
    """A word for each level of each gap between tiles, with a byte of each of the four, so that one load gets all."""
    down, across, _ = tables.shape
    upper, lower = tables[max(band - 1, 0)], tables[min(band, down - 1)]
    for gap in range(across + 1):
        left, right = max(gap - 1, 0), min(gap, across - 1)
        for level in range(LEVELS):
            top, bottom = upper[left, level] | upper[right, level] << 8, lower[left, level] | lower[right, level] << 8
            corners[gap * LEVELS + level] = top | bottom << 16


@inner
def _blend(target: int, source: int, piece: Any, tables: np.ndarray) -> None:
    width, channels, one = piece.width, piece.channels, float32(1)
    gaps, weights, words = np.empty(width, np.uint32), np.empty(width, np.float32), np.empty(width, np.uint32)
    corners, gathered = np.empty((tables.shape[1] + 1) * LEVELS, np.uint32), -1
    for x in range(width):
        gap, weights[x] = _between(x, piece.tile[0])
        gaps[x] = gap * LEVELS
    for y in range(piece.height):
        band, down = _between(y, piece.tile[1])
        if band != gathered:
            _gather_corners(corners, tables, gathered := band)
        values, results = pointer(source + y * width * channels, uint8), pointer(target + y * width * channels, uint8)
        for x in range(width):
            words[uint64(x)] = corners[uint32(gaps[uint64(x)] + values[x * channels])]
        for i in range(uint64(width)):
            word, across = int32(words[i]), weights[i]
            top = float32(uint8(word)) * (one - across) + float32(uint8(word >> 8)) * across
            bottom = float32(uint8(word >> 16)) * (one - across) + float32(uint8(word >> 24)) * across
            words[i] = int32(np.rint(top * (one - down) + bottom * down))
        for x in range(width):
            results[x * channels] = words[uint64(x)]


@native
def equalize_tiles(pieces: np.ndarray, lab: np.ndarray) -> None:
    counts = np.empty((_TURNS, LEVELS), np.int32)
    for piece in pieces:
        pixels, by_lightness = piece.height * piece.width, piece.equalized < piece.channels
        tables = np.empty((piece.tiles[1], piece.tiles[0], LEVELS), np.uint8)
        for start in range(0, piece.planes * pixels * piece.channels, pixels * piece.channels):
            target, source = piece.target + start, piece.source + start
            if by_lightness:
                to_lab(target, source, pixels, lab[0])
                source = target
            for channel in range(piece.equalized):
                for y in range(piece.tiles[1]):
                    for x in range(piece.tiles[0]):
                        _count(counts, source + channel, piece, x * piece.tile[0], y * piece.tile[1])
                        _fill_table(tables[y, x], counts, piece.limit, piece.tile[0] * piece.tile[1])
                _blend(target + channel, source + channel, piece, tables)
            if by_lightness:
                to_rgb(target, pixels, lab[0])

"""Finds the objects of masks: the elements of one label that are joined by their faces.

It works on runs of equal elements along the last axis, so its time and memory follow the objects' surfaces.
"""

from typing import Any, NamedTuple

import numpy as np

from feedline_server.graph.context import Batch
from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import inner, native, pointer

_START, _END, _LABEL, _PARENT = range(4)


class Blobs(NamedTuple):
    """The objects of a batch, in the order of their first elements."""

    rows: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def only(self, chosen: np.ndarray) -> "Blobs":
        return Blobs(*(part[chosen] for part in self))


def find_blobs(batch: Batch, mask: Ragged, wanted: np.ndarray, backgrounds: np.ndarray) -> Blobs:
    """Of the `wanted` samples."""
    rows, ndim = mask.shapes.shape
    element = np.empty(0, np.uint8 if mask.dtype == bool else mask.dtype)
    # Trailing extents of 1, such as a channel, would cut every run short.
    along = ndim - 1 - (mask.shapes[:, ::-1] != 1).argmax(axis=1)
    lengths = mask.shapes[np.arange(rows), along]
    lines = mask.counts // np.maximum(lengths, 1) * wanted
    samples = np.stack([mask.addresses, lines, lengths, backgrounds, along], axis=1)
    nbytes = lines * lengths * mask.dtype.itemsize

    runs = np.empty(rows, np.int64)
    batch.in_parallel(lambda part: _count_runs(element, samples[part], runs[part]), nbytes)
    # At worst each run is an object, which the choice among them copies a few times.
    batch.claim(8 * int(lines.sum()) + int(runs.sum()) * (128 + 48 * ndim))
    table, firsts = np.empty((runs.sum(), 1 + 2 * ndim), np.int64), runs.cumsum() - runs
    found = np.empty(rows, np.int64)
    samples = np.column_stack([samples, runs, firsts])
    batch.in_parallel(lambda part: _find(element, table, samples[part], mask.shapes[part], found[part]), nbytes)
    table = table[np.arange(found.sum()) + np.repeat(firsts - (found.cumsum() - found), found)]
    return Blobs(np.repeat(np.arange(rows), found), table[:, 0], table[:, 1 : 1 + ndim], table[:, 1 + ndim :])


@inner
def _is_even(values: Any, length: int) -> bool:
    differ = False
    for place in range(length):
        differ |= values[place] != values[0]
    return not differ


@native
def _count_runs(element: np.ndarray, samples: np.ndarray, runs: np.ndarray) -> None:
    """No fewer than each sample has outside the background."""
    for row in range(len(samples)):
        address, lines, length, background, _ = samples[row]
        count = 0
        for line in range(lines):
            values = pointer(address + line * length * element.itemsize, element)
            count += values[0] != background
            if not _is_even(values, length):
                for place in range(length - 1):
                    count += values[place] != values[place + 1]
        runs[row] = count


@native
def _find(element: np.ndarray, table: np.ndarray, samples: np.ndarray, shapes: np.ndarray, found: np.ndarray) -> None:
    """Write each object's label, starts and ends to `table`, from its sample's first row there."""
    for row in range(len(samples)):
        address, lines, length, background, along, most_runs, first = samples[row]
        runs, edges = np.empty((most_runs, 4), np.int64), np.empty(lines + 1, np.int64)
        edges[0] = count = 0
        for line in range(lines):
            values = pointer(address + line * length * element.itemsize, element)
            start = length if values[0] == background and _is_even(values, length) else 0
            while start < length:
                label, end = values[start], start + 1
                while end < length and values[end] == label:
                    end += 1
                if label != background and count < len(runs):
                    runs[count, _START], runs[count, _END] = start, end
                    runs[count, _LABEL], runs[count, _PARENT] = label, count
                    count += 1
                start = end
            edges[line + 1] = count
            if count > edges[line]:
                step = 1
                for axis in range(along - 1, -1, -1):
                    if line // step % shapes[row, axis]:
                        _join(runs, edges[line - step], edges[line - step + 1], edges[line], count)
                    step *= shapes[row, axis]
        found[row] = _measure(runs, edges, shapes[row], along, table[first:])


@inner
def _root(runs: np.ndarray, run: int) -> int:
    while runs[run, _PARENT] != run:
        runs[run, _PARENT] = runs[runs[run, _PARENT], _PARENT]
        run = runs[run, _PARENT]
    return run


@inner
def _join(runs: np.ndarray, one: int, one_end: int, other: int, other_end: int) -> None:
    """Join the runs of two neighbouring lines that touch. A run's parent is never a later run."""
    while one < one_end and other < other_end:
        touch = runs[one, _START] < runs[other, _END] and runs[other, _START] < runs[one, _END]
        if touch and runs[one, _LABEL] == runs[other, _LABEL]:
            first, second = _root(runs, one), _root(runs, other)
            runs[max(first, second), _PARENT] = min(first, second)
        if runs[one, _END] < runs[other, _END]:
            one += 1
        else:
            other += 1


@inner
def _measure(runs: np.ndarray, edges: np.ndarray, shape: np.ndarray, along: int, table: np.ndarray) -> int:
    """Returns how many objects there are. Each run's parent gives way to its object's number."""
    ndim, count = len(shape), 0
    for line in range(len(edges) - 1):
        for run in range(edges[line], edges[line + 1]):
            is_first = runs[run, _PARENT] == run
            number = runs[run, _PARENT] = count if is_first else runs[runs[run, _PARENT], _PARENT]
            count += is_first
            table[number, 0] = runs[run, _LABEL]
            rest = line
            for axis in range(ndim - 1, -1, -1):
                start, end = (runs[run, _START], runs[run, _END]) if axis == along else (0, 1)
                if axis < along:
                    rest, start = divmod(rest, shape[axis])
                    end = start + 1
                table[number, 1 + axis] = start if is_first else min(start, table[number, 1 + axis])
                table[number, 1 + ndim + axis] = end if is_first else max(end, table[number, 1 + ndim + axis])
    return count

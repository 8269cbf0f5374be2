"""Gives the flat arrays of a delivered batch their shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline._ownership import Ownership, Span
from feedline._schema import brief
from feedline._stream import Arrival
from feedline.errors import ArgumentError, DataError


def ragged_positions(ragged: Any, names: Sequence[str]) -> set[int]:
    if isinstance(ragged, bool | None):
        return set(range(len(names))) if ragged else set()
    positions: set[int] = set()
    for item in ragged if isinstance(ragged, Iterable) and not isinstance(ragged, str) else [ragged]:
        if item in names:
            positions.update(position for position, name in enumerate(names) if name == item)
        elif isinstance(item, int) and -len(names) <= item < len(names):
            positions.add(item % len(names))
        else:
            raise ArgumentError(f"'ragged' lists {brief(item)}, but the outputs are {list(names)}.")
    return positions


def unpack(arrival: Arrival, ownership: Ownership, names: Sequence[str], ragged: set[int]) -> list[Any]:
    rows, outputs = len(arrival.batch.mask), arrival.batch.outputs
    all_shapes = [np.frombuffer(output.shapes, "<i8").reshape(rows, output.ndim) for output in outputs]
    ends = [np.cumsum(shapes.prod(axis=1)) for shapes in all_shapes]
    spans = [Span(np.dtype(o.dtype), o.offset, int(end[-1])) for o, end in zip(outputs, ends, strict=True)]
    results = []
    for position, flat in enumerate(ownership.take(arrival, spans)):
        shapes = all_shapes[position]
        if position in ragged:
            edges = [0, *ends[position].tolist()]
            results.append([flat[edges[i] : edges[i + 1]].reshape(shape) for i, shape in enumerate(shapes.tolist())])
        elif (odd := (shapes != shapes[0]).any(axis=1)).any():
            raise DataError(
                f"the samples of output {position} ('{names[position]}') differ in shape: {shapes[0].tolist()} and "
                f"{shapes[odd.argmax()].tolist()}. Resize or crop them alike, or pass ragged=[{position}] to the "
                "loader to get a list."
            )
        else:
            results.append(flat.reshape((rows, *shapes[0].tolist())))
    return results

"""Works out from a delivered batch's descriptor where its outputs lie and which shapes they have."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._arrays.span import Span
from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError
from feedline.v1 import worker_pb2 as wire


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


def outputs_of_varying_shape(description: Mapping[str, Any]) -> list[int]:
    return [position for position, output in enumerate(description["outputs"]) if None in output["shape"]]


def spans_of(batch: wire.Batch, names: Sequence[str], ragged: Collection[int], on_host: Collection[int]) -> list[Span]:
    spans = []
    for position, (name, output) in enumerate(zip(names, batch.outputs, strict=True)):
        shapes = np.frombuffer(output.shapes, "<i8").reshape(len(batch.mask), output.ndim)
        span = Span(name, np.dtype(output.dtype), output.offset, shapes, position in ragged, position in on_host)
        if not span.ragged:
            require_dense(position, name, shapes)
        spans.append(span)
    return spans


def require_dense(position: int, name: str, shapes: np.ndarray) -> None:
    if (odd := (shapes != shapes[0]).any(axis=1)).any():
        raise DataError(
            f"the samples of output {position} ('{name}') differ in shape: {shapes[0].tolist()} and "
            f"{shapes[odd.argmax()].tolist()}. Resize or crop them alike, or pass ragged=[{position}] to a "
            "loader or a runner to get a list."
        )

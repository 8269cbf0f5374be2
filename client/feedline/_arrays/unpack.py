"""Works out from a delivered batch's descriptor where its outputs lie and which shapes they have."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._arrays.span import Span
from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError
from feedline.v1 import worker_pb2 as wire


def output_positions(chosen: Any, names: Sequence[str], argument: str) -> set[int]:
    if isinstance(chosen, bool | None):
        return set(range(len(names))) if chosen else set()
    positions: set[int] = set()
    for item in chosen if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]:
        if item in names:
            positions.update(position for position, name in enumerate(names) if name == item)
        elif isinstance(item, int) and -len(names) <= item < len(names):
            positions.add(item % len(names))
        else:
            raise ArgumentError(f"'{argument}' lists {brief(item)}, but the outputs are {list(names)}.")
    return positions


def outputs_of_varying_shape(description: Mapping[str, Any]) -> list[int]:
    return [position for position, output in enumerate(description["outputs"]) if None in output["shape"]]


def spans_of(
    batch: wire.Batch,
    names: Sequence[str],
    ragged: Collection[int],
    on_host: Collection[int],
    strings: Collection[int] = (),
) -> list[Span]:
    spans = []
    for position, (name, output) in enumerate(zip(names, batch.outputs, strict=True)):
        shapes = np.frombuffer(output.shapes, "<i8").reshape(len(batch.mask), output.ndim)
        is_text = position in strings
        forms = is_text or position in ragged, is_text or position in on_host, is_text
        span = Span(name, np.dtype(output.dtype), output.offset, shapes, *forms)
        if not span.ragged:
            require_dense(position, span)
        spans.append(span)
    return spans


def require_dense(position: int, span: Span) -> None:
    name, shapes = span.name, span.shapes
    # As bytes, since the trainer's GPU may be idle meanwhile, and NumPy's loops have long left the processor's caches.
    if shapes.tobytes() != shapes[0].tobytes() * len(shapes):
        odd = (shapes != shapes[0]).any(axis=1)
        text = f" For text, pass strings=[{position}]." * (span.dtype == np.uint8 and shapes.shape[1] == 1)
        raise DataError(
            f"the samples of output {position} ('{name}') differ in shape: {shapes[0].tolist()} and "
            f"{shapes[odd.argmax()].tolist()}. Resize or crop them alike, or pass ragged=[{position}] to a "
            f"loader or a runner to get a list.{text}"
        )

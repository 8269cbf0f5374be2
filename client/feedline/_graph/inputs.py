"""The rules for the samples that a call sends. A runner checks them, to name the row, and a worker does so again."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._core.schema import refuse_unknown
from feedline._core.settings import MAX_BATCH_SIZE
from feedline._graph.external_source import SampleType, as_samples, check_sample_type, dtypes_and_shapes
from feedline.errors import ArgumentError, DataError, LimitError
from feedline.v1 import worker_pb2 as wire


def pack_inputs(
    given: Mapping[str, Any], declared: Sequence[Mapping[str, Any]], layouts: Mapping[str, str]
) -> tuple[list[wire.Input], list[np.ndarray]]:
    """The headers, and the bytes of each input's extents and then its samples. `declared` is a description's list."""
    require_names(given, [each["name"] for each in declared])
    packed = [_pack(given[each["name"]], each, layouts.get(each["name"])) for each in declared]
    headers = [header for header, _ in packed]
    common_rows(headers)
    return headers, [piece for _, pieces in packed for piece in pieces]


def require_names(given: Collection[str], wanted: Sequence[str]) -> None:
    refuse_unknown("input", given, wanted)
    if missing := [name for name in wanted if name not in given]:
        raise ArgumentError(f"the input '{missing[0]}' is missing. Every call must give all of {list(wanted)}.")


def common_rows(inputs: Sequence[wire.Input]) -> int:
    first = inputs[0]
    for other in inputs:
        if not other.rows:
            raise DataError(f"input '{other.name}': got a batch with no samples.")
        if other.rows != first.rows:
            raise DataError(
                f"input '{other.name}' has {other.rows:,} samples and '{first.name}' has {first.rows:,}. "
                "Give each input one sample for each row."
            )
    if first.rows > MAX_BATCH_SIZE:
        raise LimitError(f"a call has {first.rows:,} rows, and the limit is {MAX_BATCH_SIZE:,}. Make several calls.")
    return first.rows


def refuse_inputs(description: Mapping[str, Any]) -> None:
    """For whatever would read a pipeline without sending it anything."""
    if inputs := description.get("inputs"):
        raise ArgumentError(
            f"pipeline '{description['name']}' takes the inputs {[each['name'] for each in inputs]} from its caller, "
            f"and a loader sends none. Use client.runner('{description['name']}'), or give the pipeline a reader."
        )


def _pack(batch: Any, declared: Mapping[str, Any], layout: str | None) -> tuple[wire.Input, list[np.ndarray]]:
    label = f"input '{declared['name']}'"
    if isinstance(batch, str | bytes | bytearray | memoryview):  # one sample, which nobody means as a batch
        batch = [batch]
    if isinstance(batch, list | tuple) and all(isinstance(sample, str) for sample in batch):
        batch = [text.encode(errors="surrogatepass") for text in batch]  # the worker names one that is no UTF-8
    samples = as_samples(batch, label, no_copy=isinstance(batch, np.ndarray))
    found, dtype = dtypes_and_shapes(samples), declared["dtype"] and np.dtype(declared["dtype"])
    try:
        sample_type = check_sample_type(found, layout, SampleType(dtype, declared["ndim"], declared["layout"] or ""))
    except DataError as error:
        raise DataError(f"{label}: {error}") from None
    shapes = np.array([shape for _, shape in found], "<i8")
    if isinstance(samples, np.ndarray):
        samples, shapes = [samples], np.tile(shapes, (len(samples), 1))
    pieces = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (shapes, *samples)]
    header = wire.Input(
        name=declared["name"],
        dtype=found[0][0].name,
        ndim=sample_type.ndim,
        layout=sample_type.layout,
        rows=len(shapes),
        size=sum(map(len, pieces[1:])),
    )
    return header, pieces

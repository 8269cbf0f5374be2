"""The types of a mix's outputs, in which its sources must agree."""

import itertools
from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.ragged import Spec
from feedline_server.ops.readers.mix.sources import MixSource


def common_specs(sources: Sequence[MixSource], given: Sequence[Spec], dtypes: Sequence[str] | None) -> list[Spec]:
    """From the outputs of one source after another. An extent is known only if all sources know it."""
    width = len(sources[0].outputs)
    columns = [given[output::width] for output in range(width)]
    results = []
    for output, specs in enumerate(columns):
        dtype = np.dtype(dtypes[output]) if dtypes else specs[0].dtype
        firsts = {spec: specs.index(spec) for spec in dict.fromkeys(specs)}
        told = {spec: f"output {output} of {sources[n]}, is {_described(spec)}" for spec, n in firsts.items()}
        for spec in firsts:
            if dtypes and not _holds(dtype, spec.dtype):
                raise ArgumentError(f"{told[spec]}, which {dtype} cannot hold. Give a wider type in 'output_dtypes'.")
            if not dtypes and spec.dtype != dtype:
                raise ArgumentError(f"{told[spec]}, and source 0 gives {_described(specs[0])}. {_on_types(columns)}")
        for earlier, spec in itertools.combinations(firsts, 2):
            if not _shapes_fit(earlier, spec):
                raise ArgumentError(
                    f"{told[spec]}, and source {firsts[earlier]} gives {_described(earlier)}. Have their readers give "
                    "one shape: a label of shape [1] is FixedLenFeature([1], ...) in TFRecord, and [label] in Python."
                )
        axes = zip(*(spec.shape for spec in firsts), strict=True)
        shape = tuple(None if None in extents else extents[0] for extents in axes)
        results.append(Spec(dtype, shape, max(spec.layout for spec in firsts)))
    return results


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """NumPy calls int64 to float64 safe, though it rounds."""
    rounds = wide.kind == "f" and narrow.kind in "iu" and narrow.itemsize >= wide.itemsize
    return np.can_cast(narrow, wide) and not rounds


def _on_types(columns: Sequence[Sequence[Spec]]) -> str:
    advice = "Put each source's outputs in the same order, and have the readers give one type"
    widest = [np.result_type(*(spec.dtype for spec in specs)) for specs in columns]
    if all(wide.kind == spec.dtype.kind for wide, specs in zip(widest, columns, strict=True) for spec in specs):
        return f"{advice}, or give output_dtypes={[wide.name for wide in widest]}."
    return f"{advice}, or give 'output_dtypes'."


def _shapes_fit(one: Spec, other: Spec) -> bool:
    if one.ndim != other.ndim or (one.layout and other.layout and one.layout != other.layout):
        return False
    return all(None in pair or pair[0] == pair[1] for pair in zip(one.shape, other.shape, strict=True))


def _described(spec: Spec) -> str:
    shape = ", ".join("?" if extent is None else str(extent) for extent in spec.shape)
    return f"{spec.dtype} of shape [{shape}]" + f" ({spec.layout})" * bool(spec.layout)

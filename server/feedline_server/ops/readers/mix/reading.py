"""Computes a mix: each source reads its own rows, which are then put back in the batch's order."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from feedline._core.schema import Ref
from feedline_server.graph.context import Batch, SampleError
from feedline_server.graph.declaration import HostOperator, Operator, as_tuple
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.fetch.cache import copy_each
from feedline_server.ops.readers.mix.reader import MixReader

# Some rows of a batch, and their samples.
_Piece = tuple[np.ndarray, Ragged]


def with_mix_as_one(operators: Sequence[Operator]) -> list[Operator]:
    """With one operator in place of a mix and its sources, which would otherwise each read a whole batch."""
    if not (mix := next((op for op in operators if isinstance(op, MixReader)), None)):
        return list(operators)
    return [_ReadMix(mix) if op is mix else op for op in operators if op is mix or not isinstance(op, Reader)]


class _ReadMix(HostOperator):
    def __init__(self, mix: MixReader) -> None:
        self._mix = mix
        refs = {value: Ref(value) for part in mix.parts for reader in part.readers for value in reader.node.reads}
        self.node = replace(mix.node, inputs=[], args=refs)

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        mix, ids = self._mix, np.empty((len(batch), 1), np.int32)
        pieces: list[list[_Piece]] = [[] for _ in mix.specs]
        for part, rows, indices in mix.by_source(mix.indices(batch.task)):
            ids[rows] = part.number
            results = {reader: _read(reader, batch, rows, indices) for reader in part.readers}
            for output, (reader, place) in enumerate(part.outputs):
                value, dtype = results[reader][place], mix.specs[output].dtype
                if value.dtype != dtype:
                    batch.claim(value.size * dtype.itemsize)
                data = mix.classes[output].renumbered(part.number, value.data.astype(dtype, copy=False))
                pieces[output].append((rows, replace(value, dtype=dtype, layout=mix.specs[output].layout, data=data)))
        values = (_merged(batch, spec, own) for spec, own in zip(mix.specs, pieces, strict=True))
        return *values, *[Ragged.from_dense(ids)] * mix.source_ids


def _read(reader: Reader, batch: Batch, rows: np.ndarray, indices: np.ndarray) -> tuple[Ragged, ...]:
    task = batch.task.part(rows)
    if task.in_listing_order:
        task = replace(task, positions=indices)
    task.entries[reader] = indices
    values: dict[str, Extents] = {name: _taken(batch, batch.values[name], rows) for name in reader.node.reads}

    def read(work: Callable[[slice], float]) -> None:
        """On as many threads as the whole batch would have, since the sources take turns at waiting for storage."""

        def part_of(run: slice) -> float:
            start, stop = (end * len(rows) // len(batch) for end in (run.start, run.stop))
            return work(slice(start, stop)) if start < stop else 0.0

        batch.read(part_of)

    try:
        with blaming(reader.node.label):
            return as_tuple(reader.compute(replace(batch, task=task, read=read, values=values)))
    except SampleError as error:
        error.row = int(rows[error.row])
        raise


def _taken(batch: Batch, value: Extents, rows: np.ndarray) -> Ragged:
    """Some rows of a per-sample argument."""
    assert isinstance(value, Ragged)
    result = batch.room_for(Extents.of(Spec(value.dtype, (), value.layout), value.shapes[rows]))
    copy_each(result.addresses, value.addresses[rows], result.counts * value.dtype.itemsize)
    return result


def _merged(batch: Batch, spec: Spec, pieces: Sequence[_Piece]) -> Ragged:
    if len(pieces) == 1:
        return pieces[0][1]
    shapes, addresses = np.empty((len(batch), spec.ndim), np.int64), np.empty(len(batch), np.int64)
    for rows, value in pieces:
        shapes[rows], addresses[rows] = value.shapes, value.addresses
    result = batch.room_for(Extents.of(spec, shapes))
    targets, sizes = result.addresses, result.counts * spec.dtype.itemsize
    batch.in_parallel(lambda run: copy_each(targets[run], addresses[run], sizes[run]), sizes)
    return result

"""Computes a mix: each source reads its own rows, which are then put back in the batch's order."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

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
# For each reader, its rows of a batch and their indices in its listing; and then its outputs.
_Wanted = dict[Reader, tuple[np.ndarray, np.ndarray]]
_Results = dict[Reader, tuple[Ragged, ...]]
_Work = Callable[[slice], float]


def with_mix_as_one(operators: Sequence[Operator]) -> list[Operator]:
    """With one operator in place of a mix and its sources, which would otherwise each read a whole batch."""
    if not (mix := next((op for op in operators if isinstance(op, MixReader)), None)):
        return list(operators)
    sources = {reader for part in mix.parts for reader in part.readers}
    return [_ReadMix(mix) if op is mix else op for op in operators if op not in sources]


class _ReadMix(HostOperator):
    def __init__(self, mix: MixReader) -> None:
        self._mix = mix
        refs = {value: Ref(value) for part in mix.parts for reader in part.readers for value in reader.node.reads}
        self.node = replace(mix.node, inputs=[], args=refs)

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        mix, ids = self._mix, np.empty((len(batch), 1), np.int32)
        pieces: list[list[_Piece]] = [[] for _ in mix.specs]
        parts = list(mix.by_source(mix.indices(batch.task)))
        wanted = {reader: (rows, indices) for part, rows, indices in parts for reader in part.readers}
        results = _read_side_by_side(batch, {reader: own for reader, own in wanted.items() if reader in mix.remote})
        results |= _read_in_turn(batch, {reader: own for reader, own in wanted.items() if reader not in mix.remote})
        for part, rows, _ in parts:
            ids[rows] = part.number
            for output, (reader, place) in enumerate(part.outputs):
                value, dtype = results[reader][place], mix.specs[output].dtype
                if value.dtype != dtype:
                    batch.claim(value.size * dtype.itemsize)
                data = mix.classes[output].renumbered(part.number, value.data.astype(dtype, copy=False))
                pieces[output].append((rows, replace(value, dtype=dtype, layout=mix.specs[output].layout, data=data)))
        values = (_merged(batch, spec, own) for spec, own in zip(mix.specs, pieces, strict=True))
        return *values, *[Ragged.from_dense(ids)] * mix.source_ids


def _read_in_turn(batch: Batch, wanted: _Wanted) -> _Results:
    """Each on as many threads as the whole batch would have, since a thread waits for one local file at a time."""

    def read(count: int, work: _Work) -> None:
        batch.read(lambda run: work(own) if (own := _scaled(run, len(batch), count)).start < own.stop else 0.0)

    return {
        reader: _read(reader, replace(batch, read=partial(read, len(rows))), rows, indices)
        for reader, (rows, indices) in wanted.items()
    }


def _read_side_by_side(batch: Batch, wanted: _Wanted) -> _Results:
    """The threads share out the readers. One thread has all of a reader's requests to a store in flight at once."""
    results: _Results = {}
    lock = threading.Lock()  # a batch's memory is counted by one thread at a time

    def read_some(run: slice) -> float:
        waits: list[float] = []

        def read(count: int, work: _Work) -> None:
            lock.release()
            try:
                waits.append(work(slice(0, count)))
            finally:
                lock.acquire()

        for reader, (rows, indices) in list(wanted.items())[_scaled(run, len(batch), len(wanted))]:
            with lock:
                results[reader] = _read(reader, replace(batch, read=partial(read, len(rows))), rows, indices)
        return sum(waits)

    if wanted:
        batch.read(read_some)
    return results


def _scaled(run: slice, total: int, count: int) -> slice:
    """The same part of `count` things as `run` is of `total`."""
    return slice(run.start * count // total, run.stop * count // total)


def _read(reader: Reader, batch: Batch, rows: np.ndarray, indices: np.ndarray) -> tuple[Ragged, ...]:
    """`batch` is the whole one, but its `read` is of these rows."""
    task = batch.task.part(rows)
    if task.in_listing_order:
        task = replace(task, positions=indices)
    task.entries[reader] = indices
    values: dict[str, Extents] = {name: _taken(batch, batch.values[name], rows) for name in reader.node.reads}
    try:
        with blaming(reader.node.label):
            return as_tuple(reader.compute(replace(batch, task=task, values=values)))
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

"""Copies samples on their way to and from a Python function."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from feedline._arrays.recycling import Recycler
from feedline_server.graph.context import Batch
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.user_code.calls import Inputs, separate_copies

# A thread's share takes several times as long as waking it.
_RUN_BYTES = 1 << 22
# The allocator keeps the memory of smaller samples, and Python's work on each outweighs its copy.
_LEAST_SAMPLE_BYTES = 1 << 15
# What frameworks ask of an array that they take through DLPack.
_ALIGNMENT = 64


def samples_of(batch: Ragged) -> list[np.ndarray]:
    """Views. NumPy makes those of one dense array several times as fast."""
    shapes = batch.shapes
    if shapes.size and not batch.repeated and (shapes == shapes[0]).all():
        return list(batch.data.reshape(len(batch), *shapes[0].tolist()))
    return [batch[row] for row in range(len(batch))]


def packed(batch: Batch, spec: Spec, samples: Sequence[np.ndarray]) -> Ragged:
    shapes = np.array([sample.shape for sample in samples], np.int64).reshape(len(samples), spec.ndim)
    result = batch.room_for(Extents.of(spec, shapes))
    # One thread copies at the memory's rate, and two took longer.
    np.concatenate([sample.reshape(-1) for sample in samples], out=result.data)
    return result


class InputCopies:
    """Copies of a batch in one block that is used again, since fresh pages cost more than the copying.

    A function that keeps a sample keeps the block. Until it lets go, each copy has memory of its own.
    """

    def __init__(self) -> None:
        self._recycler = Recycler(1)
        self._lent: weakref.ref[np.ndarray] | None = None

    def of(self, batch: Batch, inputs: Inputs) -> Inputs:
        sources = [sample for samples in inputs for sample in samples]
        sizes = [sample.nbytes + -sample.nbytes % _ALIGNMENT for sample in sources]
        starts = [0, *itertools.accumulate(sizes)]
        if starts[-1] < max(_RUN_BYTES, _LEAST_SAMPLE_BYTES * len(sources)) or (
            self._lent and self._lent() is not None
        ):
            return separate_copies(inputs)
        block = self._recycler.allocate(starts[-1])
        self._lent = weakref.ref(block)
        copies = [np.ndarray(one.shape, one.dtype, block, start) for one, start in zip(sources, starts, strict=False)]

        def copy(rows: slice) -> None:
            for target, source in zip(copies[rows], sources[rows], strict=True):
                target[...] = source

        batch.in_parallel(copy, np.array(sizes), _RUN_BYTES)
        each = iter(copies)
        return [list(itertools.islice(each, len(samples))) for samples in inputs]

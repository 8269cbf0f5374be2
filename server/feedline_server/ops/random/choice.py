"""random.choice"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Needs, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.random.distributions import ShapedDraws

# Leaves room for chances that were written with a few digits.
_SUM_TOLERANCE = 1e-3


@operator("random.choice")
class Choice(ShapedDraws):
    """Draw items of a list, with replacement. An item may be a row, or any tensor. The result has the list's type."""

    a = Input("The list, or an integer N that stands for 0 to N - 1.", host_needs=Needs.DATA)

    p: PerSample = Arg(
        "float",
        "Each item's chance; they add up to 1. By default all are alike.",
        many=True,
        per_sample=True,
        minimum=0,
        maximum=1,
    )

    bytes_a_draw = 64

    def infer(self, *inputs: Spec) -> Spec:
        items = inputs[0]
        if items.ndim == 0 and items.dtype.kind not in "iu":
            raise ArgumentError(f"the input must be a list or one integer, not a scalar of {items.dtype}.")
        if items.value is not None:
            lengths = _lengths(Ragged.from_dense(items.value[None]))
            if self.p.constant is not None:
                _running_totals(Ragged.from_dense(self.p.values(None)), lengths)
        return Spec(items.dtype, self.described(items.dtype, inputs[1:]).shape + items.shape[1:])

    def compute(self, batch: Batch, *inputs: Ragged) -> Ragged:
        items, lengths = inputs[0], _lengths(inputs[0])
        out = self.room(batch, items.dtype, inputs[1:])
        rows = np.repeat(np.arange(len(batch)), out.counts)
        fractions = rng.uniform(self.sample_keys(batch), out.counts)
        if self.p.given:
            longest = batch.values[self.p.ref].counts.max() if self.p.ref else len(self.p.constant)
            batch.claim(24 * len(batch) * int(longest))
            picks = _by_chance(_running_totals(self.p.ragged(batch), lengths), rows, fractions)
        else:
            picks = np.minimum((fractions * lengths[rows]).astype(np.uint64), lengths[rows] - np.uint64(1))
        if not items.shapes.shape[1]:
            out.data[:] = picks
            return out
        return _items_at(batch, items, out.shapes, rows, picks.astype(np.int64))


def _items_at(batch: Batch, items: Ragged, shapes: np.ndarray, rows: np.ndarray, picks: np.ndarray) -> Ragged:
    result = Extents.of(Spec(items.dtype, ()), np.hstack([shapes, items.shapes[:, 1:]]))
    batch.claim(result.size * 32)
    sizes = items.shapes[:, 1:].prod(axis=1)[rows]
    shifts = items.starts[rows] + picks * sizes - (sizes.cumsum() - sizes)
    return result.on_host(items.data[np.repeat(shifts, sizes) + np.arange(result.size)])


def _lengths(items: Ragged) -> np.ndarray:
    lengths = items.shapes[:, 0] if items.shapes.shape[1] else items.data[items.starts]
    refuse_rows(lengths < 1, lambda row: f"there are {lengths[row]} items to choose from. Give at least one.")
    return lengths.astype(np.uint64)


def _running_totals(chances: Ragged, lengths: np.ndarray) -> np.ndarray:
    """Of each sample's chances, in rows of one length."""
    counts = chances.counts
    refuse_rows(counts != lengths, lambda row: f"'p' has {counts[row]} values for {lengths[row]} items.")
    table = np.zeros((len(counts), counts.max()))
    table[np.arange(counts.max()) < counts[:, None]] = chances.data
    totals = table.cumsum(axis=1)
    sums = totals[:, -1]
    refuse_rows(np.abs(sums - 1) > _SUM_TOLERANCE, lambda row: f"'p' must add up to 1, not {sums[row]:g}.")
    return totals


def _by_chance(totals: np.ndarray, rows: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """For each draw, the first item of its row whose running total exceeds it. All are bisected at once."""
    marks = fractions * totals[rows, -1]
    low, high = np.zeros(len(rows), np.int64), np.full(len(rows), totals.shape[1] - 1)
    for _ in range(totals.shape[1].bit_length()):
        middle = (low + high) // 2
        beyond = totals[rows, middle] <= marks
        low, high = np.where(beyond, middle + 1, low), np.where(beyond, high, middle)
    return low

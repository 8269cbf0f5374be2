"""random.coin_flip, random.uniform, random.normal and random.beta"""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.axes import shapes_from
from feedline_server.ops.common.convert import convert
from feedline_server.ops.random.base import RandomOperator


class ShapedDraws(RandomOperator, HostOperator):
    """Draws a tensor for each sample."""

    role = "random"

    shape_like = Input("Gives each sample's shape, in place of `shape`.", optional=True)
    draws = Output("The numbers drawn.")

    shape: PerSample = Arg(
        "int", "The shape of each sample; a scalar by default.", many=True, per_sample=True, minimum=0
    )

    # Drawing passes through a few 64-bit arrays.
    bytes_a_draw: ClassVar[int] = 32

    def check(self) -> None:
        if self.shape.given and len(self.node.inputs) == len(self.declared_inputs):
            raise ArgumentError("'shape' and an input to take the shape from exclude each other. Give one of them.")

    def described(self, dtype: np.dtype, like: Sequence[Spec]) -> Spec:
        return Spec(dtype, like[0].shape) if like else Spec.from_extents(dtype, shapes_from(self.shape, None))

    def room(self, batch: Batch, dtype: np.dtype, like: Sequence[Extents]) -> Ragged:
        if like or self.shape.given:
            extents = Extents.of(Spec(dtype, ()), like[0].shapes if like else shapes_from(self.shape, batch))
        else:
            extents = Extents.dense(dtype, (len(batch),))
        batch.claim(extents.size * self.bytes_a_draw)
        return extents.on_host()


class Distribution(ShapedDraws):
    dtype: np.dtype | None = Arg("dtype", "The type of the result. The default is float32.")

    result_type: np.dtype = np.dtype(np.float32)

    def infer(self, *inputs: Spec) -> Spec:
        self.result_type = self.dtype or self.result_type
        return self.described(self.result_type, inputs)

    def compute(self, batch: Batch, *inputs: Extents) -> Ragged:
        out = self.room(batch, self.result_type, inputs)
        out.data[:] = convert(self.draw(batch, self.sample_keys(batch), out.counts), out.dtype)
        return out

    def draw(self, batch: Batch, sample_keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """`counts` numbers for each sample, one sample's after another's."""
        raise NotImplementedError


@operator("random.coin_flip")
class CoinFlip(Distribution):
    """Draw 1 with the given probability, and otherwise 0."""

    probability: PerSample = Arg("float", "The chance of a 1.", 0.5, per_sample=True, minimum=0, maximum=1)
    dtype: np.dtype | None = Arg("dtype", "The type of the result. The default is int32.")

    result_type = np.dtype(np.int32)

    def draw(self, batch: Batch, sample_keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return rng.uniform(sample_keys, counts) < np.repeat(self.probability.values(batch), counts)


@operator("random.uniform")
class Uniform(Distribution):
    """Draw evenly from a range, or from a list of values.

    For an integer type, a draw from a range is rounded, so either end comes up half as often as the rest.
    """

    range: PerSample = Arg(
        "float", "The lower end and the excluded upper end.", [-1.0, 1.0], many=True, per_sample=True
    )
    values: PerSample = Arg("float", "The values to choose among, in place of `range`.", many=True, per_sample=True)

    def check(self) -> None:
        super().check()
        self.refuse_together("range", "values")
        if self.values.constant == []:
            raise ArgumentError("'values' is empty. Give at least one.")
        self._range(None)

    def draw(self, batch: Batch, sample_keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        fractions = rng.uniform(sample_keys, counts)
        if self.values.given:
            choices = self.values.ragged(batch)
            lengths = choices.counts
            refuse_rows(lengths == 0, lambda row: "'values' is empty.")
            picks = (fractions * np.repeat(lengths, counts)).astype(np.int64)
            return choices.data[np.repeat(choices.offsets[:-1], counts) + picks]
        low, high = np.repeat(self._range(batch), counts, axis=0).T
        drawn = low + fractions * (high - low)
        if self.result_type.kind != "f":
            return drawn
        # Rounding to the result's type must not reach the excluded end.
        low, high, drawn = (convert(array, self.result_type) for array in (low, high, drawn))
        return np.minimum(drawn, np.nextafter(high, low))

    def _range(self, batch: Batch | None) -> np.ndarray:
        ends = self.range.columns(batch, 2, "ends")
        refuse_rows(ends[:, 0] >= ends[:, 1], lambda row: f"'range' needs a lower, then a higher end, not {ends[row]}.")
        return ends


@operator("random.normal")
class Normal(Distribution):
    """Draw from a normal distribution."""

    mean: PerSample = Arg("float", "Its mean.", 0.0, per_sample=True)
    stddev: PerSample = Arg("float", "Its standard deviation.", 1.0, per_sample=True, minimum=0)

    def draw(self, batch: Batch, sample_keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        standard = standard_normal(*rng.uniform(sample_keys, 2 * counts).reshape(-1, 2).T)
        return np.repeat(self.mean.values(batch), counts) + np.repeat(self.stddev.values(batch), counts) * standard


def standard_normal(radius: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """From two uniform draws each, by Box and Muller's method."""
    return np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)


@operator("random.beta")
class Beta(Distribution):
    """Draw from a beta distribution, which lies between 0 and 1. MixUp and CutMix take their weights from one."""

    alpha: PerSample = Arg("float", "Its first parameter, above 0. More gives larger draws.", 1.0, per_sample=True)
    beta: PerSample = Arg("float", "Its second parameter, above 0. More gives smaller draws.", 1.0, per_sample=True)
    dtype: np.dtype | None = Arg(
        "dtype", "The type of the result. The default is float32.", choices=["float32", "float64"]
    )

    bytes_a_draw = 320

    def check(self) -> None:
        super().check()
        self._parameters(None)

    def draw(self, batch: Batch, sample_keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        # Each gamma variate has a key of its own, so that one's retries cannot shift another's draws.
        places = np.arange(2 * counts.sum()) - np.repeat(2 * (counts.cumsum() - counts), 2 * counts)
        parameters = np.repeat(self._parameters(batch), counts, axis=0).ravel()
        first, second = _log_gamma(rng.derive(np.repeat(sample_keys, 2 * counts), places), parameters).reshape(-1, 2).T
        return np.exp(-np.logaddexp(0, second - first))

    def _parameters(self, batch: Batch | None) -> np.ndarray:
        both = np.stack([self.alpha.values(batch), self.beta.values(batch)], axis=1)
        refuse_rows(
            both < np.finfo(np.float32).smallest_subnormal,
            lambda row: f"'alpha' and 'beta' must be above 0, not {both[row, 0]:g} and {both[row, 1]:g}.",
        )
        return both


def _log_gamma(own_keys: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The logarithms of gamma variates, since for a small shape the variates themselves underflow.

    The method is Marsaglia and Tsang's (2000), for shape + 1. It accepts over 98% of its candidates.
    """
    result = np.log1p(-rng.uniform(own_keys, 1)) / shapes
    pending = np.arange(len(shapes))
    for attempt in itertools.count(1):
        attempt_keys = rng.derive(own_keys[pending], np.full(len(pending), attempt))
        radius, angle, luck = rng.uniform(attempt_keys, 3).reshape(-1, 3).T
        normal, centre = standard_normal(radius, angle), shapes[pending] + 2 / 3
        step = normal / np.sqrt(9 * centre)
        with np.errstate(invalid="ignore", divide="ignore"):
            growth = np.log1p(step)
            # Spelled so that nothing near 1 is subtracted, which a large shape would magnify.
            accepted = np.log1p(-luck) < normal**2 / 2 + centre * (3 * (growth - step) - step**2 * (3 + step))
        result[pending[accepted]] += (np.log(centre) + 3 * growth)[accepted]
        if not len(pending := pending[~accepted]):
            break
    return result

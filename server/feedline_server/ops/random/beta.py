"""random.beta"""

import itertools

import numpy as np

from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, operator
from feedline_server.ops.random.distributions import Distribution, standard_normal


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

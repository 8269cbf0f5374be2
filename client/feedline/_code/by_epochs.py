"""Makes a pure function of a source that moves on at each new epoch, as one does that shuffles its list in place."""

from collections.abc import Callable
from typing import Any

from feedline._code.module_state import pickled
from feedline._code.seeding import generator_state, seeded, set_generator_state
from feedline._code.unpickling import copy_of


class ByEpochs:
    """Asks a copy that has been called for the first sample of each epoch so far, in order.

    Bundles hold instances, so this class's path and attributes are part of their stored format.
    """

    def __init__(self, source: Callable[[Any], Any]) -> None:
        self._source = source
        # A bundle drops their states, by which the shards of a job may agree on one permutation.
        self._generators = pickled(source)[1].generators
        self._states = list(map(generator_state, self._generators))
        # One for even epochs and one for odd, since batches of both are under way where they meet.
        self._copies: dict[int, tuple[Any, int]] = {}

    def __call__(self, info: Any) -> Any:
        epoch = info.epoch_idx
        source, begun = self._copies.pop(epoch % 2, (None, 0))
        if source is None or begun > epoch + 1:
            source, begun = self._fresh(), 0
        for earlier in range(begun, epoch + 1):
            with seeded(earlier, []):
                source(type(info)(**dict.fromkeys(vars(info), 0) | {"epoch_idx": earlier}))
        self._copies[epoch % 2] = source, epoch + 1
        return source(info)

    def _fresh(self) -> Any:
        (source, generators), _ = copy_of((self._source, self._generators))
        for generator, state in zip(generators, self._states, strict=True):
            set_generator_state(generator, state)
        return source

"""Weighted epochs. Like `keys`, this is part of the checkpoint format, and golden tests freeze it.

The samples' weights are laid end to end and cut into N equal stretches. An epoch draws one point in each stretch, and
visits the stretches in a random order. So a sample's count is within 2 of what its weight asks for, where independent
draws would leave a third of an evenly weighted data set unseen.
"""

from collections.abc import Sequence

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.order import rng


class WeightedOrder:
    def __init__(self, weights: np.ndarray) -> None:
        if not weights.any():
            raise DataError("every sample has the weight 0, so there is nothing to draw.")
        self._ends = np.cumsum(weights / weights.max())
        self._last = int(np.flatnonzero(weights)[-1])

    def indices(self, seed: int, epochs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        samples = len(self._ends)
        stretches = rng.permute(rng.epoch_keys(seed, rng.SHUFFLE_STREAM, epochs), positions, samples)
        within = rng.uniform(rng.derive(rng.epoch_keys(seed, rng.WEIGHT_STREAM, epochs), stretches), 1)
        points = (stretches + within) * (self._ends[-1] / samples)
        return np.minimum(np.searchsorted(self._ends, points, side="right"), self._last)


def sample_weights(
    listing: Listing, given: Sequence[float] | None, class_weights: Sequence[float] | None, balance_classes: bool
) -> np.ndarray:
    """The product of all that are there, with a table's own column of weights."""
    weights = np.array(listing.columns["weights"]) if "weights" in listing.columns else np.ones(len(listing))
    if "chosen_weights" in listing.columns:  # those of `given` that are left
        weights *= listing.columns["chosen_weights"]
    elif given is not None:
        if len(given) != len(listing):
            raise DataError(f"'weights' has {len(given):,} items, and the data set has {len(listing):,} samples.")
        weights *= given
    labels = listing.labels
    if (balance_classes or class_weights is not None) and not len(labels):
        raise DataError(
            "its samples have no class labels to weight by. Tell the reader which they are, or use 'weights'."
        )
    if balance_classes:
        classes = labels if labels.min() >= 0 and labels.max() < len(labels) else np.unique(labels, False, True)[1]
        np.divide(weights, np.bincount(classes, weights)[classes], out=weights, where=weights > 0)
    if class_weights is not None:
        wanted = len(listing.classes) or labels.max() + 1
        if labels.min() < 0 or len(class_weights) < wanted or (listing.classes and len(class_weights) > wanted):
            raise DataError(
                f"'class_weights' has {len(class_weights):,} items, and the labels run from {min(labels.min(), 0)} to "
                f"{wanted - 1}. Give one for each label, from 0."
            )
        weights *= np.array(class_weights)[labels]
    return weights

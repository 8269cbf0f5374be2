"""segmentation.random_object_bbox"""

from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Input, Needs, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.common.convert import convert
from feedline_server.ops.random.base import RandomOperator
from feedline_server.ops.segmentation.blobs import Blobs, find_blobs

_INT32 = np.dtype(np.int32)
_LABELS: dict[str, Any] = {"minimum": -(2**31), "maximum": 2**31 - 1}


@operator("segmentation.random_object_bbox")
class RandomObjectBbox(RandomOperator, HostOperator):
    """Draw a class of a mask, then one of its objects, and give that object's box.

    An object is elements of one label that are joined by their faces. Only classes that have an object to give are
    drawn. If none has, the box is the whole mask. Coordinates are int32, in the order of the axes.
    """

    role = "measure"

    mask = Input("Labels, as bool or integers.", host_needs=Needs.DATA)
    start = Output('The start or, in the format "box", the start and then the end.')
    extent = Output('The shape or, in the format "start_end", the excluded end.', only_if="format != box")
    label = Output("The object's class, or the background for the whole mask, as int32.", only_if="output_class")

    foreground_prob: PerSample = Arg(
        "float", "The chance of an object, and not the whole mask.", 1.0, per_sample=True, minimum=0, maximum=1
    )
    background: PerSample = Arg(
        "int",
        "The label that is no object. If it is 0 and `classes` holds 0, it is 1 less than the least of those.",
        0,
        per_sample=True,
        **_LABELS,
    )
    classes: PerSample = Arg(
        "int", "The labels to draw from. The default is all but the background.", many=True, per_sample=True, **_LABELS
    )
    class_weights: PerSample = Arg(
        "float",
        "The relative chance of each of `classes` or, without those, of the labels from 0 on but the background.",
        many=True,
        per_sample=True,
        minimum=0,
    )
    ignore_class: bool = Arg("bool", "Draw evenly from all objects, whatever their classes.", False)
    threshold: PerSample = Arg("int", "The least extent of a box on each axis.", many=True, per_sample=True)
    k_largest: int | None = Arg("int", "Draw from only this many of the boxes, the largest by volume.", minimum=1)
    format: str = Arg("str", "How the box is given.", "anchor_shape", choices=["anchor_shape", "start_end", "box"])
    output_class: bool = Arg("bool", "Whether to give `label`.", False)
    cache_objects = Ignored("bool", False)

    def check(self) -> None:
        self.refuse_together("ignore_class", "classes class_weights output_class")

    def infer(self, mask: Spec) -> tuple[Spec, ...]:
        require_type(mask.dtype, ["bool", *(name for name in INTEGERS if name != "uint64")], "the mask")
        if not mask.ndim:
            raise ArgumentError("the mask is a scalar, but needs at least one axis.")
        if self.threshold.given:
            self.threshold.columns(None, mask.ndim, "axes")
        if self.classes.constant and self.class_weights.constant:
            _require_weight_for_each(
                np.array([len(self.classes.constant)]), np.array([len(self.class_weights.constant)])
            )
        box = [Spec(_INT32, (2 * mask.ndim,))] if self.format == "box" else [Spec(_INT32, (mask.ndim,))] * 2
        return *box, *[Spec(_INT32, ())] * self.output_class

    def compute(self, batch: Batch, mask: Ragged) -> tuple[Ragged, ...]:
        sample_keys = self.sample_keys(batch)
        luck, fractions = rng.uniform(sample_keys, 2).reshape(-1, 2).T
        labels, listed = self._classes(batch)
        blobs = find_blobs(batch, mask, luck < self.foreground_prob.values(batch), labels)
        if self.threshold.given:
            least = self.threshold.columns(batch, mask.shapes.shape[1], "axes")
            blobs = blobs.only((blobs.ends - blobs.starts >= least[blobs.rows]).all(axis=1))
        if not self.ignore_class:
            blobs = _of_one_class(blobs, sample_keys, listed)
        if self.k_largest:
            blobs = blobs.only(np.lexsort((-(blobs.ends - blobs.starts).prod(axis=1), blobs.rows)))
        rows, firsts, counts = np.unique(blobs.rows, return_index=True, return_counts=True)
        counts = np.minimum(counts, min(self.k_largest or np.inf, len(blobs.rows)))
        chosen = blobs.only(firsts + (fractions[rows] * counts).astype(np.int64))

        starts, ends = np.zeros_like(mask.shapes), mask.shapes.copy()
        starts[rows], ends[rows], labels[rows] = chosen.starts, chosen.ends, chosen.labels
        box = {"anchor_shape": [starts, ends - starts], "start_end": [starts, ends], "box": [np.hstack([starts, ends])]}
        return tuple(
            Ragged.from_dense(convert(part, _INT32)) for part in box[self.format] + [labels] * self.output_class
        )

    def _classes(self, batch: Batch) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray] | None]:
        """Each sample's background and, if classes are listed, their `_pair`s and their weights."""
        backgrounds = self.background.values(batch).astype(np.int64)
        given = [part for part in (self.classes, self.class_weights) if part.given]
        if not given:
            return backgrounds, None
        for part in given:
            batch.claim(64 * (int(batch.values[part.ref].offsets[-1]) if part.ref else len(batch) * len(part.constant)))
        lists = [part.ragged(batch) for part in given]
        first, last = lists[0], lists[-1]
        _require_weight_for_each(first.counts, last.counts)
        rows = np.repeat(np.arange(len(batch)), first.counts)
        if self.classes.given:
            classes = first.data.astype(np.int64)
            clash = np.bincount(rows[classes == backgrounds[rows]], minlength=len(batch)) > 0
            refuse_rows(
                clash & self.background.given,
                lambda row: f"'classes' holds the background, {backgrounds[row]}. Leave it out, or name another.",
            )
            np.minimum.at(backgrounds, rows[clash[rows]], classes[clash[rows]] - 1)
        else:
            classes = np.arange(len(rows)) - first.offsets[rows]
            classes += (classes >= backgrounds[rows]) & (backgrounds[rows] >= 0)
        return backgrounds, (_pair(rows, classes), last.data if self.class_weights.given else np.ones(len(rows)))


def _require_weight_for_each(classes: np.ndarray, weights: np.ndarray) -> None:
    refuse_rows(
        classes != weights, lambda row: f"'class_weights' has {weights[row]} values for {classes[row]} classes."
    )


def _pair(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One number for a class of a sample."""
    return (rows << 32) + convert(labels, _INT32)


def _of_one_class(blobs: Blobs, sample_keys: np.ndarray, listed: tuple[np.ndarray, np.ndarray] | None) -> Blobs:
    """The objects of the class that each sample draws."""
    pairs, firsts, which = np.unique(_pair(blobs.rows, blobs.labels), return_index=True, return_inverse=True)
    rows = blobs.rows[firsts]
    weights: np.ndarray = np.ones(len(pairs))
    if listed is not None:
        present = np.isin(listed[0], pairs)
        weights = np.bincount(np.searchsorted(pairs, listed[0][present]), listed[1][present], len(pairs))
    # Each class waits for an exponential time at its own rate, so it is the first in proportion to that rate.
    class_keys = rng.derive(rng.derive(sample_keys[rows], np.full(len(rows), 2)), blobs.labels[firsts])
    with np.errstate(divide="ignore", invalid="ignore"):
        waits = -np.log1p(-rng.uniform(class_keys, 1)) / weights
    order = np.lexsort((waits, rows))
    winners = order[np.unique(rows, return_index=True)[1]]
    return blobs.only(np.isin(which, winners[weights[winners] > 0]))

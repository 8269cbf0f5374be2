"""MixUp (Zhang and others, 2017) and CutMix (Yun and others, 2019): each sample is mixed with another of its batch.

So results depend on the batch size and the number of ranks. Inside a branch, partners come from that branch.
"""

from collections.abc import Iterator

from feedline import fn, math, types
from feedline._graph.nodes import DataNode
from feedline.auto_aug._shared import seeds

__all__ = ["cutmix", "mixup"]


def mixup(
    images: DataNode, labels: DataNode, *, alpha: float = 0.2, num_classes: int | None = None, seed: int | None = None
) -> tuple[DataNode, DataNode]:
    """Blend each sample, and its label, with a partner's.

    Args:
        images: Tensors of one shape. The result has their type.
        labels: A weight for each class or, with `num_classes`, the class's number. The result is float32 weights.
        alpha: The partner's share is drawn from Beta(alpha, alpha), for each sample.
        num_classes: Makes `labels` one-hot first. A label that is not from 0 to `num_classes - 1` is refused.
        seed: Replaces the pipeline's seed.
    """
    partners, share = _draw(alpha, seeds(seed))
    return fn.cast_like(_blend(images, partners, share), images), _blend(_weights(labels, num_classes), partners, share)


def cutmix(
    images: DataNode, labels: DataNode, *, alpha: float = 1.0, num_classes: int | None = None, seed: int | None = None
) -> tuple[DataNode, DataNode]:
    """Replace a random box of each image with the same box of a partner, and mix the labels by its exact area.

    The arguments are `mixup`'s, and the images' layout must have H and W. The box is cut off at the image's edges.
    """
    own_seeds = seeds(seed)
    partners, share = _draw(alpha, own_seeds)
    size = fn.cast(fn.stack(_extent(images, "H"), _extent(images, "W")), dtype=types.FLOAT)
    centre, reach = fn.random.uniform(range=[0, 1], shape=[2], seed=next(own_seeds)), math.sqrt(share) / 2
    start, end = (math.floor(math.clamp(edge, 0, 1) * size + 0.5) for edge in (centre - reach, centre + reach))
    box = end - start
    others = fn.permute_batch(images, indices=partners)
    holed, frames = (fn.erase(one, anchor=start, shape=box, axis_names="HW") for one in (images, others))
    pasted = _single(holed) + (_single(others) - _single(frames))
    covered = box[0] * box[1] / (size[0] * size[1])
    return fn.cast_like(pasted, images), _blend(_weights(labels, num_classes), partners, covered)


def _draw(alpha: float, own_seeds: Iterator[int]) -> tuple[DataNode, DataNode]:
    partners = fn.batch_permutation(no_fixed_points=True, seed=next(own_seeds))
    return partners, fn.random.beta(alpha=alpha, beta=alpha, seed=next(own_seeds))


def _weights(labels: DataNode, num_classes: int | None) -> DataNode:
    return labels if num_classes is None else fn.one_hot(labels, num_classes=num_classes, strict=True)


def _blend(own: DataNode, partners: DataNode, share: DataNode) -> DataNode:
    mine, theirs = _single(own), _single(fn.permute_batch(own, indices=partners))
    return mine + (theirs - mine) * share


def _single(values: DataNode) -> DataNode:
    """There is no float16 arithmetic. The cast is fused with what follows."""
    return fn.cast(values, dtype=types.FLOAT)


def _extent(images: DataNode, axis: str) -> DataNode:
    """Only the server knows the layout. An empty slice along the axis differs from the whole in just that extent."""
    return fn.reductions.sum(images.shape() - fn.slice(images, start=[0], shape=[0], axis_names=axis).shape())

"""Gathers rows from ranks that hold unequally many. Ranks hold a step's rows in order, so the result is in order."""

from typing import Any

import numpy as np
import torch
from accelerate.utils import gather, gather_object, recursively_apply

from feedline.errors import ArgumentError


def gather_uneven(data: Any) -> Any:
    """Like accelerate's `gather`, but the first axis may differ between the ranks."""
    return recursively_apply(_gather_tensor, data, error_on_other_type=True)


def gather_samples(data: Any, mask: np.ndarray, batch_size: int | None, as_objects: bool) -> Any:
    """Only the rows that are True in each rank's `mask`. `batch_size` is how often a loss may have been repeated."""
    if as_objects or not _holds_only_tensors(data):
        return gather_object(_unmasked(data, mask, batch_size))
    return gather_uneven(recursively_apply(_unmasked, data, mask, batch_size))


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _gather_tensor(tensor: Any) -> Any:
    if not tensor.ndim:
        return gather(tensor)
    lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    longest = max(1, *lengths)
    if min(lengths) == longest:
        return gather(tensor)
    padded = torch.cat([tensor, tensor.new_zeros(longest - len(tensor), *tensor.shape[1:])])
    return torch.cat([part[:length] for part, length in zip(gather(padded).split(longest), lengths, strict=True)])


def _unmasked(rows: Any, mask: np.ndarray, batch_size: int | None) -> Any:
    if torch.is_tensor(rows):
        if not rows.ndim:  # one value for this rank
            return rows[None][: int(mask.any())]
        if _is_repeated(rows, batch_size, len(mask)):
            rows = rows[:1].repeat(len(mask))
    if mask.all():
        return rows
    if not mask.any():
        return rows[:0] if torch.is_tensor(rows) or isinstance(rows, np.ndarray) else []
    if len(rows) != len(mask) or isinstance(rows, dict):
        raise ArgumentError(
            f"gather_for_metrics must leave out the stand-ins for bad samples among the batch's {len(mask)} rows, but "
            f"was given a {type(rows).__name__} of {len(rows)} items. Gather tensors or lists with one for each row."
        )
    kept = np.flatnonzero(mask).tolist()
    return [rows[row] for row in kept] if isinstance(rows, list | tuple) else rows[kept]


def _is_repeated(tensor: Any, batch_size: int | None, rows: int) -> bool:
    """Whether it is `loss.repeat(batch_size)`, by which scripts weight a batch's loss, for a batch of another size."""
    if tensor.shape != (batch_size,) or rows == batch_size:
        return False
    return bool(((tensor == tensor[0]) | tensor.isnan()).all())

"""Gives outputs of bytes as lists of `str`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._arrays.unpack import output_positions
from feedline._core.utf8 import decode_texts
from feedline.errors import ArgumentError, DataError


def string_positions(strings: Any, outputs: Sequence[Mapping[str, Any]]) -> set[int]:
    """`outputs` are a description's. True stands for all that are bytes of any length."""
    if strings is not True:
        return output_positions(strings, [output["name"] for output in outputs], "strings")
    found = {i for i, output in enumerate(outputs) if (output["dtype"], output["shape"]) == ("uint8", [None])}
    if not found:
        raise ArgumentError("'strings' is True, and no output is known to be bytes. Name those that are text.")
    return found


def texts_and_faults(flat: np.ndarray, shapes: np.ndarray, label: str) -> tuple[list[str], dict[int, str]]:
    """As `decode_texts`, with faults that name the output by `label`."""
    if flat.dtype != np.uint8 or shapes.shape[1] != 1:
        raise ArgumentError(
            f"{label} is {flat.dtype} of shape {shapes[0].tolist()}, and only uint8 with one axis can be a string. "
            "A table gives that for its 'text_columns'."
        )
    texts, faults = decode_texts(flat.tobytes(), shapes[:, 0])
    return texts, {row: f"{label} {fault}" for row, fault in faults.items()}


def as_strings(flat: np.ndarray, shapes: np.ndarray, label: str) -> list[str]:
    """Raises DataError for a sample that is not UTF-8."""
    texts, faults = texts_and_faults(flat, shapes, label)
    for row, reason in faults.items():
        raise DataError(f"sample {row} of the batch: {reason}")
    return texts

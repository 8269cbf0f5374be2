"""Indices count through a mix's sources, one after another, and then through any independent readers."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def source_ends(description: Mapping[str, Any]) -> np.ndarray:
    """The index at which each source of a version ends. Empty without a mix."""
    return np.cumsum([source["samples"] for source in description.get("sources", ())], dtype=np.int64)


def sources_of(indices: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """-1 for padding. Without a mix, all samples are of source 0."""
    return ends.searchsorted(indices, "right") - (indices < 0)


def index_count(description: Mapping[str, Any]) -> int:
    """Of a version that has samples."""
    leading = int(source_ends(description).max(initial=0)) or description["samples"]
    return leading + sum(each["samples"] for each in description.get("independent", ()))


def round_lengths(description: Mapping[str, Any]) -> list[float]:
    """After how many rows each source and each independent reader has given all of its samples."""
    mixed = [each["samples"] / each["share"] for each in description.get("sources", ()) if each["share"]]
    return mixed + [each["samples"] for each in description.get("independent", ())]


def independent_readers(description: Mapping[str, Any]) -> list[str]:
    return [name for each in description.get("independent", ()) for name in each["readers"]]

"""A mix's indices count through its sources' samples, one source after another."""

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
    """Of a version that has samples. Only a mix has more or fewer than an epoch."""
    return int(source_ends(description).max(initial=0)) or description["samples"]

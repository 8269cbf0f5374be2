"""Marks the pipeline of a file that was written for DALI's Triton backend."""

from collections.abc import Callable
from typing import Any, TypeVar

from feedline._core.schema import brief
from feedline.errors import ArgumentError

__all__ = ["autoserialize"]

_Definition = TypeVar("_Definition", bound=Callable[..., Any])


class _NotADefinition(ArgumentError, TypeError):
    """Also a TypeError, as in DALI."""


def autoserialize(dali_pipeline: _Definition) -> _Definition:
    """Put it above the `@pipeline_def` that `feedline register FILE.py` is to call, without arguments."""
    if not getattr(dali_pipeline, "_is_pipeline_def", False):
        raise _NotADefinition(f"@autoserialize goes above @pipeline_def, and {brief(dali_pipeline)} has none.")
    vars(dali_pipeline)["_is_autoserialize"] = True
    return dali_pipeline

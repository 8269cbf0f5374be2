"""Finds the sample that makes a batch too large, if one does.

It is one that does not fit even as a batch of its own, in a data set where others do. So the verdict depends neither on
the rest of its batch nor on what else is using the memory.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline._core.error_codes import BusyError
from feedline.errors import LimitError
from feedline_server.engine.compile.program import BadSampleError, Program
from feedline_server.graph.context import MismatchError, SampleError, Task

# If none of these fits, the fault lies with the pipeline or the budget.
_OTHERS_TRIED = 8
# A sample that fits is pointed out if it is this many times the size of another.
_NOTABLE_RATIO = 8

# Runs the host stage, and returns the batch's bytes. It raises LimitError if that many could never fit.
Measure = Callable[[Task], int]


class _Need(NamedTuple):
    nbytes: float
    refusal: str = ""


def refuse_outsize(program: Program, task: Task, measure: Measure) -> str:
    """For a batch that is too large: raise BadSampleError, or return what to add to its LimitError, if anything."""
    if task.fed or not program.graph.readers:
        return ""
    task, reader = replace(task, is_trial=True, returned=None), program.graph.row_readers[0]
    try:
        row, need = _largest(task, measure)
        usual, index = _usual_need(len(reader.listing), measure), int(reader.indices(task)[row])
        if need.refusal and usual < math.inf:
            # A loader asks others about it as a check does, which proves nothing if its size here comes from a draw,
            # or may come from an independent reader.
            others_can_tell = len(program.graph.row_pairings) == 1 and _need_of_entry(index, measure).refusal
            reason = f"it is too large, so shrink or remove it. As a batch of one, {need.refusal}"
            error = (MismatchError if others_can_tell else SampleError)(row, reason)
            error.label = "the pipeline"
            with program.naming_samples(task):
                raise error
    except BusyError:
        return ""
    if need.nbytes > _NOTABLE_RATIO * usual:
        ratio = need.nbytes / (usual or 1)
        return f" Sample {index} ({reader.sample_place(index)}) is {ratio:,.0f} times as large as others."
    return ""


def _largest(task: Task, measure: Measure) -> tuple[int, _Need]:
    """Follows the larger half, which takes no more work than the batch does twice."""

    def need_of(rows: np.ndarray) -> _Need:
        try:
            return _need(task.part(rows), measure)
        except BadSampleError as error:  # the batch failed before it came to this one
            error.row = int(rows[error.row])
            raise

    rows = np.arange(len(task.positions))
    while len(rows) > 1:
        first, second = np.array_split(rows, 2)
        need = need_of(first)
        rows = first if need.refusal or need.nbytes >= need_of(second).nbytes else second
    return int(rows[0]), need_of(rows)


def _usual_need(samples: int, measure: Measure) -> float:
    """The least of some that are spread over the data set."""
    indices = np.unique(np.linspace(0, samples - 1, _OTHERS_TRIED).astype(np.int64))
    return min(_need_of_entry(index, measure).nbytes for index in indices.tolist())


def _need_of_entry(index: int, measure: Measure) -> _Need:
    task = Task(0, np.zeros(1, np.int64), np.array([index]), np.ones(1, bool), in_listing_order=True, is_trial=True)
    with contextlib.suppress(BadSampleError):
        return _need(task, measure)
    return _Need(math.inf)


def _need(task: Task, measure: Measure) -> _Need:
    try:
        return _Need(measure(task))
    except BusyError:
        raise
    except LimitError as error:
        return _Need(math.inf, str(error))

"""Finds a batch's bad samples, and others to stand in for them.

An operator stops at its first bad row, so nothing is paid until there is one. A stand-in is another position of the
same epoch and shard: the first good one in an order that only the seed, the epoch and the bad position decide. That
order is part of the checkpoint format. In a mix, the candidates are the samples of the bad one's source. In a
grouped epoch, a few similar samples are tried first. If the bad sample is an independent reader's, the row stays, and
only those readers draw again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline_server.data.order import rng
from feedline_server.engine.compile.program import BadSampleError, Computed, Place, Program
from feedline_server.engine.memory.arenas import Block
from feedline_server.graph.context import Skipped, Task

# With nine samples of ten bad, one search in a thousand fails.
_MOST_CANDIDATES = 64
# What is left of a batch after a bad row is tried in pieces, so that each further one costs a piece and not a batch.
_PIECE_ROWS = 16
# If what fails reads several readers, the row's own sample is blamed once it has failed beside this many others too.
_OTHER_PARTNERS = 3

# Computes a batch and throws it away.
Trial = Callable[[Task], None]


class NoStandInError(DataError):
    def __init__(self, message: str, faults: Sequence["_Fault"] = ()) -> None:
        super().__init__(message)
        # The stand-ins count too: all workers may lack the bad sample, and only this one the rest.
        self.mismatches = [fault.entries[0] for fault in faults if fault.is_mismatch]


class _Fault(NamedTuple):
    """What a BadSampleError says. Its traceback would keep the batch's memory."""

    row: int
    reason: str
    is_mismatch: bool
    entries: Sequence[int]

    def entry_other_than(self, own: int) -> int:
        return next((entry for entry in self.entries if entry != own), own)


class _StandIn(NamedTuple):
    position: int
    redraws: int
    bad: Skipped


class _BadSampleList(Computed):
    @property
    def places(self) -> list[Place]:
        return []

    @property
    def nbytes(self) -> int:
        return 0


def list_bad_samples(program: Program, task: Task, trial: Trial) -> Computed:
    """A batch without outputs, which lists the bad samples among the entries `task.positions` of the data set."""
    task = replace(task, in_listing_order=True)
    skipped = []
    for fault in sorted(_bad_rows(task, [np.arange(len(task.positions))], trial)):
        own = int(task.positions[fault.row])
        _, last = _with_other_partners(task.part([fault.row]), own, fault, trial)
        if last and own in last.entries:
            skipped.append(Skipped(fault.row, own, last.reason, last.is_mismatch))
    return _BadSampleList(program, replace(task, skipped=skipped), {}, 0.0, Block(0, 0), 0.0)


class StandIns:
    """Those of one batch, which gains them as its bad samples are met."""

    def __init__(self, program: Program, asked: Task) -> None:
        self._program = program
        self._asked = asked
        self._first_rows = functools.cache(asked.first_rows)
        self._found: dict[int, _StandIn] = {}  # for each bad first row

    def task(self) -> Task:
        asked = self._asked
        if not self._found:
            return asked
        positions, redraws, skipped = asked.positions.copy(), np.zeros_like(asked.positions), []
        for row in np.flatnonzero(self._is_bad()).tolist():
            positions[row], redraws[row], bad = self._found[self._first_rows()[row]]
            if asked.mask[row]:
                skipped.append(bad._replace(row=row))
        return replace(asked, positions=positions, redraws=redraws if redraws.any() else None, skipped=skipped)

    def add(self, error: BadSampleError, trial: Trial) -> None:
        """Most bad batches have one bad row. A second is the sign to look for all of them."""
        if self._first_rows()[error.row] in self._found:
            message = f"{error} It stood in for a bad sample, and did not fail on its own."
            raise NoStandInError(message, [_fault_of(error)])
        self._note(_fault_of(error), trial)
        if len(self._found) > 1:
            for other in _bad_rows(self._asked, _in_pieces(np.flatnonzero(~self._is_bad())), trial):
                self._note(other, trial)

    def _is_bad(self) -> np.ndarray:
        return np.isin(self._first_rows(), list(self._found))

    def _note(self, fault: _Fault, trial: Trial) -> None:
        if (row := int(self._first_rows()[fault.row])) not in self._found:
            self._found[row] = self._stand_in(fault, trial)

    def _stand_in(self, first: _Fault, trial: Trial) -> _StandIn:
        one, reader = self._asked.part([first.row]), self._program.graph.row_readers[0]
        own = int(reader.indices(one)[0])
        redraws, fault = _with_other_partners(one, own, first, trial)
        if not fault:
            bad = Skipped(0, first.entry_other_than(own), first.reason, first.is_mismatch, keeps_row=True)
            return _StandIn(int(one.positions[0]), redraws, bad)
        entry = own if own in fault.entries else fault.entries[0]
        begin, end = reader.stand_in_bounds(one)
        count = min(end - begin, _MOST_CANDIDATES)
        key = rng.derive(rng.epoch_keys(one.seed, rng.STAND_IN_STREAM, one.epochs), one.positions)
        anywhere = begin + rng.permute(np.repeat(key, count), np.arange(count), end - begin)
        candidates, faults = (
            np.concatenate([reader.similar_positions(one), anywhere]),
            [fault._replace(entries=[entry])],
        )
        for position in candidates[candidates != one.positions[0]]:
            if not (other := _fault(replace(one, positions=np.array([position])), trial)):
                return _StandIn(int(position), 0, Skipped(0, entry, fault.reason, fault.is_mismatch))
            faults.append(other)
        raise NoStandInError(
            f"{fault.reason} Skipping has given up, since all {count} samples that were tried in its place are bad "
            "too. Has a mount been lost, or does the pipeline not suit the data?",
            faults,
        )


def _with_other_partners(one: Task, own: int, first: _Fault, trial: Trial) -> tuple[int, _Fault | None]:
    """Has the readers beside the entry `own` draw again while they may be at fault: how often, and what then fails."""
    fault, redraws = first, 0
    while redraws < (_OTHER_PARTNERS if own in fault.entries else _MOST_CANDIDATES):
        if fault.entry_other_than(own) == own:
            break
        redraws += 1
        if not (again := _fault(replace(one, redraws=np.array([redraws])), trial)):
            return redraws, None
        fault = again
    return redraws, fault


def _bad_rows(task: Task, pieces: list[np.ndarray], trial: Trial) -> Iterator[_Fault]:
    """Each row of these pieces of `task` that fails, and why."""
    while pieces:
        if fault := _fault(task.part(rows := pieces.pop()), trial):
            yield fault._replace(row=int(rows[fault.row]))
            pieces += _in_pieces(np.delete(rows, fault.row))


def _fault(task: Task, trial: Trial) -> _Fault | None:
    try:
        trial(task)
    except BadSampleError as error:
        return _fault_of(error)
    return None


def _fault_of(error: BadSampleError) -> _Fault:
    return _Fault(error.row, str(error), error.mismatch is not None, error.entries)


def _in_pieces(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _PIECE_ROWS] for start in range(0, len(rows), _PIECE_ROWS)][::-1]

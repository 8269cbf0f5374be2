"""Learns the types of outputs such as a Python function's, by running the graph up to it until one call succeeds."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.data.order import rng
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import entry_count
from feedline_server.engine.compile.program import BadSampleError, Program
from feedline_server.engine.compile.scopes import Condition, Scope, Scopes
from feedline_server.engine.core import Engine
from feedline_server.graph.context import Task
from feedline_server.graph.ragged import DeviceRagged, Spec
from feedline_server.graph.trials import TypedByTrial
from feedline_server.ops.conditional import Branching
from feedline_server.ops.user.python_call import NoGoodRowError, TypesFound

log = logging.getLogger("feedline")

# Before giving up: the samples to try, and the batches that may fail.
_MOST_SAMPLES, _MOST_FAILURES = 1024, 64

_Results = tuple[Spec, ...]


def try_on_batch(
    graph: CheckedGraph, op: TypedByTrial, engine: Engine, fed: Mapping[str, Spec], task: Task
) -> _Results:
    on_host = {  # copies, since a function may get them in place, and again when the batch is run
        value: batch.on_host(batch.owner.get().reshape(-1) if isinstance(batch, DeviceRagged) else batch.data.copy())
        for value, batch in task.fed.items()
    }
    task = replace(task, fed=on_host)
    if results := _attempt(engine, Program(graph.leading_to(op), False, fed), task):
        return results
    if task.returned is not None:
        log.warning(
            "%s: no sample of the first batch takes its branch, so it and the functions before it get extra calls to "
            "learn its types. If any of them keeps state, declare 'output_dtypes' and 'output_ndims'.",
            op.node.label,
        )
    if not fed:
        return try_on_dataset(graph, op, engine)
    try:
        results = _attempt(engine, Program(_forced_to(graph, op), False, fed), replace(task, returned=None))
    except DataError:
        raise _not_reached(op) from None
    assert results is not None
    return results


def try_on_dataset(graph: CheckedGraph, op: TypedByTrial, engine: Engine) -> _Results:
    failures: list[str] = []
    results = _search(engine, graph.leading_to(op), failures)
    if not results and graph.scopes.of(op.node.outputs[0]):
        results = _search(engine, _forced_to(graph, op), [])
    if results:
        return results
    if failures:
        raise DataError(f"{failures[0]} (No other sample that was tried got through {op.path} either.)")
    raise _not_reached(op)


def _attempt(engine: Engine, trial: Program, task: Task) -> _Results | None:
    """None if no row reaches the function."""
    try:
        engine.prepare(trial, task)
    except TypesFound as learnt:
        return learnt.results
    return None


def _search(engine: Engine, graph: CheckedGraph, failures: list[str]) -> _Results | None:
    """In whole batches, which some operators need. After the first, the samples come from all over the data set."""
    size, samples = graph.document.batch_size, entry_count(graph) or _MOST_SAMPLES
    count = min(samples, max(_MOST_SAMPLES, 2 * size))
    spread = rng.permute(np.zeros(count, np.uint64), np.arange(count), samples)
    waiting = list(dict.fromkeys([*range(min(size, samples)), *spread.tolist()]))
    trial, epochs, mask = Program(graph, False), np.zeros(size, np.int64), np.ones(size, bool)
    while waiting and len(failures) < _MOST_FAILURES:
        task = Task(graph.document.seed, epochs, np.resize(waiting[:size], size), mask, in_listing_order=True)
        try:
            if results := _attempt(engine, trial, task):
                return results
        except BadSampleError as error:
            failures.append(str(error))
            if not isinstance(error.__context__, NoGoodRowError):  # the other rows have not had their turn
                waiting.remove(task.positions[error.row])
                continue
        del waiting[:size]
    return None


class _ForcedBranches(Scopes):
    """Every sample takes the branches of `scope`."""

    def __init__(self, graph: CheckedGraph, scope: Scope) -> None:
        self._instead: dict[Condition, Condition] = {}
        for condition in scope:
            # No number equals NaN. Each condition has its own, so that they stay apart.
            nobody = Condition(condition.predicate, float("nan"), True)  # type: ignore[arg-type]
            self._instead[condition] = nobody._replace(holds=False)
            self._instead.setdefault(condition._replace(holds=not condition.holds), nobody)
        super().__init__(graph.operators, [])

    def conditions(self, op: Branching) -> list[Condition]:
        return [self._instead.get(condition, condition) for condition in super().conditions(op)]


def _forced_to(graph: CheckedGraph, op: TypedByTrial) -> CheckedGraph:
    """The last resort, for a branch that is rarely taken."""
    trial = graph.leading_to(op)
    trial.scopes = _ForcedBranches(trial, graph.scopes.of(op.node.outputs[0]))
    return trial


def _not_reached(op: TypedByTrial) -> ArgumentError:
    return ArgumentError(
        f"{op.node.label}: none of the first samples takes its branch, and none gets through {op.path} if sent there, "
        "so its types cannot be learnt. Declare them with 'output_dtypes' and 'output_ndims'."
    )

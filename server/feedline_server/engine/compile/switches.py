"""A choice among augmentations becomes one operator, which spares the planning, copies and launches of each branch."""

import copy
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from feedline_server.engine.compile.augmentations import Recogniser
from feedline_server.engine.compile.scopes import Piece, Regroup, Scopes
from feedline_server.graph.declaration import Operator
from feedline_server.graph.ragged import Spec
from feedline_server.ops.augment.operations import Case, Lookup, Operation
from feedline_server.ops.augment.round import Augment
from feedline_server.ops.conditional import Merge

_LEFT_ALONE = Case("", Operation.NOTHING, Lookup(np.zeros((1, 0)), {}))


def fuse_switches(
    operators: Sequence[Operator], outputs: Sequence[str], specs: MutableMapping[str, Spec], scopes: Scopes
) -> list[Operator]:
    """For a graph that still has its splits and merges. `specs` gains the new values.

    A switch is a chain of merges that compare one predicate with numbers. Branches that are not recognised stay.
    """
    producers = {value: op for op in operators for value in op.node.outputs}
    stand_ins: dict[Operator, list[Operator]] = {}
    seen: set[Operator] = set()
    for op in reversed(operators):
        if op not in seen and (merges := _chain_from(op, producers, scopes)):
            seen.update(merges)
            stand_ins |= _fused(merges, producers, specs, scopes)
    # A trial for the types of users' code has no outputs, and runs for the sake of its last operator.
    wanted = [*outputs, *operators[-1].node.outputs]
    return _leading_to(wanted, [part for op in operators for part in stand_ins.get(op, [op])])


def _leading_to(outputs: Sequence[str], operators: Sequence[Operator]) -> list[Operator]:
    needed, kept = set(outputs), []
    for op in reversed(operators):
        if not needed.isdisjoint(op.node.outputs):
            needed.update(op.node.reads)
            kept.append(op)
    return kept[::-1]


def _chain_from(op: Operator, producers: Mapping[str, Operator], scopes: Scopes) -> list[Merge]:
    """From the outermost merge inwards."""
    merges: list[Merge] = []
    # A trial for the types of users' code replaces some conditions with others.
    while isinstance(op, Merge) and op.equals is not None and scopes.conditions(op)[0].equals == op.equals:
        if merges:
            outer, otherwise = scopes.of(merges[-1].node.outputs[0]), scopes.conditions(merges[-1])[1]
            is_next = scopes.of(op.node.outputs[0]) == (*outer, otherwise)
            if not is_next or scopes.conditions(op)[0].predicate != otherwise.predicate:
                break
        merges.append(op)
        op = producers[op.node.inputs[1]]
    return merges


def _fused(
    merges: Sequence[Merge], producers: Mapping[str, Operator], specs: MutableMapping[str, Spec], scopes: Scopes
) -> dict[Operator, list[Operator]]:
    """What takes the place of each merge."""
    node = merges[0].node
    name, predicate = node.outputs[0], scopes.conditions(merges[0])[0].predicate
    if specs[name].dtype != np.uint8 or specs[predicate].ndim:
        return {}
    outer, results = scopes.of(name), [*(merge.node.inputs[0] for merge in merges), merges[-1].node.inputs[1]]
    cases = _compatible(list(map(Recogniser(producers, specs, scopes, outer).case, results)))
    own = [result for result, case in zip(results, cases, strict=True) if case is not _LEFT_ALONE]
    if all(scopes.origin(result) in {case.source for case in cases} for result in own):
        return {}
    source, added = next(case.source for case in cases if case.source), list[Operator]()

    def in_outer(value: str) -> str:
        if scopes.of(value) == outer:
            return value
        added.append(Regroup(node.label, [Piece(value, outer)], part := f"{name}\0{len(added)}"))
        specs[part] = specs[value]
        return part

    read = [predicate, *(index for case in cases for index in case.lookup.indices)]
    reads = {value: in_outer(value) for value in dict.fromkeys(read + [c.scale.value for c in cases if c.scale])}
    output = name if len(own) == len(results) else f"{name}\0augmented"
    equals = [merge.equals for merge in merges if merge.equals is not None]
    added.append(Augment(replace(node, inputs=[in_outer(source)], outputs=[output]), predicate, equals, cases, reads))
    if output == name:
        return {merges[0]: added}
    specs[output] = specs[source]
    # All merges move to the place of the last to run, since only there is everything ready that the round reads.
    stand_ins: dict[Operator, list[Operator]] = {merges[0]: added}
    for depth, merge in reversed(list(enumerate(merges))):
        true, false = merge.node.inputs
        true = true if cases[depth] is _LEFT_ALONE else output
        if merge is not merges[-1]:
            false = added[-1].node.outputs[0]
        elif cases[-1] is not _LEFT_ALONE:
            false = output
        added.append(moved := copy.copy(merge))
        moved.node = replace(
            merge.node, inputs=[true, false], outputs=[merge.node.outputs[0] + "\0moved" * bool(depth)]
        )
        specs[moved.node.outputs[0]] = specs[merge.node.outputs[0]]
    return stand_ins


def _compatible(cases: Sequence[Case | None]) -> list[Case]:
    """A round has one source, and one way to sample it."""
    sources = Counter(case.source for case in cases if case)
    source = max(sources, key=sources.__getitem__, default=None)
    own = [case if case and case.source == source else _LEFT_ALONE for case in cases]
    samplings = Counter(case.sampling for case in own if case.sampling)
    sampling = max(samplings, key=samplings.__getitem__, default=None)
    return [case if case.sampling in (None, sampling) else _LEFT_ALONE for case in own]

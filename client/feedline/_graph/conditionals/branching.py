"""What a condition does while a pipeline is being defined. On anything but a node it is Python's own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline._graph.constants import is_promotable
from feedline._graph.nodes import Condition, DataNode, Unmerged, add_node, as_node, at_the_callers_line, open_branches
from feedline.errors import ArgumentError

_UNSET: Any = object()


class If:
    """One run of an `if` statement. `places` names what its branches assign to, and gives a function that reads each.

    `leaves` is the statement, if there is one, by which a branch jumps where the other cannot follow.
    """

    def __init__(self, test: Any, places: dict[str, Callable[[], Any]], leaves: str) -> None:
        self.is_per_sample = isinstance(test, DataNode)
        if not self.is_per_sample:
            self._holds = bool(test)
            return
        with at_the_callers_line("if"):
            if leaves:
                raise ArgumentError(f"{leaves} cannot depend on a per-sample value. Assign to a variable instead.")
            self._condition = Condition(test)
        self._places = places
        self._before = self._read()
        self._true: dict[str, Any] = {}
        # What each place must be set to before the next statement.
        self.values: dict[str, Any] = {}
        self.unset: set[str] = set()

    def enters(self, holds: bool) -> bool:
        if not self.is_per_sample:
            return self._holds == holds
        open_branches.set(self._condition.branches(holds))
        return True

    def left(self, holds: bool) -> bool:
        """Whether `values` and `unset` are to be applied."""
        if not self.is_per_sample:
            return False
        if open_branches.get() != self._condition.branches(holds):
            raise left_open()
        open_branches.set(self._condition.outer)
        now = self._read()
        if holds:
            self._true, wanted = now, self._before
        else:
            wanted = {name: _merged(self._condition, self._true[name], now[name], name) for name in now}
        self.values = {name: value for name, value in wanted.items() if value is not _UNSET and value is not now[name]}
        self.unset = {name for name, value in wanted.items() if value is _UNSET and now[name] is not _UNSET}
        return True

    def _read(self) -> dict[str, Any]:
        found = dict.fromkeys(self._places, _UNSET)
        for name, read in self._places.items():
            with contextlib.suppress(NameError, AttributeError, LookupError):
                found[name] = read()
        return found


def left_open() -> ArgumentError:
    source = open_branches.get()[-1][0].source
    return ArgumentError(f"if ({source}): an exception left one of its branches, so some samples would have no result.")


def choose(test: Any, true: Callable[[], Any], false: Callable[[], Any]) -> Any:
    """`true() if test else false()`"""
    if not isinstance(test, DataNode):
        return true() if test else false()
    condition = Condition(test)
    with _inside(condition, True):
        one = true()
    with _inside(condition, False):
        other = false()
    return _merged(condition, one, other, "")


def switch(index: DataNode, cases: Sequence[Callable[[], Any]]) -> Any:
    """`cases[index]()` for each sample. Any other index takes the last."""
    with contextlib.ExitStack() as nested:
        decided = []
        for number, case in enumerate(cases[:-1]):
            condition = Condition(index, equals=number)
            with _inside(condition, True):
                decided.append((condition, case()))
            nested.enter_context(_inside(condition, False))
        result = cases[-1]()
    for condition, value in reversed(decided):
        result = _merged(condition, value, result, "")
    return result


def logical(word: str, left: Any, right: Callable[[], Any]) -> Any:
    """`left and right()`, or the same with "or"."""
    if not isinstance(left, DataNode):
        return (left and right()) if word == "and" else (left or right())

    def operand(value: Any, side: str) -> DataNode:
        return add_node("conditional.operand", [value], {"expression_name": word, "expression_side": side})

    first = operand(left, "left")
    branches = (lambda: operand(right(), "right")), (lambda: first)
    return choose(first, *(branches if word == "and" else branches[::-1]))


def negate(value: Any) -> Any:
    return add_node("conditional.not", [value], {}) if isinstance(value, DataNode) else not value


@contextlib.contextmanager
def _inside(condition: Condition, holds: bool) -> Iterator[None]:
    open_branches.set(condition.branches(holds))
    try:
        yield
    finally:
        open_branches.set(condition.outer)


def _merged(condition: Condition, true: Any, false: Any, name: str) -> Any:
    """Most variables of a branch are never read again, so one that cannot be merged fails only when it is used."""
    both = true, false
    if true is false or (type(true) is type(false) and isinstance(true, str | int | float) and true == false):
        return true
    if unmerged := [value for value in both if isinstance(value, Unmerged)]:
        return unmerged[0]
    if type(true) is type(false) and isinstance(true, list | tuple) and len(true) == len(false):
        items = [_merged(condition, *pair, name) for pair in zip(true, false, strict=True)]
        return getattr(type(true), "_make", type(true))(items)
    if isinstance(true, dict) and isinstance(false, dict) and true.keys() == false.keys():
        return {key: _merged(condition, true[key], false[key], name) for key in true}
    shown = f"'{name}'" if name.replace(" ", "") == name != "" else name or "the result"
    problem = f"if ({condition.source}): {shown}"
    if true is _UNSET or false is _UNSET:
        return Unmerged(f"{problem} is set in only one branch. Set it in the other too, or before the 'if'.")
    if all(isinstance(value, DataNode) or is_promotable(value) for value in both):
        if isinstance(true, np.ndarray) and isinstance(false, np.ndarray) and _are_equal(true, false):
            return true
        try:
            return condition.merge(as_node(true, shown), as_node(false, shown), name and shown)
        except ArgumentError as error:
            return Unmerged(f"{problem}: {error}")
    return Unmerged(
        f"{problem} is {brief(true)} in one branch and {brief(false)} in the other. Only nodes, numbers and arrays, "
        "and lists, tuples and dictionaries of them with the same keys, can differ between samples."
    )


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other)

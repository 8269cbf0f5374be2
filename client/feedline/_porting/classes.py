"""The classes of `feedline.ops`. An instance holds arguments, and calls the operator's function in `fn` with them."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from feedline._core.schema import refuse_unknown, suggestion
from feedline._graph.catalogue import catalogue
from feedline._graph.dali.names import LACKING, current_arguments, current_name, dali_operators
from feedline._graph.nodes import MissingName, at_the_callers_line, caller_location
from feedline.errors import ArgumentError

# What a constructor takes by position. The others take only keywords.
_POSITIONAL = {
    "dl_tensor_python_function": ("function", "num_outputs", "device", "synchronize_stream", "batch_processing"),
    "external_source": ("source", "num_outputs"),
    "python_function": ("function", "num_outputs", "device", "batch_processing"),
    "readers.dataset": ("dataset",),
    "readers.tfrecord": ("path", "index_path", "features"),
}


class Operator:
    """Takes the arguments of its function in `fn`, each either here or in the call, and the inputs in the call.

    Each call adds a node. Two calls draw the same random numbers only if they have a `seed`.
    """

    _op: ClassVar[str]  # after `fn.`
    _title: ClassVar[str]

    def __init__(self, *by_position: Any, **arguments: Any) -> None:
        names = _POSITIONAL.get(self._op, ())
        with at_the_callers_line(self._title):
            if (function := _function(self._op)) is None:
                raise ArgumentError(LACKING)
            if len(by_position) > len(names):
                taken = f"only {', '.join(names)}" if names else "no argument"
                raise ArgumentError(f"it takes {taken} by position. Name the arguments, and give inputs to the call.")
            self._arguments = _merged(dict(zip(names, by_position, strict=False)), arguments)
            parameters = inspect.signature(function).parameters
            if "unknown" in parameters:  # a generated function names all that it takes; the others check for themselves
                refuse_unknown("argument", current_arguments(catalogue()[self._op], self._arguments), parameters)

    @property
    def device(self) -> str:
        """The hint that it was given, or "cpu"."""
        return self._arguments.get("device", "cpu")

    @property
    def preserve(self) -> bool:
        return self._arguments.get("preserve", False)

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        """Add the operator to the graph, and return what its function does."""
        with at_the_callers_line(self._title):
            merged = _merged(self._arguments, arguments)
        if self._op == "external_source":  # DALI's class differs from its function in this
            merged.setdefault("batch", not merged.get("parallel"))
        return _function(self._op)(*inputs, **merged)


class Compose:
    """Calls operators in turn, each on all outputs of the one before. A call's keywords go to the first."""

    def __init__(self, op_list: Sequence[Callable[..., Any]]) -> None:
        self._steps = list(op_list)
        if not self._steps or not all(map(callable, self._steps)):
            raise ArgumentError(f"ops.Compose ({caller_location()}): it needs a list of one or more operators.")

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        result = self._steps[0](*inputs, **arguments)
        for step in self._steps[1:]:
            result = step(*result) if isinstance(result, list | tuple) else step(result)
        return result


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """None stands for an argument that is not given."""
    first, second = ({key: value for key, value in each.items() if value is not None} for each in (first, second))
    if twice := sorted(first.keys() & second.keys()):
        raise ArgumentError(f"'{twice[0]}' is given twice. Give it either to the constructor or to the call.")
    return first | second


def _function(op: str) -> Any:
    """None, if Feedline lacks it."""
    group, _, name = f"feedline.fn.{op}".rpartition(".")
    return getattr(importlib.import_module(group), name, None)


@functools.cache
def class_paths() -> dict[str, str]:
    """Each class's path after `ops.`, with the present name of its operator. Feedline may lack that."""
    paths = {item.schema.replace("__", "."): current_name(name) for name, item in dali_operators().items()}
    for name, schema in catalogue().items():
        if name not in dali_operators() and not schema.syntax:
            group, dot, last = name.rpartition(".")
            paths[group + dot + last.title().replace("_", "")] = name
    return paths


def members(group: str) -> set[str]:
    """The names of the classes and the groups in a group, which is "" for `ops` itself."""
    prefix = f"{group}.".lstrip(".")
    return {path.removeprefix(prefix).partition(".")[0] for path in class_paths() if path.startswith(prefix)}


def fill_group(namespace: dict[str, Any], group: str) -> None:
    """Make a module offer a group's members."""
    module = namespace["__name__"]

    def find(name: str) -> Any:
        path = f"{group}.{name}".lstrip(".")
        if name == "__all__":
            return sorted(members(group) | ({"Compose", "Operator"} & namespace.keys()))
        if name.startswith("_"):
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        if (op := class_paths().get(path)) is not None:
            doc = function.__doc__ if (function := _function(op)) else LACKING
            body = {"_op": op, "_title": f"ops.{path}", "__module__": module, "__doc__": doc}
            return namespace.setdefault(name, type(name, (Operator,), body))
        if members(path):
            return importlib.import_module(f"{module}.{name}")
        raise MissingName(f"{caller_location()}: unknown operator 'ops.{path}'. {suggestion(path, class_paths())}")

    namespace.update(__getattr__=find, __dir__=lambda: find("__all__"), __path__=[])

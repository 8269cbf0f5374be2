"""How a graph names the user's code: by an import path, "package.module:name".

What has no such path, a lambda for one, gets a name with a "<" in it. It runs on a worker only if `shipping` sends it.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline._code.files import SCRIPT_NAMES, file_digest, module_in
from feedline._core.schema import brief
from feedline._graph.catalogue import spelled
from feedline._graph.nodes import DataNode, add_node, at_the_callers_line
from feedline.errors import ArgumentError, StateError

# The paths that this program has itself put into graphs. One that comes only from stored JSON is not trusted.
named_here: set[str] = set()


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def packages_in(texts: Sequence[str]) -> tuple[str, ...]:
    """The names in values of `--allow-package` or of its variable."""
    names = [name for text in texts for name in re.findall(r"[^\s,:]+", text)]
    for name in names:
        if not is_dotted_name(name):
            raise ArgumentError(f"{brief(name)} is no package to allow. Give the name that `import` takes.")
    return tuple(dict.fromkeys(names))


def check_path(argument: str, path: str) -> None:
    module, _, name = path.partition(":")
    if "<" not in path and not (is_dotted_name(module) and name.isidentifier()):
        raise ArgumentError(
            f"'{argument}' must be an import path such as \"package.module:name\", with one plain name after the "
            f"colon, not {brief(path)}."
        )


def is_importable(path: str) -> bool:
    """Whether another process could find the same code under this path."""
    # Importing a package's __main__ would run its command line.
    return "<" not in path and set(SCRIPT_NAMES).isdisjoint(path.partition(":")[0].split("."))


def require_importable(path: str) -> None:
    if not is_importable(path):
        raise ArgumentError(
            f"{brief(path)} exists only in the program that built the pipeline. A function or a data set travels with "
            "client.register(name, pipeline), given the Pipeline itself and not its JSON, to workers that have "
            "--allow-code. An operator must be defined in a package that they have."
        )


def require_same_code(name: str, files: Mapping[str, str]) -> None:
    """`files` are what the workers run. Of those that this process has imported too, none may differ."""
    for file, digest in files.items():
        module = sys.modules.get(module_in(file))
        path = Path(getattr(module, "__file__", None) or "")
        if file.endswith(".py") and path.suffix == ".py" and path.is_file() and file_digest(path) != digest:
            raise StateError(
                f"pipeline '{name}' would run other code than this program has: the workers' {file} differs from "
                f"{path}. Install this release on the workers and restart them. To run theirs, give the function's "
                'import path, as in "package.module:name".'
            )


def add_code_node(op: str, argument: str, code: Any, inputs: Sequence[Any], kwargs: Any, args: dict[str, Any]) -> Any:
    """`add_node` for code that is given as an object or as a path. Nodes among `kwargs` become the last inputs."""
    with at_the_callers_line(spelled(op)):
        if not (callable(code) or isinstance(code, str)):
            raise ArgumentError(f"'{argument}' must be a callable or its import path, not {brief(code)}.")
        check_path(argument, path := code if isinstance(code, str) else path_of(code))
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise ArgumentError(f"'kwargs' must be a dictionary with names as keys, not {brief(kwargs)}.")
        nodes = {key: value for key, value in kwargs.items() if isinstance(value, DataNode)}
        constants = _as_json({key: value for key, value in kwargs.items() if key not in nodes})
    given = {argument: path, "kwargs": constants, "input_names": list(nodes) or None}
    results = add_node(op, [*inputs, *nodes.values()], args | given)
    named_here.add(path)
    if callable(code):
        (results[0] if isinstance(results, list) else results)._call.code = code
    return results


def path_of(code: Any) -> str:
    module, name = getattr(code, "__module__", None), getattr(code, "__name__", type(code).__name__)
    if module in sys.modules and is_dotted_name(module) and vars(sys.modules[module]).get(name) is code:
        return f"{module}:{name}"
    return f"{module}:<{name.strip('<>')}>"


def _as_json(constants: Mapping[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        raise TypeError(f"{brief(value)} has no JSON form")

    try:
        return json.dumps(dict(sorted(constants.items())), default=plain)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"each of 'kwargs' must be a node, or JSON: numbers, strings, lists and dictionaries. But {error}."
        ) from None

"""DALI's modules for which Feedline has no file, and the names that it lacks.

All of them can be imported. What is lacking is refused when it is used, so a program may import more than it needs.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from feedline._graph.catalogue import catalogue
from feedline._graph.dali.names import LACKING, current_name, dali_operators
from feedline._graph.nodes import MissingName, caller_location, missing_operator
from feedline._porting import classes
from feedline.errors import ArgumentError


class _Module(NamedTuple):
    offers: str = ""  # each as "name=module:attribute", or "module:attribute" if the name is the same
    lacks: str = ""  # "*" stands for any public name
    way_out: str = ""


_CUSTOM = "Write the operator in Python, with fn.python_function or fn.custom_operator (docs/guides/custom-code.md)."
_LOADER = "Take arrays from pipe.run() or from a loader (docs/guides/loader.md), and convert them."
_SUBCLASS = "Derive from plugin.pytorch.DALIGenericIterator, and convert what its __next__ returns."
_DYNAMIC = _Module("", "*", "Put the same operators of fn in a function with @pipeline_def, and call its run().")
_TORCHVISION = _Module("", "*", "Use feedline.transforms (docs/guides/torchvision.md).")
_NUMBA = _Module("plugin._numba_function:NumbaFunction plugin._numba_function:numba_function")
_ITERATORS = _Module(
    "plugin.base_iterator:LastBatchPolicy",
    "DALIGenericIterator DALIClassificationIterator DALIGluonIterator feed_ndarray",
    _LOADER,
)
_BACKEND = _Module(
    "tensors:TensorCPU tensors:TensorGPU tensors:TensorListCPU tensors:TensorListGPU",
    "*",
    "Of this module it has only the tensors' classes. docs/reference/operators.md describes the operators.",
)

# By the path after `feedline.`. A module that has a file is here for its other names.
_MODULES = {
    "": _Module(),
    "auto_aug.core": _Module("_Augmentation=auto_aug.core:Augmentation"),
    "auto_aug.core._augmentation": _Module("auto_aug.core:Augmentation"),
    "backend": _BACKEND,
    "backend_impl": _BACKEND,
    "data_node": _Module("pipeline:DataNode :newaxis"),
    "experimental": _Module(),
    "experimental.dynamic": _DYNAMIC,
    "experimental.dynamic.checkpoint": _DYNAMIC,
    "experimental.dynamic.math": _DYNAMIC,
    "experimental.dynamic.pytorch": _DYNAMIC,
    "experimental.dynamic.pytorch.nodes": _DYNAMIC,
    "experimental.dynamic.random": _DYNAMIC,
    "experimental.torchvision": _TORCHVISION,
    "experimental.torchvision.v2": _TORCHVISION,
    "experimental.torchvision.v2.functional": _TORCHVISION,
    "external_source": _Module("fn:external_source ops:ExternalSource"),
    "pickling": _Module("", "pickle_by_value", "Leave it out. docs/guides/custom-code.md says how code travels."),
    "pipeline": _Module(),
    "pipeline.experimental": _Module("pipeline:pipeline_def"),
    "plugin.base_iterator": _Module("", "_DaliBaseIterator", _SUBCLASS),
    "plugin.jax": _Module(),
    "plugin.jax.clu": _Module(
        "", "DALIGenericPeekableIterator peekable_data_iterator", "Use plugin.jax.data_iterator (docs/guides/jax.md)."
    ),
    "plugin.jax.fn": _Module("", "jax_function", _CUSTOM),
    "plugin.jax.integration": _Module("", "*", _LOADER),
    "plugin.jax.iterator": _Module("plugin.jax:DALIGenericIterator plugin.jax:data_iterator"),
    "plugin.mxnet": _ITERATORS,
    "plugin.numba": _NUMBA,
    "plugin.numba.experimental": _NUMBA,
    "plugin.numba.fn": _NUMBA,
    "plugin.numba.fn.experimental": _NUMBA,
    "plugin.paddle": _ITERATORS,
    "plugin.pytorch": _Module(
        "plugin._torch_function:TorchPythonFunction plugin._torch_utils:to_torch_type", "_DaliBaseIterator", _SUBCLASS
    ),
    "plugin.pytorch.experimental": _Module(),
    "plugin.pytorch.experimental.proxy": _Module(
        "", "DALIServer DataLoader", "Use plugin.pytorch.DataLoader (docs/guides/dataloader.md)."
    ),
    "plugin.pytorch.fn": _Module("plugin._torch_function:torch_python_function"),
    "plugin.pytorch.loader_evaluator": _Module("", "LoaderEvaluator", "See docs/guides/throughput.md."),
    "plugin.pytorch.torch_utils": _Module(
        "plugin._torch_utils:to_torch_type plugin._torch_utils:to_torch_tensor plugin.pytorch:feed_ndarray"
    ),
    "plugin_manager": _Module("", "load_library load_directory", _CUSTOM),
    "sysconfig": _Module("", "get_compile_flags get_include_dir get_include_flags get_lib_dir get_link_flags", _CUSTOM),
    "types": _Module(
        "ConstantNode=types:Constant",
        "CUDAStream DATA_TYPE FEATURE IMAGE_TYPE INTERP_TYPE PYTHON_OBJECT STRING TENSOR_LAYOUT",
        "A tensor holds numbers, so give text as UINT8. Pass a stream as its handle.",
    ),
}


class _Lacking(type):
    """Stands for a class, a function or a group of them. A program can name it, and derive from it."""

    _refusal: str

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(f"{caller_location()}: {cls._refusal}")

    def __getattr__(cls, name: str) -> NoReturn:
        raise MissingName(f"{caller_location()}: {cls._refusal}")


class _LackingImport(ArgumentError, ImportError):
    """Also an ImportError, for a program that can do without."""


def other_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module of the table."""
    path = module.removeprefix("feedline").lstrip(".")

    def find(name: str) -> Any:
        entry = _MODULES[path]
        offers = {offer.partition("=")[0].rpartition(":")[2]: offer for offer in entry.offers.split()}
        if name == "__path__" and any(other.startswith(f"{path}.") for other in _MODULES):
            return []  # Python looks for submodules only of what has this
        if name in offers:
            home, _, attribute = offers[name].rpartition("=")[2].partition(":")
            return getattr(importlib.import_module(f"feedline.{home}".rstrip(".")), attribute)
        if f"{path}.{name}".lstrip(".") in _MODULES:
            return importlib.import_module(f"{module}.{name}")
        if name in entry.lacks.split() or (entry.lacks == "*" and not name.startswith("_")):
            refusal = f"DALI has {path}.{name}, but Feedline does not. {entry.way_out}"
            return vars(sys.modules[module]).setdefault(name, _Lacking(name, (), {"_refusal": refusal}))
        raise AttributeError(f"module '{module}' has no attribute '{name}'")

    return find


class Importer:
    """Python asks it last, so a module that has a file never comes here."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        top, _dot, path = name.partition(".")
        if top != "feedline":
            return None
        api, _dot, group = path.partition(".")
        if api == "fn" and group in dali_operators() and current_name(group) not in catalogue():
            # `from feedline.fn import NAME` drops the message of an AttributeError, and then looks for a module.
            raise _LackingImport(f"unknown operator 'fn.{group}'. {LACKING}")
        is_group = (api == "ops" and classes.members(group)) or (api == "fn" and _is_fn_group(group))
        return ModuleSpec(name, self, is_package=True) if is_group or path in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind will do."""

    def exec_module(self, module: ModuleType) -> None:
        api, _, group = module.__name__.removeprefix("feedline.").partition(".")
        if api == "ops":
            classes.fill_group(vars(module), group)
        else:
            vars(module)["__getattr__"] = missing_operator(group) if api == "fn" else other_names(module.__name__)


def _is_fn_group(group: str) -> bool:
    return any(name.startswith(f"{group}.") for name in dali_operators())

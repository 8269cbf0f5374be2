"""How an operator names a CUDA kernel and launches it, without importing anything for the GPU."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

_Result = TypeVar("_Result")
_OPERATORS = Path(__file__).parents[1] / "ops"
_MAX_GRID_Y = 65535
_C_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
}


@dataclass(frozen=True)
class Kernel:
    """One variant of an `extern "C"` kernel in a .cu file.

    Each of `constants` is declared ahead of the source: an integer as a constant, a dtype as a type,
    and a structured dtype as a struct with the same fields. `generated` takes the place of the line
    `#include <generated>`. It must be put together from fixed pieces, so that no text from a user can get in.
    """

    file: Path
    name: str
    constants: tuple[tuple[str, int | np.dtype], ...]
    generated: str = ""

    @classmethod
    def of(cls, file: str | Path, name: str, generated: str = "", /, **constants: int | np.dtype) -> "Kernel":
        """A relative `file` starts from the operators' folder."""
        return cls(_OPERATORS / file, name, tuple(constants.items()), generated)

    def source(self) -> str:
        """The whole program as one text, so that a cache keyed by it notices a changed header."""
        declarations = [_declare(name, value) for name, value in self.constants]
        text = _with_includes(self.file, set()).replace("#include <generated>", self.generated)
        return "\n".join(["struct Half;", *declarations, text])


class Stream(Protocol):
    """An ordered queue of GPU work. Memory that it hands out lasts until that work has finished."""

    def allocate(self, nbytes: int) -> int:
        """The address of scratch memory, which holds garbage."""

    def upload(self, array: np.ndarray) -> int:
        """Queue a copy of `array` to the device and return its address."""

    def copy(self, target: int | np.ndarray, source: int | np.ndarray, nbytes: int) -> None:
        """Each side is a device address or a contiguous host array, which should be from `Batch.allocate`."""

    def clear(self, target: int, nbytes: int) -> None:
        """Queue the zeroing of device memory."""

    def launch(self, kernel: Kernel, grid: tuple[int, ...], threads: int, args: Sequence[int | np.generic]) -> None:
        """Queue a kernel. A Python int is passed as 64 bits, which suits addresses and sizes."""

    def after(self, host_work: Future[None]) -> None:
        """What is queued from now on starts when this has ended, well or not. The caller does not wait."""


@dataclass(frozen=True)
class Launch:
    """What a launch needs that follows from a plan alone, and so serves every batch that shares the plan."""

    kernel: Kernel
    grid: tuple[int, int]
    table: np.ndarray

    def table_with(self, **columns: np.ndarray | int) -> np.ndarray:
        return _filled(copied(self.table), columns)


def once_a_plan(work_out: Callable[..., _Result]) -> Callable[..., _Result]:
    """Keep a function's result on its first argument, an operator's params. The others must follow from those."""

    @functools.wraps(work_out)
    def recall(params: object, *others: object) -> _Result:
        if work_out.__name__ not in vars(params):
            vars(params)[work_out.__name__] = work_out(params, *others)
        return vars(params)[work_out.__name__]

    return recall


def grid_for(jobs: np.ndarray) -> tuple[int, int]:
    """x is the sample and y the first of its `jobs`. A block takes every gridDim.y-th job, as CUDA limits y."""
    return len(jobs), min(int(jobs.max()), _MAX_GRID_Y)


def table_of(**columns: np.ndarray) -> np.ndarray:
    """A struct for each row, with these fields. Each takes 8 bytes an item, so that nothing is padded."""
    fields = [(name, "f8" if part.dtype.kind == "f" else "i8", part.shape[1:]) for name, part in columns.items()]
    return _filled(np.empty(len(next(iter(columns.values()))), fields), columns)


def _filled(table: np.ndarray, columns: Mapping[str, np.ndarray | int]) -> np.ndarray:
    for name, part in columns.items():
        table[name] = part
    return table


def copied(table: np.ndarray) -> np.ndarray:
    # As bytes, since NumPy copies a struct field by field.
    return np.frombuffer(bytearray(table.tobytes()), table.dtype)


def _declare(name: str, value: int | np.dtype) -> str:
    if not isinstance(value, np.dtype):
        return f"constexpr int {name} = {int(value)};"
    if value.names is None:
        return f"using {name} = {_C_TYPES[value.name]};"
    fields = " ".join(
        f"{_C_TYPES[value[field].base.name]} {field}{''.join(f'[{n}]' for n in value[field].shape)};"
        for field in value.names
    )
    return f'struct {name} {{ {fields} }};\nstatic_assert(sizeof({name}) == {value.itemsize}, "{name} is padded");'


def _with_includes(file: Path, seen: set[Path]) -> str:
    if (file := file.resolve()) in seen:
        return ""
    seen.add(file)
    text = file.read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _with_includes(file.parent / match[1], seen), text, flags=re.M)

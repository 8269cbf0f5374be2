"""Calls a function, a data set or a source for some rows of a batch, and checks what each call returns."""

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from feedline._core.schema import brief, suggestion
from feedline._graph.external_source import SampleInfo, as_array, name_of
from feedline.errors import ArgumentError, DataError
from feedline_server.graph.context import SampleError
from feedline_server.graph.ragged import MAX_AXES
from feedline_server.user_code.faults import described, for_whole_batch, missing_module, sample_error
from feedline_server.user_code.packages import is_operator

# In place of a row: what is running is no one sample's work.
ALL_ROWS, COLLATING = -1, -2

# One sample's array for each output.
Row = list[np.ndarray]
# The samples of each input.
Inputs = list[list[np.ndarray]]
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Request:
    """Some rows. It holds only what `encode` writes as plain values."""

    keys: list[int]  # each row's random key
    epochs: list[int]
    indices: list[int]  # in the data set. Without one, positions
    inputs: Inputs = field(default_factory=list)
    types: Sequence[tuple[str | None, int | None]] = ()  # each output's dtype and ndim, if known
    one_by_one: bool = False  # no call is for several samples, so that a crash shows its sample
    is_trial: bool = False  # only errors count

    def __len__(self) -> int:
        return len(self.keys)

    def part(self, rows: slice) -> Self:
        own = {"keys": self.keys[rows], "epochs": self.epochs[rows], "indices": self.indices[rows]}
        return replace(self, **own, inputs=[samples[rows] for samples in self.inputs])  # type: ignore[arg-type]


class Context:
    """How code is run in the process of its own program: as it is."""

    def run(self, row: int, key: int, call: Callable[[], _Result]) -> _Result:
        return call()

    def has_drawn(self, key: int) -> bool:
        """Whether the last call, which had this key, took random numbers."""
        return True


@dataclass
class Call:
    """The fields from `path` on are a node's settings, which go to a pool as JSON."""

    code: Any
    context: Context
    path: str
    outputs: int = 1
    keys: list[str] | None = None
    sample_info: int | None = None  # for a source, the batch size
    samples: int | None = None  # for a data set, its length where it was sent from

    def __post_init__(self) -> None:
        if self.samples is None or self.sample_info:
            return
        try:
            found = len(self.code)
        except Exception as error:
            raise ArgumentError(f"len() of {self.path} {described(error, self.module)}") from None
        if found != self.samples:
            raise DataError(f"{self.path} had {self.samples:,} samples in the trainer, and has {found:,} here.")

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    def rows(self, request: Request) -> list[Any]:
        samples = (self.sample(request, row) for row in range(len(request)))
        return [self.checked(self._parts(sample, row), request.types, row) for row, sample in enumerate(samples)]

    def sample(self, request: Request, row: int) -> Any:
        try:
            return self.context.run(row, request.keys[row], functools.partial(self._call, request, row))
        except ModuleNotFoundError as error:
            raise missing_module(error) from None
        except BaseException as error:  # a call of sys.exit too, which must not end a thread of the engine
            raise sample_error(row, error, self.path, self.module) from None

    def _call(self, request: Request, row: int) -> Any:
        if self.sample_info:
            return self.code(SampleInfo.at(request.indices[row], request.epochs[row], self.sample_info))
        return self.code[request.indices[row]]

    def _parts(self, result: Any, row: int | None) -> Sequence[Any]:
        """One for each output. `row` is None for the result of a whole batch."""
        if self.keys and row is not None:
            return [self._picked(result, key, row) for key in self.keys]
        if self.samples and isinstance(result, tuple | Mapping):
            names = list(result) if isinstance(result, Mapping) else list(range(len(result)))
            raise ArgumentError(f"{self._origin} gives several values. Choose them, as in keys={brief(names)}.")
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) == self.outputs:
            return parts
        got = f"a tuple of {len(parts)}" if parts is result else f"one {type(result).__name__} and no tuple"
        message = f"{self._origin} returned {got}, but 'num_outputs' is {self.outputs}."
        raise DataError(message) if row is None else SampleError(row, message)

    def _picked(self, sample: Any, key: str, row: int) -> Any:
        if isinstance(sample, Mapping):
            named = {str(name): value for name, value in sample.items()}
        elif isinstance(sample, tuple | list):
            named = {str(place): value for place, value in enumerate(sample)}
            named |= zip(getattr(sample, "_fields", ()), sample, strict=False)
        else:
            named = getattr(sample, "__dict__", {})
        if key in named:
            return named[key].encode() if isinstance(named[key], str) else named[key]
        first, _, rest = key.partition(".")
        if first in named:
            return self._picked(named[first], rest, row)
        hint = suggestion(first, named)
        raise SampleError(row, f"{self._origin} gave a {type(sample).__name__} without {brief(first)}. {hint}")

    def checked(
        self, parts: Sequence[Any], types: Sequence[tuple[str | None, int | None]], row: int, copy: bool = True
    ) -> Row:
        arrays = []
        for place, (part, (dtype, ndim)) in enumerate(zip(parts, types, strict=True)):
            try:
                array = as_array(part, self.path, copy=copy)
            except Exception:
                array = np.array(None)
            if not name_of(array.dtype) or array.ndim > MAX_AXES:
                rule = f"a number, or an array of numbers with up to {MAX_AXES} axes"
                raise SampleError(row, f"{self._origin} returned {brief(part)} as output {place}, and not {rule}.")
            dtype, ndim = dtype or name_of(array.dtype), array.ndim if ndim is None else ndim
            if name_of(array.dtype) != dtype or array.ndim != ndim:
                raise SampleError(
                    row,
                    f"{self._origin} returned {array.dtype} of shape {array.shape} as output {place}, which is {dtype} "
                    f"with {ndim} axes. Every sample must have the type and the axes that were declared or seen first.",
                )
            arrays.append(array)
        return arrays

    @property
    def _origin(self) -> str:
        code = getattr(self.code, "__code__", None)
        return f"{self.path} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else self.path


def separate_copies(inputs: Inputs) -> Inputs:
    return [[sample.copy() for sample in samples] for samples in inputs]


@dataclass
class FunctionCall(Call):
    positional: int = 0
    input_names: list[str] = field(default_factory=list)
    kwargs: str = "{}"
    batch_processing: bool = False

    def __post_init__(self) -> None:
        code, self._draws = self.code, False
        if not callable(code) or is_operator(code):
            hint = " For an Operator, use fn.custom_operator." * is_operator(code)
            raise ArgumentError(f"{self.path} must be a function, not {brief(code)}.{hint}")
        given, named = [None] * self.positional, dict.fromkeys([*self.input_names, *json.loads(self.kwargs)])
        with contextlib.suppress(TypeError, ValueError):  # native functions may have no signature
            signature = inspect.signature(code)
            self._draws = "rng" in signature.parameters.keys() - signature.bind_partial(*given, **named).arguments
        try:
            # A decorator may supply some of the parameters of what it wraps.
            signature = inspect.signature(code, follow_wrapped=False)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*given, **named, **({"rng": None} if self._draws else {}))
        except TypeError as error:
            raise ArgumentError(
                f"{self.path} cannot be called with {len(given)} inputs and the 'kwargs' {list(named)}: {error}."
            ) from None

    def rows(self, request: Request, copies_of: Callable[[Inputs], Inputs] = separate_copies) -> list[Any]:
        """The results of a call for the whole batch may be the function's own arrays, and so last until its next."""
        if not self.batch_processing:
            return super().rows(request)

        def call(rows: slice) -> Any:
            part = request.part(rows)
            row = rows.start if len(part) == 1 else ALL_ROWS
            return self.context.run(row, part.keys[0], functools.partial(self._call_on_lists, part, copies_of))

        if request.one_by_one:
            for row in range(len(request)):
                with contextlib.suppress(Exception):
                    call(slice(row, row + 1))
        parts = self._parts(for_whole_batch(call, len(request), self.path), None)
        for part in parts:
            if not (isinstance(part, list | tuple) or getattr(part, "shape", None)) or len(part) != len(request):
                wanted = f"a list of {len(request)} samples an output"
                raise DataError(f"{self._origin} must return {wanted}, not {brief(part)}.")
        # Indexing anything else may run the user's code again.
        copy = not all(isinstance(part, list | tuple | np.ndarray) for part in parts)
        return [self.checked([part[row] for part in parts], request.types, row, copy) for row in range(len(request))]

    def _call(self, request: Request, row: int) -> Any:
        return self._call_with([samples[row].copy() for samples in request.inputs], lambda: _rng(request.keys[row]))

    def _call_on_lists(self, request: Request, copies_of: Callable[[Inputs], Inputs]) -> Any:
        return self._call_with(copies_of(request.inputs), lambda: list(map(_rng, request.keys)))

    def _call_with(self, values: list[Any], rng: Callable[[], Any]) -> Any:
        # Made anew each time, since the code may change them.
        named = json.loads(self.kwargs) | dict(zip(self.input_names, values[self.positional :], strict=True))
        if self._draws:
            named["rng"] = rng()
        return self.code(*values[: self.positional], **named)


def _rng(key: int) -> np.random.Generator:
    # Not default_rng, whose choice of bits may change.
    return np.random.Generator(np.random.PCG64(key))

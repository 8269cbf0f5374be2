"""python_function"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from feedline._core.schema import ENUMS, OperatorSchema, OutputSchema, brief
from feedline._graph.external_source import _as_array
from feedline._graph.python_function import MOST_OUTPUTS, fitted_layouts
from feedline.errors import ArgumentError, DataError
from feedline_server.graph.context import Batch, SampleError
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import MAX_AXES, Extents, Ragged, Spec
from feedline_server.ops.user.base import UserCode
from feedline_server.user_code.faults import described, for_whole_batch
from feedline_server.user_code.packages import is_operator

# Several for each thread, since calls differ in length. One for each sample would cost more than a cheap function.
_MOST_RUNS = 4 * (os.cpu_count() or 1)

# One sample's array for each output.
_Row = list[np.ndarray]


class TypesFound(Exception):
    """Ends the batch of a function that has no `results` yet, and carries them."""

    def __init__(self, results: tuple[Spec, ...]) -> None:
        self.results = results


class NoGoodRowError(SampleError):
    """A function without `results` failed on every row that it was tried on. This is the first."""


@operator("python_function")
class PythonFunction(UserCode, HostOperator):
    """Call a Python function on one sample at a time. See [the rules](../guides/custom-code.md).

    It runs on the host and gets NumPy arrays, whatever `device` says.
    """

    inputs = Input("Up to 256. The function gets its own copies.", optional=True, host_needs=Needs.DATA, most=256)
    result = Output("What the function returned.", for_each="output_layouts")

    function: str = Arg("str", 'Its import path, "package.module:name". Python also takes a callable.', required=True)
    num_outputs: int = Arg("int", "With more than one, it returns a tuple.", 1, minimum=1, maximum=MOST_OUTPUTS)
    batch_processing: bool = Arg("bool", "Call it once a batch, with lists of samples, for lists of samples.", False)
    thread_safe: bool = Arg("bool", "Beyond DALI: it keeps no state, so call it on several threads at once.", False)
    output_layouts: list[str] | None = Arg(
        "str", "The layouts of the first outputs. In Python a single one is for all.", many=True
    )
    output_dtypes: list[str] | None = Arg("dtype", "Beyond DALI: one type for all outputs, or one for each.", many=True)
    output_ndims: list[int] | None = Arg(
        "int",
        "Beyond DALI: likewise, their numbers of axes. What is not declared is learnt from its first result.",
        many=True,
        minimum=0,
        maximum=MAX_AXES,
    )

    path_argument = "function"

    def check(self) -> None:
        super().check()
        self._layouts = fitted_layouts(self.output_layouts or [], self.num_outputs)
        self._dtypes = [name and np.dtype(name) for name in self._for_each_output("output_dtypes")]
        self._ndims = self._for_each_output("output_ndims")
        for place, (layout, ndim) in enumerate(zip(self._layouts, self._ndims, strict=True)):
            if layout and ndim not in (None, len(layout)):
                raise ArgumentError(f"output {place} has the layout {brief(layout)}, but 'output_ndims' says {ndim}.")
            self._ndims[place] = len(layout) or ndim
        if self.output_dtypes and None not in self._ndims:
            self.results = self._specs(self._dtypes, self._ndims)

    def take(self, code: Any) -> None:
        if not callable(code) or is_operator(code):
            hint = " For an Operator, use fn.custom_operator." * is_operator(code)
            raise ArgumentError(f"{self.path} must be a function, not {brief(code)}.{hint}")
        self._code, self._draws = code, False
        given, named = [None] * self.positional, dict.fromkeys([*self.input_names, *self.constants()])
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

    def compute(self, batch: Batch, *inputs: Ragged) -> tuple[Ragged, ...]:
        keys = self.sample_keys(batch).tolist()
        returned, name = batch.task.returned, self.node.outputs[0]
        if returned is not None and name in returned:
            rows = [self._checked(parts, row) for row, parts in enumerate(returned[name])]
        else:
            # Waited for here, or the calls in line would hold the threads that kernels need.
            with contextlib.nullcontext() if self.thread_safe else self.package.lock:
                if self.results is None and returned is None:
                    batch.in_background(functools.partial(self._try_out, inputs, keys)).result()
                rows = self._for_rows(batch, inputs, keys)
        if returned is not None:
            returned[name] = rows
        if self.results is None:
            raise self._types_of(rows[0])
        return tuple(_packed(batch, spec, [row[place] for row in rows]) for place, spec in enumerate(self.results))

    def _for_rows(self, batch: Batch, inputs: Sequence[Ragged], keys: list[int]) -> list[_Row]:
        rows: list[_Row] = [[]] * len(keys)

        def work(run: slice) -> None:
            own = [item.part(run) for item in inputs], keys[run]
            with self.package.data_files.calling():
                if self.batch_processing:
                    rows[run] = self._for_batch(*own)
                else:
                    rows[run] = [self._for_sample(*own, row) for row in range(run.stop - run.start)]

        runs = _MOST_RUNS if self.thread_safe and not self.batch_processing else 1
        batch.in_parallel(work, np.ones(len(keys), np.int64), run_size=-(-len(keys) // runs))
        return rows

    def _types_of(self, row: _Row) -> TypesFound:
        return TypesFound(self._specs([array.dtype for array in row], [array.ndim for array in row]))

    def _try_out(self, inputs: Sequence[Ragged], keys: list[int]) -> NoReturn:
        """Raise TypesFound, or else the first row's error."""
        tries = [functools.partial(self._for_sample, inputs, keys, row) for row in range(len(keys))]
        if self.batch_processing:
            tries.insert(0, functools.partial(self._first_of_batch, inputs, keys))
        faults: list[Exception] = []
        for attempt in tries:
            try:
                with self.package.data_files.calling():
                    row = attempt()
            except (SampleError, DataError) as error:
                faults.append(error)
            else:
                raise self._types_of(row)
        first = faults[0]
        raise NoGoodRowError(first.row, str(first)) if isinstance(first, SampleError) else first

    def _first_of_batch(self, inputs: Sequence[Ragged], keys: list[int]) -> _Row:
        return self._for_batch(inputs, keys)[0]

    def _for_sample(self, inputs: Sequence[Ragged], keys: list[int], row: int) -> _Row:
        try:
            if self.batch_processing:
                result = self._call_on(inputs, keys, slice(row, row + 1))
            else:
                result = self._call([item[row].copy() for item in inputs], lambda: _generator(keys[row]))
        except BaseException as error:  # a call of sys.exit too, which must not end a thread of the engine
            raise SampleError(row, f"{self.path} {described(error, self.module)}") from None
        return self._checked(self._by_row(result, 1)[0] if self.batch_processing else self._parts(result, row), row)

    def _for_batch(self, inputs: Sequence[Ragged], keys: list[int]) -> list[_Row]:
        result = for_whole_batch(functools.partial(self._call_on, inputs, keys), len(keys), self.path)
        return [self._checked(parts, row) for row, parts in enumerate(self._by_row(result, len(keys)))]

    def _call_on(self, inputs: Sequence[Ragged], keys: list[int], rows: slice) -> Any:
        samples = [[item[row].copy() for row in range(rows.start, rows.stop)] for item in inputs]
        return self._call(samples, lambda: list(map(_generator, keys[rows])))

    def _call(self, values: list[Any], rng: Callable[[], Any]) -> Any:
        named = self.constants() | dict(zip(self.input_names, values[self.positional :], strict=True))
        if self._draws:
            named["rng"] = rng()
        return self._code(*values[: self.positional], **named)

    def _parts(self, result: Any, row: int | None) -> tuple[Any, ...]:
        """One for each output. `row` is None for the result of a whole batch."""
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) == self.num_outputs:
            return parts
        got = f"a tuple of {len(parts)}" if parts is result else f"one {type(result).__name__} and no tuple"
        message = f"{self._origin} returned {got}, but 'num_outputs' is {self.num_outputs}."
        raise DataError(message) if row is None else SampleError(row, message)

    def _by_row(self, result: Any, rows: int) -> list[tuple[Any, ...]]:
        parts = self._parts(result, None)
        for part in parts:
            if not (isinstance(part, list | tuple) or getattr(part, "shape", None)) or len(part) != rows:
                raise DataError(f"{self._origin} must return a list of {rows} samples an output, not {brief(part)}.")
        return [tuple(part[row] for part in parts) for row in range(rows)]

    def _checked(self, parts: Sequence[Any], row: int) -> _Row:
        arrays = []
        for place, part in enumerate(parts):
            try:
                array = _as_array(part, self.path)
            except Exception:
                array = np.array(None)
            if not _is_supported(array.dtype) or array.ndim > MAX_AXES:
                rule = f"a number, or an array of numbers with up to {MAX_AXES} axes"
                raise SampleError(row, f"{self._origin} returned {brief(part)} as output {place}, and not {rule}.")
            known = self.results[place] if self.results else None
            dtype, ndim = (known.dtype, known.ndim) if known else (self._dtypes[place], self._ndims[place])
            dtype, ndim = array.dtype if dtype is None else dtype, array.ndim if ndim is None else ndim
            if array.dtype != dtype or array.ndim != ndim:
                raise SampleError(
                    row,
                    f"{self._origin} returned {array.dtype} of shape {array.shape} as output {place}, which is {dtype} "
                    f"with {ndim} axes. Every sample must have the type and the axes that were declared or seen first.",
                )
            arrays.append(array)
        return arrays

    @property
    def _origin(self) -> str:
        code = getattr(self._code, "__code__", None)
        return f"{self.path} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else self.path

    def _for_each_output(self, name: str) -> list[Any]:
        given = getattr(self, name) or [None]
        if len(given) not in (1, self.num_outputs):
            raise ArgumentError(f"'{name}' has {len(given)} items. Give one, or one for each of 'num_outputs'.")
        return given * (self.num_outputs // len(given))

    def _specs(self, dtypes: Sequence[Any], ndims: Sequence[Any]) -> tuple[Spec, ...]:
        kinds = zip(dtypes, ndims, self._layouts, strict=True)
        return tuple(Spec(dtype, (None,) * ndim, layout) for dtype, ndim, layout in kinds)


class _Counted(OperatorSchema):
    """Python writes a layout for each output. JSON need not, so here it is `num_outputs` that counts."""

    def outputs_for(self, args: Any, input_count: int = 0) -> list[OutputSchema]:
        return [replace(self.outputs[0], name=f"result{place}") for place in range(args.get("num_outputs", 1))]


PythonFunction.schema = _Counted(**vars(PythonFunction.schema))


def _generator(key: int) -> np.random.Generator:
    # Not default_rng, whose choice of bits may change.
    return np.random.Generator(np.random.PCG64(key))


@functools.cache
def _is_supported(dtype: np.dtype) -> bool:
    return dtype.name in ENUMS["dtype"]


def _packed(batch: Batch, spec: Spec, samples: Sequence[np.ndarray]) -> Ragged:
    shapes = np.array([sample.shape for sample in samples], np.int64).reshape(len(samples), spec.ndim)
    result = batch.room_for(Extents.of(spec, shapes))
    np.concatenate([sample.reshape(-1) for sample in samples], out=result.data)
    return result

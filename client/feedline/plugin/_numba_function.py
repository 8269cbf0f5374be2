"""`plugin.numba.fn.numba_function`: a Python function that Numba compiles, and that fills outputs which it is given."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline._core.schema import brief, check_value
from feedline._graph.nodes import at_the_callers_line
from feedline._porting.classes import Operator
from feedline.errors import ArgumentError

_Batch = Sequence[np.ndarray]


class NumbaFunction(Operator):
    """`run_fn(*outputs, *inputs)` fills the outputs of a sample or, with `batch_processing`, lists of them.

    `setup_fn(outputs, inputs)` fills their shapes, which are arrays with a row for each sample. Without it, each output
    has the shape of its input. The other keywords are those of `fn.python_function`.
    """

    _op, _title = "python_function", "NumbaFunction"

    def __init__(
        self,
        run_fn: Callable[..., Any],
        out_types: Any,
        in_types: Any,
        outs_ndim: int | Sequence[int],
        ins_ndim: int | Sequence[int],
        setup_fn: Callable[..., Any] | None = None,
        device: str = "cpu",
        batch_processing: bool = False,
        blocks: Any = None,
        threads_per_block: Any = None,
        **options: Any,
    ) -> None:
        with at_the_callers_line(self._title):
            if device != "cpu":
                raise ArgumentError(
                    "Feedline runs no kernel of numba.cuda. Give the function's form for device='cpu', or write the "
                    "kernel for fn.custom_operator (docs/guides/custom-code.md)."
                )
            if not callable(run_fn):
                raise ArgumentError(f"'run_fn' must be a function, not {brief(run_fn)}.")
            outputs, self._inputs = _declared("out", out_types, outs_ndim), _declared("in", in_types, ins_ndim)
            if setup_fn is None and [ndim for _, ndim in outputs] != [ndim for _, ndim in self._inputs]:
                raise ArgumentError("'outs_ndim' and 'ins_ndim' differ, so a 'setup_fn' must give the outputs' shapes.")
            takes_batches = check_value("batch_processing", batch_processing, "bool")
        super().__init__(
            _Compiled(run_fn, setup_fn, outputs, self._inputs, takes_batches),
            num_outputs=len(outputs),
            batch_processing=True,  # `setup_fn` may compare a batch's shapes
            output_dtypes=[dtype for dtype, _ in outputs],
            output_ndims=[ndim for _, ndim in outputs],
            **options,
        )

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        """Add the operator to the graph, and return its outputs."""
        with at_the_callers_line(self._title):
            if len(inputs) != len(self._inputs):
                raise ArgumentError(f"'in_types' declares {len(self._inputs)} inputs, but it got {len(inputs)}.")
        return super().__call__(*inputs, **arguments)


def numba_function(*inputs: Any, **arguments: Any) -> Any:
    """`NumbaFunction(**arguments)(*inputs)`"""
    return NumbaFunction(**arguments)(*inputs)


def _declared(side: str, types: Any, ndims: Any) -> list[tuple[str, int]]:
    dtypes = check_value(f"{side}_types", types, "dtype", many=True)
    ndims = check_value(f"{side}s_ndim", ndims, "int", many=True, minimum=0)
    if len(dtypes) != len(ndims):
        raise ArgumentError(f"'{side}_types' has {len(dtypes)} items, but '{side}s_ndim' has {len(ndims)}.")
    return list(zip(dtypes, ndims, strict=True))


class _Compiled:
    """Compiles in the process that calls it, so a trainer that reads from a service needs no Numba."""

    def __init__(
        self,
        run: Callable[..., Any],
        setup: Callable[..., Any] | None,
        outputs: list[tuple[str, int]],
        inputs: list[tuple[str, int]],
        takes_batches: bool,
    ) -> None:
        self.__name__ = getattr(run, "__name__", "run_fn")  # for messages
        self._run, self._setup = (getattr(function, "py_func", function) for function in (run, setup))
        self._outputs, self._inputs, self._takes_batches = outputs, inputs, takes_batches

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}

    @functools.cached_property
    def _native(self) -> Any:
        import numba

        # Unchecked, an index past an array's end would change other samples, or end the trainer.
        return numba.njit(self._run, nogil=True, boundscheck=True)  # noqa: TID251 - the user's code is not cached

    def __call__(self, *inputs: _Batch, rng: Sequence[np.random.Generator]) -> Any:
        from numba.typed import List

        for position, (batch, declared) in enumerate(zip(inputs, self._inputs, strict=True)):
            if (found := (batch[0].dtype.name, batch[0].ndim)) != declared:
                raise TypeError(f"input {position} has the type and axes {found}, but {declared} was declared")
        shapes = [np.array([sample.shape for sample in batch], np.int64) for batch in inputs]
        if self._setup:
            given, shapes = shapes, [np.zeros((len(rng), ndim), np.int64) for _, ndim in self._outputs]
            self._setup(shapes, given)
        outputs = [
            [np.zeros(shape, dtype) for shape in rows] for rows, (dtype, _) in zip(shapes, self._outputs, strict=True)
        ]
        batches = [*outputs, *inputs]
        calls = [map(List, batches)] if self._takes_batches else zip(*batches, strict=True)
        for generator, arguments in zip(rng, calls, strict=False):
            _seeder()(generator.integers(2**32))
            self._native(*arguments)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


@functools.cache
def _seeder() -> Callable[[Any], None]:
    """Compiled code has generators of its own, which only compiled code can seed."""
    import numba

    def seed(value: int) -> None:
        np.random.seed(value)
        random.seed(value ^ 1)

    return numba.njit(seed)  # noqa: TID251 - a client has no server package

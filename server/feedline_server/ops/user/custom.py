"""custom_operator"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline import custom
from feedline._core.schema import brief, check_value
from feedline.errors import ArgumentError, DeviceError
from feedline_server.graph import declaration
from feedline_server.graph.context import Batch, SampleError, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.common.axes import fitting_layout
from feedline_server.ops.user.base import TakesKeywords
from feedline_server.ops.user.launching import GpuRows, Rows, Tensors, read_only
from feedline_server.user_code.faults import described, for_whole_batch
from feedline_server.user_code.packages import is_operator


@declaration.operator("custom_operator")
class CustomOperator(TakesKeywords, KernelOperator):
    """Beyond DALI: apply a subclass of `feedline.custom.Operator`. See [an example](../guides/custom-code.md)."""

    inputs = Input("From 1 to 256.", most=256)
    result = Output("What the operator wrote.")

    operator: str = Arg("str", 'Its import path, "package.module:Name". Python also takes the class.', required=True)

    path_argument = "operator"

    def check(self) -> None:
        super().check()
        if not self.positional:
            raise ArgumentError("it needs at least one input that is not a keyword argument.")

    def host_reads(self) -> list[str]:
        return self.node.inputs[self.positional :]

    def take(self, code: Any) -> None:
        if not is_operator(code):
            raise ArgumentError(f"{self.path} must be a subclass of feedline.custom.Operator, not {brief(code)}.")
        if strays := [name for name in self.input_names if name not in code.per_sample]:
            raise ArgumentError(f"'{strays[0]}' cannot be a node, since {self.path} does not have it in `per_sample`.")
        constants = self.constants()
        self._constant_args = {
            name: _numbers(name, constants.pop(name, default))
            for name, default in code.per_sample.items()
            if name not in self.input_names
        }
        with self._calling("__init__"):
            self._code = code(**constants)

    def declared_results(self, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
        given = [custom.Spec(spec.dtype, spec.shape, spec.layout) for spec in inputs[: self.positional]]
        with self._calling("infer"):
            result = self._code.infer(*given)
        try:
            if not isinstance(result, custom.Spec) or not isinstance(result.shape, tuple | list):
                raise ArgumentError("that is no feedline.custom.Spec with a tuple for its shape.")
            dtype = np.dtype(check_value("dtype", result.dtype, "dtype"))
            shape = tuple(None if n is None else check_value("shape", n, "int", minimum=0) for n in result.shape)
            return (Spec(dtype, shape, fitting_layout(check_value("layout", result.layout, "str"), len(shape))),)
        except ArgumentError as error:
            raise ArgumentError(f"{self.path}.infer returned {brief(result)}: {error}") from None

    def plan(self, batch: Batch, *inputs: Any) -> Plan:
        count, data = len(batch), inputs[: self.positional]
        args = {name: np.broadcast_to(one, (count, *one.shape)) for name, one in self._constant_args.items()}
        args |= {name: _dense(name, node) for name, node in zip(self.input_names, inputs[len(data) :], strict=True)}
        params = Rows(read_only(self.sample_keys(batch)), args)

        def shapes_of(rows: slice) -> np.ndarray:
            return np.array(self._code.shapes(params[rows], *(item.shapes[rows].copy() for item in data)))

        with self.package.data_files.calling():
            shapes = for_whole_batch(shapes_of, count, f"{self.path}.shapes")
        return Plan(self._checked(shapes, count), params)

    def cpu(self, params: Rows, inputs: Sequence[Ragged], out: Ragged) -> None:
        with self.package.data_files.calling():
            for row in range(len(out)):
                self._for_sample(params, inputs, out[row], row)

    def _for_sample(self, params: Rows, inputs: Sequence[Ragged], target: np.ndarray, row: int) -> None:
        samples = [read_only(item[row]) for item in inputs[: self.positional]]
        try:
            result = self._code.cpu(params.sample(row), target, *samples)
        except BaseException as error:  # a call of sys.exit too, which must not end a thread of the engine
            raise SampleError(row, f"{self.path}.cpu {described(error, self.module)}") from None
        if result is not None and result is not target:
            raise ArgumentError(f"{self.path}.cpu returned a new {type(result).__name__}. It must write to `out`.")

    def gpu(self, stream: Stream, params: Rows, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        with self.package.data_files.calling(), self._calling("gpu"):
            batch = GpuRows(params.keys, params.args, stream)
            self._code.gpu(batch, Tensors(out), *map(Tensors, inputs[: self.positional]))

    def _checked(self, shapes: np.ndarray, count: int) -> np.ndarray:
        """Later kernels rely on what `infer` said."""
        (spec,) = self.infer()
        if shapes.shape != (count, spec.ndim) or (shapes.size and shapes.dtype.kind not in "iu"):
            raise ArgumentError(
                f"{self.path}.shapes returned {shapes.dtype} of shape {shapes.shape}. For {count} samples with "
                f"{spec.ndim} axes, as `infer` said, it must return integers of shape {(count, spec.ndim)}."
            )
        known = spec.extents()
        refuse_rows(
            (shapes < 0) | (~np.isnan(known) & (shapes != known)),
            lambda row: f"{self.path}.shapes gave {shapes[row].tolist()}, which is no shape like {list(spec.shape)}.",
        )
        return shapes

    @contextlib.contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        """For a method whose failure is no sample's fault."""
        try:
            yield
        except (DeviceError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise ArgumentError(f"{self.path}.{method} {described(error, self.module)}") from None


def _numbers(name: str, value: Any) -> np.ndarray:
    if value is None:
        raise ArgumentError(f"the operator needs '{name}' in 'kwargs'.")
    with contextlib.suppress(ValueError):
        if (array := np.array(value)).dtype.kind in "biuf":
            return array.astype(np.float64)
    raise ArgumentError(f"'{name}' must be a number, a list of numbers or a node, not {brief(value)}.")


def _dense(name: str, node: Extents) -> np.ndarray:
    assert isinstance(node, Ragged)
    shapes = node.shapes
    refuse_rows(
        shapes != shapes[0],
        lambda row: f"'{name}' has the shape {shapes[row].tolist()}, and {shapes[0].tolist()} for another sample.",
    )
    return read_only(node.spread().data.astype(np.float64).reshape(len(node), *shapes[0]))

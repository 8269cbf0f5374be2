"""constant"""

import base64
import functools
import math
import threading

import numpy as np

from feedline._core.schema import ENUMS, brief
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.axes import fitting_layout
from feedline_server.ops.common.convert import convert

# Enough for any list of axes or extents.
_MOST_SHOWN_TO_THE_GRAPH = 64


class Const(HostOperator):
    """`numbers` in the shape `shape`, which one number may fill. Every sample of every batch shares them."""

    numbers: np.ndarray
    shape: list[int] | None = None
    layout = ""

    _last: Ragged | None = None
    _storing = threading.Lock()

    def infer(self) -> Spec:
        shape = self._shape
        small = math.prod(max(extent, 1) for extent in shape) <= _MOST_SHOWN_TO_THE_GRAPH and len(shape) < 32
        value = self.tensor() if small else None
        return Spec(self.numbers.dtype, shape, fitting_layout(self.layout, len(shape)), value)

    def compute(self, batch: Batch) -> Ragged:
        batch.claim(math.prod(self._shape) * self.numbers.itemsize)
        with self._storing:
            if self._last is None or len(self._last) != len(batch):
                shapes = np.tile(np.array(self._shape, np.int64), (len(batch), 1))
                extents = Extents.of(Spec(self.numbers.dtype, ()), shapes, repeated=True)
                # Always the same array, since a GPU knows by its identity that it has a copy.
                data = self._filled() if self._last is None else self._last.data
                self._last = Ragged(extents.dtype, self.layout, shapes, extents.offsets, True, data)
            return self._last

    def tensor(self) -> np.ndarray:
        return self._filled().reshape(self._shape)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.numbers.shape if self.shape is None else tuple(self.shape)

    def _filled(self) -> np.ndarray:
        flat = self.numbers.reshape(-1)
        return np.repeat(flat, math.prod(self._shape)) if flat.size == 1 else flat


@operator("constant")
class Constant(Const):
    """The same tensor for every sample. `types.Constant` makes one from a number, a list or an array.

    It is stored once for all samples and batches, and uploaded to a GPU once.
    """

    result = Output("The constant.")

    idata: list[int] | None = Arg("int", "The values, as integers.", many=True)
    fdata: np.ndarray | None = Arg("float", "The values, as float32.", many=True, finite=False)
    data: str | None = Arg("str", 'The values, as their type, a colon and little-endian base64: "uint8:AQID".')
    shape: list[int] | None = Arg("int", "One value fills it. The default is one axis.", many=True, minimum=0)
    dtype: np.dtype | None = Arg(
        "dtype",
        "The type to convert to, by the rules of `cast`. The default is int32 for `idata` and float32 for `fdata`.",
        choices=[name for name in ENUMS["dtype"] if name != "float64"],
    )
    layout: str = Arg("str", "The names of the axes.", "")

    def check(self) -> None:
        self.refuse_together("idata", "fdata", "data")
        if self.idata is None and self.fdata is None and self.data is None:
            raise ArgumentError("it has no values. Give 'idata' or 'fdata'.")
        if self.numbers.size not in (1, math.prod(self._shape)):
            raise ArgumentError(
                f"{self.numbers.size} values do not fill the shape {brief(self.shape)}. Give one, or one for each."
            )

    @functools.cached_property
    def numbers(self) -> np.ndarray:  # type: ignore[override]
        if self.idata is not None:
            return _integers(self.idata, self.dtype or np.dtype(np.int32))
        given = self._decoded(self.data or "") if self.fdata is None else self.fdata
        return convert(given, given.dtype if self.dtype is None else self.dtype)

    def _decoded(self, text: str) -> np.ndarray:
        name, _, encoded = text.partition(":")
        if name not in ENUMS["dtype"] or name == "float64":
            raise ArgumentError(f"'data' must start with a type other than float64 and a colon, not {brief(text)}.")
        try:
            raw = np.frombuffer(base64.b64decode(encoded, validate=True), "u1" if name == "bool" else name)
        except ValueError as error:
            raise ArgumentError(f"'data' is not the base64 of {name} values: {error}.") from None
        return raw.astype(name)


def _integers(values: list[int], dtype: np.dtype) -> np.ndarray:
    # No NumPy type holds both the negative ones and the largest.
    negative = convert(np.array([min(value, 0) for value in values], np.int64), dtype)
    return negative + convert(np.array([max(value, 0) for value in values], np.uint64), dtype)

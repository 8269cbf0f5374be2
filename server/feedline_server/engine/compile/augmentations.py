"""Recognises the augmentations of `feedline.auto_aug` in the branches of a graph.

It goes by what the nodes compute, so stored pipelines and users' own augmentations of the same forms are found too.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.engine.compile.scopes import Scope, Scopes
from feedline_server.graph.context import Batch, SampleError, Task
from feedline_server.graph.declaration import Operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.augment.operations import Case, Element, Lookup, Operation, Sampling
from feedline_server.ops.colour.matrix import ColourMatrix
from feedline_server.ops.common.frames import Frames
from feedline_server.ops.constant import Const
from feedline_server.ops.gather.subscript import Subscript
from feedline_server.ops.transforms.operators import Shear, Translation
from feedline_server.ops.warp.affine import Rotate, WarpAffine

_BYTE = np.dtype(np.uint8)
_MOST_NUMBERS = 4096  # in a table of parameters
_NO_PARAMETER = Lookup(np.zeros(1), {})
_WARP_ARGUMENTS = {"matrix", "inverse_map", "angle", "keep_size", "fill_value", "interp_type"}

# A pattern is one of these two, an array for a constant, or an operator's name, its arguments and its inputs' patterns.
_IMAGE, _PARAMETER = "image", "parameter"


def _math(name: str, *operands: Any) -> tuple[Any, ...]:
    return f"math.{name}", {}, *operands


def _reduced(name: str, axes: str, operand: Any) -> tuple[Any, ...]:
    return f"reductions.{name}", {"axis_names": axes, "keep_dims": True}, operand


_WHITE, _LUMA = np.array(255, np.uint8), np.array([0.299, 0.587, 0.114], np.float32)
_GREY = _reduced("sum", "C", _math("mul", _reduced("mean", "HW", _IMAGE), _LUMA))
_LEAST, _MOST = _reduced("min", "HW", _IMAGE), _reduced("max", "HW", _IMAGE)
_LOW = _math("mul", _LEAST, _math("neq", _LEAST, _MOST))
_HIGH = _math("bitor", _MOST, _math("mul", _math("eq", _LEAST, _MOST), _WHITE))
_GAIN = _math("fdiv", np.array(255, np.int32), _math("sub", _HIGH, _LOW))

_POSTERIZE = _math("bitand", _PARAMETER, _IMAGE)
_SOLARIZE = _math("bitxor", _IMAGE, _math("mul", _math("geq", _IMAGE, _PARAMETER), _WHITE))
_SOLARIZE_ADD = _math("add", _IMAGE, _math("mul", _math("lt", _IMAGE, np.array(128, np.uint8)), _PARAMETER))
_CONTRAST = "cast", {"dtype": "uint8"}, _math("add", _math("mul", _math("sub", _IMAGE, _GREY), _PARAMETER), _GREY)
_AUTO_CONTRAST = "cast", {"dtype": "uint8"}, _math("mul", _math("sub", _IMAGE, _LOW), _GAIN)

# Each pattern, the shape of its parameter, its operation, and the columns of its `matrix` for a table of parameters.
_FORMS: list[tuple[Any, tuple[int, ...], Operation, Callable[[np.ndarray], Any]]] = [
    (_IMAGE, (), Operation.BITS, lambda _: (255, 256, 0)),
    (_math("bitnot", _IMAGE), (), Operation.BITS, lambda _: (255, 0, 0)),
    (_POSTERIZE, (), Operation.BITS, lambda kept: (kept, 256, 0)),
    (_SOLARIZE, (), Operation.BITS, lambda threshold: (255, np.ceil(threshold).clip(0, 256), 0)),
    (_SOLARIZE_ADD, (), Operation.BITS, lambda added: (255, 256, added)),
    (_CONTRAST, (), Operation.CONTRAST, lambda factor: (factor, *_LUMA)),
    (_AUTO_CONTRAST, (), Operation.STRETCH, lambda _: (0,)),
    (("equalize", {}, _IMAGE), (), Operation.EQUALIZE, lambda _: (0,)),
    (("filter", {}, _IMAGE, _PARAMETER), (3, 3), Operation.FILTER, lambda weights: weights.reshape(-1, 9).T),
]


class Recogniser:
    """For the branches of one choice, which is made in the scope `outer`."""

    def __init__(
        self, producers: Mapping[str, Operator], specs: Mapping[str, Spec], scopes: Scopes, outer: Scope
    ) -> None:
        self._producers, self._specs, self._scopes, self._outer = producers, specs, scopes, outer

    @np.errstate(all="ignore")
    def case(self, result: str) -> Case | None:
        """What the branch that gives this uint8 value does, if a round can do the same."""
        op = self._inside(result)
        try:
            if isinstance(op, WarpAffine | Rotate):
                return self._warp(op)
            if isinstance(op, ColourMatrix):
                return self._colour(op)
        except (SampleError, ArgumentError):  # for some parameter, which only a sample that takes it may be blamed for
            return None
        for pattern, shape, operation, columns in _FORMS:
            found: dict[str, str] = {}
            if not self._matches(pattern, result, found):
                continue
            lookup = self._lookup(found[_PARAMETER]) if _PARAMETER in found else _NO_PARAMETER
            if lookup and lookup.values.shape[1:] == shape:
                matrices = np.empty((len(lookup.values), len(parts := columns(lookup.values.astype(np.float64)))))
                for place, part in enumerate(parts):
                    matrices[:, place] = part
                return Case(found[_IMAGE], operation, lookup._replace(values=matrices))
        return None

    def _inside(self, value: str) -> Operator | None:
        """The operator that gives it, if that is in one of the branches."""
        origin = self._scopes.origin(value)
        return self._producers[origin] if len(self._scopes.of(origin)) > len(self._outer) else None

    def _image(self, value: str) -> str | None:
        """The value that it is part of, if that has RGB images or videos and comes from outside the branches."""
        spec = self._specs[value]
        suits = spec.dtype == _BYTE and spec.layout in ("HWC", "FHWC") and spec.shape[-1] == 3
        return self._scopes.origin(value) if suits and not self._inside(value) else None

    def _constant(self, value: str) -> np.ndarray | None:
        op, spec = self._producers[self._scopes.origin(value)], self._specs[value]
        is_small = 0 < spec.extents().prod() <= _MOST_NUMBERS
        return op.tensor() if isinstance(op, Const) and is_small and not spec.layout else None

    def _matches(self, pattern: Any, value: str, found: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            own = self._image(value) if pattern == _IMAGE else value
            return own is not None and found.setdefault(pattern, own) == own
        if isinstance(pattern, np.ndarray):
            numbers = self._constant(value)
            return numbers is not None and numbers.dtype == pattern.dtype and np.array_equal(numbers, pattern)
        (name, args, *operands), op = pattern, self._inside(value)
        if op is None or (op.node.op, op.node.args, len(op.node.inputs)) != (name, args, len(operands)):
            return False
        return all(self._matches(*pair, found) for pair in zip(operands, op.node.inputs, strict=True))

    def _lookup(self, value: str) -> Lookup | None:
        """For a constant, or one that is indexed by values from outside the branches."""
        op, indices, label = self._inside(value), [], ""
        if isinstance(op, Subscript):
            (value, *indices), label = op.node.inputs, op.node.label
            if op.items != [[f"${place}"] for place in range(1, len(indices) + 1)] or any(map(self._inside, indices)):
                return None
        table = self._constant(value)
        # float32 holds all of these, and no arithmetic on them can overflow.
        if table is None or table.dtype.name not in ("uint8", "float32") or not (np.abs(table) < 1e9).all():
            return None
        axes = dict(zip(map(self._scopes.origin, indices), table.shape, strict=False))
        return Lookup(table.reshape(-1, *table.shape[len(axes) :]), axes, label) if len(axes) == len(indices) else None

    def _scaled_lookup(self, value: str) -> tuple[Lookup | None, Element | None]:
        """Also for float32 times a constant, or times an integer such as one of `shape`."""
        op = self._inside(value)
        if op is None or op.node.op != "math.mul":
            return self._lookup(value), None
        lookup, factor = self._lookup(op.node.inputs[0]), op.node.inputs[1]
        if not lookup or lookup.values.dtype != np.float32 or self._specs[factor].ndim:
            return None, None
        if (number := self._constant(factor)) is not None:
            return lookup._replace(values=lookup.values * number.astype(np.float32)), None
        element = self._element(factor)
        return element and lookup, element

    def _element(self, value: str) -> Element | None:
        op, place = self._inside(value), 0
        if isinstance(op, Subscript) and len(op.node.inputs) == 1 and op.index.isdecimal():
            value, place = op.node.inputs[0], int(op.index)
        spec = self._specs[value]
        if self._inside(value) or spec.dtype.kind not in "iu" or None in spec.shape:
            return None
        return Element(self._scopes.origin(value), place)

    def _arguments(self, op: Operator) -> tuple[Lookup, Batch] | None:
        """If it has at most one per-sample argument: that, and a batch with a row for each of its entries."""
        refs = list(op.node.refs.values())
        lookup = self._lookup(refs[0]) if refs else _NO_PARAMETER
        return (lookup, _batch_of(refs, lookup.values)) if lookup and len(refs) < 2 else None

    def _colour(self, op: ColourMatrix) -> Case | None:
        source, arguments = self._image(op.node.inputs[0]), self._arguments(op)
        if not source or not arguments or op.channels not in (None, (3, 3)):
            return None
        lookup, batch = arguments
        pixels = Extents.of(Spec(_BYTE, (), "HWC"), np.tile([1, 1, 3], (len(batch), 1)))
        matrices = op.plan(batch, pixels).params.table["matrix"]
        if not (np.abs(matrices) < 1e30).all():
            return None
        return Case(source, Operation.COLOUR if op.channels else Operation.SCALE, lookup._replace(values=matrices))

    def _warp(self, op: WarpAffine | Rotate) -> Case | None:
        source, is_turn = self._image(op.node.inputs[0]), isinstance(op, Rotate)
        keeps_size = op.node.args.keys() <= _WARP_ARGUMENTS and (not is_turn or "keep_size" in op.node.args)
        if not source or not keeps_size or len(op.node.inputs) > 1:
            return None
        maker, scale = self._inside(op.node.refs["matrix"]) if "matrix" in op.node.refs else None, None
        if isinstance(maker, Translation | Shear):
            if maker.node.inputs or len(maker.node.args) != 1 or not maker.node.refs:
                return None
            (amounts,) = maker.node.refs.values()
            lookup, scale = self._scaled_lookup(amounts)
            if not lookup or (scale and isinstance(maker, Shear)):
                return None
            batch = _batch_of([amounts], lookup.values)
            batch.values[op.node.refs["matrix"]] = maker.compute(batch)
        elif arguments := self._arguments(op):
            lookup, batch = arguments
        else:
            return None
        matrices = op.geometry(Frames(batch, []), np.zeros((len(batch), 2)))[1].reshape(-1, 6)
        border, fill = op.outside(_BYTE)
        sampling = Sampling(op.interp_type == "linear", border, float(fill[0]))
        case = Case(source, Operation.WARP, lookup._replace(values=matrices), sampling)
        return replace(case, is_centred=is_turn, scale=scale) if (np.abs(matrices) < 1e18).all() else None


def _batch_of(names: list[str], entries: np.ndarray) -> Batch:
    """With it, an operator's own code works out what it would do for each entry of a table."""

    def unused(*_: object) -> Any:
        raise AssertionError("planning neither reads nor allocates")

    rows = np.zeros(len(entries), np.int64)
    values: dict[str, Extents] = dict.fromkeys(names, Ragged.from_dense(entries))
    return Batch(Task(0, rows, rows, rows == 0), unused, lambda nbytes: None, unused, unused, values)

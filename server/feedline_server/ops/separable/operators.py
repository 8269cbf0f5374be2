"""gaussian_blur and laplacian"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import INTEGERS, require_type, shown, with_rank
from feedline_server.ops.common.frames import naming_samples
from feedline_server.ops.common.pieces import PieceCutter, check_arguments
from feedline_server.ops.separable.on_cpu import filter_on_cpu, working_bytes
from feedline_server.ops.separable.on_gpu import filter_on_gpu, scratch_bytes
from feedline_server.ops.separable.plan import Separable

# For each argument that is given: a row for each piece and a column for each spatial axis.
_Columns = dict[str, np.ndarray]

_WIDEST_GAUSSIAN, _WIDEST_LAPLACIAN = 8191, 31
# Working out a weight passes through a few 64-bit arrays.
_BYTES_A_WEIGHT = 64


def _by_axis(kind: str, doc: str, default: Any, **rules: Any) -> Any:
    more = "One for all spatial axes or one for each, from the outermost. `per_frame` can give each frame its own."
    return Arg(kind, f"{doc} {more}", default, many=True, per_sample=True, **rules)


class _SeparableFilter(KernelOperator):
    data = Input("Numbers, with 1 to 3 spatial axes. F and C may come before those, or C after them.")
    result = Output("The filtered samples. Integers are rounded, halves away from zero, and saturate.")

    dtype: np.dtype | None = Arg("dtype", "The type of the result: the input's, which is the default, or float32.")

    follows_shapes = True
    cpu = staticmethod(filter_on_cpu)
    gpu = staticmethod(filter_on_gpu)

    def sizes(self, columns: _Columns) -> np.ndarray:
        """The taps of each window, by piece, term and axis. Raises if the arguments give none."""
        raise NotImplementedError

    def weights(self, columns: _Columns, sizes: np.ndarray) -> np.ndarray:
        """All windows, one after another."""
        raise NotImplementedError

    def scales(self, columns: _Columns, sizes: np.ndarray) -> np.ndarray:
        """By piece and term."""
        return np.ones(sizes.shape[:2])

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, (*INTEGERS, "float16", "float32", "float64"))
        if self.dtype is not None and self.dtype not in (source.dtype, np.float32):
            raise ArgumentError(f"'dtype' must be the input's type, {source.dtype}, or float32, not {self.dtype}.")
        space = _space(source.layout, source.ndim)
        axes = space.stop - space.start
        check_arguments(self._arguments, source, axes)
        if not self.node.refs:
            self.sizes({item.name: item.columns(None, axes, "spatial axes") for item in self._arguments})
        return replace(source, dtype=source.dtype if self.dtype is None else self.dtype)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        space = _space(source.layout, source.shapes.shape[1])
        axes, cutter = space.stop - space.start, PieceCutter(batch, source, self._arguments)
        columns = {item.name: cutter.columns(item, axes) for item in self._arguments}
        with naming_samples(cutter.samples):
            sizes = self.sizes(columns)
        batch.claim(int(sizes.sum()) * _BYTES_A_WEIGHT)
        # The first is the window of the axes that a sample lacks.
        weights = np.append(1, self.weights(columns, sizes)).astype(np.float32)
        terms, shapes = sizes.shape[1], source.shapes[cutter.samples]
        radii, starts = np.zeros((2, len(sizes), 3, 3), np.int64)
        radii[:, :terms, -axes:] = sizes // 2
        starts[:, :terms, -axes:] = 1 + np.cumsum(sizes).reshape(sizes.shape) - sizes
        pieces = cutter.pieces(
            planes=cutter.share(source.shapes[:, : space.start].prod(axis=1)),
            lengths=with_rank(shapes[:, space], 3),
            channels=shapes[:, space.stop :].prod(axis=1),
            radii=radii,
            starts=starts,
            scales=np.pad(self.scales(columns, sizes), [(0, 0), (0, 3 - terms)]),
        )
        plan = Separable(pieces.samples, pieces.table, weights, terms, axes)
        batch.claim(working_bytes(plan))
        return Plan(source.shapes, plan)

    def plan_for_gpu(self, batch: Batch, params: Separable, inputs: Sequence[Any], result: Extents) -> tuple[Any, int]:
        return params, scratch_bytes(params)

    @property
    def _arguments(self) -> list[PerSample]:
        declared = (getattr(self, arg.name) for arg in self.schema.args if arg.per_sample)
        return [argument for argument in declared if argument.given]


@operator("gaussian_blur")
class GaussianBlur(_SeparableFilter):
    """Blur each frame and channel with a Gaussian, in float32. Give `sigma`, `window_size` or both.

    Beyond its ends an axis is mirrored, without repeating the last element.
    """

    sigma: PerSample = _by_axis(
        "float", "The standard deviation, in pixels. 0 means `0.3 * (window_size // 2 - 1) + 0.8`.", [0.0], minimum=0
    )
    window_size: PerSample = _by_axis(
        "int", "The odd number of taps. 0 means `2 * ceil(3 * sigma) + 1`.", [0], minimum=0, maximum=_WIDEST_GAUSSIAN
    )

    def sizes(self, columns: _Columns) -> np.ndarray:
        sigma, given = columns["sigma"], columns["window_size"]
        refuse_rows((sigma == 0) & (given == 0), lambda row: "'sigma' and 'window_size' are both 0. Give one of them.")
        with np.errstate(over="ignore"):
            # In float32, where three thirds are no more than 1.
            sizes = np.where(given > 0, given, 2 * np.ceil(3 * sigma.astype(np.float32)) + 1)
        refuse_rows(
            sizes > _WIDEST_GAUSSIAN,
            lambda row: (
                f"a 'sigma' of {sigma[row].max():g} needs more than the limit of {_WIDEST_GAUSSIAN} taps. "
                "Give a 'window_size', or resize first."
            ),
        )
        return _odd(sizes, "window_size")[:, None]

    def weights(self, columns: _Columns, sizes: np.ndarray) -> np.ndarray:
        sigma, sizes = columns["sigma"].ravel(), sizes.ravel()
        sigma = np.where(sigma > 0, sigma, 0.3 * (sizes // 2 - 1) + 0.8)
        windows, taps = _taps(sizes)
        heights = np.exp(-0.5 * ((taps - sizes[windows] // 2) / sigma[windows]) ** 2)
        return heights / np.bincount(windows, heights)[windows]


def _binomial_windows() -> np.ndarray:
    """By whether the window takes the second derivative, and by its size. Each is padded with zeros."""
    windows = np.zeros((2, _WIDEST_LAPLACIAN + 1, _WIDEST_LAPLACIAN))
    windows[0, 1, 0], windows[1, 3, :3] = 1, [1, -2, 1]
    for size in range(1, _WIDEST_LAPLACIAN):
        windows[:, size + 1] += windows[:, size] + np.roll(windows[:, size], 1, axis=1)
    return windows


_BINOMIAL = _binomial_windows()


@operator("laplacian")
class Laplacian(_SeparableFilter):
    """Add up the second derivatives of each frame and channel along its spatial axes, in float32.

    Each is a Sobel filter, which smooths along the other axes with binomial weights. Beyond its ends an axis is
    mirrored, without repeating the last element. An unsigned result loses the negative values, unless `dtype` is FLOAT.
    """

    window_size: PerSample = _by_axis(
        "int", "The odd number of taps of the derivative along an axis.", [3], minimum=3, maximum=_WIDEST_LAPLACIAN
    )
    smoothing_size: PerSample = _by_axis(
        "int",
        "The odd number of taps that smooth an axis; 1 does not smooth. By default each derivative smooths with as "
        "many as it has itself.",
        None,
        minimum=1,
        maximum=_WIDEST_LAPLACIAN,
    )
    scale: PerSample = _by_axis("float", "Multiplies the derivative along an axis.", [1.0])
    normalized_kernel: bool = Arg(
        "bool", "Scale each derivative so that it is 2 for `x * x`, in place of `scale`.", False
    )

    def check(self) -> None:
        self.refuse_together("scale", "normalized_kernel")

    def sizes(self, columns: _Columns) -> np.ndarray:
        own = _odd(columns["window_size"], "window_size")[:, :, None]
        others = _odd(columns["smoothing_size"], "smoothing_size")[:, None] if self.smoothing_size.given else own
        return np.where(np.eye(own.shape[1], dtype=bool), own, others)

    def weights(self, columns: _Columns, sizes: np.ndarray) -> np.ndarray:
        derives = np.broadcast_to(np.eye(sizes.shape[2], dtype=np.int64), sizes.shape).ravel()
        windows, taps = _taps(sizes.ravel())
        return _BINOMIAL[derives[windows], sizes.ravel()[windows], taps]

    def scales(self, columns: _Columns, sizes: np.ndarray) -> np.ndarray:
        return 2.0 ** (sizes.shape[2] + 2 - sizes.sum(axis=2)) if self.normalized_kernel else columns["scale"]


def _space(layout: str, ndim: int) -> slice:
    rest = layout.lstrip("FC")
    spatial = rest.removesuffix("C")
    if "F" in spatial or "C" in spatial:
        raise ArgumentError(
            f"the layout is {layout!r}, but F must come before the spatial axes, and C before or after."
        )
    count = len(spatial) if layout else ndim
    if not 1 <= count <= 3:
        advice = "" if layout else " Without a layout every axis is spatial; give one with fn.reshape."
        raise ArgumentError(f"it needs 1 to 3 spatial axes, and the input has {count}.{advice}")
    return slice(len(layout) - len(rest), len(layout) - len(rest) + count)


def _odd(sizes: np.ndarray, argument: str) -> np.ndarray:
    whole = sizes.astype(np.int64)
    refuse_rows(whole % 2 == 0, lambda row: f"'{argument}' is {shown(sizes[row])}, but a window's size must be odd.")
    return whole


def _taps(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each weight of these windows, its window and its place in that."""
    windows = np.repeat(np.arange(len(sizes)), sizes)
    return windows, np.arange(len(windows)) - (np.cumsum(sizes) - sizes)[windows]

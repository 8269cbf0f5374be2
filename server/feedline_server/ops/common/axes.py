"""Checks of axes, layouts and types that many operators share.

Shapes here are floats with a row for each sample. Before any batch there is one row, with NaN where the graph
does not show an extent, so one piece of code describes a result at registration and plans it for a batch.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.ragged import Spec

INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")


def require_type(dtype: np.dtype, supported: Sequence[str], role: str = "the input") -> None:
    if dtype.name not in supported:
        raise ArgumentError(f"{role} is {dtype}, and must be {one_of(supported)}. Convert it with fn.cast.")


def require_one_for_each_channel(name: str, count: int, channels: np.ndarray) -> None:
    refuse_rows(
        (count == 0) | ((count != 1) & (np.abs(channels - count) > 0)),
        lambda row: f"'{name}' has {count} values for {channels[row]:.0f} channels. Give one, or one for each.",
    )


def one_of(names: Sequence[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last


def shown(shape: np.ndarray) -> str:
    return f"[{', '.join('?' if np.isnan(extent) else str(int(extent)) for extent in shape)}]"


def fitting_layout(layout: str, ndim: int, argument: str = "layout") -> str:
    if layout and len(layout) != ndim:
        raise ArgumentError(f"'{argument}' is {layout!r}, which names {len(layout)} axes, but the result has {ndim}.")
    return layout


def layout_with(source: Spec, added: dict[int, str], argument: str) -> str:
    """The layout after named axes were put at these places of the result."""
    if source.ndim and not source.layout:
        raise ArgumentError(f"'{argument}' needs an input with a layout. Give it one with fn.reshape(layout=...).")
    names = iter(source.layout)
    return "".join(added.get(axis) or next(names) for axis in range(source.ndim + len(added)))


def assumed_layout(layout: str, ndim: int, by_axes: Mapping[int, str]) -> str:
    """The layout of images, which follows from their number of axes if they have none."""
    if not layout and ndim not in by_axes:
        raise ArgumentError(f"needs images, but its input has {ndim} axes and no layout. Decode files first.")
    return layout or by_axes[ndim]


def one_letter(name: str | None) -> None:
    if name is not None and len(name) != 1:
        raise ArgumentError(f"'axis_name' must be one character, not {name!r}.")


def named_axes(names: str, layout: str, argument: str = "axis_names") -> list[int]:
    for name in names:
        if name not in layout:
            problem = f"the input's layout is {layout!r}" if layout else "the input has no layout"
            raise ArgumentError(f"'{argument}' names the axis {name!r}, but {problem}. Give the axis by its number.")
        if names.count(name) > 1:
            raise ArgumentError(f"'{argument}' names the axis {name!r} twice.")
    return [layout.index(name) for name in names]


def numbered_axes(axes: Sequence[int], ndim: int, argument: str = "axes") -> list[int]:
    """Counted from the front."""
    return _from_the_front(np.array([axes], np.float64), ndim, argument)[0].tolist()


def chosen_axes(axes: PerSample, names: str | None, batch: Batch | None, ndim: int, layout: str) -> np.ndarray | None:
    """A row of axes for each sample, by `names` if given. None if there is no batch and the data decides."""
    if names is not None or not axes.given:
        return np.tile(np.array(named_axes(names or "", layout), np.int64), (1 if batch is None else len(batch), 1))
    values = axes.values(batch)
    return None if np.isnan(values).any() else _from_the_front(values, ndim, axes.name)


# The values of an argument that has one for each chosen axis, in the shape of those axes.
ForAxes = Callable[[PerSample], np.ndarray]


def axes_or_all(
    axes: PerSample, names: str | None, batch: Batch | None, ndim: int, layout: str
) -> tuple[np.ndarray, ForAxes] | None:
    """As `chosen_axes`, but an empty list means all, and the samples' lists may differ in length.

    A shorter one repeats its last axis, as do the values that go with it.
    """
    if batch is None or axes.ref is None or not np.ptp(batch.values[axes.ref].counts):
        if (chosen := chosen_axes(axes, names, batch, ndim, layout)) is None:
            return None
        chosen = chosen if chosen.size else np.tile(np.arange(ndim), (len(chosen), 1))
        return chosen, lambda argument: argument.columns(batch, chosen.shape[1], "axes")
    lists = axes.ragged(batch)
    refuse_rows(lists.counts > ndim, lambda row: f"'{axes.name}' lists {lists.counts[row]} of the {ndim} axes.")
    counts = np.where(lists.counts, lists.counts, ndim)
    places = np.minimum(np.arange(ndim), counts[:, None] - 1)

    def for_axes(argument: PerSample) -> np.ndarray:
        values = argument.ragged(batch)
        given = values.counts
        refuse_rows(
            (given != 1) & (given != counts),
            lambda row: f"'{argument.name}' has {given[row]} values. Give one, or one for each of {counts[row]} axes.",
        )
        return values.data[values.starts[:, None] + places * (given > 1)[:, None]].astype(np.float64)

    listed = np.take(lists.data, lists.starts[:, None] + places, mode="clip")
    numbers = np.where(lists.counts[:, None], listed, places).astype(np.float64)
    return _from_the_front(numbers, ndim, axes.name, ndim - counts), for_axes


def _from_the_front(axes: np.ndarray, ndim: int, argument: str, repeats: np.ndarray | int = 0) -> np.ndarray:
    """`repeats` is how many of a row's axes only fill it up."""
    allowed = f"it must be from {-ndim} to {ndim - 1}" if ndim else "a scalar has no axes"
    outside = (axes < -ndim) | (axes >= ndim)
    refuse_rows(outside, lambda row: f"'{argument}' gives the axis {axes[row][outside[row]][0]:.0f}, but {allowed}.")
    result = (axes % max(ndim, 1)).astype(np.int64)
    twice = (np.diff(np.sort(result)) == 0).sum(axis=1) > repeats
    refuse_rows(twice, lambda row: f"'{argument}' gives an axis twice: {shown(axes[row])}.")
    return result


def shapes_from(shape: PerSample, batch: Batch | None) -> np.ndarray:
    """The shapes that an argument gives, which are those of scalars if it is absent."""
    if not shape.given:
        return np.empty((1 if batch is None else len(batch), 0))
    shape.known_length()
    return np.trunc(shape.values(batch))


def dense_strides(shapes: np.ndarray) -> np.ndarray:
    """In elements, along the last axis of `shapes`."""
    strides = np.ones_like(shapes)
    strides[..., :-1] = np.cumprod(shapes[..., :0:-1], axis=-1)[..., ::-1]
    return strides


def with_rank(shapes: np.ndarray, ndim: int) -> np.ndarray:
    """With extents of 1 in front, as for broadcasting."""
    missing = ndim - shapes.shape[1]
    return np.concatenate([np.ones((len(shapes), missing), shapes.dtype), shapes], axis=1) if missing else shapes

"""What torchvision's steps share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, Input, Operator, Output, operator
from feedline_server.graph.lowering import CompositeOperator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import assumed_layout, require_one_for_each_channel


def step(name: str) -> Callable[..., Any]:
    """Register the operator of a function of `feedline.transforms`. It gets none in `fn`."""
    return operator(f"torchvision.{name}", syntax=f"feedline.transforms.{name}")


class Step(CompositeOperator):
    images = Input("Images, with the layout HWC or CHW.")
    result = Output("The transformed images.")


def Size() -> Any:
    return Arg("int", "The height and width.", required=True, many=True, minimum=1)


def require_count(op: Operator, name: str, *allowed: int) -> None:
    values = getattr(op, name)
    if values is not None and len(values) not in allowed:
        raise ArgumentError(f"'{name}' has {len(values)} values. Give {' or '.join(map(str, allowed))}.")


def require_for_channels(name: str, values: list[float], source: Spec) -> None:
    layout = image_layout(source.layout, source.ndim)
    require_one_for_each_channel(name, len(values), source.extents()[:, layout.index("C")])


def image_layout(layout: str, ndim: int) -> str:
    layout = assumed_layout(layout, ndim, {3: "HWC"})
    if layout not in ("HWC", "CHW"):
        raise ArgumentError(f"needs images with the layout HWC or CHW, not {layout!r}.")
    return layout


def side_axes(layout: str) -> slice:
    """Where an image has its height and width."""
    return slice(1, 3) if layout == "CHW" else slice(0, 2)


def sides_of(images: Spec | Extents) -> np.ndarray:
    """A row for each sample. A Spec has one, with NaN for what the graph does not show."""
    shapes = images.extents() if isinstance(images, Spec) else images.shapes
    return shapes[:, side_axes(images.layout)]


def with_sides(source: Spec, sides: Any) -> Spec:
    layout, extents = image_layout(source.layout, source.ndim), source.extents()
    extents[:, side_axes(layout)] = sides
    return Spec.from_extents(source.dtype, extents, layout)


def checked(source: Spec) -> Spec:
    """The same images, with their layout spelled out."""
    return Spec(source.dtype, source.shape, image_layout(source.layout, source.ndim))

"""Decoding, and changes of type, scale and layout."""

from typing import Any

from feedline._core.schema import check_value
from feedline._graph.nodes import DataNode, add_node
from feedline.errors import ArgumentError
from feedline.transforms._arguments import Numbers, checking

_CONVERT = "torchvision.convert"


def decode(files: DataNode, *, device: str | None = None) -> DataNode:
    """Give the pixels that `ImageFolder`'s loader does, as uint8 RGB in the layout HWC. EXIF is left alone.

    Args:
        files: The bytes of image files.
        device: A hint, as for `fn.decoders.image`.
    """
    return add_node("decoders.pil_image", [files], {"device": device})


def to_tensor(images: DataNode) -> DataNode:
    """float32 in the layout CHW. uint8 is divided by 255."""
    return pil_to_tensor(to_dtype(images, "float32", scale=True))


def pil_to_tensor(images: DataNode) -> DataNode:
    """The same values in the layout CHW."""
    return _continued(images, {"channels_first": True})


def to_dtype(images: DataNode, dtype: Any, scale: bool = False) -> DataNode:
    """Convert to floats, and keep the layout.

    Args:
        images: uint8 or floats.
        dtype: float16, float32 or float64, as a type of Feedline, NumPy or torch.
        scale: Divide uint8 by 255.
    """
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    return add_node(_CONVERT, [images], {"dtype": name, "scale": scale})


def normalize(images: DataNode, mean: Numbers, std: Numbers, inplace: bool = False) -> DataNode:
    """Compute `(x - mean) / std` on floats. Each has one value, or one for each channel. `inplace` has no effect."""
    with checking("normalize"):
        given = {"mean": mean, "std": std}
        arguments = {name: check_value(name, values, "float", many=True) for name, values in given.items()}
        if 0 in arguments["std"]:
            raise ArgumentError("'std' holds a 0, and nothing can be divided by it.")
    return _continued(images, arguments)


def _continued(images: DataNode, arguments: dict[str, Any]) -> DataNode:
    """One conversion with the one before, if that lacks these arguments. Two would be two passes over the pixels."""
    if isinstance(images, DataNode) and images._call.op == _CONVERT and arguments.keys().isdisjoint(images._call.args):
        hint = {"device": None if images.device == "cpu" else images.device}
        return add_node(_CONVERT, images._call.inputs, images._call.args | arguments | hint)
    return add_node(_CONVERT, [images], arguments)

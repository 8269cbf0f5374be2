"""The pictures of one sample, reduced to the size of a tile but still in the sample's own numbers."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from feedline_server.control.preview.boxes import Box
from feedline_server.control.preview.lineage import Output

# The usual sizes of 224 to 300 keep every pixel.
LONGEST_SIDE = 320
FRAME_SIDE = 128
SOUND_HEIGHT = 160
# Before it is averaged down, a picture is thinned to this many times its final size, which bounds the floats.
_OVERSAMPLING = 4
_MOST_MASK_VALUES = 32
_SPECTRA = ("spectrogram", "mel_filter_bank", "mfcc")
_LOGARITHMS = ("to_decibels", "mfcc", "math.log", "math.log2", "math.log10", "normalize")
_SOUNDS = ("decoders.audio", "readers.nemo_asr", "audio_resample", "preemphasis_filter")
_DECIBELS_SHOWN = 80
# This share of a spectrogram is clipped at each end, or one click would flatten the colours of the whole grid.
_OUTLIERS = 0.003


class Kind(enum.Enum):
    BYTES = enum.auto()  # an image from 0 to 255
    RESTORED = enum.auto()  # one whose normalisation was undone, which is from 0 to 255 if it was before
    NUMBERS = enum.auto()  # one of any range
    MASK = enum.auto()  # a mask that lies over no image
    SPECTRUM = enum.auto()
    WAVE = enum.auto()


@dataclass
class Panel:
    output: int
    kind: Kind
    values: np.ndarray  # float32 [H, W, 1 or 3]. A wave has the least and the greatest value of each column
    mask: np.ndarray | None = None  # int32 [H, W], with 0 for the background
    boxes: Sequence[Box] = field(default_factory=list)
    frame: str | None = None  # what it is called, if it is one of a strip

    @property
    def size(self) -> tuple[int, int]:
        return (LONGEST_SIDE, SOUND_HEIGHT) if self.kind is Kind.WAVE else (self.values.shape[1], len(self.values))


def is_spectrum(output: Output, shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and ({"f", "t"} <= set(output.layout) or output.nearest(*_SPECTRA) is not None)


def is_sound(output: Output, shape: tuple[int, ...]) -> bool:
    producer = output.nearest(*_SOUNDS)
    return 1 <= len(shape) <= 2 and producer is not None and producer.output == 0


def image_layout(output: Output, shape: tuple[int, ...]) -> str | None:
    """The output's own if it has H and W, or else a guess from the shape. None if it is no image."""
    if {"H", "W"} <= set(output.layout):
        return output.layout
    if len(shape) == 2:
        return "HW" if min(shape) > 4 else None
    if len(shape) in (3, 4):
        space = "DHW"[4 - len(shape) :]
        return f"{space}C" if shape[-1] <= 4 else f"C{space}" if shape[0] <= 4 else "FDHW"[-len(shape) :]
    return None


def as_slices(tensor: np.ndarray, layout: str) -> np.ndarray:
    """A view with the axes depth or frame, H, W and C. Of any further axes it has the middle."""
    for axis in "HWC":
        if axis not in layout:
            tensor, layout = tensor[..., None], layout + axis
    last = [layout.index(axis) for axis in "FHWC" if axis in layout]
    tensor = np.moveaxis(tensor, last, range(-len(last), 0))
    while tensor.ndim > 4:
        tensor = tensor[len(tensor) // 2]
    return tensor if tensor.ndim == 4 else tensor[None]


def looks_like_a_mask(slices: np.ndarray) -> bool:
    """One channel of integers wider than an image's, or of a few whole numbers."""
    if slices.shape[-1] > 1:
        return False
    if slices.dtype.kind in "iu" and slices.dtype.itemsize >= 4:
        return True
    values = np.unique(slices[tuple(slice(None, None, math.ceil(extent / 64)) for extent in slices.shape)])
    return len(values) <= _MOST_MASK_VALUES and bool((values == np.trunc(values.astype(np.float64))).all())


def middle_of(mask: np.ndarray) -> int:
    """The middle one of the slices that hold an object, or of all."""
    filled = np.flatnonzero(mask.any(axis=(1, 2, 3)))
    return int(filled[len(filled) // 2]) if len(filled) else len(mask) // 2


def image_panel(output: Output, image: np.ndarray, frame: str | None) -> Panel:
    channels = 3 if image.shape[2] == 3 or (image.shape[2] == 4 and not _is_volume(output)) else 1
    values = _resized(image[..., :channels], _fitted(image, frame))
    kind = Kind.BYTES if image.dtype == np.uint8 else Kind.NUMBERS
    if (restored := _denormalised(output, values)) is not None:
        values, kind = restored, Kind.RESTORED
    space = output.nearest("decoder", "color_space_conversion")
    is_bgr = space and space.op.node.args.get("output_type") == "bgr"
    return Panel(output.position, kind, values[..., ::-1] if is_bgr else values, frame=frame)


def reduced_mask(mask: np.ndarray, frame: str | None) -> np.ndarray:
    width, height = _fitted(mask, frame)
    rows, columns = (
        (np.arange(count) * 2 + 1) * extent // (count * 2)
        for count, extent in zip((height, width), mask.shape, strict=False)
    )
    return np.nan_to_num(mask[rows[:, None], columns, 0].astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)


def mask_panel(output: Output, mask: np.ndarray, frame: str | None) -> Panel:
    reduced = reduced_mask(mask, frame)
    return Panel(output.position, Kind.MASK, np.zeros((*reduced.shape, 1), np.float32), reduced, frame=frame)


def spectrum_panel(output: Output, tensor: np.ndarray) -> Panel:
    if {"f", "t"} <= set(output.layout):
        tensor = np.moveaxis(tensor, [output.layout.index(axis) for axis in "ft"], [-2, -1])
    plane = _thinned(tensor[(0,) * (tensor.ndim - 2)][::-1, :, None], (LONGEST_SIDE, SOUND_HEIGHT))
    if not output.nearest(*_LOGARITHMS) and plane.min() >= 0:
        # On a linear scale, only the loudest partials would show.
        plane = 10 * np.log10(np.maximum(plane, max(plane.max() / 10 ** (_DECIBELS_SHOWN / 10), 1e-30)))
    plane = _resized(plane, (LONGEST_SIDE, SOUND_HEIGHT))
    low, high = np.quantile(plane, [_OUTLIERS, 1 - _OUTLIERS]).tolist()
    return Panel(output.position, Kind.SPECTRUM, plane.clip(low, high) if low < high else plane)


def wave_panel(output: Output, tensor: np.ndarray) -> Panel:
    """Of the first channel, whichever axis the channels are on."""
    wave = tensor if tensor.ndim == 1 else tensor[:, 0] if len(tensor) >= tensor.shape[1] else tensor[0]
    starts = np.arange(LONGEST_SIDE) * len(wave) // LONGEST_SIDE
    following = wave[np.append(starts[1:], len(wave) - 1)]  # so that each column reaches the next
    ends = [extreme(extreme.reduceat(wave, starts), following) for extreme in (np.fmin, np.fmax)]
    return Panel(output.position, Kind.WAVE, _finite(np.stack(ends)))


def _is_volume(output: Output) -> bool:
    """Four channels are then four kinds of scan, and not a colour with its alpha or padding."""
    return len(output.extents) > 3 and "F" not in output.layout


def _denormalised(output: Output, values: np.ndarray) -> np.ndarray | None:
    producer = output.nearest("crop_mirror_normalize", "normalize")
    if not producer or producer.name == "normalize" or not producer.op.scale:
        return None
    # What another node supplies comes as NaN.
    mean, std = (argument.values(None)[0][: values.shape[2]] for argument in (producer.op.mean, producer.op.std))
    if not {len(mean), len(std)} <= {1, values.shape[2]} or np.isnan([*mean, *std]).any():
        return None
    return _finite((values - producer.op.shift) / producer.op.scale * std + mean)


def _fitted(image: np.ndarray, frame: str | None) -> tuple[int, int]:
    height, width = image.shape[:2]
    scale = min(1, (FRAME_SIDE if frame else LONGEST_SIDE) / max(height, width))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _thinned(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    down, across = (math.ceil(image.shape[axis] / (size[1 - axis] * _OVERSAMPLING)) for axis in (0, 1))
    return _finite(image[::down, ::across])


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    planes = np.moveaxis(_thinned(image, size), 2, 0)
    return np.stack([np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BOX)) for plane in planes], axis=2)


def _finite(values: np.ndarray) -> np.ndarray:
    """As float32. What is not finite there takes the least of the rest, so that it spoils no range."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    good = np.isfinite(single)
    return single if good.all() else np.where(good, single, single[good].min() if good.any() else np.float32(0))

"""Puts a sample's labels into words."""

import codecs
import collections
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from feedline_server.control.preview.lineage import Output
from feedline_server.control.preview.samples import Sample

_MOST_NUMBERS = 8
_MOST_TEXT_BYTES = 1024
_MOST_CLASSES = 1 << 20
_MOST_CLASSES_MIXED = 3
# Less would be written as 0.00.
_LEAST_WEIGHT = 0.005
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f]")


def class_name(label: int, classes: Sequence[str]) -> str:
    return (classes[label] if 0 <= label < len(classes) else "") or str(label)


def counted(names: Iterable[str]) -> str:
    counts = collections.Counter(filter(None, names))
    return ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counts.items())


def is_label(output: Output, shape: tuple[int, ...]) -> bool:
    """Whether it is a few numbers or a text that a reader gave, or the one-hot form of a label."""
    if output.nearest("one_hot"):
        return max(shape, default=0) == math.prod(shape) <= _MOST_CLASSES
    reader = output.nearest("reader")
    if not reader or output.nearest("decoder", "tokenize") or len(shape) > 1:
        return False
    if _is_bytes(output):
        return True
    if reader.name in ("readers.file", "readers.coco"):
        return reader.output == (1 if reader.name == "readers.file" else 2)
    return bool(output.classes) or _is_short(shape)


def label_text(output: Output, sample: Sample) -> str:
    if _is_bytes(output) and not output.nearest("one_hot"):
        text = _as_text(sample.head(output.position, _MOST_TEXT_BYTES + 1).tobytes())
        if text or not (output.classes or _is_short(sample.shape(output.position))):
            return text
    values = sample.read(output.position).ravel()
    if output.nearest("one_hot"):
        return _mixture(values, output.classes)
    values = values[:_MOST_TEXT_BYTES]
    if output.classes and (values == np.round(values)).all() and np.isfinite(values).all():
        return counted(class_name(int(label), output.classes) for label in values)
    if len(values) > _MOST_NUMBERS:
        return ""
    return ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values.tolist())


def summary(output: Output, sample: Sample) -> str:
    """A line for an output that is not drawn. Only a short one is read, or the start of a text."""
    shape = sample.shape(output.position)
    told = ""
    if _is_short(shape) or _is_bytes(output) or is_label(output, shape):
        told = label_text(output, sample)
    return f"{output.name}: {told or f'{output.dtype} {list(shape)}'}"


def _is_short(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= _MOST_NUMBERS


def _is_bytes(output: Output) -> bool:
    return output.dtype == np.uint8 and list(output.extents) == [None]


def _as_text(head: bytes) -> str:
    """Empty for bytes that are no text."""
    is_whole = len(head) <= _MOST_TEXT_BYTES
    try:
        text = " ".join(codecs.getincrementaldecoder("utf-8-sig")().decode(head, is_whole).split())
    except UnicodeDecodeError:
        return ""
    return "" if _CONTROL.search(text) else text + "…" * (not is_whole)


def _mixture(values: np.ndarray, classes: Sequence[str]) -> str:
    """Label smoothing gives every class some weight, so only those that stand out are named."""
    weights = np.nan_to_num(values.astype(np.float32))
    heaviest = np.argsort(-weights, kind="stable")[:_MOST_CLASSES_MIXED].tolist()
    # With as many classes as MixUp mixes, the lightest is part of the mixture too.
    floor = weights.min() if len(weights) > 2 else 0
    named = [
        (class_name(label, classes), weights[label]) for label in heaviest if weights[label] - floor >= _LEAST_WEIGHT
    ]
    if len(named) == 1 and abs(named[0][1] - 1) < _LEAST_WEIGHT:
        return named[0][0]
    return " + ".join(f"{weight:.2f} {name}" for name, weight in named)

"""Decodes a batch of texts, for workers and trainers alike."""

import codecs
import itertools

import numpy as np


def decode_texts(data: bytes, sizes: np.ndarray) -> tuple[list[str], dict[int, str]]:
    """Each sample's text, without a byte order mark. One that is not UTF-8 is empty, and has a fault by its row."""
    ends = np.cumsum(sizes).tolist()
    pieces = map(data.__getitem__, map(slice, [0, *ends], ends))
    samples = list(map(bytes.removeprefix, pieces, itertools.repeat(codecs.BOM_UTF8)))
    try:
        return list(map(bytes.decode, samples)), {}
    except UnicodeDecodeError:
        texts, faults = [""] * len(samples), {}
    for row, sample in enumerate(samples):
        try:
            texts[row] = sample.decode()
        except UnicodeDecodeError as error:
            around = sample[max(error.start - 20, 0) : error.start + 20]
            faults[row] = f"is not UTF-8 at byte {error.start:,}, in {around!r}. Save it as UTF-8."
    return texts, faults

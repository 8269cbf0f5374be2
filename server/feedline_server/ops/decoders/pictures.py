"""What a decoder knows of a batch of files before it decodes them."""

from dataclasses import dataclass

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.memo import Memo
from feedline_server.graph.ragged import Spec
from feedline_server.ops.common.pieces import RowParams
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.formats.source import OWN_CHANNELS


@dataclass(frozen=True)
class Pictures(RowParams):
    output_type: str
    jpegs: np.ndarray  # of JPEG
    headers: np.ndarray  # a column for each field of codecs.Header
    corners: np.ndarray  # the top and left of the window to keep, in the upright picture
    as_pillow: bool = False  # Pillow alone gets the files that the quick ways leave, and judges damage
    memo: Memo | None = None  # for the entry points of JPEG files

    def header(self, row: int) -> codecs.Header:
        return codecs.Header(*self.headers[row].tolist())


def require_files(spec: Spec) -> None:
    if spec.dtype != np.uint8 or spec.ndim != 1:
        raise ArgumentError(
            f"needs the bytes of files (uint8, one axis), but got {spec.dtype} of shape {list(spec.shape)}. "
            "Pass a reader's first output."
        )


def channels_of(output_type: str) -> int | None:
    """None if they are the file's."""
    return None if output_type in OWN_CHANNELS else 1 if output_type == "gray" else 3

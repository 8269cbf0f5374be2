"""What a decoder knows of a batch of files before it decodes them."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.graph.context import SampleError, refuse_rows
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.formats.source import MAX_PIXELS, MAX_VALUES, OWN_CHANNELS
from feedline_server.ops.decoders.jpeg.header import OTHER, parse_jpegs
from feedline_server.ops.decoders.png import png_shapes


@dataclass(frozen=True)
class Pictures:
    """Each array has a row for each sample."""

    output_type: str
    jpegs: np.ndarray  # of JPEG
    headers: np.ndarray  # a column for each field of codecs.Header
    corners: np.ndarray  # the top and left of the window to keep, in the upright picture

    def __getitem__(self, rows: slice) -> "Pictures":
        return replace(self, jpegs=self.jpegs[rows], headers=self.headers[rows], corners=self.corners[rows])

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


def read_headers(
    files: Ragged, adjust_orientation: bool, any_size: bool = False, raw: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The `jpegs` and `headers` of Pictures. Only files that the native parsers do not know cost any Python."""
    jpegs = parse_jpegs(files)
    if not adjust_orientation:
        jpegs["orientation"] = 1
    headers = np.ones((len(files), 5), np.int64)
    for column, field in enumerate(("height", "width", "components", "orientation")):
        headers[:, column] = jpegs[field]
    if (turned := jpegs["orientation"] > 4).any():
        headers[turned, :2] = headers[turned, 1::-1]
    if len(others := np.flatnonzero(jpegs["kind"] == OTHER)):
        headers[others, :3], headers[others, 3:] = png_shapes(files, others), (1, False)
    for row in np.flatnonzero(headers[:, 0] == 0).tolist():
        try:
            headers[row] = astuple(codecs.read_header(files[row], adjust_orientation, raw))
        except DataError as error:
            raise SampleError(row, str(error)) from None
    pixels = headers[:, 0] * headers[:, 1]

    def too_large(row: int) -> str:
        height, width, bands = headers[row, :3]
        limit = f"{MAX_PIXELS:,} pixels" if pixels[row] > MAX_PIXELS else f"{MAX_VALUES:,} values in its {bands} bands"
        return f"the image is {width}x{height}, and the limit is {limit}. Cut it into smaller files."

    refuse_rows(((pixels > MAX_PIXELS) | (pixels * headers[:, 2] > MAX_VALUES)) & (not any_size), too_large)
    return jpegs, headers

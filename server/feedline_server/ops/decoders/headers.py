"""Reads the headers of a batch of image files, and refuses images that are too large."""

import numpy as np

from feedline.errors import DataError
from feedline_server.graph.context import SampleError, refuse_rows
from feedline_server.graph.hangs import limited, run_watched
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.formats.source import MAX_PIXELS, MAX_VALUES
from feedline_server.ops.decoders.jpeg.header import OTHER, parse_jpegs
from feedline_server.ops.decoders.png import png_shapes


def read_headers(
    files: Ragged, adjust_orientation: bool, any_size: bool = False, raw: bool = False, as_pillow: bool = False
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

    def read_the_rest() -> None:
        for row in np.flatnonzero(headers[:, 0] == 0).tolist():
            try:
                with limited(row, file := files[row]):
                    headers[row] = codecs.read_header(file, adjust_orientation, raw, as_pillow)
            except DataError as error:
                raise SampleError(row, str(error)) from None

    if not headers[:, 0].all():
        run_watched(read_the_rest)
    pixels = headers[:, 0] * headers[:, 1]

    def too_large(row: int) -> str:
        height, width, bands = headers[row, :3]
        limit = f"{MAX_PIXELS:,} pixels" if pixels[row] > MAX_PIXELS else f"{MAX_VALUES:,} values in its {bands} bands"
        return f"the image is {width}x{height}, and the limit is {limit}. Cut it into smaller files."

    refuse_rows(((pixels > MAX_PIXELS) | (pixels * headers[:, 2] > MAX_VALUES)) & (not any_size), too_large)
    return jpegs, headers

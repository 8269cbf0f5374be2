"""Checks that COCO annotations were drawn on the picture that a decoder gives.

The format does not say whether coordinates are for a photo as it is stored or as EXIF turns it, and tools differ. Only
a stated size that is the upright one and not the stored one settles it. The stored size does not: Label Studio and
several converters write it beside coordinates for the upright picture.
"""

from dataclasses import dataclass

import numpy as np

from feedline_server.graph.context import refuse_rows
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.image import ImageDecoder

_ORIENTATION = 3  # the column of a header
_JPEG_OR_PNG = (0xFF, 0x89)  # their first bytes

_IF_UPRIGHT = "If they were drawn on the upright picture, as most tools show it, give upright_annotations=True"
_IF_STORED = "If they are for the stored pixels, give the decoder adjust_orientation=False"


@dataclass(frozen=True)
class FrameCheck:
    decoder: ImageDecoder
    upright: bool  # the user says that annotations are for the upright picture
    check_sizes: bool
    ratio: bool
    masks: bool  # pixelwise ones are used

    def run(self, files: Ragged, stated: np.ndarray, has_objects: np.ndarray) -> None:
        """`stated` has each image's height and width in the annotation file, or zeros."""
        sizes, orientations = self._measure(files)
        turned = orientations != 1
        fits, fits_sideways = self._fits(stated, sizes), self._fits(stated, sizes[:, ::-1])
        is_stated = stated.min(axis=1) > 0

        def describe(row: int) -> str:
            (height, width), (stated_height, stated_width) = sizes[row], stated[row]
            states = f"{stated_width}x{stated_height}" if is_stated[row] else "no size"
            return f"the image is decoded as {width}x{height}, and the annotation file states {states}"

        is_upright = self.upright | ((orientations > 4) & fits & ~fits_sideways)
        refuse_rows(
            turned & has_objects & ~is_upright,
            lambda row: (
                f"EXIF turns or mirrors this image, and nothing shows whether its annotations follow: {describe(row)}. "
                f"{_IF_UPRIGHT}. {_IF_STORED}."
            ),
        )
        # Where the user vouches for the coordinates, a size that a tool left unturned matters only if it is used.
        is_unused = turned & fits_sideways & (not self.ratio and not self.masks)
        refuse_rows(
            is_stated & ~fits & ~is_unused & (has_objects | self.masks) & self.check_sizes,
            lambda row: (
                f"{describe(row)}, so its annotations would not fit it. {self._advice(fits_sideways[row], turned[row])}"
            ),
        )

    def _measure(self, files: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """The height and width that the decoder gives, and the EXIF number of how it turns the picture."""
        with blaming(self.decoder.node.label):
            headers = read_headers(files, self.decoder.adjust_orientation, any_size=True)[1]
        if not self.decoder.adjust_orientation:
            return headers[:, :2], np.ones(len(files), np.int64)
        orientations = headers[:, _ORIENTATION]
        # Some formats' libraries turn the picture themselves. That shows in what it takes to turn it back.
        for row in np.flatnonzero((orientations == 1) & ~np.isin(files.data[files.starts], _JPEG_OR_PNG)).tolist():
            orientations[row] = codecs.read_header(files[row], False).orientation
        return headers[:, :2], orientations

    def _fits(self, stated: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if self.masks or not self.ratio:
            return (stated == sizes).all(axis=1)
        # Fractions also hold for a scaled copy, whose sides were rounded.
        crossed = stated.astype(np.int64) * sizes[:, ::-1]
        is_scaled = (np.abs(crossed[:, 0] - crossed[:, 1]) < stated.max(axis=1)) & stated.all(axis=1)
        return is_scaled & ((stated == sizes).all(axis=1) | ~(stated == sizes[:, ::-1]).all(axis=1))

    def _advice(self, fits_sideways: bool, turned: bool) -> str:
        if turned and fits_sideways:
            return "That is its size before EXIF turns it. Swap 'width' and 'height' in the annotation file."
        if fits_sideways and not self.decoder.adjust_orientation:
            return "If they are for the picture as EXIF turns it, leave the decoder's 'adjust_orientation' on."
        return "Correct the image or the annotation file, or give check_sizes=False if they are meant to differ."

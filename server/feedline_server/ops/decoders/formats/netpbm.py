"""PBM, PGM, PPM and PFM. Pillow rescales their numbers and lacks PFM in colour, so NumPy reads them as they lie."""

import re

import numpy as np

from feedline_server.ops.decoders.formats.pillow import PillowSource
from feedline_server.ops.decoders.formats.source import Source, damaged

_COMMENT = rb"#[^\r\n]*+"
_FIELD = rb"(?:\s|" + _COMMENT + rb")++([^\s#]{1,32})"
# The kind, the width, the height, and the number for white. In its place PFM has one whose sign is the byte order.
_HEADER = re.compile(rb"P(.)" + _FIELD * 3 + rb"(?:" + _COMMENT + rb")?\s")
_IN_COLOUR, _AS_TEXT, _OF_FLOATS = b"36F", b"23", b"fF"


class Bitmap(PillowSource):
    def read(self) -> np.ndarray:
        return 1 - super().read() if self.output_type == "raw" else super().read()  # the file has 1 for black


class Pixmap(Source):
    dtype: np.dtype

    def __init__(self, encoded: bytes, output_type: str) -> None:
        super().__init__(encoded, output_type)
        if not (header := _HEADER.match(encoded)):
            raise damaged("its header is incomplete")
        self._kind, self._start = header[1], header.end()
        self.width, self.height, self.channels = int(header[2]), int(header[3]), 3 if self._kind in _IN_COLOUR else 1
        if self._kind in _OF_FLOATS:
            self.white, self.dtype = 1, np.dtype("<f4" if float(header[4]) < 0 else ">f4")
        else:
            self.white = int(header[4])
            self.dtype = np.dtype(">u2" if self.white > 255 else "u1")
        if not 0 < self.white < 1 << 16:
            raise damaged(f"its header gives {self.white} for white")
        self.suits_pillow = self.dtype == np.uint8 and output_type != "raw"

    def read(self) -> np.ndarray:
        count, start = self.height * self.width * self.channels, self._start
        if self._kind in _AS_TEXT:
            numbers = np.fromstring(re.sub(_COMMENT, b"", self.encoded[start:]), np.int64, sep=" ")[:count]
        else:
            size = count * self.dtype.itemsize
            if self.encoded[start - 1 : start + 1] == b"\r\n" and len(self.encoded) > start + size:
                start += 1  # the header has Windows' line ends
            present = (len(self.encoded) - start) // self.dtype.itemsize
            numbers = np.frombuffer(self.encoded, self.dtype, min(count, present), start)
        if len(numbers) < count:
            raise damaged("it ends early")
        numbers = numbers.reshape(self.height, self.width, self.channels)
        return numbers[::-1] if self._kind in _OF_FLOATS else numbers  # PFM starts with the bottom row

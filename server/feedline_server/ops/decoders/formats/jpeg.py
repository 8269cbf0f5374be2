"""JPEG by libjpeg-turbo. simplejpeg reports its warnings, Pillow takes more kinds of file, and imagecodecs 12 bits.

libjpeg makes up whatever a file lacks. So a file gets its missing end marker only if its coded data proves whole.
"""

from collections.abc import Callable

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from feedline.errors import DataError
from feedline_server.ops.decoders.formats.jpeg_markers import outline
from feedline_server.ops.decoders.formats.pillow import PillowSource
from feedline_server.ops.decoders.formats.source import OWN_CHANNELS, Source, damaged, unsupported, white_of

START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_DAMAGE = ("premature end of data segment", "bad Huffman code", "bad arithmetic code", "instead of RST")
# One of these changes the picture if a decoder reads on into it, whichever restart marker that decoder is waiting for.
_FILLERS = [
    b"".join(noise * 8 + bytes([0xFF, 0xD0 + number % 8]) for number in range(9))
    for noise in (b"\xb6\x5d\xe3", b"\x6b\x95\x2e", b"\xfa\xc7\x59")
]


def open_jpeg(encoded: bytes, output_type: str) -> Source:
    frame = outline(encoded, frame_only=True).frame
    return _DeepJpeg(encoded, output_type, frame) if len(frame) > 5 and frame[0] != 8 else Jpeg(encoded, output_type)


class Jpeg(PillowSource):
    def read(self) -> np.ndarray:
        return read_jpeg(self.encoded, self.output_type, 4 if self.image.mode == "CMYK" else self.channels)


def read_jpeg(encoded: bytes, output_type: str, components: int) -> np.ndarray:
    """An 8-bit file, to Pillow's pixels."""

    def by_pillow(file: bytes) -> np.ndarray:
        return PillowSource(file, output_type).read()

    def if_whole(data: bytes) -> np.ndarray | None:
        try:
            pixels = _decode_strictly(data + _END, output_type, components)
        except DataError:
            return None
        return _unless_it_reads_on(data, by_pillow) if pixels is None else pixels

    if not encoded.endswith(_END) and not outline(encoded).has_end_marker:
        return _read_whole_data(encoded, if_whole)
    pixels = _decode_strictly(encoded, output_type, components)
    return by_pillow(encoded) if pixels is None else pixels


def _decode_strictly(encoded: bytes, output_type: str, components: int) -> np.ndarray | None:
    """None for an oddity that may be harmless. It stops at the first one, so the rest of the file is then unchecked."""
    space = "CMYK" if components == 4 else "GRAY" if components == 1 and output_type in OWN_CHANNELS else "RGB"
    try:
        pixels = simplejpeg.decode_jpeg(encoded, space, fastdct=False, fastupsample=False, strict=True)
    except (ValueError, KeyError) as error:
        if any(sign in str(error) for sign in _DAMAGE):
            raise damaged(error) from None
        return None
    if space != "CMYK":
        return pixels
    inks = Image.frombytes("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I")  # the file has 255 for no ink
    return np.asarray(inks if output_type == "raw" else inks.convert("RGB"))


def _unless_it_reads_on(data: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray | None:
    """The pixels, or None if they depend on what follows the data."""
    pixels = decode(data + _END)
    return pixels if all(np.array_equal(pixels, decode(data + filler + _END)) for filler in _FILLERS) else None


def _read_whole_data(encoded: bytes, if_whole: Callable[[bytes], np.ndarray | None]) -> np.ndarray:
    """`if_whole` takes a file up to the end of its coded data, and gives its pixels or None."""
    found = outline(encoded)
    data = encoded[: found.data_end].rstrip(b"\xff")
    if not found.has_every_scan or len(data) <= found.data_start:
        raise damaged()
    # Padding decodes as well as data does, so it must not be what completes the picture.
    last, is_zero = data[-1:], data[-1] == 0
    bare = data[: max(len(data.rstrip(last)), found.data_start)]
    if (pixels := if_whole(bare if is_zero else bare + last)) is not None:
        return pixels
    # Data can end in a zero too, or repeat a byte. Then all of it counts, since spare bits would be ones (F.1.2.3).
    for whole in dict.fromkeys((bare + last, data)):
        if (pixels := if_whole(whole)) is not None:
            altered = if_whole(whole[:-1] + b"\1" * is_zero)
            if altered is None or not np.array_equal(pixels, altered):
                return pixels
    raise damaged()


class _DeepJpeg(Source):
    """Of 12 bits, or lossless at any depth but 8, as medical scanners write them."""

    def __init__(self, encoded: bytes, output_type: str, frame: bytes) -> None:
        super().__init__(encoded, output_type)
        self.white = white_of(frame[0], False)
        self.height, self.width, self.channels = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5]), frame[5]
        if self.channels not in (1, 3):
            raise unsupported(f"JPEG with {self.channels} components of {frame[0]} bits")
        # Pillow reads the metadata of any file that claims 8 bits.
        at = encoded.index(frame)
        self._metadata = PillowSource(encoded[:at] + b"\x08" + encoded[at + 1 :], output_type)

    def orientation(self, adjust: bool) -> int:
        return self._metadata.orientation(adjust)

    def read(self) -> np.ndarray:
        # imagecodecs hides libjpeg's warnings, so even a file with an end marker must prove whole.
        pixels = _read_whole_data(self.encoded, lambda data: _unless_it_reads_on(data, imagecodecs.jpeg8_decode))
        return np.atleast_3d(pixels)

"""Reads any image file with the library for its format, and turns every failure into a DataError."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from feedline.errors import DataError
from feedline_server.ops.decoders.formats import avif, bmp, jpeg, jpeg2000, netpbm, png, tiff
from feedline_server.ops.decoders.formats.pillow import PillowSource
from feedline_server.ops.decoders.formats.source import OWN_CHANNELS, Source, damaged, unsupported

# By how a file starts. Pillow alone reads the rest.
_OPENERS: dict[bytes, Callable[[bytes, str], Source]] = {
    jpeg.START: jpeg.open_jpeg,
    rb"\x89PNG": png.Png,
    rb"BM": bmp.Bmp,
    rb"II[*+]\0|MM\0[*+]": tiff.Tiff,
    rb"P[14][\s#]": netpbm.Bitmap,
    rb"P[2356fF][\s#]": netpbm.Pixmap,
    jpeg2000.CODESTREAM_START + rb"|\0\0\0\x0cjP  ": jpeg2000.Jpeg2000,
    rb"(?s)....ftyp(....){0,16}avi[fs]": avif.Avif,
}
_PILLOWS_FORMATS = rb"GIF8|(?s:RIFF....WEBP)"
_OTHER_FORMATS = {
    rb"(?s)....ftyp(hei|hev|mif1|msf1)": "HEIF",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"v/1\x01": "OpenEXR",
    rb"#\?(RADIANCE|RGBE)": "Radiance HDR",
    rb"P7\s": "PAM",
    rb"8BPS": "Photoshop",
    rb"(?s).{128}DICM": "DICOM",
}


class Header(NamedTuple):
    height: int  # after orientation
    width: int
    channels: int  # under RAW or ANY_DATA: 1 gray, 2 gray and alpha, 3 colour, 4 colour and alpha, or any bands
    orientation: int  # the EXIF number that `decode` must apply
    plain_jpeg: bool  # libjpeg-turbo alone gives Pillow's pixels


class Decoded(NamedTuple):
    numbers: np.ndarray  # upright and HWC: the header's channels if the output type keeps them, or else gray or RGB
    white: int = 255  # these two are the Source's
    narrows_to_high_byte: bool = False


def may_be_image(head: np.ndarray) -> bool:
    """By a file's first bytes."""
    return any(re.match(start, head.data) for start in (*_OPENERS, _PILLOWS_FORMATS))


def read_header(data: np.ndarray, adjust_orientation: bool, raw: bool = False, as_pillow: bool = False) -> Header:
    if not data.size:
        raise DataError("the file is empty. Replace or remove it.")
    encoded = data.tobytes()
    with _as_data_error(encoded):
        source = (PillowSource if as_pillow else _open)(encoded, "raw" if raw else "any_data")
        orientation = 1 if as_pillow else source.orientation(adjust_orientation)
    if not all(isinstance(each, int) and 0 < each < 1 << 31 for each in (source.height, source.width, source.channels)):
        raise damaged("its header gives no possible size")
    height, width = (source.width, source.height) if orientation > 4 else (source.height, source.width)
    plain_jpeg = isinstance(source, jpeg.Jpeg) and source.image.mode != "CMYK"
    return Header(height, width, source.channels, orientation, plain_jpeg)


def decode(data: np.ndarray, header: Header, output_type: str, as_pillow: bool = False) -> Decoded:
    encoded = data.tobytes()
    with _as_data_error(encoded):
        if as_pillow:
            decoded = Decoded(PillowSource(encoded, output_type).read())
        elif header.plain_jpeg:
            decoded = Decoded(jpeg.read_jpeg(encoded, output_type, header.channels))
        else:
            source = _open(encoded, output_type)
            decoded = Decoded(source.read(), source.white, source.narrows_to_high_byte)
    numbers = _upright(decoded.numbers, header.orientation)
    keeps_channels = output_type in OWN_CHANNELS
    if numbers.shape[:2] != (header.height, header.width) or (keeps_channels and numbers.shape[2] != header.channels):
        raise damaged("its size differs from what its header says")
    return decoded._replace(numbers=numbers if keeps_channels else numbers[..., : 1 if numbers.shape[2] < 3 else 3])


def _open(encoded: bytes, output_type: str) -> Source:
    opener = next((opener for start, opener in _OPENERS.items() if re.match(start, encoded)), PillowSource)
    source = opener(encoded, output_type)
    return PillowSource(encoded, output_type) if source.suits_pillow else source


def _upright(numbers: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        numbers = numbers.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        numbers = numbers[:, ::-1]
    if orientation in (3, 4, 7, 8):
        numbers = numbers[::-1]
    return numbers


@contextlib.contextmanager
def _as_data_error(encoded: bytes) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except UnidentifiedImageError:
        if name := next((name for start, name in _OTHER_FORMATS.items() if re.match(start, encoded)), None):
            raise unsupported(name) from None
        raise DataError(
            f"this is not an image, or its header is damaged: it starts with {encoded[:16]!r}. Replace or remove it."
        ) from None
    except NotImplementedError as error:
        raise unsupported(error) from None
    except Exception as error:  # the libraries' parsers raise many types
        raise damaged(error) from None

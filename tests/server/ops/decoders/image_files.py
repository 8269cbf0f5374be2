"""Makes and decodes image files."""

import io
import zlib

import numpy as np
from PIL import ExifTags, Image, ImageOps

from feedline import fn
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.pictures import Pictures
from tests.server.ops.decoders.jpeg.writer import FULL, GRAY, HALF_WIDTH, QUARTER
from tests.support import DATA, apply, noise

ONE = (1, 1)
SAMPLINGS = {
    "gray": GRAY,
    "gray with factors": [(2, 2)],
    "4:4:4": FULL,
    "4:2:2": HALF_WIDTH,
    "4:2:0": QUARTER,
    "4:4:0": [(1, 2), ONE, ONE],
    "4:1:1": [(4, 1), ONE, ONE],
    "4:1:0": [(4, 2), ONE, ONE],
    "4:4:1": [(1, 4), ONE, ONE],
    "4:4:4 as FFmpeg writes it": [(1, 2)] * 3,
    "4:2:2 as FFmpeg writes it": [(2, 2), (1, 2), (1, 2)],
    "unlike chromas": [(2, 2), (2, 1), ONE],
}

FIELD = DATA / "field-inputs"


def decode(encoded, **options):
    return apply("cpu", lambda x: fn.decoders.image(x, **options), [encoded], layout=None)[0]


def encode(pixels, format, orientation=None, **options):
    buffer, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x0112] = orientation
        options["exif"] = exif
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def pillow(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def planned(random, samples, output_type="rgb", dtype=np.uint8):
    """A window of each file, of which many touch an edge."""
    files = Ragged.from_samples([np.frombuffer(file, np.uint8) for file in samples], "")
    jpegs, headers = read_headers(files, True)
    extents = headers[:, :2]
    ends = random.integers(-extents // 3, extents * 4 // 3 + 1, (2, *extents.shape))
    first, last = np.sort(np.clip(ends, 0, extents - 1), axis=0)
    channels = {"gray": 1, "any_data": headers[:, 2]}.get(output_type, 3) + np.zeros(len(files), int)
    out = Extents.of(Spec(np.dtype(dtype), ()), np.column_stack([last - first + 1, channels])).on_host()
    return Pictures(output_type, jpegs, headers, first), files, out


def saved(picture, **options):
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", **options)
    return buffer.getvalue()


def chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def encoded(pixels, kind, orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file, kind, **({"exif": exif} if orientation > 1 else {}))
    return np.frombuffer(file.getvalue(), np.uint8)


def files():
    colour, gray, alpha = noise([(45, 70, 3), (33, 50), (37, 41, 4)])
    jpegs = [encoded(colour, "JPEG"), encoded(colour, "JPEG", orientation=6), encoded(gray, "JPEG")]
    return [*jpegs, encoded(alpha, "PNG"), encoded(colour, "BMP")]

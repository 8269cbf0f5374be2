"""Writes baseline JPEGs from coefficients, in forms that real encoders produce and Pillow cannot."""

import itertools
import struct

import numpy as np

GRAY, FULL, HALF_WIDTH, QUARTER = [(1, 1)], [(1, 1)] * 3, [(2, 1), (1, 1), (1, 1)], [(2, 2), (1, 1), (1, 1)]
_AC_MEANINGS = [0x00, 0xF0, *(zeros << 4 | bits for zeros in range(16) for bits in range(1, 11))]


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _table(random, meanings):
    """The body of a Huffman table with codes of every length up to 16, and each meaning's code."""
    meanings = [meanings[i] for i in np.argsort(np.arange(len(meanings)) + random.normal(0, 3, len(meanings)))]
    lengths = [2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, *[16] * 256][: len(meanings)]
    codes, code = {}, 0
    for meaning, (before, length) in zip(meanings, itertools.pairwise([0, *lengths]), strict=True):
        code <<= length - before
        codes[meaning] = f"{code:0{length}b}"
        code += 1
    return bytes(lengths.count(length) for length in range(1, 17)) + bytes(meanings), codes


def _coded(codes, zeros, value):
    bits = abs(value).bit_length()
    return codes[zeros << 4 | bits] + (f"{value if value > 0 else value + (1 << bits) - 1:0{bits}b}" if bits else "")


def _coded_block(block, last_dc, dc_codes, ac_codes):
    pieces, place = [_coded(dc_codes, 0, block[0] - last_dc)], 0
    for index, value in enumerate(block[1:], 1):
        if value:
            sixteens, zeros = divmod(index - place - 1, 16)
            pieces += [ac_codes[0xF0] * sixteens, _coded(ac_codes, zeros, value)]
            place = index
    return "".join(pieces) + (ac_codes[0] if place < 63 else "")


def _stuffed(bits):
    bits += "1" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")


def write_jpeg(height, width, sampling, seed=0, restart=0, density=0.15, steps=(1, 12), fill=0, blocks=None):
    """A picture of noise. `sampling` is each component's blocks across and down; `fill` bytes go before markers.

    `blocks` gives the coefficients, in zigzag order, for a number of blocks.
    """
    random = np.random.default_rng(seed)
    tables = [_table(random, meanings) for meanings in (range(12), _AC_MEANINGS) * 2]
    kind = np.dtype(">u2" if steps[1] > 256 else "u1")
    quantization = [
        bytes([16 * (kind.itemsize - 1) + c]) + random.integers(*steps, 64).astype(kind).tobytes() for c in range(3)
    ]
    components = b"".join(bytes([c + 1, across << 4 | down, c]) for c, (across, down) in enumerate(sampling))
    selectors = b"".join(bytes([c + 1, 0x11 * (c > 0)]) for c in range(len(sampling)))
    header = [
        b"\xff\xd8",
        segment(0xDB, b"".join(quantization)),
        segment(0xBF + kind.itemsize, struct.pack(">BHHB", 8, height, width, len(sampling)) + components),
        *(segment(0xC4, bytes([name]) + body) for name, (body, _) in zip((0, 0x10, 1, 0x11), tables, strict=True)),
        segment(0xDD, struct.pack(">H", restart)),
        segment(0xDA, bytes([len(sampling)]) + selectors + b"\0\x3f\0"),
    ]

    sampling = GRAY if len(sampling) == 1 else sampling
    widest, tallest = np.max(sampling, axis=0)
    mcus = -(-width // (8 * widest)) * -(-height // (8 * tallest))
    slots = [c for c, (across, down) in enumerate(sampling) for _ in range(across * down)]
    shape, spread = (mcus * len(slots), 64), np.array([900, *[200] * 63]) // steps[1] + 1
    values = blocks(shape[0]) if blocks else random.integers(-spread, spread + 1, shape)
    if not blocks:
        values[:, 1:] *= random.random(shape)[:, 1:] < density
    values, scan = iter(values.tolist()), []
    for number, first in enumerate(range(0, mcus, restart or mcus)):
        last_dc, bits = [0, 0, 0], []
        for c in slots * min(restart or mcus, mcus - first):
            block = next(values)
            bits.append(_coded_block(block, last_dc[c], tables[2 * (c > 0)][1], tables[2 * (c > 0) + 1][1]))
            last_dc[c] = block[0]
        scan += [b"\xff" * fill + bytes([0xFF, 0xD0 + (number - 1) % 8])] * (number > 0) + [_stuffed("".join(bits))]
    return b"".join([*header, *scan, b"\xff" * fill, b"\xff\xd9"])


def exif(orientation, order=">", kind=3, before=()):
    """An EXIF segment. `before` are other entries: tag, type, count, and the value or its offset."""
    entries = [struct.pack(f"{order}HHII", *entry) for entry in before]
    if orientation is not None:
        entries.append(struct.pack(f"{order}HHI{'Hxx' if kind == 3 else 'I'}", 0x0112, kind, 1, orientation))
    start = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return segment(0xE1, b"Exif\0\0" + start + b"".join(entries) + bytes(4))


def xmp(text):
    return segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + text)


def with_segments(jpeg, *segments):
    return jpeg[:2] + b"".join(segments) + jpeg[2:]

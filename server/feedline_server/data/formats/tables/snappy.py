"""Cuts a Snappy stream into blocks that can be decompressed on their own.

Compressors start afresh every 64 KiB, so one value can be had without the rest of its page. The format does not
promise that, so each page is checked.
"""

import numpy as np

from feedline_server.native.compiling import cached_jit

BLOCK = 1 << 16


def with_length(blocks: np.ndarray, size: int) -> bytes:
    """A stream of whole blocks, which decompress to `size` bytes."""
    varint = bytearray()
    while size > 127:
        varint.append(size & 127 | 128)
        size >>= 7
    return b"".join((varint, bytes([size]), blocks.data))


@cached_jit(nogil=True, boundscheck=True)
def block_starts(stream: np.ndarray, size: int) -> np.ndarray:
    """Where each block starts in a valid stream of `size` bytes, and then its end. One block if it has no cuts."""
    starts = np.full(max(1, -(-size // BLOCK)) + 1, len(stream), np.int64)
    at = 1
    while stream[at - 1] & 128:
        at += 1
    starts[0], made = at, 0
    while made < size:
        within = made % BLOCK
        if not within:
            starts[made // BLOCK] = at
        kind, length, distance = int(stream[at] & 3), int(stream[at] >> 2) + 1, 0
        extra = max(0, length - 60) if kind == 0 else 1 << (kind - 1)
        number = 0
        for place in range(extra):
            number |= int(np.int64(stream[at + 1 + place])) << (8 * place)
        if kind == 0:  # a literal
            length = number + 1 if extra else length
            at += length
        elif kind == 1:  # a copy, with three bits of its distance in the tag
            length, distance = (length - 1) % 8 + 4, (length - 1) // 8 << 8 | number
        else:
            distance = number
        if distance > within or within + length > BLOCK:
            return np.array([starts[0], len(stream)])
        at, made = at + 1 + extra, made + length
    return starts

"""A sample's checksum. Snapshots store it and checkpoints a digest of it, so nothing here ever changes.

It covers all of a sample that is no longer than the listing's span, in pieces of 1 MiB. Of a longer one it covers that
many bytes, in three or more pieces from its very start to its very end. It is the sum of the pieces' CRC-32Cs, weighted
by 1, 3, 5 and so on, in 32 bits. 0 becomes 1, and stands for no checksum.
"""

from typing import Any

import numpy as np
from numba import int64

from feedline_server.data.formats.tfrecord.crc32c import crc32c
from feedline_server.native.primitives import inner, native

# A span that no sample exceeds.
WHOLE = 1 << 62
_PIECE_BYTES = 1 << 20
_LEAST_PIECES = 3


@native
def first_wrong(
    sums: np.ndarray, span: int, indices: np.ndarray, copies: np.ndarray, addresses: np.ndarray, sizes: np.ndarray
) -> int:
    """The first row that is not a copy and lacks its checksum, or -1. Needs `link_crc32c`."""
    for row in range(len(indices)):
        if copies[row] or not sums[indices[row]]:
            continue
        total = 0
        for number in range(_piece_count(sizes[row], span)):
            start, length = _piece(sizes[row], span, number)
            total += (2 * number + 1) * int64(crc32c(addresses[row] + start, length))
        if max(total & 0xFFFFFFFF, 1) != sums[indices[row]]:
            return row
    return -1


@native
def pieces_of(sizes: np.ndarray, span: int) -> np.ndarray:
    """A row for each piece: its sample, its start there, its length and its weight."""
    count = 0
    for size in sizes:
        count += _piece_count(size, span)
    pieces, row = np.empty((count, 4), np.int64), 0
    for sample in range(len(sizes)):
        for number in range(_piece_count(sizes[sample], span)):
            pieces[row, 1], pieces[row, 2] = _piece(sizes[sample], span, number)
            pieces[row, 0], pieces[row, 3] = sample, 2 * number + 1
            row += 1
    return pieces


@native
def weigh_pieces(addresses: np.ndarray, lengths: np.ndarray, weights: np.ndarray, terms: np.ndarray) -> None:
    """Give each piece's term of its sample's sum. Needs `link_crc32c`."""
    for row in range(len(terms)):
        terms[row] = weights[row] * int64(crc32c(addresses[row], lengths[row])) & 0xFFFFFFFF


@inner
def _piece_count(size: int, span: int) -> Any:
    return -(-size // _PIECE_BYTES) if size <= span else max(_LEAST_PIECES, span // _PIECE_BYTES)


@inner
def _piece(size: int, span: int, number: int) -> tuple[int, int]:
    if size <= span:
        return number * _PIECE_BYTES, min(_PIECE_BYTES, size - number * _PIECE_BYTES)
    count = _piece_count(size, span)
    length = span // count
    return (size - length) * number // (count - 1), length

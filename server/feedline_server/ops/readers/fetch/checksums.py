"""A sample's checksum. Snapshots store it and checkpoints a digest of it, so nothing here ever changes.

It is the sum of the CRC-32Cs of the sample's pieces, weighted by 1, 3, 5 and so on, in 32 bits. So a listing needs no
whole sample in memory. 0 becomes 1, and stands for no checksum.
"""

import numpy as np
from numba import int64

from feedline_server.data.formats.tfrecord.crc32c import crc32c
from feedline_server.native.primitives import inner, native

PIECE_BYTES = 1 << 20


@inner
def checksum_of(address: int, size: int) -> int:
    """Needs `link_crc32c`."""
    total = 0
    for number, start in enumerate(range(0, size, PIECE_BYTES)):
        total += (2 * number + 1) * int64(crc32c(address + start, min(PIECE_BYTES, size - start)))
    return max(total & 0xFFFFFFFF, 1)


@native
def first_wrong(
    sums: np.ndarray,
    indices: np.ndarray,
    copies: np.ndarray,
    addresses: np.ndarray,
    sizes: np.ndarray,
    found: np.ndarray,
) -> int:
    """The first row that is not a copy and differs from its checksum, or -1. Needs `link_crc32c`.

    `found` has the checksums of the rows that were summed as they were read, and 0 for the others.
    A sample that has no checksum gets one, so its bytes must be known to be right.
    """
    for row in range(len(indices)):
        if copies[row] or not sizes[row]:
            continue
        checksum = found[row] if found[row] else checksum_of(addresses[row], sizes[row])
        if not sums[indices[row]]:
            sums[indices[row]] = checksum
        elif sums[indices[row]] != checksum:
            return row
    return -1


@native
def weigh_pieces(addresses: np.ndarray, lengths: np.ndarray, numbers: np.ndarray, terms: np.ndarray) -> None:
    """Give each piece's term of its sample's sum. Needs `link_crc32c`."""
    for row in range(len(terms)):
        terms[row] = (2 * numbers[row] + 1) * int64(crc32c(addresses[row], lengths[row])) & 0xFFFFFFFF

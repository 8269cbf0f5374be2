"""Tables for the checksums within FLAC and Ogg files."""

import numpy as np


def _tables(polynomial: int, bits: int, count: int = 1) -> np.ndarray:
    """Row `i` has the CRC of each byte with `i` zero bytes after it."""
    rows, table = [], np.arange(256) << bits - 8
    for _ in range(count):
        for _ in range(8):
            table = (table << 1 ^ (table >> bits - 1) * polynomial) & (1 << bits) - 1
        rows.append(table)
    return np.array(rows)


FLAC_HEADER_CRC, OGG_CRC = _tables(0x07, 8)[0], _tables(0x04C11DB7, 32)[0]
FLAC_FRAME_CRC = _tables(0x8005, 16, 8).astype(np.uint16)

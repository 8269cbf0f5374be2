import os
import subprocess
import sys

import google_crc32c
import numpy as np
import pytest

from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.ops.readers.fetch.checksums import weigh_pieces
from tests.support import ROOT


def test_every_length_and_alignment_has_the_librarys_sum():
    link_crc32c()
    random = np.random.default_rng(0)
    data, lengths = random.integers(0, 256, 1 << 17, np.uint8), np.array([*range(1600), 110_001])
    starts, sums = random.integers(0, 64, len(lengths)), np.zeros_like(lengths)
    weigh_pieces(data.ctypes.data + starts, lengths, 0 * lengths, sums)
    pieces = (data[start : start + length].tobytes() for start, length in zip(starts, lengths, strict=True))
    assert sums.tolist() == list(map(google_crc32c.value, pieces))


@pytest.mark.slow
def test_so_it_has_on_a_processor_without_wide_products(tmp_path):
    plain = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    name = test_every_length_and_alignment_has_the_librarys_sum.__name__
    program = f"from {__name__} import {name}; {name}()"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT, env=plain)

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_damaged_shards_never_lead_outside_their_bytes(tmp_path):
    checking = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.server.data.formats.fuzz_shards"]
    printed = subprocess.run(command, check=True, cwd=ROOT, env=checking, stdout=subprocess.PIPE, text=True).stdout
    counts = re.findall(r"^\w+ (?:read|refused): (\d+)$", printed, re.MULTILINE)
    assert len(counts) == 6 and min(map(int, counts)) > 100


def test_checksums_are_verified_without_the_c_library():
    script = """
import sys
sys.modules["google_crc32c._crc32c"] = None
import numpy as np
from feedline_server.data.formats.tfrecord.examples import feature_types
from tests.server.data.formats.shard_files import checked, example, integers
record = np.frombuffer(bytearray(checked(example(n=integers(1)))), np.uint8)
print(feature_types(record))
record[-5] ^= 1
print(feature_types(record))
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    assert subprocess.check_output(command, cwd=ROOT, text=True).splitlines() == ["{'n': 'int64'}", "{}"]

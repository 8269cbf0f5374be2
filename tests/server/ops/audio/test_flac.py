import os
import random
import subprocess
import sys

import numpy as np
import pytest

from feedline import types
from feedline_server.graph.context import SampleError
from feedline_server.ops.audio.decoding import library
from tests.server.ops.audio.flac_files import random_flac
from tests.server.ops.audio.sounds import decode_alone, decoded, encoded, read, sound
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype, kind", [("float32", types.FLOAT), ("int16", types.INT16), ("int32", types.INT32)])
def test_every_coding_gives_the_librarys_values_without_it(monkeypatch, dtype, kind):
    draw = random.Random(dtype)
    files, values = map(list, zip(*(random_flac(draw) for _ in range(150)), strict=True))
    assert_same([read(file, "int32") for file in files], values)
    files += [encoded(f"FLAC {coding}", sound(9000, n)) for coding in ("PCM_S8", "PCM_16", "PCM_24") for n in (1, 2)]
    files.append(b"ID3\3\0\0\0\0\1\2" + bytes(130) + files[-1] + b"TAG" + bytes(125))
    want = [read(file, dtype) for file in files[:-1]]
    monkeypatch.delattr(library, "opened")
    got, _ = decoded(files, dtype=kind)
    assert_same(got, [*want, want[-1]])


def test_damage_under_right_checksums_gives_what_the_library_gives(monkeypatch):
    draw, by_library, asked, outcomes = random.Random(0), library.decode, [], []
    monkeypatch.setattr(library, "decode", lambda *arguments: (asked.append(1), by_library(*arguments)))

    def spoil(body):
        changed = bytearray(body)
        if draw.random() < 0.4:
            place = draw.randrange(min(draw.choice([1, 8, 999]), len(body)))
            changed[place:] = draw.choice([b"", bytes(99), *[bytes([draw.randrange(256)]) + body[place + 1 :]] * 6])
        return bytes(changed)

    for _ in range(600):
        file, values = random_flac(draw, spoil)
        asked.clear()
        try:
            got = decode_alone(file)
        except SampleError:
            outcomes.append("refused")
            continue
        assert_same([got], [read(file)])
        if not asked and not np.array_equal(got * 2.0**31, values):
            outcomes.append("another sound")
    assert min(outcomes.count("refused"), outcomes.count("another sound")) > 20


def test_damage_never_leads_outside_an_array(tmp_path):
    checking = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    test = f"{__file__}::{test_damage_under_right_checksums_gives_what_the_library_gives.__name__}"
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "slow", test], check=True, cwd=ROOT, env=checking)

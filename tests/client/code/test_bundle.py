"""Equal programs give equal bundles, since ranks and resumed jobs find each other by them."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import feedline
from feedline._code import bundle
from feedline._code.bundle import Bundle

SCRIPT = """
import dataclasses, enum, functools, json, random, sys, threading
import numpy as np, torch
import helpers
from feedline._code.bundle import Bundle

class Split(enum.Enum):
    TRAIN = 1

@dataclasses.dataclass
class Options:
    split: Split

@functools.lru_cache(4)
def cached(x):
    return x in {"a", "b", "c", "d"}

class Data:
    def __init__(self, names):
        self.names, self.kinds, self.options = names, set("abcdefgh"), Options(Split.TRAIN)
        self.table, self.lock = torch.arange(10.0)[2:], threading.Lock()
        self.generators = np.random.default_rng(), random.Random(), torch.Generator()

    def __getitem__(self, index):
        return helpers.twice(cached(index))

names = ["cat", "cat"] if sys.argv[1] == "built" else json.loads('["cat", "cat"]')
print(Bundle(Data(names), "it").pieces, Bundle(Data(names), "it").pieces)
helpers.FACTOR = 3
print(Bundle(Data(names), "it").pieces)
"""


def test_the_pieces_depend_on_the_program_alone(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "helpers.py").write_text("FACTOR = 2\ndef twice(x): return FACTOR * x")

    def run(how, hash_seed):
        command, environment = [sys.executable, "train.py", how], os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    first, again, changed = run("built", "1").split()
    assert first == again != changed
    assert run("loaded", "2").split() == [first, again, changed]


def size_of(value):
    made = Bundle(value, "it")
    with zipfile.ZipFile(f"/dev/fd/{made.fileno()}") as archive:
        return archive.getinfo("object").file_size


def test_views_and_mapped_files_are_not_multiplied(tmp_path):
    series = torch.zeros(100_000, dtype=torch.uint8)
    assert size_of(list(series.split(1000))) < 2 * len(series)
    assert size_of(series.unfold(0, 1000, 1)) < 2 * len(series)
    np.save(tmp_path / "large.npy", series.numpy())
    assert size_of(np.load(tmp_path / "large.npy", mmap_mode="r")[10:]) < 1000


def test_what_cannot_travel_is_named_with_the_way_out(tmp_path, monkeypatch):
    with (
        (tmp_path / "log").open("wb") as file,
        pytest.raises(feedline.ArgumentError, match=r"the data set .* Open files"),
    ):
        Bundle({"file": file}, "the data set")
    monkeypatch.setattr(bundle, "PIECE_BYTES", 16)
    with pytest.raises(feedline.LimitError, match="mmap_mode"):
        Bundle(bytes(10_000), "the data set")

"""The pipelines that DALI serialized, in tests/data/serialized, and their recorded results."""

import json

import numpy as np
import pytest

from tests.support import DATA

FOLDER = DATA / "serialized"
ENTRIES = json.loads((FOLDER / "index.json").read_text())


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["file"])


def stored(name):
    return (FOLDER / name).read_bytes()


def arrays(keys):
    with np.load(FOLDER / "arrays.npz") as file:
        return [file[key] for key in keys]


def assert_as_recorded(samples, want):
    """`samples` may be only the first rows of the recorded batch."""
    shapes = [(want["dtype"], tuple(shape)) for shape in want["shapes"]]
    assert len(samples) and [(sample.dtype.name, sample.shape) for sample in samples] == shapes[: len(samples)]
    for sample, recorded in zip(samples, arrays(want.get("samples", [])), strict=False):
        np.testing.assert_allclose(sample.astype(float), recorded.astype(float), rtol=0, atol=want["atol"])

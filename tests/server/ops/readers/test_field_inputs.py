"""Every case of tests/data/field-inputs, as a user would meet it: registered with a service and read by a loader."""

import hashlib
import json

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.harness.service import Service
from tests.server.data.formats.shard_files import pipeline_of
from tests.support import DATA

pytestmark = pytest.mark.slow

FIELD = DATA / "field-inputs"
CASES = json.loads((FIELD / "expected.json").read_bytes())["cases"]
ARRAYS = np.load(FIELD / "expected.npz")
READERS = {
    "image": lambda case: fn.decoders.image(fn.readers.file(files=[case["path"]])[0]),
    "folder": lambda case: fn.readers.file(file_root=case["path"]),
    "file_list": lambda case: fn.readers.file(file_root=case["root"], file_list=case["path"]),
    "numpy": lambda case: fn.readers.numpy(files=[case["path"]]),
    "webdataset": lambda case: fn.readers.webdataset(
        paths=case["path"], ext=case["ext"], missing_component_behavior=case.get("missing_component_behavior", "")
    ),
}


@pytest.fixture(scope="module")
def client():
    with Service(FIELD) as service:
        service.add_worker()
        yield service.client


def read(client, case):
    """The classes, and each sample's name and outputs."""
    client.register("case", pipeline_of(READERS[case["kind"]](case)))
    with client.loader("case", zero_copy=False) as loader:
        return loader.classes, [(*loader.sample_names(b.indices), *(output[0] for output in b)) for b in loader]


def test_none_is_missing():
    assert len(CASES) == 68


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_it_is_right(client, case):
    if case["expect"] == "error":
        with pytest.raises(feedline.DataError, match=case["error_names"]):
            read(client, case)
        return
    classes, samples = read(client, case)
    if case["kind"] == "image":
        ((_, image),) = samples
        assert list(image.shape) == case["shape"]
        difference = abs(image.astype(int) - ARRAYS[case["array"]])
        assert difference.max() <= case["tolerance"]["max_abs"] and difference.mean() <= case["tolerance"]["mean_abs"]
    elif case["kind"] == "numpy":
        np.testing.assert_array_equal(samples[0][1], ARRAYS[case["array"]].astype(case["dtype"]), strict=True)
    elif case["kind"] == "webdataset":
        digests = ([hashlib.sha256(part).hexdigest() if part.size else None for part in parts] for _, *parts in samples)
        assert [name for name, *_ in samples] == [sample["key"] for sample in case["samples"]]
        assert [dict(zip(case["ext"], each, strict=True)) for each in digests] == [s["sha256"] for s in case["samples"]]
    else:
        want = sorted(case["samples"]) if case["kind"] == "folder" else case["samples"]
        assert [[name, label.item()] for name, _, label in samples] == want and classes == case.get("classes", [])
        folder = FIELD / case.get("root", case["path"])
        assert all(content.tobytes() == (folder / name).read_bytes() for name, content, _ in samples)

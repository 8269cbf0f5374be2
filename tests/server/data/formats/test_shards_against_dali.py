import inspect
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import feedline
from tests.server.data.formats.shard_files import example, floats, integers, strings, write_records, write_tar
from tests.support import assert_same

pytestmark = pytest.mark.dali


@pytest.fixture(scope="module")
def dali():
    import nvidia.dali
    import nvidia.dali.tfrecord

    return nvidia.dali


def index_of(path):
    subprocess.run([Path(sys.executable).with_name("wds2idx"), path, f"{path}.idx"], check=True, capture_output=True)
    return f"{path}.idx"


def assert_agree(dali, define):
    """Over several epochs, with batches that span them."""
    results = []
    for package in (feedline, dali):
        with package.Pipeline(7, 1, None) as pipeline:
            nodes = define(package)
            pipeline.set_outputs(*(nodes.values() if isinstance(nodes, dict) else nodes))
        samples = [np.array(output.at(i)) for _ in range(8) for output in pipeline.run() for i in range(7)]
        results.append((samples, pipeline.epoch_size("reader")))
    assert results[0][1] == results[1][1]
    assert_same(results[0][0], results[1][0])


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    pick, folder, paths = random.Random(0), tmp_path_factory.mktemp("tars"), []
    for shard in range(2):
        members = {
            f"d.1/{key}.{ext}": pick.randbytes(4 * pick.choice([0, 1, 2, 3, 128, 40_000]))
            for key in range(12)
            for ext in pick.sample(["jpg", "png", "JPG", "cls", "seg.png", "txt"], pick.randint(1, 6))
        }
        paths.append(str(write_tar(folder / f"{shard}.tar", members, tarfile.GNU_FORMAT)))
    return paths


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ext": ["jpg;png", "seg.png", "png"]},
        {"ext": ["jPG", "CLS"], "case_sensitive_extensions": False},
        {"missing_component_behavior": "skip"},
        {"missing_component_behavior": "EMPTY", "dtypes": ["UINT16", "INT32"]},
        {"num_shards": 3, "shard_id": 1, "stick_to_shard": True, "pad_last_batch": True},
        {"index_paths": True},
    ],
    ids=str,
)
def test_webdataset(dali, tars, options):
    indices = {"index_paths": [index_of(path) for path in tars]} if "index_paths" in options else {}

    def define(package):
        given = {"ext": ["jpg", "cls"]} | options | indices
        given |= {"dtypes": [getattr(package.types, name) for name in given["dtypes"]]} if "dtypes" in given else {}
        return package.fn.readers.webdataset(paths=tars, name="reader", **given)

    assert_agree(dali, define)


@pytest.mark.parametrize("every", [1, -2])
def test_tfrecord(dali, tmp_path, every):
    records = [
        example(s=strings(bytes(range(n)), b"x"), n=integers(-n), g=floats(*range(n, n + 6)), v=integers(*range(2 * n)))
        for n in range(20)
    ]
    paths = [str(write_records(tmp_path / f"{half}", records[half::2])) for half in range(2)]
    indices = [f"{path}.idx" for path in paths]
    for half, index in enumerate(indices):  # tfrecord2idx would spend most of its time importing TensorFlow
        sizes = [len(record) + 16 for record in records[half::2]]
        Path(index).write_text("".join([f"{sum(sizes[:n])} {size}\n" for n, size in enumerate(sizes)][::every]))

    def define(package):
        kinds = package.tfrecord
        features = {
            "s": kinds.FixedLenFeature((), kinds.string, ""),
            "n": kinds.FixedLenFeature([] if every == 1 else [1], kinds.int64, -1),
            "g": kinds.FixedLenFeature([2, 3], kinds.float32, 0.0),
            "v": kinds.VarLenFeature(kinds.int64, 0) if every == 1 else kinds.VarLenFeature([2], kinds.int64, 0),
        }
        return package.fn.readers.tfrecord(path=paths, index_path=indices, features=features, name="reader")

    assert_agree(dali, define)


@pytest.mark.parametrize("reader", ["webdataset", "tfrecord"])
def test_every_argument_is_accepted(dali, reader):
    theirs = dali.backend.GetSchema({"webdataset": "readers__Webdataset", "tfrecord": "readers__TFRecord"}[reader])
    assert set(theirs.GetArgumentNames()) <= set(inspect.signature(getattr(feedline.fn.readers, reader)).parameters)

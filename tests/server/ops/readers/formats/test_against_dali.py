import importlib

import numpy as np
import pytest

from tests.server.data.formats import shard_files
from tests.server.ops.readers.formats import written
from tests.server.ops.readers.formats.written import MAGIC, datum, record, tensors, write_database
from tests.support import assert_same, noise

pytestmark = pytest.mark.dali


def compare(graph, count, **tolerance):
    for ours, theirs in zip(written.read(graph, count), written.read_with_dali(graph, count), strict=True):
        assert_same(ours, theirs, **tolerance)


def test_mxnet(tmp_path):
    records = [record(b"abc", 1.5), record(b"abcd" + MAGIC + MAGIC + b"e", [1.0, 2.0]), record(b"f" * 999, [4.0])]
    arguments = written.write_records(tmp_path, records, records[::-1])
    compare(lambda fn: fn.readers.mxnet(**arguments), 8)
    compare(lambda fn: fn.readers.mxnet(**arguments, num_shards=2, shard_id=1), 3)


@pytest.mark.parametrize("images", [[b"abc", bytes(9000), b"d"], noise([(2, 3, 1), (5, 4, 3), (1, 1, 1)])])
def test_caffe(tmp_path, images):
    paths = [write_database(tmp_path / name, map(datum, images, [4, None, -1])) for name in "ab"]
    compare(lambda fn: fn.readers.caffe(path=paths), 7)


@pytest.mark.parametrize("label_type", range(5))
def test_caffe2(tmp_path, label_type):
    labels = [np.int32([2] if label_type == 0 else [2, 0]), np.float32([0.5, 4])][: [1, 2, 1, 2, 0][label_type]]
    images = noise([(2, 3), (4, 2, 3)]) if label_type % 2 else [b"abc", b"d"]
    further = [np.int64([-5])] * (label_type != 3)  # DALI takes the weights for the additional input too
    path = write_database(tmp_path, [tensors(one, *labels, *further, np.int32([1, 2, 3, 4])) for one in images])
    # With sparse labels DALI fails unless its last output is filled, which a box that was not asked for does.
    is_sparse = label_type in (1, 3)
    arguments = {"label_type": label_type, "num_labels": 3, "additional_inputs": 1, "bbox": not is_sparse}

    def graph(fn):
        outputs = fn.readers.caffe2(path=path, **arguments)
        return outputs[: {1: 3, 3: 2}.get(label_type)]

    compare(graph, 3)


@pytest.mark.parametrize(
    "arguments", [{}, {"downmix": False, "min_duration": 0.2}, {"sample_rate": 16000, "max_duration": 0.4}]
)
def test_nemo_asr(tmp_path, arguments):
    entries = []
    for name, channels in (("a.wav", 2), ("b.flac", 1)):
        written.write_sound(tmp_path / name, 8000, channels)
        parts = [
            {},
            {"duration": 0.1, "text": "é a"},
            {"offset": 0.33, "duration": 0.3},
            {"offset": 0.7, "duration": 5},
        ]
        entries += [{"audio_filepath": str(tmp_path / name)} | part for part in parts]
    paths = [written.write_manifest(tmp_path / name, entries) for name in ("1.json", "2.json")]
    atol = 2e-3 if "sample_rate" in arguments else 1e-6
    compare(lambda fn: fn.readers.nemo_asr(manifest_filepaths=paths, read_idxs=True, **arguments), 16, atol=atol)


@pytest.mark.parametrize("image_type, atol", [("RGB", 0), ("BGR", 0), ("GRAY", 1)])
def test_sequence(tmp_path, image_type, atol):
    root = written.write_videos(tmp_path, **{"a": 7, "a-b": 4, "c": 2})
    arguments = {"sequence_length": 2, "step": 2, "stride": 3}

    def graph(fn):
        types = importlib.import_module(fn.__name__.replace(".fn", ".types"))
        return fn.readers.sequence(file_root=root, image_type=getattr(types, image_type), **arguments)

    compare(graph, 5, atol=atol)


def test_source_info(tmp_path):
    records = written.write_records(tmp_path, [record(b"abc", 1.0)] * 3)
    shard_files.write_tar(tmp_path / "s.tar", {"d/a.wav": bytes(600), "d/b.flac": bytes(20)})
    shard_files.write_records(tmp_path / "s.tfrecord", [shard_files.example(x=shard_files.strings(b"abc"))])
    (tmp_path / "s.idx").write_text(f"0 {(tmp_path / 's.tfrecord').stat().st_size}\n")
    database = write_database(tmp_path / "database", [datum(b"abc", 1)])
    videos = written.write_videos(tmp_path / "videos", a=3)

    def graph(fn):
        types = importlib.import_module(fn.__name__.replace(".fn", ".tfrecord"))
        features = {"x": types.FixedLenFeature([], types.string, "")}
        return [
            fn.readers.mxnet(**records)[0],
            fn.readers.webdataset(paths=f"{tmp_path}/s.tar", ext="wav;flac"),
            fn.readers.tfrecord(path=f"{tmp_path}/s.tfrecord", index_path=f"{tmp_path}/s.idx", features=features)["x"],
            fn.readers.caffe(path=database)[0],
            fn.decoders.image(fn.readers.file(file_root=videos)[0]),
        ]

    for place in range(5):
        compare(lambda fn, place=place: fn.get_property(graph(fn)[place], key="source_info"), 2)
    compare(lambda fn: fn.get_property(graph(fn)[4], key="layout"), 2)


def test_arrays_by_their_paths(tmp_path):
    for number, array in enumerate([np.float32([[1.5, -2.5, 300]]), *noise([(3, 2)], np.float32)]):
        np.save(tmp_path / f"{number}.npy", array)
    paths = [written.as_bytes(f"{tmp_path}/{number}.npy") for number in range(2)]

    def graph(fn):
        types = importlib.import_module(fn.__name__.replace(".fn", ".types"))
        files = fn.io.file.read(fn.external_source(lambda: paths))
        return files, fn.decoders.numpy(files), fn.decoders.numpy(files, dtype=types.UINT8)

    compare(graph, 2)

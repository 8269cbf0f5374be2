import numpy as np
import pytest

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
    path = write_database(tmp_path, [tensors(one, *labels, np.int64([-5]), np.int32([1, 2, 3, 4])) for one in images])
    arguments = {"label_type": label_type, "num_labels": 3, "additional_inputs": 1, "bbox": True}

    def graph(fn):
        outputs = fn.readers.caffe2(path=path, **arguments)
        assert len(outputs) == [4, 5, 4, 5, 3][label_type]
        return outputs[:4]  # DALI never fills a fifth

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


@pytest.mark.parametrize("image_type, atol", [("RGB", 0), ("BGR", 0), ("GRAY", 1), ("YCbCr", 1)])
def test_sequence(tmp_path, image_type, atol):
    from nvidia import dali

    root = written.write_videos(tmp_path, **{"a": 7, "a-b": 4, "c": 2})
    arguments = {"sequence_length": 2, "step": 2, "stride": 3}

    def graph(fn):
        types = dali.types if fn is dali.fn else written.feedline.types
        return fn.readers.sequence(file_root=root, image_type=getattr(types, image_type), **arguments)

    compare(graph, 5, atol=atol)

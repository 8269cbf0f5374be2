"""What must hold for each of these readers in a service. Each data set has 12 samples, of which number 7 is damaged."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import numpy as np
import pytest

import feedline
from feedline import fn, types
from tests.harness.service import Service
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.readers.formats import written

pytestmark = pytest.mark.slow

# Each one's first output, and the name of its damaged sample.
READERS = {
    "mxnet": (
        lambda **shared: fn.readers.mxnet(path=["0.rec", "1.rec"], index_path="all.idx", **shared)[0],
        "record 1",
    ),
    "caffe": (lambda **shared: fn.readers.caffe(path="caffe", **shared)[0], "00007"),
    "caffe2": (lambda **shared: fn.readers.caffe2(path="caffe2", label_type=4, **shared), "00007"),
    "nemo": (lambda **shared: fn.readers.nemo_asr(manifest_filepaths="m.json", dtype=types.INT16, **shared)[0], "bad"),
    "sequence": (
        lambda **shared: fn.readers.sequence(file_root="videos", sequence_length=2, step=2, **shared),
        "a/14.png",
    ),
    "arrays": (lambda **shared: fn.decoders.numpy(fn.readers.webdataset(paths="s.tar", ext="npy", **shared)), "07"),
    "paths": (lambda **shared: fn.io.file.read(fn.readers.webdataset(paths="s.tar", ext="txt", **shared)), "07"),
}
GOOD = [index for index in range(12) if index != 7]


def write_all(root):
    """A sample's first value is its index."""
    bodies = [bytes([index]) * 40 for index in range(12)]
    records = [written.record(body, 1.0) for body in bodies]
    records[7] = bytes(len(records[7]))
    written.write_records(root, records[:6], records[6:])
    for name, encode in (("caffe", written.datum), ("caffe2", written.tensors)):
        written.write_database(root / name, [encode(body)[: 9 if body[0] == 7 else None] for body in bodies])
    written.soundfile.write(root / "a.wav", np.arange(12, dtype=np.int16).repeat(8000), 8000)
    (root / "bad").write_text("no sound")
    parts = [{"audio_filepath": "bad" if i == 7 else "a.wav", "offset": i, "duration": 0.5} for i in range(12)]
    written.write_manifest(root / "m.json", parts)
    (root / "videos" / "a").mkdir(parents=True)
    for frame in range(24):
        (root / f"videos/a/{frame:02}.png").write_bytes(b"no" if frame == 15 else written.png(frame // 2))
    members = {}
    for index, body in enumerate(bodies):
        members[f"{index:02}.npy"] = written.saved(np.int16([[index]])).tobytes()[index == 7 :]
        members[f"{index:02}.txt"] = b"%d.bin" % index
        (root / f"{index}.bin").write_bytes(body)
    write_tar(root / "s.tar", members)
    (root / "7.bin").unlink()


def register(client, kind):
    pipeline = feedline.Pipeline(4, seed=1)
    pipeline.set_outputs(READERS[kind][0](random_shuffle=True))
    return client.register(kind, pipeline)


def epoch(loader):
    return [(int(b.indices[row]), int(b[0][row].flat[0])) for b in loader for row in b.mask.nonzero()[0]]


def try_reader(client, kind):
    description = register(client, kind)
    assert description["samples"] == 12 and description["outputs"][0]["dtype"]
    with client.loader(kind, on_error="skip", ragged=True) as loader:
        first, second = epoch(loader), epoch(loader)
        assert [(sample.index, sample.name) for sample in loader.bad_samples] == [(7, READERS[kind][1])]
    assert sorted(first) == sorted(second) == [(index, index) for index in GOOD] and first != second
    assert register(client, kind)["version"] == description["version"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    write_all(root := tmp_path_factory.mktemp("data"))
    with Service(root) as service:
        service.add_worker()
        yield service.client, root


@pytest.mark.parametrize("kind", READERS)
def test_epochs_names_and_bad_samples(served, kind):
    try_reader(served[0], kind)


@pytest.mark.parametrize(
    "kind, name, old, new",
    [
        ("mxnet", "0.rec", b"\3" * 40, b"\3" * 39 + b"x"),
        ("caffe", "caffe/data.mdb", b"\3" * 40, b"\3" * 39 + b"x"),
        ("nemo", "a.wav", b"\3\0\3\0", b"\3\0\4\0"),
        ("sequence", "videos/a/07.png", written.png(3), written.png(4)),
    ],
    ids=["mxnet", "caffe", "nemo", "sequence"],
)
def test_a_rewritten_file_is_noticed_until_it_is_registered(served, kind, name, old, new):
    client, root = served
    version, before = register(client, kind)["version"], (root / name).read_bytes()
    assert len(old) == len(new)
    (root / name).write_bytes(before.replace(old, new, 1))
    try:
        reasons = {sample.index: sample.reason for sample in client.check(kind)}
        assert set(reasons) == {3, 7} and "is not the file that was listed" in reasons[3]
        assert register(client, kind)["version"] != version
        assert [sample.index for sample in client.check(kind)] == [7]
    finally:
        (root / name).write_bytes(before)


def test_a_file_that_no_listing_holds_never_comes_from_a_cached_batch(served):
    client, root = served
    register(client, "paths")
    with client.loader("paths", on_error="skip") as one, client.loader("paths", on_error="skip") as other:
        assert epoch(one) == epoch(other)
        (root / "3.bin").write_bytes(b"\x63" * 40)
        try:
            with client.loader("paths", on_error="skip") as later:
                assert (3, 0x63) in epoch(later)
        finally:
            (root / "3.bin").write_bytes(b"\3" * 40)


def test_in_a_bucket(tmp_path, store):
    write_all(tmp_path)
    with Service(store.upload(tmp_path, scheme="s3")) as service:
        service.add_worker()
        for kind in ("mxnet", "nemo", "sequence", "paths"):
            try_reader(service.client, kind)
        with pytest.raises(feedline.DataError, match="LMDB opens only local files"):
            register(service.client, "caffe")

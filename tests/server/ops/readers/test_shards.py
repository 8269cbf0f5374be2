"""The readers of shards, through a worker in its own process."""

import httpx
import pytest

import feedline
from feedline import fn
from tests.server.data.formats.shard_files import example, integers, pipeline_of, strings, write_records, write_tar

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jpegs(data_root):
    return [path.read_bytes() for path in sorted(data_root.glob("train/*/*.jpg"))]


def assert_two_ranks_share_an_epoch(client, name, jpegs):
    """The outputs are a file's bytes and its number."""
    seen = []
    for rank in range(2):
        with client.loader(name, rank=rank, world_size=2, ragged=["jpegs"]) as loader:
            for batch in loader:
                assert batch[1].ravel().tolist() == batch.indices.tolist()
                assert [sample.tobytes() for sample in batch[0]] == [jpegs[index] for index in batch.indices]
                seen += batch.indices.tolist()
    assert sorted(seen) == list(range(len(jpegs))) != seen


def test_webdataset(client, data_root, jpegs):
    (data_root / "tars").mkdir()
    for shard, numbers in enumerate([range(30), range(30, len(jpegs))]):
        members = {f"{n}.{ext}": data for n in numbers for ext, data in (("jpg", jpegs[n]), ("cls", b"%d\n" % n))}
        write_tar(data_root / f"tars/{shard:02}.tar", members)

    def pipeline(ext):
        results = fn.readers.webdataset(paths="tars/{00..01}.tar", ext=[ext, "cls"], numbers="cls", random_shuffle=True)
        return pipeline_of(results, 8, output_names=["jpegs", "numbers"])

    with pytest.raises(feedline.DataError, match="there are: jpg, cls"):
        client.register("tars", pipeline("jpeg"))
    assert client.register("tars", pipeline("jpg"))["samples"] == len(jpegs)
    assert_two_ranks_share_an_epoch(client, "tars", jpegs)
    client.delete("tars")


def test_tfrecord_from_written_json(service, client, data_root, jpegs):
    write_records(data_root / "all.tfrecord", [example(z=strings(one), a=integers(n)) for n, one in enumerate(jpegs)])
    features = [{"name": "z", "dtype": "string"}, {"name": "a", "dtype": "int64"}]
    args = {"path": "*.tfrecord", "features": features, "label_feature": "a", "random_shuffle": True}
    outputs = ["jpegs", "numbers"]
    document = {
        "batch_size": 8,
        "outputs": outputs,
        "nodes": [{"op": "readers.tfrecord", "args": args, "outputs": outputs}],
    }
    assert httpx.put(f"{service.url}/v1/pipelines/records", json=document, timeout=60).status_code in (201, 202)
    described = client.register("records", document)
    assert [(one["dtype"], one["shape"]) for one in described["outputs"]] == [("uint8", [None]), ("int64", [])]
    assert_two_ranks_share_an_epoch(client, "records", jpegs)
    client.delete("records")

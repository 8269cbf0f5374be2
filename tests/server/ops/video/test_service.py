"""Clips through a service, from a folder and from stores."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.harness.service import Service
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.ops.video.videos import H264, encode, plain, video, write

FILES = {"a/0.mp4": "open_gop.mp4", "b/1.webm": "vp9.webm", "c/2.avi": "mpeg4.avi", "d/3.mkv": "h264.mkv"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    pytest.importorskip("av")
    write(root := tmp_path_factory.mktemp("videos"), FILES | {"e/cut.mkv": video("h264.mkv")[:3000]})
    with Service(root) as service:
        service.add_worker()
        yield service.client, root


def register(client):
    pipeline = feedline.Pipeline(4, seed=1)
    reader = {"sequence_length": 3, "stride": 2, "clips_per_video": 3, "enable_frame_num": "sequence"}
    pipeline.set_outputs(*fn.readers.video(file_root=".", random_shuffle=True, **reader))
    return client.register("clips", pipeline)


def checked(batches):
    """Each row's index and first frame."""
    found, kinds = [], list(FILES.values())
    for batch in batches:
        for row in batch.mask.nonzero()[0]:
            (label,), frames = batch[1][row], batch[2][row]
            np.testing.assert_array_equal(batch[0][row], plain(video(kinds[label]))[0][frames])
            found.append((int(batch.indices[row]), int(frames[0])))
    return found


def test_epochs_are_exact_and_resume_with_the_same_clips(served):
    client, _ = served
    description = register(client)
    assert description["samples"] == 15 and description["outputs"][0]["shape"] == [3, None, None, 3]
    assert description["classes"] == list("abcde") and "e/cut.mkv: the file is cut short" in description["warnings"][0]
    with client.loader("clips", on_error="skip") as loader:
        first, batches = checked(loader), iter(loader)
        start, state = checked([next(batches)]), loader.state_dict()
        rest = checked(batches)
        assert {sample.name for sample in loader.bad_samples} == {"e/cut.mkv"}
    assert sorted(dict(first)) == sorted(dict(start + rest)) == list(range(12)) and dict(first) != dict(start + rest)
    with client.loader("clips", on_error="skip") as loader:
        loader.load_state_dict(state)
        assert checked(loader) == rest


def test_a_rewritten_video_is_noticed_and_a_touched_one_is_not(served):
    client, root = served
    version, before = register(client)["version"], video("h264.mkv")
    try:
        (root / "d/3.mkv").write_bytes(before)
        assert register(client)["version"] == version
        changed = np.frombuffer(before, np.uint8).copy()
        changed[1500:-500:50] ^= 1
        (root / "d/3.mkv").write_bytes(changed.tobytes())
        reasons = [sample.reason for sample in client.check("clips") if sample.name == "d/3.mkv"]
        assert len(reasons) == 3 and all("not the file that was listed" in reason for reason in reasons)
        assert register(client)["version"] != version
    finally:
        (root / "d/3.mkv").write_bytes(before)


@pytest.mark.parametrize("scheme", ["http", "s3", "gs"])
def test_a_clip_takes_one_small_request_from_a_store(store, scheme):
    pytest.importorskip("av")
    data = encode("mp4", **H264, frames=400, size=(32, 32))
    url = store.put({"long.mp4": data}, scheme) + "/long.mp4"
    pipeline = feedline.Pipeline(1, prefetch_queue_depth=1, exec_async=False, exec_pipelined=False)
    pipeline.set_outputs(fn.readers.video(filenames=url, sequence_length=4, indices=[70]))
    pipeline.build()
    del store.requests[:]
    np.testing.assert_array_equal(pipeline.run()[0].at(0), plain(data)[0][280:284])
    first, last = map(int, store.requests[0].headers["Range"].removeprefix("bytes=").split("-"))
    assert last - first < len(data) / 10 and len({request.headers["Range"] for request in store.requests}) == 1

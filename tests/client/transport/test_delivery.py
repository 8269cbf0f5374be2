import concurrent.futures
import gc
import os
import shutil
import threading

import numpy as np
import pytest
import torch

import feedline
from feedline._transport import segments
from tests.harness.service import contents, eventually, indices
from tests.support import assert_same, recipe, whole_images

TRANSPORTS = ["shm", "tcp", "grpc"]


def test_every_sample_comes_once_an_epoch_with_its_label(client, data_root):
    folders = [path.parent.name for path in sorted(data_root.glob("train/*/*.jpg"))]
    with client.loader("train") as loader:
        epochs = [list(loader) for _ in range(2)]
        assert (len(loader), loader.transport) == (7, "shm")
    for number, batches in enumerate(epochs):
        assert sorted(indices(batches)) == list(range(53))
        assert [(batch.epoch, batch.step) for batch in batches] == [(number, step) for step in range(7)]
        for batch in batches:
            images, labels = batch
            assert (images.shape[1:], images.dtype) == ((3, 96, 96), np.float16)
            assert batch["images"] is batch[0] is images
            assert [loader.classes[label] for label in labels[:, 0]] == [folders[index] for index in batch.indices]
    assert indices(epochs[0]) != indices(epochs[1])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_same_bytes_over_each_transport_and_on_each_run(client, two_epochs, transport):
    with client.loader("train", transport=transport) as loader:
        assert [contents(loader), contents(loader)] == two_epochs
        assert loader.transport == transport


def test_the_service_gives_what_an_in_process_run_gives(two_epochs, data_root, monkeypatch):
    monkeypatch.setattr("feedline_server.engine.local.choose_gpu", lambda *_: (None, "the CPU"))
    pipeline = recipe(data_root / "train", size=96)
    for _, *want in two_epochs[0][:6]:
        assert [output.as_array().tobytes() for output in pipeline.run()] == want


def test_another_seed_gives_another_order(client, two_epochs):
    with client.loader("train", seed=8) as loader:
        assert contents(loader)[0][0] != two_epochs[0][0][0]


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_a_batch_large_enough_to_be_striped(client, transport):
    client.register("large", recipe(size=301, batch_size=27))
    with client.loader("large", transport="shm") as shared, client.loader("large", transport=transport) as streamed:
        assert contents(shared) == contents(streamed)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_list_of_batches_stays_intact_even_after_close(client, transport, framework):
    with client.loader("train", batch_size=16, zero_copy=False) as loader:
        want = contents(loader)
    with client.loader("train", batch_size=16, transport=transport, framework=framework) as loader:
        kept = list(loader)
        contents(loader)
    assert contents(kept) == want
    assert isinstance(kept[0].to("cpu")[0], torch.Tensor if framework == "torch" else np.ndarray)


def test_a_plain_loop_gets_views_and_a_kept_slice_holds_its_slot(client):
    with client.loader("train", batch_size=4) as loader:
        assert not any(batch[0].base.flags.owndata for batch in loader if len(batch.mask) == 4)
        row = next(iter(loader))[0][1]
        want = row.copy()
        contents(loader)
        np.testing.assert_array_equal(row, want)


def test_writing_into_a_batch_affects_no_other(client, two_epochs):
    with client.loader("train") as loader:
        for batch in loader:
            batch[0][...] = 0
        assert contents(loader) == two_epochs[1]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ragged_outputs_come_as_lists(client, data_root, transport):
    client.register("whole", whole_images())
    local = whole_images(data_root / "train", batch_size=53).run()[0]
    with client.loader("whole", ragged=["images"], transport=transport) as loader:
        assert_same([image.copy() for batch in loader for image in batch[0]], list(local))
    with client.loader("whole", ragged=1) as loader, pytest.raises(feedline.DataError, match=r"ragged=\[0\]"):
        next(iter(loader))


@pytest.mark.parametrize("depth", [1, {"cpu_size": 3, "gpu_size": 1}, {"cpu_size": 1, "gpu_size": 4}])
def test_any_queue_depth_gives_the_same_bytes(client, two_epochs, depth):
    client.register("depth", recipe(size=96, prefetch_queue_depth=depth))
    with client.loader("depth") as loader:
        assert contents(list(loader)) == two_epochs[0]


@pytest.mark.parametrize("damage", [lambda data: data[:-900], lambda data: b"<html>" + data])
def test_a_corrupt_image_is_named_and_the_worker_goes_on(service, client, data_root, two_epochs, tmp_path, damage):
    folder = shutil.copytree(data_root / "train" / "coffee", data_root / tmp_path.name)
    victim = sorted(folder.iterdir())[9]
    victim.write_bytes(damage(victim.read_bytes()))
    client.register("corrupt", recipe(folder.name, random_shuffle=False, batch_size=4))
    with client.loader("corrupt") as loader:
        batches = iter(loader)
        assert indices([next(batches), next(batches)]) == list(range(8))
        for _ in range(6):  # more often than there are slots
            with pytest.raises(feedline.DataError, match=rf"image_random_crop .*sample 9 \({victim.name}\)"):
                next(batches)
        assert loader.state_dict()["offset"] == 8
        assert next(iter(loader)).epoch == 1
    eventually(lambda: service.worker.usage()["segments"] == 0)
    with client.loader("train") as loader:
        assert contents(loader) == two_epochs[0]


def test_without_the_socket_auto_falls_back_and_says_why(own_service, two_epochs):
    own_service.add_worker()
    own_service.client.register("train", recipe(size=96))
    (socket,) = (name for name in os.listdir(own_service.folder) if name.endswith(".sock"))
    os.unlink(os.path.join(own_service.folder, socket))
    with own_service.client.loader("train") as loader:
        assert (loader.transport, contents(loader)) == ("tcp", two_epochs[0])
        assert f"{socket} is not visible here" in loader.stats()["transport_reason"]
    with pytest.raises(feedline.TransportError, match=f"'shm' does not work .*{socket}"):
        own_service.client.loader("train", transport="shm")


def test_cuda_from_a_cpu_worker_never_falls_back(client):
    with pytest.raises(feedline.TransportError, match="runs on the CPU"):
        client.loader("train", transport="cuda")


def test_stats(client):
    with client.loader("train", last_batch="pad") as loader:
        assert loader.stats()["samples_per_second"] == 0
        contents(loader)
        stats = loader.stats()
    assert (stats["batches"], stats["samples"], stats["transport"]) == (7, 53, "shm")
    assert stats["samples_per_second"] == pytest.approx(53 / stats["seconds"])
    assert 0 < stats["wait_share"] < 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_dropped_loader_ends_its_stream_and_threads(service, transport):
    before = set(threading.enumerate())
    next(iter(service.client.loader("train", transport=transport)))
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before and service.worker.usage()["segments"] == 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_loader_raises_and_releases_nothing(client, two_epochs):
    with client.loader("train") as loader:
        batches = iter(loader)
        held = [next(batches)]
        if (child := os.fork()) == 0:
            try:
                held.clear()
                loader.close()
                next(batches)
            except feedline.StateError as error:
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        rest = contents(batches)
        assert contents(held) + rest == two_epochs[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last_batch": "fill"}, "'partial', 'pad', 'drop'"),
        ({"transport": "udp"}, "'auto', 'cuda', 'shm', 'tcp', 'grpc'"),
        ({"framework": "keras"}, "'numpy', 'cupy', 'torch'"),
        ({"device": "cuda:0"}, "NumPy arrays cannot"),
        ({"batch_size": 0}, "'batch_size' must be"),
        ({"rank": 2, "world_size": 2}, "'rank' must be an integer from 0 to 1"),
        ({"ragged": ["pictures"]}, "the outputs are"),
    ],
)
def test_bad_loader_arguments(client, options, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        client.loader("train", **options)


def test_a_worker_that_dies_between_a_batch_and_its_descriptor_is_replaced(own_service, monkeypatch, caplog):
    worker, claim = own_service.add_worker(), segments.claim_from_worker

    def kill_first(socket_path, timeout, segment):
        if segment.id:
            worker.kill()
        return claim(socket_path, timeout, segment)

    monkeypatch.setattr(segments, "claim_from_worker", kill_first)
    own_service.client.register("train", recipe())
    with own_service.client.loader("train") as loader, concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(next, iter(loader))
        eventually(lambda: "the last worker is lost" in caplog.text)
        monkeypatch.undo()
        own_service.add_worker()
        assert first.result().step == 0

"""A worker on odd storage, with a file cache and bursts; and the verdicts of `feedline bench`."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._service.endpoint import Endpoint
from feedline.v1 import worker_pb2 as wire
from tests.harness.service import Daemon, Service, contents, eventually, feedline_says
from tests.harness.wire import Conversation
from tests.support import ROOT, pipeline_of, recipe

BURST = 3


@pytest.fixture(scope="module")
def odd(tmp_path_factory, data_root):
    root = tmp_path_factory.mktemp("odd")
    shutil.copytree(data_root / "train", root / "train")
    shim = root / "odd_storage.so"
    subprocess.run(["g++", "-w", "-shared", "-fPIC", "-o", shim, ROOT / "tests/harness/odd_storage.cpp"], check=True)
    with Service(root) as running:
        running.add_worker("cpu", "--burst", BURST, env={"LD_PRELOAD": str(shim), "FEEDLINE_FILE_CACHE": "1MB"})
        running.client.register("train", recipe(size=96, prefetch_queue_depth=1))
        yield running


def register_files(service, name, files, **options):
    for file, content in files.items():
        (service.data_root / file).write_bytes(content)
    service.client.register(name, pipeline_of(fn.readers.file(files=list(files))[0], len(files)), **options)


def read(service, name, **options):
    with service.client.loader(name, ragged=True, **options) as loader:
        return [sample.tobytes() for batch in loader for sample in batch[0]]


def test_short_and_interrupted_reads(odd):
    random = np.random.default_rng(0)
    files = {
        f"{n}{kind}": random.bytes(100) for n in range(12) for kind in (".short", ".interrupted", ".short.interrupted")
    }
    register_files(odd, "flaky", files)
    assert read(odd, "flaky") == list(files.values())


def test_the_roots_hold_without_openat2(odd, tmp_path):
    register_files(odd, "swapped", {"swapped": b"public"})
    (tmp_path / "secret").write_bytes(b"secret")
    (odd.data_root / "swapped").unlink()
    (odd.data_root / "swapped").symlink_to(tmp_path / "secret")
    with pytest.raises(feedline.DataError, match="outside the worker's data roots"):
        read(odd, "swapped")


def test_a_version_keeps_its_cached_files_while_it_is_used_and_a_new_one_reads_afresh(odd):
    old, new = bytes(600_000), b"\1" * 600_000
    register_files(odd, "cached", {"cached": old})
    with odd.client.loader("cached") as loader:
        assert [batch[0].tobytes() for _ in range(BURST) for batch in loader] == [old] * BURST
        register_files(odd, "cached", {"cached": new}, refresh=True)
        assert read(odd, "cached") == [new]
        assert read(odd, "cached", version=loader.version) == [old]
    odd.wait_until_idle()
    assert read(odd, "cached") == read(odd, "cached") == [new]
    (odd.data_root / "cached").unlink()
    assert read(odd, "cached") == [new]
    with pytest.raises(feedline.DataError, match="No such file"):
        read(odd, "cached", version=loader.version)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_bursts_give_the_same_epochs_to_any_trainer(odd, two_epochs, transport):
    with odd.client.loader("train", transport=transport) as loader:
        assert [contents(loader), contents(list(loader))] == two_epochs
        held = [next(iter(loader)) for _ in range(8)]
        loader.set_epoch(0)
        assert contents(loader) == two_epochs[0]
        del held


def test_a_loader_that_keeps_all_slots_but_one_is_still_served(odd):
    with Endpoint(odd.address).channel() as channel:
        talk = Conversation(channel, odd.client)
        assert talk.opened.credits == 2 * BURST + 1
        for ticket in range(BURST + 4):
            talk.fetch(ticket)
        slots = [next(talk.answers).batch.slot for _ in range(BURST + 3)]
        talk.send(release=wire.Release(slot=slots[0]))
        assert next(talk.answers).batch.slot == slots[0]


@pytest.mark.slow
def test_a_cache_size_that_cannot_be(tmp_path):
    worker = ["worker", "--data-root", tmp_path, "--device", "cpu", "--file-cache"]
    assert "'plenty' is not a size such as" in feedline_says(*worker, "plenty", status=2)
    assert "this worker may use only" in feedline_says(*worker, "1PiB", status=1)


@pytest.mark.slow
def test_serve_hands_the_options_to_its_workers(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    options = ["--state-dir", tmp_path, "--data-root", tmp_path, "--port", 0, "--device", "cpu"]
    with Daemon("serve", *options, env={"FEEDLINE_FILE_CACHE": "1MiB", "FEEDLINE_BURST": "4"}) as serve:
        client = feedline.connect(serve.wait_for(r"serving at (\S+);")[1])
        client.register("train", pipeline_of(fn.readers.file(files=["file"])[0], 1))
        with client.loader("train") as loader, Endpoint(eventually(client.workers)[0]["address"]).channel() as channel:
            first, *_ = (contents(loader) for _ in range(10))
            (tmp_path / "file").unlink()
            assert all(contents(loader) == first for _ in range(20))
            assert Conversation(channel, client).opened.credits == 9


def limit_of(service, name, *options):
    arguments = ["bench", name, "--control", service.url, "--seconds", 0.5, "--json", *options]
    stats = json.loads(feedline_says(*arguments))
    print(stats)
    return stats["limit"]


def test_storage_is_the_limit(odd):
    register_files(odd, "slow", {f"{number}.slow": bytes(1_000_000) for number in range(4)})  # too large to cache
    assert limit_of(odd, "slow") == "storage"


def test_the_network_is_the_limit(odd):
    register_files(odd, "large", {"large": bytes(16 << 20)})
    assert limit_of(odd, "large", "--transport", "grpc") == "network"


@pytest.mark.slow
def test_the_host_is_the_limit(service):
    service.client.register("draws", pipeline_of(fn.random.normal(shape=[100_000], dtype=feedline.types.INT8), 8))
    assert limit_of(service, "draws") == "host"


@pytest.mark.slow
def test_the_cpus_kernels_are_the_limit(service):
    service.client.register("enlarged", recipe(size=1024))
    assert limit_of(service, "enlarged") == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_gpu_is_the_limit(own_service, kind):
    own_service.add_worker(kind)
    jpegs, _ = fn.readers.file(file_root="train")
    side = 256 if kind == "emulated" else 8192
    images = fn.resize(fn.decoders.image(jpegs, device="mixed"), size=[side, side])
    own_service.client.register("heavy", pipeline_of(fn.reductions.sum(images), 16))
    assert limit_of(own_service, "heavy") == "gpu"


def test_the_trainer_is_the_limit(service):
    options = ["--seconds", 0.3, "--step-ms", 100, "--batch-size", 1]
    said = feedline_says("bench", "train", *options, FEEDLINE_CONTROL=service.url)
    assert re.search(
        r"Rate +[\d.]+ samples/s.*storage.*host.*CPU kernels.*network.*trainer.*Limit: trainer\. ", said, re.S
    )


@pytest.mark.slow
def test_a_slow_rate_is_not_rounded_to_nothing(service):
    options = ["--seconds", 0, "--step-ms", 2500, "--batch-size", 1]
    said = feedline_says("bench", "train", *options, FEEDLINE_CONTROL=service.url)
    assert re.search(r"Rate +\d\.\d+ samples/s", said)


@pytest.mark.slow
def test_bench_names_a_missing_pipeline(service):
    assert "no pipeline" in feedline_says("bench", "nothing", "--control", service.url, status=1)

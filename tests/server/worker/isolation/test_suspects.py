"""A sample that has killed one worker kills no other."""

import itertools
import sys

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._fetch.crash_suspects import named_samples
from tests.harness.numbered import values, write_arrays
from tests.harness.service import Service, eventually

pytestmark = pytest.mark.slow

SAMPLES, POISON = 400, 200
OTHERS = [value for value in range(SAMPLES) if value != POISON]
POISONED_WORKER = f"""
import ctypes, resource
from feedline_server import cli
from feedline_server.engine.core import Engine

def prepare(*arguments, prepare=Engine.prepare):
    batch = prepare(*arguments)
    if {POISON} in batch.places[-1].value.data:
        ctypes.string_at(0)
    return batch

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
Engine.prepare = prepare
cli.main()
"""


def all_deliver(loader):
    loader.set_epoch(0)
    values(itertools.islice(loader, 12))  # prefetch stays short of the poison
    return sum(map(bool, loader.stats()["workers"].values())) == 3


def test_not_in_another_epoch_nor_for_another_trainer_nor_after_restarts(tmp_path):
    def add_worker():
        return service.add_worker(program=[sys.executable, "-c", POISONED_WORKER])

    def register():
        pipeline = feedline.Pipeline(4)
        pipeline.set_outputs(fn.readers.numpy(file_root="arrays"))
        service.client.register("train", pipeline)

    write_arrays(tmp_path / "arrays", SAMPLES)
    with Service(tmp_path) as service:
        workers = [add_worker() for _ in range(3)]
        register()
        with service.client.loader("train", on_error="skip", workers=3) as loader:
            all_deliver(loader)  # which waits for compiling
            eventually(lambda: all_deliver(loader))
            service.control.kill()  # so only the loader can tell its workers
            for epoch in range(1, 5):
                loader.set_epoch(epoch)
                assert values(loader) == OTHERS
            alive = [worker for worker in workers if worker.process.poll() is None]
            assert len(alive) == 2

        service.start_control(service.port)
        for worker in alive:
            worker.wait_for("the registry has 1 samples")
            worker.kill()
        service.control.kill()
        service.start_control(service.port)
        worker = add_worker()
        named_samples.cache_clear()  # as in another trainer's process
        refusal = pytest.raises(feedline.DataError, match=rf"sample {POISON} \(00{POISON}.npy\): making it kills")
        with service.client.loader("train", seed=5, batch_size=7) as loader, refusal:
            values(loader)
        assert [sample.index for sample in service.client.check("train")] == [POISON]

        np.save(tmp_path / f"arrays/00{POISON}.npy", np.full(4, -1, np.int32))
        register()
        with service.client.loader("train") as loader:
            assert sorted(values(loader)) == [-1, *OTHERS]
        assert worker.process.poll() is None


@pytest.mark.parametrize("is_mixed", [False, True])
def test_not_if_most_batches_have_it_nor_in_a_check_that_follows(tmp_path, is_mixed):
    write_arrays(tmp_path / "long", 48)
    write_arrays(tmp_path / "short", 3)
    np.save(tmp_path / "short/00001.npy", np.full(4, POISON, np.int32))
    long, short = fn.readers.numpy(file_root="long"), fn.readers.numpy(file_root="short", independent=not is_mixed)
    pipeline = feedline.Pipeline(4)
    pipeline.set_outputs(*[fn.readers.mix([long, short], weights=[1, 1])] if is_mixed else [long, short])
    with Service(tmp_path) as service:
        workers = [service.add_worker(program=[sys.executable, "-c", POISONED_WORKER]) for _ in range(3)]
        version = service.client.register("train", pipeline)["version"]
        with service.client.loader("train", on_error="skip", workers=3) as loader:
            assert len(list(loader)) == len(loader)
            assert [sample.index for sample in loader.bad_samples] == [49]
        assert [sample.index for sample in service.client.check("train")] == [49]
        assert sum(worker.process.poll() is None for worker in workers) == 2
        assert named_samples(version) == ({49} if is_mixed else {1, 49})  # with its first partner, and no later one

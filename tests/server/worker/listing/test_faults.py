"""Listings that are too large, crash or hang, on real workers."""

import concurrent.futures
import sys
import time

import psutil
import pytest

import feedline
from feedline import Pipeline, fn
from tests.harness.numbered import numbered, values, write_arrays
from tests.harness.processes import has_ended
from tests.harness.service import Service, eventually

pytestmark = pytest.mark.slow

FAULTY = [sys.executable, "-m", "tests.server.worker.listing.faulty_worker"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    for folder in ("sound", "hangs", "crashes", "kills", "crawls"):
        write_arrays(root / folder, 50)
    # It is sound, and its numbers take 400 MB once they are parsed.
    images = '"images": [{"id": 1, "file_name": "sound/00000.npy"}]'
    (root / "large.json").write_text(f'{{{images}, "extra": [{"0.5," * 10**7}0]}}')
    return root


@pytest.fixture(scope="module")
def small(root):
    """One worker, which must outlive every test."""
    with Service(root) as service:
        worker = service.add_worker("cpu", "--memory", "64MiB", program=FAULTY)
        service.client.register("sound", numbered("sound"))
        yield service
        assert worker.process.poll() is None


def large():
    pipeline = Pipeline(1)
    pipeline.set_outputs(*fn.readers.coco(annotations_file="large.json", file_root="."))
    return pipeline


def listing_processes(worker):
    return psutil.Process(worker.process.pid).children()[1].children()


def test_a_listing_is_held_to_the_budget_and_a_trainer_goes_on(small):
    with small.client.loader("sound") as loader:
        batches = iter(loader)
        seen = values([next(batches)])
        with pytest.raises(feedline.LimitError, match=r"takes more than .* budget of 64.0 MiB.*raise --memory"):
            small.client.register("large", large())
        assert sorted(seen + values(batches)) == list(range(50))
    eventually(lambda: small.client.workers()[0]["usage"]["memory_used"] < 1 << 20)


def test_a_listing_that_crashes_twice_fails_its_version(small):
    with pytest.raises(feedline.DataError, match=r"failed twice.*Aborted.*Aborted"):
        small.client.register("crashes", numbered("crashes"))


def test_listings_share_a_process_and_its_death_between_them_costs_nothing(small):
    small.client.register("sound", numbered("sound"))
    (process,) = eventually(lambda: len(found := listing_processes(small.worker)) == 1 and found)
    small.client.register("sound", numbered("sound"))
    assert listing_processes(small.worker) == [process]
    process.kill()
    eventually(lambda: has_ended(process))
    small.client.register("sound", numbered("sound"))
    assert "of 'sound' will be tried again" not in small.control.log


def test_slow_progress_outlasts_a_clients_timeout(small):
    assert feedline.connect(small.url, timeout=3).register("crawls", numbered("crawls"))["samples"] == 50


def test_a_hung_listing_holds_up_nobody_and_a_sound_worker_takes_it_over(root):
    with Service(root) as service:
        stuck = service.add_worker(program=FAULTY)
        with pytest.raises(feedline.UnavailableError, match=r"not ready after 2 s.*no progress for \d+ s"):
            feedline.connect(service.url, timeout=2).register("hangs", numbered("hangs"))
        (process,) = listing_processes(stuck)
        began = time.monotonic()
        with pytest.raises(feedline.UnavailableError, match="no progress"):
            service.client.loader("hangs", timeout=2)
        assert time.monotonic() - began > 1.5  # a stall from before the call takes nothing from its timeout
        assert service.client.register("sound", numbered("sound"))["samples"] == 50
        service.add_worker()
        with service.client.loader("hangs") as loader:
            assert sorted(values(loader)) == list(range(50))
        eventually(lambda: has_ended(process))


def test_a_listing_costs_two_workers_at_most(root):
    with Service(root) as service:
        workers = [service.add_worker(program=FAULTY) for _ in range(3)]
        with pytest.raises(feedline.DataError, match=r"failed twice.*died.*died"):
            service.client.register("kills", numbered("kills"))
        assert sum(worker.process.poll() is None for worker in workers) == 1


@pytest.mark.filterwarnings("ignore:.*has no .annotations")
def test_what_one_worker_lacks_another_lists(root, tmp_path):
    with Service(root) as service, concurrent.futures.ThreadPoolExecutor() as pool:
        # A data set goes to the worker that listed its name before, so each registration here starts on this one.
        write_arrays(tmp_path / "own", 4)
        (tmp_path / "large.json").hardlink_to(root / "large.json")
        service.data_root = tmp_path
        service.add_worker("cpu", "--memory", "64MiB")
        for name in ("mounted", "large"):
            service.client.register(name, numbered("own"))
        service.data_root = root
        service.add_worker("cpu", "--memory", "1GiB")
        found = pool.map(service.client.register, ("mounted", "large"), (numbered("sound"), large()))
        assert [each["samples"] for each in found] == [50, 1]
        assert service.control.log.count("will be tried again") == 2
        with pytest.raises(feedline.DataError, match="mistyped does not exist"):
            service.client.register("mistyped", numbered("mistyped"))

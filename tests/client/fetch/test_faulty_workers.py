"""A fault of one worker sends a batch, or a call, to another."""

import concurrent.futures
import contextlib
import shutil

import numpy as np
import pytest

import feedline
from feedline import Pipeline, fn
from feedline._core import timing
from tests.client.fetch.conftest import FAULTY_WORKER
from tests.harness.numbered import numbered, values, write_arrays
from tests.harness.service import eventually
from tests.harness.stores import FakeStore

pytestmark = pytest.mark.slow

ALL = list(range(40))
OF_A_BATCH = ["prepare internal", "start full"]
OF_A_MOUNT = ["open ESTALE", "open EIO", "open EACCES"]


def assert_the_sound_worker_serves(pair, name, **options):
    with pair.client.loader(name, **options) as loader:
        assert sorted(values(loader)) == ALL
        assert loader.stats()["skipped"] == 0 and loader.stats()["workers"][pair.sound.address]


@pytest.mark.parametrize("fault", ["crowded", "load unreachable", "load hangs", *OF_A_BATCH, *OF_A_MOUNT])
def test_loaders_and_checks_turn_to_the_sound_worker(pair, fault, monkeypatch):
    if fault == "load hangs":
        monkeypatch.setattr(timing, "LATE_FIRST_BATCH", 0.5)
    name = pair.register()
    pair.set_fault(fault)
    assert_the_sound_worker_serves(pair, name, workers=1)
    assert_the_sound_worker_serves(pair, name, workers=2, on_error="skip")
    assert list(pair.client.check(name)) == []


@pytest.mark.parametrize("fault", ["load unreachable", *OF_A_BATCH])
def test_a_runner_turns_to_the_sound_worker(pair, fault):
    name = pair.register_echo()
    pair.set_fault(fault)
    assert pair.client.run(name, x=[1, 2])[0].tolist() == [1, 2]


def test_a_preview_turns_to_the_sound_worker(pair):
    """The control plane ranks the two by the seed."""
    name, refusals = pair.register(), pair.faulty.log.count("planted")
    pair.set_fault("prepare internal")
    for seed in range(64):
        assert pair.client.preview(name, count=1, seed=seed).startswith(b"\x89PNG")
        if pair.faulty.log.count("planted") > refusals:
            break
    assert pair.faulty.log.count("planted") > refusals


@pytest.mark.parametrize("fault", OF_A_MOUNT[::2])
def test_a_runner_whose_pipeline_reads_files_turns_to_the_sound_worker(pair, fault):
    pipeline = Pipeline(4)
    pipeline.set_outputs(fn.readers.numpy(file_root="set"), fn.external_source(name="x"))
    name = pair.register(pipeline)
    pair.set_fault(fault)
    assert pair.client.run(name, x=[1, 2])[0][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("fault", ["import dies", "import raises", "call loses a file"])
def test_python_that_fails_on_one_worker_costs_no_sample(pair, fault):
    name = pair.register(numbered("set", function="tests.client.fetch.fragile_code:look_up"))
    pair.set_fault(fault)
    assert_the_sound_worker_serves(pair, name, workers=1, on_error="skip")


@pytest.fixture(scope="module")
def large(running_pair):
    """A batch of one needs a fifth of the faulty worker's memory."""
    for root in running_pair.roots:
        (root / "large").mkdir()
        for number in range(8):
            np.save(root / f"large/{number}.npy", np.full(1 << 20, number, np.int32))
    return running_pair.register(numbered("large"))


def test_a_worker_whose_budget_is_too_small_is_passed_over(pair, large, caplog):
    with pair.client.loader(large, batch_size=8, workers=1) as loader:
        assert sorted(values(loader)) == list(range(8))
    assert f"{pair.faulty.address} is left out for now" in caplog.text and "raise --memory" in caplog.text


def test_a_full_worker_refuses_at_once_if_it_is_alone_and_is_passed_over_if_it_is_not(pair, large):
    pair.hidden.append(pair.sound.address)
    with contextlib.ExitStack() as others:
        with pytest.raises(feedline.LimitError, match="add a worker"):
            for seed in range(20):
                loader = others.enter_context(pair.client.loader(large, batch_size=1, seed=seed))
                next(iter(loader))
        pair.hidden.clear()
        assert sorted(values(loader)) == list(range(8))
        assert loader.stats()["workers"][pair.sound.address]


def test_what_every_worker_refuses_is_raised_without_a_wait(pair):
    pipeline = Pipeline(64)
    pipeline.set_outputs(fn.random.uniform(shape=[1 << 30]))
    with pair.client.loader(pair.register(pipeline), timeout=10**6) as loader:
        for _ in range(2):
            with pytest.raises(feedline.LimitError, match="and all 2 refuse"):
                next(iter(loader))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_that_loses_its_mount_is_left_out_and_used_again_when_it_has_it_back(pair, short_waits, workers):
    for root in pair.roots:
        write_arrays(root / f"mount-{workers}", 40)
    mount, address = pair.roots[1] / f"mount-{workers}", pair.faulty.address

    def batches_from_the_faulty_one():
        assert sorted(values(loader)) == ALL
        return loader.stats()["workers"].get(address, 0)

    with pair.client.loader(pair.register(numbered(mount.name)), on_error="skip", workers=workers) as loader:
        eventually(batches_from_the_faulty_one)
        shutil.move(mount, away := mount.with_suffix(".away"))
        before = [batches_from_the_faulty_one() for _ in range(4)][-1]
        assert batches_from_the_faulty_one() == before
        shutil.move(away, mount)
        eventually(lambda: batches_from_the_faulty_one() > before)
        assert loader.stats()["skipped"] == 0


@pytest.mark.parametrize("lost", ["*", "00150.npy"], ids=["its mount", "one file"])
def test_many_files_that_all_lack_do_not_hide_what_one_worker_has_lost(pair, lost):
    folder = f"holed-{len(lost)}"
    for root in pair.roots:
        write_arrays(root / folder, 200)
    name = pair.register(numbered(folder))
    for root in pair.roots:
        for number in range(20):
            (root / folder / f"{number:05}.npy").unlink()
    with pair.client.loader(name, on_error="skip", max_bad_share=1, workers=1) as loader:
        assert sorted(values(loader)) == list(range(20, 200))
        for path in (pair.roots[1] / folder).glob(lost):
            path.unlink()
        for _ in range(2):  # the first may have been prefetched
            assert sorted(values(loader)) == list(range(20, 200))


def test_a_file_that_all_lack_is_skipped_though_one_worker_has_lost_all_its_stand_ins(pair):
    for root in pair.roots:
        write_arrays(root / "bare", 40)
    name = pair.register(numbered("bare"))
    with pair.client.loader(name) as loader:
        first = values(loader)[:4]
    for number in first:
        (pair.roots[0] / f"bare/{number:05}.npy").unlink()
    shutil.rmtree(pair.roots[1] / "bare")
    with pair.client.loader(name, on_error="skip", max_bad_share=1, workers=1) as loader:
        assert sorted(values(loader)) == sorted(set(ALL) - set(first))


def test_an_outage_of_the_only_workers_mount_is_waited_out(pair, caplog):
    name = pair.register()
    pair.hidden.append(pair.sound.address)
    pair.set_fault("open ESTALE")
    timed_out = pytest.raises(feedline.UnavailableError, match=r"within 3 s: .*cannot read .*npy: ESTALE")
    with pair.client.loader(name, timeout=3, on_error="skip") as hasty, timed_out:
        values(hasty)
    caplog.clear()
    with pair.client.loader(name) as loader, concurrent.futures.ThreadPoolExecutor() as threads:
        epoch = threads.submit(values, loader)
        try:
            eventually(lambda: "waits for a worker that can serve it" in caplog.text)
        finally:
            pair.set_fault("")
        assert sorted(epoch.result()) == ALL


def test_an_outage_of_a_store_is_waited_out_until_the_callers_timeout(own_service, tmp_path, caplog):
    write_arrays(tmp_path / "set", 40)
    (tmp_path / "fault").symlink_to("none")
    with FakeStore() as store, concurrent.futures.ThreadPoolExecutor() as threads:
        own_service.data_root = url = store.upload(tmp_path / "set")
        own_service.add_worker(env={"FAULT_FILE": str(tmp_path / "fault")}, program=FAULTY_WORKER)
        pipeline, with_input = Pipeline(4), Pipeline(4)
        pipeline.set_outputs(fn.readers.numpy(files=[f"{url}/{key}" for key in sorted(store.objects)]))
        with_input.set_outputs(fn.readers.numpy(files=[f"{url}/00000.npy"]), fn.external_source(name="x"))
        (client := own_service.client).register("stored", pipeline)
        client.register("fed", with_input)
        with client.loader("stored") as loader, client.runner("fed") as runner:
            assert values(loader) == ALL and runner(x=[1])[1].tolist() == [1]
            store.fail("00000.npy", 500, forever=True)
            cause = f"within 3 s: .*{store.endpoint}.*500"
            with client.loader("stored", timeout=3) as hasty, pytest.raises(feedline.UnavailableError, match=cause):
                values(hasty)
            with pytest.raises(feedline.UnavailableError, match=cause):
                client.runner("fed", timeout=3)(x=[1])
            caplog.clear()
            loader.set_epoch(5)
            epoch, call = threads.submit(values, loader), threads.submit(runner, x=[2])
            try:
                eventually(lambda: "the loader waits for" in caplog.text and "the call waits for" in caplog.text)
                asked = len(store.requests)
                eventually(lambda: len(store.requests) > asked + 16)
            finally:
                store.faults.clear()
            assert epoch.result() == ALL and call.result()[1].tolist() == [2]
            assert caplog.text.count("the loader waits for") == 1

"""Trainers that ask one worker for equal batches."""

import concurrent.futures
import contextlib
import itertools
import shutil

import pytest

import feedline
from feedline import fn
from tests.harness.service import Service, contents
from tests.harness.usage import MIB, usage_when
from tests.support import recipe

STEPS = 60
CREDITS = 4
CACHE = 4 * MIB  # 35 batches


@pytest.fixture(
    scope="module",
    params=["cpu", pytest.param("emulated", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def sweep(request, tmp_path_factory, data_root):
    root = tmp_path_factory.mktemp("sweep")
    shutil.copytree(data_root / "train", root / "train")
    with Service(root) as running:
        running.add_worker(request.param, "--batch-cache", CACHE)
        running.client.register("train", recipe(size=48, prefetch_queue_depth=CREDITS // 2))
        yield running


@pytest.fixture(scope="module")
def want(sweep):
    with Trainers(sweep) as trainers:
        batches = contents(itertools.islice(trainers.open(), 2 * STEPS))
        usage = usage_when(sweep, lambda usage: usage["computed_batches"] >= 2 * STEPS, loaders=1)
    assert usage["batch_cache_used"] == usage["cache_hits"] == 0, "a lone loader has paid for the cache"
    return batches


class Trainers(contextlib.ExitStack):
    """After the block, `computed` is how many batches the worker computed in it."""

    def __init__(self, service):
        super().__init__()
        self._service = service
        self._before = usage_when(service, loaders=0)["computed_batches"]
        self.callback(self._count)

    def open(self, name="train", **options):
        loader = self.enter_context(self._service.client.loader(name, **options))
        return itertools.chain.from_iterable(itertools.repeat(loader))

    def _count(self):
        after = usage_when(self._service, lambda usage: usage["computed_batches"] > self._before, loaders=0)
        assert after["batch_cache_used"] == 0
        self.computed = after["computed_batches"] - self._before


def take(batches, count, scribble=False):
    taken = []
    for batch in itertools.islice(batches, count):
        taken += contents([batch])
        if scribble:
            batch[0][...] = 0
    return taken


def test_four_trainers_at_once_have_each_batch_computed_once(sweep, want):
    with Trainers(sweep) as trainers, concurrent.futures.ThreadPoolExecutor(4) as threads:
        streams = [trainers.open(transport=transport) for transport in ("shm", "shm", "grpc", "grpc")]
        for start in range(0, STEPS, 20):  # which keeps their lag within the cache
            got = threads.map(take, streams, [20] * 4, [True, False] * 2)
            assert list(got) == [want[start : start + 20]] * 4
    assert STEPS <= trainers.computed <= STEPS + CREDITS


def test_trainers_that_start_one_after_another_compute_the_first_batches_twice(sweep, want):
    lag, streams, got = 5, [], [[] for _ in range(4)]
    with Trainers(sweep) as trainers:
        for turn in range(STEPS // lag + 3):
            streams += [trainers.open()] if turn < 4 else []
            for stream, taken in zip(streams, got, strict=False):
                taken += take(stream, min(lag, STEPS - len(taken)), scribble=True)
    assert got == [want[:STEPS]] * 4
    assert trainers.computed <= 1.2 * (STEPS + CREDITS)


def test_a_paused_trainer_holds_up_nobody_and_goes_on_later(sweep, want):
    with Trainers(sweep) as trainers:
        paused, *running = (trainers.open() for _ in range(3))
        held = list(itertools.islice(paused, 2))
        for start in range(0, 2 * STEPS, 10):
            assert [take(stream, 10) for stream in running] == [want[start : start + 10]] * 2
        usage = usage_when(sweep, lambda usage: usage["batch_cache_used"] > CACHE * 0.9)
        assert usage["batch_cache_used"] <= usage["batch_cache_budget"] == CACHE
        assert contents(held) + take(paused, STEPS - 2) == want[:STEPS]
    assert trainers.computed <= 3 * STEPS + 2 * CREDITS


@pytest.mark.slow
@pytest.mark.parametrize("other", [{"seed": 8}, {"batch_size": 7}, {"last_batch": "pad"}, {"rank": 1, "world_size": 2}])
def test_trainers_that_differ_get_their_own_batches(sweep, want, other):
    with Trainers(sweep) as trainers:
        alone = take(trainers.open(**other), 14)
    with Trainers(sweep) as trainers:
        streams = trainers.open(), trainers.open(**other)
        assert [take(stream, 14) for stream in streams] == [want[:14], alone]
    assert alone != want[:14]


@pytest.mark.slow
def test_a_bad_sample_fails_its_batch_for_each_trainer(sweep):
    (sweep.data_root / "bad.jpg").write_bytes(b"no picture")
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.decoders.image(fn.readers.file(files=["bad.jpg"])[0], device="mixed"))
    sweep.client.register("bad", pipeline)
    with sweep.client.loader("bad") as one, sweep.client.loader("bad") as other:
        for loader in (one, other, one):
            with pytest.raises(feedline.DataError, match=r"bad\.jpg"):
                next(iter(loader))
        assert usage_when(sweep, loaders=2)["batch_cache_used"] == 0
    usage_when(sweep, loaders=0)

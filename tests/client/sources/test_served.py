"""The sources of `external_source`, on a service."""

import itertools
import os
import random

import numpy as np
import pytest

import feedline
from feedline import fn, ops
from feedline._graph.served_source import served
from feedline.plugin.pytorch import DALIGenericIterator
from tests.client.sources import callbacks


def pipeline_of(source, outputs=None, processes=2, **options):
    nodes = ops.ExternalSource(source, outputs, **options)()
    pipeline = feedline.Pipeline(4, seed=3, py_num_workers=processes)
    pipeline.set_outputs(*(nodes if outputs else [nodes]), fn.random.uniform())
    return pipeline


def iterator_over(pipeline, **options):
    return DALIGenericIterator(pipeline, list("abc"[: pipeline.num_outputs]), **options)


def steps(iterator, most=5):
    return [[output.tolist() for output in step.values()] for (step,) in itertools.islice(iterator, most)]


def epochs(pipeline, count=3, **options):
    with iterator_over(pipeline, **options) as iterator:
        return [steps(iterator) for _ in range(count)]


@pytest.fixture
def numbers(tmp_path):
    (tmp_path / "numbers").write_bytes(bytes(range(24)))
    return str(tmp_path / "numbers")


@pytest.mark.parametrize(
    ("source", "options", "length"),
    [
        (callbacks.batches, {"outputs": 2, "batch_info": True}, 3),
        (callbacks.random_batches, {"batch_info": True, "parallel": True}, 3),
        (lambda iteration: np.arange(4) * iteration, {}, 5),
        (np.arange(10), {"batch": False, "cycle": "raise"}, 2),
        ([np.zeros(4), np.ones(4)], {"cycle": True}, 5),
    ],
)
def test_an_iterator_gives_the_epochs_that_it_gives_in_process(allowing, source, options, length):
    found = epochs(pipeline_of(source, **options), service=allowing.client)
    assert found == epochs(pipeline_of(source, **options))
    assert [len(epoch) for epoch in found] == [length] * 3


@pytest.mark.parametrize("shuffling", ["afresh", "in place", "by a held generator"])
def test_an_order_that_is_kept_for_the_epoch_is_that_of_one_process(allowing, numbers, shuffling):
    def define(**options):
        return pipeline_of(callbacks.Shard(numbers, shuffling), 2, batch=False, no_copy=True, **options)

    wanted = epochs(define(), 4)
    assert wanted[1][0][0] != wanted[0][0][0]
    allowing.client.register("shard", define(parallel=True))
    with allowing.client.loader("shard") as loader:
        for epoch in (3, 1, 2, 0):
            loader.set_epoch(epoch)
            assert [[output.tolist() for output in batch] for batch in loader] == wanted[epoch]
    if "held" in shuffling:
        assert epochs(define(parallel=True), 4) == wanted


def test_ranks_whose_sources_pick_their_shards_each_get_their_own(allowing, numbers, monkeypatch):
    for name, value in {"FEEDLINE_JOB": "shards", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    seen = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        pipeline = pipeline_of(callbacks.Shard(numbers, "by a held generator", rank), 2, batch=False)
        seen += [row for step in epochs(pipeline, 2, service=allowing.client)[1] for (row,) in step[0]]
    assert sorted(seen) == list(range(24))


def test_a_new_iterator_goes_on_where_the_last_one_left_the_source(allowing):
    def two_epochs(**options):
        pipeline = pipeline_of(callbacks.batches, 2, batch_info=True)
        for _ in range(2):
            pipeline.reset()
            yield epochs(pipeline, 1, **options)

    assert list(two_epochs(service=allowing.client)) == list(two_epochs())


def test_a_loader_cuts_the_sources_batches_in_any_way(allowing):
    def rows(**options):
        with allowing.client.loader("batches", **options) as loader:
            return [row for batch in loader for row in batch[0][batch.mask].tolist()]

    allowing.client.register("batches", pipeline_of(callbacks.random_batches, batch_info=True))
    whole = rows()
    assert len(set(whole)) == 12 and rows(batch_size=5) == whole
    assert sorted(row for rank in (0, 1) for row in rows(batch_size=3, rank=rank, world_size=2)) == sorted(whole)


def test_a_generator_that_yields_once_draws_for_each_batch_of_a_reader(allowing):
    pipeline = feedline.Pipeline(4)
    pipeline.set_outputs(fn.readers.dataset(range(8), name="R"), fn.external_source(callbacks.one_mask, cycle=True))
    found = epochs(pipeline, 2, reader_name="R", service=allowing.client)
    assert len({str(masks) for epoch in found for _, masks in epoch}) == 4


@pytest.mark.parametrize("reader", [{}, {"stick_to_shard": True}, {"pad_last_batch": True}])
def test_a_source_without_an_end_counts_on_through_a_readers_epochs(allowing, reader):
    def define():
        pipeline = feedline.Pipeline(4, seed=3)
        rows = fn.readers.dataset(range(11), name="R", shard_id=1, num_shards=2, **reader)
        pipeline.set_outputs(rows, fn.external_source(lambda iteration: np.full(4, iteration)))
        return pipeline

    found = epochs(define(), reader_name="R", service=allowing.client)
    counted = [iterations for epoch in found for _, iterations in epoch]
    assert len(counted) > 3 and counted == [[step] * 4 for step in range(len(counted))]


@pytest.mark.parametrize("taken", [2, 3])
def test_a_checkpoint_resumes_a_served_source(allowing, taken):
    def define(checkpoint=None):
        pipeline = feedline.Pipeline(4, seed=3, checkpoint=checkpoint)
        pipeline.set_outputs(*fn.external_source(callbacks.batches, 2, batch_info=True))
        return pipeline

    with iterator_over(define(), service=allowing.client) as first:
        steps(first), steps(first, taken)
        (saved,) = first.checkpoints()
        wanted = [epoch for epoch in (steps(first), steps(first), steps(first)) if epoch][:2]
    assert epochs(define(saved), 2, service=allowing.client) == epochs(define(saved), 2) == wanted


def source_of(data, **options):
    return pipeline_of(data, **options)._graph.outputs[0]._call.feed[0]


@pytest.mark.parametrize(
    ("source", "options", "sign"),
    [
        (iter([1]), {}, "remembers its place"),
        (callbacks.two_masks, {}, "remembers its place"),
        (callbacks.two_masks, {"cycle": True}, "remembers its place"),
        (lambda: np.zeros(4), {}, "takes no argument"),
        (callbacks.Counter(), {"batch": False}, "in other orders"),
        (callbacks.counts_in_its_module, {"batch": False}, "in other orders"),
        (callbacks.LoadsEachBatch(), {"batch": False}, "in other orders"),
        (callbacks.ShufflesAtItsEnd(39), {"batch": False}, "an epoch's end"),
        (callbacks.ShufflesAtItsEnd(40), {"batch": False}, "an epoch's end"),
    ],
)
def test_a_source_that_keeps_state_is_refused_with_an_example(allowing, source, options, sign):
    with pytest.raises(feedline.ArgumentError, match=rf"(?s)keeps state.*{sign}.*def source\(info\)"):
        allowing.client.register("stateful", pipeline_of(source, **options))


def test_a_worker_finds_state_that_the_trainer_cannot(allowing):
    with pytest.raises(feedline.ArgumentError, match=r"keeps state.*asked again for sample 0"):
        allowing.client.register("elsewhere", pipeline_of(callbacks.CountsOnlyElsewhere(os.getpid()), batch=False))


@pytest.mark.parametrize("batch", [False, True])
def test_state_that_shows_only_later_ends_the_job(allowing, batch):
    allowing.client.register("warms-up", pipeline_of(callbacks.WarmsUp(), batch=batch))
    with (
        allowing.client.loader("warms-up") as loader,
        pytest.raises(feedline.DataError, match=r"(?s)WarmsUp.*asked again for sample.*keeps state.*def source"),
    ):
        for _ in itertools.islice(loader, 600):
            pass


def test_a_source_that_cannot_be_copied_is_refused():
    with pytest.raises(feedline.ArgumentError, match="unpickling that here raised FileNotFoundError"):
        served(source_of(callbacks.OpensAsItLoads(), batch=False), 4)


def test_batches_of_other_sizes_are_refused():
    with pytest.raises(feedline.ArgumentError, match="its batch 0 has 3 samples"):
        served(source_of(lambda iteration: np.zeros(3)), 4)


def test_trying_a_source_changes_neither_it_nor_the_random_generators(numbers):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), callbacks.GENERATOR.bit_generator.state

    before, shard = states(), callbacks.Shard(numbers, "in place")
    assert served(source_of(callbacks.draws, batch=False), 4).samples is None
    assert served(source_of(shard, outputs=2, batch=False), 4).samples == 12
    assert states() == before and (shard.file, shard.order.tolist()) == (None, list(range(24)))

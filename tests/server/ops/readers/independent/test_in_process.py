"""Readers that go round at their own length, and those that must not."""

import itertools
import random

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.order import Sharding
from feedline_server.data.order.rounds import Rounds
from tests.server.data.formats.shard_files import pipeline_of
from tests.server.ops.readers.independent.clips import clips, columns, speech_and_noise
from tests.server.ops.readers.sampling.mix_sources import tar

SHUFFLED, ALONE = {"random_shuffle": True}, {"independent": True}


def test_places_follow_the_shards_epoch_by_epoch():
    pick = random.Random(0)
    for _ in range(200):
        shards, padded_to = pick.randint(1, 4), pick.choice([0, 0, 1, 3])
        sharding, samples = Sharding(pick.randrange(shards), shards, pick.random() < 0.5), pick.randint(shards, 13)
        places, rounds = [], Rounds(samples, sharding, padded_to)
        for epoch in range(7):
            own, longest = list(range(*sharding.bounds(samples, epoch))), -(-samples // shards)
            own += own[-1:] * (longest + -longest % padded_to - len(own) if padded_to else 0)
            places += [(epoch, position) for position in own]
        epochs, positions = rounds.places(np.arange(len(places)))
        assert list(zip(epochs.tolist(), positions.tolist(), strict=True)) == places
        assert rounds.rows_before(epochs, positions).tolist() == list(map(places.index, places))


def test_a_reader_of_another_order_and_length_goes_round(tmp_path, caplog):
    pipeline = speech_and_noise(tmp_path)
    speech, noise = columns(pipeline, 6)
    assert speech == [number % 10 for number in range(24)]
    assert [sorted(noise[start : start + 3]) for start in range(0, 24, 3)] == [[0, 1, 2]] * 8
    assert noise == [0, 1, 2, 0, 1, 2, 0, 2, 1, 2, 1, 0, 2, 1, 0, 2, 0, 1, 1, 0, 2, 2, 0, 1]  # frozen
    assert pipeline.epoch_size() == {"speech": 10, "noise": 3}
    assert "goes round on its own" in caplog.text


def test_the_order_of_a_shard_is_frozen(tmp_path):
    noise = clips(tmp_path, "noise", 7, shard_id=1, num_shards=2, **SHUFFLED, **ALONE)
    _, found = columns(pipeline_of([clips(tmp_path, "speech", 5), noise], 7, seed=9), 2)
    assert found == [3, 4, 6, 5, 0, 2, 1, 6, 4, 3, 5, 0, 1, 2]


def test_the_first_reader_that_is_not_independent_leads(tmp_path, caplog):
    noise = clips(tmp_path, "noise", 3, pad_last_batch=True, **ALONE)
    pipeline = pipeline_of([noise, clips(tmp_path, "speech", 5)], 4)
    assert columns(pipeline, 2) == [[0, 1, 2, 2] * 2, [0, 1, 2, 3, 4, 0, 1, 2]]
    assert not caplog.text


def test_a_later_reader_can_lead_but_that_lets_no_oversight_through(tmp_path):
    noise = clips(tmp_path, "noise", 3, **SHUFFLED)
    pipeline = pipeline_of([noise, clips(tmp_path, "speech", 10, leads=True, pad_last_batch=True)], 4)
    assert columns(pipeline, 3)[1] == [*range(10), 9, 9]
    assert list(pipeline.epoch_size()) == ["speech", "noise"]
    with pytest.raises(feedline.ArgumentError, match="'random_shuffle' differs"):
        pipeline_of([noise, clips(tmp_path, "speech", 3, leads=True)]).build()
    with pytest.raises(feedline.ArgumentError, match="has 'leads' too"):
        pipeline_of([clips(tmp_path, kind, 3, leads=True) for kind in "ab"]).build()


def test_an_independent_reader_shuffles_unlike_the_leader_and_like_its_partner(tmp_path):
    others = [clips(tmp_path, kind, 12, **SHUFFLED, **ALONE) for kind in ("back", "depth")]
    objects, back, depth = columns(pipeline_of([clips(tmp_path, "objects", 12, **SHUFFLED), *others], 12), 1)
    assert objects != back == depth


@pytest.mark.parametrize("declared", [{}, ALONE])
def test_each_has_its_own_choice(tmp_path, declared):
    pipeline = speech_and_noise(tmp_path, {"limit": 5}, {"indices": [2, 0], **SHUFFLED, **declared})
    speech, noise = columns(pipeline, 2)
    assert (speech, sorted(noise)) == ([0, 1, 2, 3, 4, 0, 1, 2], [0] * 4 + [2] * 4)


def test_weights_and_groups_are_its_own(tmp_path):
    pipeline = speech_and_noise(tmp_path, {}, {"weights": [0, 1, 2], "group_by": "size", "group_size": 3, **ALONE})
    speech, noise = columns(pipeline, 3)
    assert (speech[:10], sorted(noise)) == (list(range(10)), [1] * 4 + [2] * 8)


def test_it_goes_round_beside_a_mix(tmp_path):
    mixed = fn.readers.mix([clips(tmp_path, "a", 4), clips(tmp_path, "b", range(4, 8))])
    speech, noise = columns(pipeline_of([mixed, clips(tmp_path, "noise", 3, **ALONE)], 8), 1)
    assert (sorted(speech), noise) == (list(range(8)), [0, 1, 2, 0, 1, 2, 0, 1])


@pytest.mark.parametrize(
    ("images", "masks", "count", "message"),
    [
        ({}, {}, 3, "it has 3 samples and"),
        (SHUFFLED, SHUFFLED, 3, "it has 3 samples and"),
        ({"weights": [1] * 30, **SHUFFLED}, {}, 3, "it has 3 samples and"),
        (SHUFFLED, {}, range(100, 130), "'random_shuffle' differs"),
        (SHUFFLED, {}, range(100, 128), "'random_shuffle' differs"),
        (SHUFFLED, {}, 20, "'random_shuffle' differs"),
        (SHUFFLED | {"limit": 4}, {}, 30, "'random_shuffle' differs"),
        ({"num_shards": 2}, {}, 29, "its shard differs"),
        (SHUFFLED | {"seed": 1}, SHUFFLED | {"seed": 2}, 29, "it has 29 samples and"),
    ],
)
def test_what_may_be_pairs_is_refused(tmp_path, images, masks, count, message):
    pipeline = pipeline_of([clips(tmp_path, "images", 30, **images), clips(tmp_path, "masks", count, **masks)])
    with pytest.raises(feedline.FeedlineError, match=f"{message}.* independent=True"):
        pipeline.build()


def test_samples_in_a_tar_may_be_pairs_too(tmp_path):
    with pytest.raises(feedline.ArgumentError, match="'random_shuffle' differs"):
        pipeline_of([clips(tmp_path, "images", 12, **SHUFFLED), tar(tmp_path, 8)[0]]).build()


@pytest.mark.parametrize("declared", [{}, ALONE])
def test_pairs_that_go_round_are_protected_too(tmp_path, declared):
    def read(count):
        objects, back = clips(tmp_path, "objects", 30), clips(tmp_path, "back", 8, **SHUFFLED, **declared)
        return columns(pipeline_of([objects, back, clips(tmp_path, "depth", count, **SHUFFLED, limit=5)], 5), 1)

    _, back, depth = read(8)
    assert back == depth and sorted(back) == list(range(5))
    with pytest.raises(feedline.DataError, match="it has 7 samples and"):
        read(7)


def test_independent_readers_that_look_like_broken_pairs_get_a_warning(tmp_path, caplog):
    others = clips(tmp_path, "back", 8, **ALONE), clips(tmp_path, "depth", 7, **ALONE)
    pipeline_of([clips(tmp_path, "objects", 30), *others]).build()
    assert "seem to hold pairs, but have 8 and 7 samples" in caplog.text


def test_a_checkpoint_resumes_both(tmp_path):
    columns(pipeline := speech_and_noise(tmp_path), 4)
    resumed = feedline.Pipeline.deserialize(pipeline.serialize(), checkpoint=pipeline.checkpoint())
    assert columns(resumed, 3) == columns(pipeline, 3)


@pytest.mark.dali
def test_unshuffled_readers_give_dalis_samples(tmp_path):
    dali = pytest.importorskip("nvidia.dali")
    orders = [{}, {"shard_id": 1, "num_shards": 3}, {"shard_id": 1, "num_shards": 2, "stick_to_shard": True}]
    orders += [order | {"pad_last_batch": True} for order in orders]
    for speech, noise in itertools.product(orders, orders):
        theirs = dali.Pipeline(4, 1, None)
        with theirs:
            theirs.set_outputs(
                clips(tmp_path, "speech", 23, dali.fn, **speech), clips(tmp_path, "noise", 7, dali.fn, **noise)
            )
        ours = pipeline_of([clips(tmp_path, "speech", 23, **speech), clips(tmp_path, "noise", 7, **noise, **ALONE)], 4)
        got, want = np.array(columns(ours, 20)), np.array(columns(theirs, 20))
        is_real = np.diff(want[0], prepend=-1) != 0  # a row of padding repeats all of the row before it
        assert got[:, is_real].tolist() == want[:, is_real].tolist(), (speech, noise)
        assert ours.epoch_size() == theirs.epoch_size()
        for name, meta in theirs.reader_meta().items():
            assert ours.reader_meta(name) == meta

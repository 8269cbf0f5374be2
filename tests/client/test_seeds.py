"""Which seed a pipeline takes when it is given none."""

import copy
import json
import logging
import random

import numpy as np
import pytest

from feedline import Pipeline, fn, pipeline_def
from feedline._graph.dali import wire
from feedline.plugin._origin import stable_name
from tests.client.graph.serialized import stored


@pipeline_def(batch_size=53)
def shuffled(root, **reader):
    files = sorted(map(str, root.glob("train/*/*.jpg")))
    return fn.readers.file(files=files, random_shuffle=True, **reader)[1], fn.random.uniform()


def batch(pipeline):
    return [output.as_array().ravel().tolist() for output in pipeline.run()]


@pytest.mark.parametrize("settings", [{}, {"seed": None}, {"seed": -1}])
def test_each_new_pipeline_shuffles_and_draws_anew(data_root, settings):
    def rebuilt():
        random.seed(0)
        return batch(shuffled(data_root, **settings))

    (order, draws), (other_order, other_draws) = rebuilt(), rebuilt()
    assert order != other_order and draws != other_draws
    assert sorted(order) == sorted(other_order) == list(range(53))


def test_the_seed_that_it_shows_repeats_the_run(data_root, caplog):
    pipeline = shuffled(data_root)
    seed = pipeline.seed
    with caplog.at_level(logging.INFO, "feedline"):
        first = batch(pipeline)
    assert pipeline.seed == seed and f"seed={seed}" in caplog.text
    assert first == batch(shuffled(data_root, seed=seed)) == batch(pipeline._with(num_threads=1))


def test_copies_made_before_the_seed_is_needed_take_their_own(data_root):
    pipeline = shuffled(data_root)
    assert copy.copy(pipeline).seed != copy.copy(pipeline).seed


def test_a_run_changes_neither_the_stored_form_nor_the_name(data_root):
    pipeline, zero = shuffled(data_root), shuffled(data_root, seed=0)
    pipeline.run()
    assert pipeline.serialize() == zero.serialize() == pipeline._with(num_threads=1).serialize()
    assert stable_name(pipeline) == stable_name(zero)
    assert zero.seed == 0 and batch(zero) == batch(shuffled(data_root, seed=0))


def test_shards_keep_0(data_root):
    shard = shuffled(data_root, shard_id=1, num_shards=2)
    assert shard.seed == 0 and batch(shard) == batch(shuffled(data_root, shard_id=1, num_shards=2, seed=0))
    assert shuffled(data_root, num_shards=np.int64(1)).seed != 0


def test_a_fresh_seed_cannot_get_into_the_graph():
    pipeline = pipeline_def(lambda: fn.random.uniform(seed=Pipeline.current().seed), batch_size=1)()
    assert "args" not in pipeline.to_dict()["nodes"][0]


def test_a_stored_seed_is_kept_and_an_absent_one_is_fresh(data_root):
    document = shuffled(data_root).to_dict()
    text = json.dumps(document)
    assert Pipeline.deserialize(text).seed == Pipeline.deserialize(text, seed=None).seed == 0
    assert Pipeline.deserialize(text, seed=-1).seed > 0
    del document["seed"]
    assert Pipeline.deserialize(json.dumps(document)).seed > 0


def test_dalis_form_says_whether_there_was_a_seed():
    message = wire.parse(stored("resnet50_train.pb"))
    for op in message.op:
        for argument in op.args:
            if argument.name == b"num_shards":
                argument.ints[0] = 1
    message.seed = 0
    assert Pipeline.deserialize(message.SerializeToString()).seed == 0
    message.ClearField("seed")
    unseeded = Pipeline.deserialize(message.SerializeToString())
    assert unseeded.seed > 0 and unseeded.to_dict()["seed"] == 0

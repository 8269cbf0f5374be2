"""Data sets, and what is `parallel`, in a pipeline without a service."""

import gc
import os
import random

import imagecodecs
import numpy as np
import pytest

import feedline
from feedline import fn
from tests.harness.processes import has_ended
from tests.harness.service import eventually
from tests.server.user_code import programs
from tests.support import noise


def pipeline_of(outputs, batch_size=4, **settings):
    pipeline = feedline.Pipeline(batch_size, seed=3, **settings)
    pipeline.set_outputs(*outputs)
    return pipeline


def rows_of(pipeline, batches):
    results = [pipeline.run() for _ in range(batches)]
    return [np.concatenate([result[place].as_array() for result in results]) for place in range(len(results[0]))]


def test_draws_differ_between_samples_and_repeat_for_any_processes_and_batch_size():
    def run(batch_size, processes):
        outputs = fn.readers.dataset(programs.Draws(), keys=["index", "draws"], random_shuffle=True)
        return rows_of(pipeline_of(outputs, batch_size, py_num_workers=processes), 24 // batch_size)

    (indices, draws), other = run(4, 1), run(6, 3)
    assert sorted(indices[:12]) == sorted(indices[12:]) == list(range(12)) and (indices[:12] != indices[12:]).any()
    assert len(np.unique(draws)) == draws.size
    np.testing.assert_array_equal(other[0], indices)
    np.testing.assert_array_equal(other[1], draws)


def test_a_data_set_gives_bytes_to_a_decoder(device):
    pictures = noise([(5, 7, 3), (6, 4, 3)])
    rows = [{"image": {"bytes": imagecodecs.png_encode(picture)}, "text": "é"} for picture in pictures]
    encoded, texts = fn.readers.dataset(rows, keys=["image.bytes", "text"])
    decoded = fn.decoders.image(encoded, device="cpu" if device == "cpu" else "mixed")
    images, texts = pipeline_of([decoded, texts], 2).run()
    assert texts.as_cpu().at(1).tobytes().decode() == "é"
    for row, picture in enumerate(pictures):
        np.testing.assert_array_equal(images.as_cpu().at(row), picture)


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        (None, feedline.ArgumentError, r"Choose them, as in keys=\['image', 'label'\]"),
        (["lable"], feedline.DataError, r"sample 0 \(list\[0\]\): .* without 'lable'. Did you mean 'label'"),
    ],
)
def test_wrong_keys_are_named(keys, error, words):
    outputs = fn.readers.dataset([{"image": 1, "label": 2}], keys=keys)
    with pytest.raises(error, match=words):
        pipeline_of(outputs if keys else [outputs]).run()


def test_a_parallel_function_leaves_this_process_alone_and_ends_with_its_pipeline():
    state = random.getstate()
    outputs = fn.python_function(function=lambda: (os.getpid(), random.random()), num_outputs=2, parallel=True)
    pipeline = pipeline_of(outputs, py_num_workers=2)
    pids, draws = rows_of(pipeline, 2)
    assert os.getpid() not in pids and len(set(draws)) == 8 and random.getstate() == state
    pipeline._run._engine.stop()
    del pipeline

    def have_ended():
        gc.collect()
        return all(map(has_ended, pids.tolist()))

    eventually(have_ended)


def test_a_parallel_source_gives_what_a_serial_one_does():
    def epochs(**options):
        pipeline = pipeline_of(fn.external_source(programs.until(10), 2, batch=False, **options), py_num_workers=2)
        for _ in range(2):
            yield rows_of(pipeline, 2)[0].tolist()
            with pytest.raises(StopIteration):
                pipeline.run()
            pipeline.reset()

    assert list(epochs(parallel=True)) == list(epochs())


def test_a_parallel_source_of_batches_runs_elsewhere_and_names_its_error():
    def source(iteration):
        return np.tile([os.getpid(), 2 // (2 - iteration)], (4, 1))

    pipeline = pipeline_of([fn.external_source(source, parallel=True)], py_num_workers=2)
    pids, values = rows_of(pipeline, 2)[0].T
    assert os.getpid() not in pids and values.tolist() == [1] * 4 + [2] * 4
    with pytest.raises(feedline.DataError, match=r"given 2, .* raised ZeroDivisionError at test_pool_in_process.py"):
        pipeline.run()

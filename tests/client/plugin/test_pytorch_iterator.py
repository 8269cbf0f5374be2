"""The DALI-style iterators, in this process and on a service. A sample's label is its index."""

import concurrent.futures
import itertools
import logging
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import feedline
from feedline import fn, pipeline_def, types
from feedline.plugin import pytorch
from feedline.plugin.pytorch import DALIClassificationIterator, DALIGenericIterator, LastBatchPolicy, feed_ndarray
from tests.client.plugin.iterator_pipelines import (
    assert_padded_files,
    batches_of,
    from_source,
    labels,
    numbered,
    padded_files,
)
from tests.support import recipe

FILL, DROP, PARTIAL = LastBatchPolicy.FILL, LastBatchPolicy.DROP, LastBatchPolicy.PARTIAL


def epochs(iterator, count):
    """Of an iterator over one pipeline."""
    return [[step[0] for step in labels(iterator)] for _ in range(count)]


@pytest.fixture(params=["in-process", "service"])
def where(request):
    return {"service": request.getfixturevalue("service").url} if request.param == "service" else {}


@pytest.mark.parametrize(
    ("policy", "pad", "first", "second"),
    [
        (FILL, True, [[0, 1, 2], [3, 4, 5], [6, 6, 6]], None),
        (FILL, False, [[0, 1, 2], [3, 4, 5], [6, 0, 1]], [[2, 3, 4], [5, 6, 0]]),
        (PARTIAL, True, [[0, 1, 2], [3, 4, 5], [6]], None),
        (PARTIAL, False, [[0, 1, 2], [3, 4, 5], [6]], None),
        (DROP, True, [[0, 1, 2], [3, 4, 5]], None),
        (DROP, False, [[0, 1, 2], [3, 4, 5]], None),
    ],
)
def test_each_policy(data_root, where, policy, pad, first, second):
    pipeline = numbered(data_root, 7, 3, pad_last_batch=pad)
    written = pipeline.serialize()
    with DALIGenericIterator(pipeline, ["n"], reader_name="Reader", last_batch_policy=policy, **where) as iterator:
        for want in (first, second or first):
            assert len(iterator) == len(want)
            assert epochs(iterator, 1) == [want]
            iterator.reset()
    assert pipeline.serialize() == written


@pytest.mark.parametrize("by", [{"reader_name": "Reader"}, pytest.param({"size": 13}, marks=pytest.mark.slow)])
def test_shuffled_shards_hold_each_sample_once_an_epoch(data_root, where, by):
    shards = [numbered(data_root, 13, 4, shard_id=i, num_shards=3, random_shuffle=True) for i in range(3)]
    with DALIGenericIterator(shards, ["n"], last_batch_policy=PARTIAL, **by, **where) as iterator:
        seen = [labels(iterator) for _ in range(4)]
    for number, epoch in enumerate(seen):
        assert sorted(row for step in epoch for part in step for row in part) == list(range(13))
        assert [len(part) for part in epoch[-1]] == [(shard + number) % 3 == 2 for shard in range(3)]
    assert seen[0] != seen[3]


@pytest.mark.slow
@pytest.mark.parametrize("policy", LastBatchPolicy)
def test_a_service_gives_the_tensors_of_an_in_process_run(service, data_root, policy):
    def read(**where):
        pipeline = recipe(data_root / "train", name="Reader", shard_id=1, num_shards=3)
        options = {"reader_name": "Reader", "last_batch_policy": policy, "device": "cpu"}
        with DALIClassificationIterator([pipeline], **options, **where) as iterator:
            return [step for _ in range(3) for step in iterator]

    local, remote = read(), read(service=service.url)
    assert (local[0][0]["data"].shape, local[0][0]["data"].dtype) == ((8, 3, 64, 64), torch.float16)
    torch.testing.assert_close(remote, local, rtol=0, atol=0.03 if torch.cuda.is_available() else 0)


def test_a_batch_may_hold_several_epochs(data_root, where):
    with DALIGenericIterator(numbered(data_root, 2, 5), ["n"], reader_name="Reader", **where) as iterator:
        assert epochs(iterator, 2) == [[[0, 1, 0, 1, 0]], [[1, 0, 1, 0, 1]]]


def test_a_batch_that_spans_epochs_is_padded_as_one(data_root, where):
    with DALIGenericIterator(padded_files(data_root), ["bytes", "n"], reader_name="Reader", **where) as iterator:
        steps = [step[0] for _ in range(2) for step in iterator]
    assert [step["n"].flatten().tolist() for step in steps] == [[0, 1, 2], [3, 4, 0], [1, 2, 3], [4, 0, 1]]
    for step in steps:
        assert_padded_files(data_root, step["bytes"].numpy(), step["n"].numpy())


def test_a_pipeline_is_registered_once_under_a_stable_name(client, data_root):
    before = {item["version"] for item in client.pipelines()}
    first = recipe(name="Stable")
    second = feedline.Pipeline.deserialize(first.serialize().replace(b"support.py", b"elsewhere.py"))
    for pipeline in (first, second):
        DALIClassificationIterator(pipeline, reader_name="Stable", service=client).close()
    assert len({item["version"] for item in client.pipelines()} - before) == 1


def test_threads_share_an_iterator_unless_it_resets_itself(client, data_root):
    def labels(iterator):
        return [label for (step,) in iterator for label in step["label"].flatten().tolist()]

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        shared = DALIGenericIterator(numbered(data_root, 48, 1), ["label"], reader_name="Reader", service=client)
        # Not a `for` on the iterator itself, which would start the next epoch in a thread that comes late.
        parts = threads.map(labels, [iter(shared.next, None) for _ in range(3)])
        assert sorted(itertools.chain(*parts)) == list(range(48))

        def source():
            refusals.append(threads.submit(next, resetting).exception())
            return np.zeros((2, 1), np.int32)

        pipeline, refusals = feedline.Pipeline(2, prefetch_queue_depth=1), []
        pipeline.set_outputs(fn.external_source(source))
        resetting = DALIGenericIterator(pipeline, ["label"], size=8, auto_reset=True, prepare_first_batch=False)
        next(resetting)
    assert isinstance(refusals[0], feedline.StateError)


def test_refresh_finds_new_files(client, data_root, tmp_path):
    folder = shutil.copytree(data_root / "train" / "coffee", data_root / tmp_path.name)

    def size(**options):
        pipeline = recipe(folder.name, name="Reader", pad_last_batch=True)
        with DALIClassificationIterator(pipeline, reader_name="Reader", service=client, **options) as iterator:
            return iterator.size

    before = size()
    shutil.copy(next(folder.iterdir()), folder / "new.jpg")
    assert (size(refresh=False), size()) == (before, before + 1)


@pytest.mark.parametrize(
    ("policy", "want"),
    [
        (PARTIAL, [[[2, 3], [6]], [[2, 3], [6]]]),
        (DROP, [[[2, 3]], [[2, 3]]]),
        (FILL, [[[2, 3], [6, 0]], [[3, 4], [0, 1]]]),
    ],
)
def test_ranks_divide_a_registered_name_but_not_a_pipeline(client, data_root, monkeypatch, policy, want):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    pipeline, options = numbered(data_root, 7, 2), {"last_batch_policy": policy, "service": client}
    client.register("numbered", pipeline)
    with DALIGenericIterator("numbered", ["n"], **options) as iterator:
        assert epochs(iterator, 2) == want
    with DALIGenericIterator(pipeline, ["n"], reader_name="Reader", world_size=2, **options) as iterator:
        assert epochs(iterator, 2) == want
    with DALIGenericIterator(pipeline, ["n"], reader_name="Reader", **options) as iterator:
        assert epochs(iterator, 1)[0][:3] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("auto_reset", [False, "yes"])
def test_resetting(data_root, caplog, auto_reset):
    pipeline = numbered(data_root, 4, 2)
    iterator = DALIGenericIterator(pipeline, ["n"], reader_name="Reader", auto_reset=auto_reset)
    assert labels([iterator.next()]) == [[[0, 1]]]
    with caplog.at_level(logging.WARNING, "feedline"):
        iterator.reset()
    assert "the epoch has not ended" in caplog.text
    assert labels(iterator) == [[[2, 3]]]
    assert (next(iterator, None) is not None) == bool(auto_reset)


def test_a_loop_that_stops_at_the_length_starts_the_next_epoch(data_root):
    iterator = DALIGenericIterator(numbered(data_root, 5, 2), ["n"], reader_name="Reader", last_batch_policy=DROP)
    assert [labels(itertools.islice(iterator, len(iterator))) for _ in range(2)] == [[[[0, 1]], [[2, 3]]]] * 2


def test_a_pipeline_that_has_run_is_read_from_its_start(data_root):
    pipeline = numbered(data_root, 3, 2, pad_last_batch=True)
    pipeline.run()
    iterator = DALIGenericIterator(pipeline, ["n"], reader_name="Reader", last_batch_policy=PARTIAL)
    assert epochs(iterator, 1) == [[[0, 1], [2]]]


def test_so_is_one_that_works_only_on_demand(data_root):
    @pipeline_def(batch_size=2, prefetch_queue_depth=1)
    def graph():
        numbers = fn.readers.file(files=sorted(data_root.glob("train/*/*.jpg"))[:4], name="Reader")[1]
        return fn.python_function(numbers, function=np.copy)

    pipeline = graph()
    pipeline.run()
    assert epochs(DALIGenericIterator(pipeline, ["n"], reader_name="Reader"), 1) == [[[0, 1], [2, 3]]]


def test_without_a_size_the_source_ends_the_epoch():
    iterator = DALIGenericIterator(from_source(batches_of([0, 1], [2]), cycle="raise"), ["n"])
    assert epochs(iterator, 3) == [[[0, 1], [2]]] * 3
    assert iterator and iterator.size == -1
    with pytest.raises(TypeError, match="'reader_name' or 'size'"):
        len(iterator)


@pytest.mark.parametrize(
    ("size", "policy", "want"),
    [
        (3, FILL, [[0, 1], [2, 2]]),
        (3.5, PARTIAL, [[0, 1], [2]]),
        (3, DROP, [[0, 1]]),
        (9, FILL, [[0, 1], [2, 2]]),
    ],
)
def test_a_source_that_ends_starts_again_each_epoch(size, policy, want):
    pipeline = from_source(batches_of([0, 1], [2, 2]), cycle="raise")
    assert epochs(DALIGenericIterator(pipeline, ["n"], size, last_batch_policy=policy), 4) == [want] * 4


def test_feed_input_after_an_empty_run():
    pipeline = from_source(None, name="numbers")
    iterator = DALIGenericIterator(pipeline, ["n"], prepare_first_batch=False)
    with pytest.raises(feedline.StateError, match="nothing was fed"):
        next(iterator)
    pipeline.feed_input("numbers", batches_of([4, 5])[0])
    assert labels([next(iterator)]) == [[[4, 5]]]


def test_a_subclass_may_reshape_each_step(data_root):
    class Labels(DALIGenericIterator):
        def __next__(self):
            return super().__next__()[0]["n"].sum().item()

    iterator = Labels(numbered(data_root, 4, 2), ["n"], reader_name="Reader")
    assert (iterator.next(), list(iterator), iterator._size, iterator.batch_size) == (1, [5], 4, 2)


def test_a_subclass_may_keep_its_size_and_look_for_a_first_batch(data_root):
    class Sized(DALIGenericIterator):
        def __init__(self, pipeline, size):
            self.size = size
            super().__init__(pipeline, ["n"], size)

        def __next__(self):
            return self._first_batch or super().__next__()

    iterator = Sized(numbered(data_root, 6, 3), 6)
    assert epochs(iterator, 1) == [[[0, 1, 2], [3, 4, 5]]]
    with pytest.raises(feedline.StateError, match=r"fixed, here at 6\. Pass size=3"):
        iterator._size = 3


@pytest.mark.parametrize(
    ("policy", "want"), [(DROP, [[[0, 1]], [[3, 4]]]), (PARTIAL, [[[0, 1], [2]], [[3, 4], [5, 6]]])]
)
def test_a_subclass_may_reset_through_dalis_counter(data_root, where, policy, want):
    class Counting(DALIGenericIterator):
        def reset(self):
            assert self._counter >= self._size
            self._counter = 0
            assert not self._pipes[0].empty()

    pipeline = numbered(data_root, 7, 2, shard_id=0, num_shards=2)
    with Counting(
        pipeline, ["n"], reader_name="Reader", last_batch_policy=policy, auto_reset=True, **where
    ) as iterator:
        assert (iterator._last_batch_policy, iterator._shard_sizes_per_gpu.tolist()) == (policy, [3, 4])
        assert epochs(iterator, 2) == want


def test_dalis_counter_cannot_move_an_iterator_within_an_epoch(data_root):
    iterator = DALIGenericIterator(numbered(data_root, 6, 2), ["n"], reader_name="Reader")
    next(iterator)
    assert iterator._counter == 2
    with pytest.raises(feedline.StateError, match="setting '_counter' cannot move"):
        iterator._counter = 0


def test_a_bad_sample_is_never_skipped(data_root, tmp_path, where):
    folder = shutil.copytree(data_root / "train" / "coffee", data_root / tmp_path.name)
    sorted(folder.iterdir())[5].write_bytes(b"<html>")
    pipeline = recipe(folder, random_shuffle=False, name="Reader", batch_size=4)
    with DALIClassificationIterator(pipeline, reader_name="Reader", **where) as iterator:
        next(iterator)
        for _ in range(3):
            with pytest.raises(feedline.DataError, match="sample 5"):
                next(iterator)
    with pytest.raises(feedline.StateError, match="closed"):
        next(iterator)


@pytest.mark.slow
def test_a_lost_worker_costs_no_batch(own_service, data_root):
    first = own_service.add_worker()
    pipeline = numbered(data_root, 7, 3)
    with DALIGenericIterator(pipeline, ["n"], size=60, service=own_service.url) as iterator:
        first.kill()
        own_service.add_worker()
        seen = list(iterator)
    assert [row for step in labels(seen) for row in step[0]] == [number % 7 for number in range(60)]


def test_fill_last_batch_still_works(data_root):
    with pytest.warns(DeprecationWarning, match="last_batch_policy"):
        iterator = DALIGenericIterator(numbered(data_root, 3, 2), ["n"], -1, "Reader", True, False, True)
    assert epochs(iterator, 1) == [[[0, 1], [2]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_map": ["a", "a"]}, "must differ"),
        ({"output_map": ["a", "b"]}, "has 1 outputs"),
        ({"reader_name": "reader"}, "Did you mean 'Reader'"),
        ({"reader_name": "Reader", "size": 3}, "already gives"),
        ({"size": 0}, "'size' is 0"),
        ({"size": "3"}, "'size' must be an integer"),
        ({"auto_reset": "always"}, "'auto_reset' must be"),
        ({"last_batch_policy": "drop"}, "LastBatchPolicy in feedline"),
        ({"reader_name": "Reader", "last_batch_policy": DROP}, "DROP leaves nothing"),
        ({"transport": "grpc"}, "Pass service="),
        ({"reader": "Reader"}, "unknown argument 'reader'"),
        ({"device": "tpu"}, "'device' must be"),
        ({"pipelines": "train"}, "Pass service="),
        ({"pipelines": []}, "expected a Pipeline"),
        ({"pipelines": recipe}, "Call the function"),
    ],
)
def test_bad_arguments(data_root, options, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        DALIGenericIterator(**{"pipelines": numbered(data_root, 3, 4), "output_map": ["n"]} | options)


def test_pipelines_and_data_that_do_not_fit(data_root):
    one = numbered(data_root, 7, 2)
    for other, message in [
        (numbered(data_root, 7, 3), "same batch size"),
        (numbered(data_root, 6, 2), "same number of samples"),
        (numbered(data_root, 7, 2, pad_last_batch=True), "same pad_last_batch"),
    ]:
        with pytest.raises(feedline.ArgumentError, match=message):
            DALIGenericIterator([one, other], ["n"], reader_name="Reader")
    with pytest.raises(feedline.ArgumentError, match="several pipelines need"):
        DALIGenericIterator([one, numbered(data_root, 7, 2)], ["n"])
    with pytest.raises(feedline.DataError, match="ended before its first batch"):
        DALIGenericIterator(from_source([]), ["n"])
    with pytest.raises(feedline.DataError, match=r"output 0 \('n'\) differ in shape"):
        DALIGenericIterator(from_source([[np.zeros(1), np.zeros(2)]]), ["n"])
    with pytest.raises(feedline.DataError, match="step 0 has 1 samples"):
        next(DALIGenericIterator(from_source(batches_of([0], [1, 2])), ["n"], size=4))
    with pytest.raises(feedline.StateError, match="cannot be pickled"):
        pickle.dumps(DALIGenericIterator(one, ["n"]))


def test_feed_ndarray(data_root):
    (output,) = numbered(data_root, 3, 3).run()
    for source in (output, output.as_tensor()):
        assert feed_ndarray(source, torch.empty(3, 1, dtype=torch.int32)).tolist() == [[0], [1], [2]]
    with pytest.raises(feedline.ArgumentError, match=r"int32 of shape \[3, 1\], and the tensor is torch.float32"):
        feed_ndarray(output, torch.empty(3, 1))


def test_only_a_plugin_imports_its_framework():
    script = "import sys, feedline.plugin.base_iterator; print({'torch', 'jax', 'feedline_server'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
    assert pytorch.DALIGenericIterator is pytorch.FeedlineGenericIterator


@pytest.mark.gpu
def test_outputs_go_where_their_hints_say(data_root, where):
    @pipeline_def(batch_size=8, device_id=0)
    def pipeline():
        jpegs, numbers = fn.readers.file(file_root=data_root / "train", name="Reader")
        images = fn.resize(fn.decoders.image(jpegs, device="mixed"), size=[96, 96])
        return images, fn.cast(numbers, dtype=types.INT64).gpu(), numbers

    def read(**options):
        with DALIGenericIterator(pipeline(), ["a", "b", "c"], reader_name="Reader", **options, **where) as iterator:
            return [step[0] for step in iterator]

    with torch.cuda.stream(torch.cuda.Stream()):
        steps = read()
        assert [tensor.device.type for tensor in steps[-1].values()] == ["cuda", "cuda", "cpu"]
        torch.testing.assert_close(steps, read(device="cpu"), check_device=False)

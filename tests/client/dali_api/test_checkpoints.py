"""Checkpoints of pipelines and of iterators."""

import itertools
import json

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def
from feedline.plugin.pytorch import DALIGenericIterator, LastBatchPolicy
from tests.support import DATA

STORED = DATA / "stored" / "run-checkpoint-1"


@pipeline_def(batch_size=3, num_threads=1)
def shuffled(root, count=11, **reader):
    files = sorted(str(path) for path in root.glob("train/*/*.jpg"))[:count]
    _, labels = fn.readers.file(files=files, labels=list(range(count)), random_shuffle=True, name="R", **reader)
    return labels, fn.random.uniform()


@pipeline_def(batch_size=3, num_threads=1)
def sourced(**options):
    def source(info):
        if info.idx_in_epoch >= 7:
            raise StopIteration
        return np.array([info.epoch_idx, info.idx_in_epoch])

    return fn.external_source(source, batch=False, **options), fn.random.uniform()


def run(pipeline):
    try:
        return [output.as_array().tolist() for output in pipeline.run()]
    except StopIteration:
        return pipeline.reset()


def step(iterator):
    try:
        return [[output.tolist() for output in part.values()] for part in next(iterator)]
    except StopIteration:
        return iterator.reset()


@pytest.mark.parametrize("kind", ["spans", "pads", "shard", "source"])
def test_a_pipeline_resumes_at_any_batch_and_with_its_seed(data_root, kind):
    def define(**settings):
        reader = {"pads": {"pad_last_batch": True}, "shard": {"shard_id": 1, "num_shards": 2}}.get(kind, {})
        return sourced(**settings) if kind == "source" else shuffled(data_root, **reader, **settings)

    first = define(enable_checkpointing=True)
    saved, batches = zip(*((first.checkpoint(), run(first)) for _ in range(10)), strict=True)
    for start in range(6):
        again = define(checkpoint=saved[start])
        assert again.is_restored_from_checkpoint and again.checkpoint() == saved[start]
        assert tuple(run(again) for _ in range(5)) == batches[start : start + 5]


def test_short_fed_batches_and_a_parallel_source_resume(data_root, tmp_path):
    @pipeline_def(batch_size=4, num_threads=1)
    def fed():
        return fn.readers.file(file_root=data_root / "train", random_shuffle=True)[0].shape(), fn.external_source(
            name="x"
        )

    def two(pipeline):
        return pipeline.run(x=np.zeros(3))[0].as_array().tolist()

    for define, take in ((fed, two), (lambda **settings: sourced(parallel=True, **settings), run)):
        take(first := define(py_num_workers=1))
        first.checkpoint(tmp_path / "saved")
        again = define(py_num_workers=1, checkpoint=(tmp_path / "saved").read_bytes())
        assert [take(again) for _ in range(3)] == [take(first) for _ in range(3)]


ITERATORS = {
    "fill": {"reader_name": "R"},
    "drop": {"reader_name": "R", "last_batch_policy": LastBatchPolicy.DROP},
    "partial": {"reader_name": "R", "last_batch_policy": LastBatchPolicy.PARTIAL},
    "size": {"size": 14},
    "source": {},
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_resumes_at_any_step(data_root, kind):
    def iterator(checkpoints=(None, None)):
        shards = [shuffled(data_root, shard_id=i, num_shards=2, checkpoint=one) for i, one in enumerate(checkpoints)]
        pipelines = sourced(checkpoint=checkpoints[0]) if kind == "source" else shards
        return DALIGenericIterator(pipelines, ["a", "b"], **ITERATORS[kind])

    first = iterator()
    saved, steps = zip(*((first.checkpoints(), step(first)) for _ in range(11)), strict=True)
    assert None in steps
    for start in range(6):
        again = iterator(saved[start])
        assert tuple(step(again) for _ in range(6)) == steps[start : start + 6]


@pytest.mark.parametrize("kind", ["fill", "drop"])
def test_an_iterator_resumes_between_a_service_and_this_process(service, data_root, kind):
    def iterator(checkpoint=None, **options):
        pipeline = shuffled(data_root, checkpoint=checkpoint)
        return pipeline, DALIGenericIterator(pipeline, ["a", "b"], **ITERATORS[kind], **options)

    served = {"service": service.client}
    for before, after in (({}, served), (served, {}), (served, served)):
        pipeline, first = iterator(**before)
        for _ in range(6):
            step(first)
        assert [pipeline.checkpoint()] == first.checkpoints()
        _, again = iterator(pipeline.checkpoint(), **after)
        assert [step(again) for _ in range(6)] == [step(first) for _ in range(6)]


def test_a_name_resumes_on_its_version_and_rank(service, data_root):
    def iterator(rank=1, **options):
        return DALIGenericIterator("resumed", ["a", "b"], service=service.client, rank=rank, world_size=2, **options)

    service.client.register("resumed", shuffled(data_root))
    first = iterator()
    for _ in range(4):
        step(first)
    service.client.register("resumed", shuffled(data_root, count=12))
    again = iterator(checkpoints=(saved := first.checkpoints()))
    assert [step(again) for _ in range(5)] == [step(first) for _ in range(5)]
    with pytest.raises(feedline.StateError, match="made with rank=1, and this run has 0"):
        iterator(0, checkpoints=saved)
    with pytest.raises(feedline.ArgumentError, match="'checkpoint' would be lost"):
        service.client.register("resumed", shuffled(data_root, checkpoint=saved[0]))


def test_a_checkpoint_that_does_not_fit_is_refused(data_root):
    run(first := shuffled(data_root))
    saved = first.checkpoint()
    for changes, message in [
        ({"num_shards": 2}, "from another pipeline"),
        ({"count": 12}, "samples=11, and this run has 12"),
        ({"batch_size": 4}, "batch_size=3"),
        ({"checkpoint": saved[:-9]}, "damaged"),
        ({"checkpoint": saved.replace(b"[0, 3,", b"[0, 6,")}, "checksum"),
        ({"checkpoint": saved.replace(b'point": 1', b'point": 2')}, "format 2"),
        ({"checkpoint": b"\n\x1a\n\x06Reader\x12\xff"}, "DALI's own cannot be read"),
    ]:
        with pytest.raises(feedline.StateError, match=message):
            shuffled(data_root, **{"checkpoint": saved} | changes).run()
    with pytest.raises(feedline.StateError, match=r"an iterator's checkpoints\(\)"):
        DALIGenericIterator(shuffled(data_root, checkpoint=saved), ["a", "b"], reader_name="R")
    (saved,) = DALIGenericIterator(shuffled(data_root), ["a", "b"], **ITERATORS["drop"]).checkpoints()
    with pytest.raises(feedline.StateError, match="with the same arguments"):
        DALIGenericIterator(shuffled(data_root, checkpoint=saved), ["a", "b"], **ITERATORS["partial"])


def test_a_source_with_its_own_place_gets_a_warning():
    pipeline = feedline.Pipeline(1, enable_checkpointing=True)
    pipeline.set_outputs(fn.external_source(itertools.count(), batch=False))
    with pytest.warns(UserWarning, match="does not hold the place of this source"):
        pipeline.build()


def stored_iterator(root, checkpoint):
    (root / "train/all").mkdir(parents=True, exist_ok=True)
    for number in range(11):
        (root / f"train/all/{number}.jpg").write_text("only its name counts")
    return DALIGenericIterator(shuffled(root, checkpoint=checkpoint), ["a", "b"], reader_name="R")


def test_a_stored_checkpoint_resumes(tmp_path):
    iterator = stored_iterator(tmp_path, (STORED / "checkpoint.json").read_bytes())
    assert [step(iterator) for _ in range(6)] == json.loads((STORED / "steps.json").read_text())

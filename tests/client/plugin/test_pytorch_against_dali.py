"""Feedline's iterators beside DALI's own, on the CPU."""

import itertools

import numpy as np
import pytest

import feedline
from feedline.plugin import pytorch
from tests.client.plugin.iterator_pipelines import batches_of, from_source, labels, numbered

pytestmark = [pytest.mark.dali, pytest.mark.filterwarnings("ignore:Please set `reader_name`")]

EPOCHS = 5
# Samples, batch size and shards: even and uneven shards, and some that end on a batch's edge.
SHAPES = [(7, 2, 1), (8, 4, 1), (11, 3, 2), (12, 3, 2), (13, 4, 3), (14, 2, 3), (23, 4, 4)]


@pytest.fixture(scope="module")
def dali():
    import nvidia.dali.plugin.pytorch

    return nvidia.dali


def record(library, pipelines, policy, count=EPOCHS, **options):
    """Each epoch's length, size and rows."""
    plugin = pytorch if library is feedline else library.plugin.pytorch
    iterator = plugin.DALIGenericIterator(pipelines, ["n"], last_batch_policy=plugin.LastBatchPolicy[policy], **options)
    seen = []
    for _ in range(count):
        seen.append((len(iterator) if iterator.size > 0 else None, iterator.size, labels(step for step in iterator)))
        iterator.reset()
    return seen


def read_shards(library, data_root, shape, policy, reader, alone=False, **options):
    samples, batch_size, shards = shape
    ids = [shards - 1] if alone else range(shards)
    pipelines = [
        numbered(data_root, samples, batch_size, library, shard_id=i, num_shards=shards, **reader) for i in ids
    ]
    return record(library, pipelines, policy, reader_name="Reader", **options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("policy", ["FILL", "PARTIAL", "DROP"])
@pytest.mark.parametrize("pad", [True, False])
def test_readers(dali, data_root, service, shape, policy, pad):
    samples, batch_size, shards = shape
    for stick, alone in itertools.product([False, True], repeat=2) if shards > 1 else [(False, False)]:
        reader = {"pad_last_batch": pad, "stick_to_shard": stick}
        ours = read_shards(feedline, data_root, shape, policy, reader, alone)
        theirs = read_shards(dali, data_root, shape, policy, reader, alone)
        assert ours[0] == theirs[0]
        assert [epoch[:2] for epoch in ours] == [epoch[:2] for epoch in theirs]
        if not alone:
            assert read_shards(feedline, data_root, shape, policy, reader, service=service.url) == ours
        # Elsewhere DALI's later epochs do not start at their first sample. With padding and PARTIAL they always do.
        leaves_padding = policy == "DROP" and samples % shards and samples // shards % batch_size == 0
        if policy == "FILL" or (pad and not leaves_padding):
            assert ours == theirs
        else:
            whole = read_shards(dali, data_root, shape, "PARTIAL", reader | {"pad_last_batch": True}, alone)
            assert [rows for *_, rows in ours] == [rows[: ours[0][0]] for *_, rows in whole]


@pytest.mark.parametrize(
    ("shape", "policy", "pad", "second_epoch"),
    [
        ((7, 2, 1), "PARTIAL", False, [[1, 2], [3, 4], [5, 6], [0]]),
        ((7, 2, 1), "DROP", False, [[1, 2], [3, 4], [5, 6]]),
        ((9, 2, 2), "DROP", True, [[8, 8], [0, 1]]),
    ],
)
def test_where_dali_drifts(dali, data_root, shape, policy, pad, second_epoch):
    """The differences that docs/guides/pytorch.md lists."""
    for library in (dali, feedline):
        rows = read_shards(library, data_root, shape, policy, {"pad_last_batch": pad}, alone=True)[1][2]
        assert ([step[0] for step in rows] == second_epoch) == (library is dali)


@pytest.mark.parametrize("policy", ["FILL", "PARTIAL", "DROP"])
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize(("size", "pipelines"), [(7, 1), (9, 1), (13, 2), (17, 2), (20, 3)])
def test_a_size_with_endless_sources(dali, policy, padded, size, pipelines):
    def read(library):
        def counting(start):
            return lambda step: batches_of(start + 3 * step + np.arange(3))[0]

        sources = [from_source(counting(1000 * i), library, batch_size=3) for i in range(pipelines)]
        return record(library, sources, policy, size=size, last_batch_padded=padded)

    assert read(feedline) == read(dali)


@pytest.mark.parametrize(("size", "policy"), [(-1, "FILL"), (5, "FILL"), (5, "PARTIAL"), (5, "DROP")])
@pytest.mark.parametrize("auto_reset", [False, True])
def test_a_source_that_ends(dali, size, policy, auto_reset):
    def read(library):
        source = from_source(batches_of([0, 1], [2, 3], [4, 4]), library, cycle="raise")
        return record(library, source, policy, size=size, last_batch_padded=True, auto_reset=auto_reset)

    assert read(feedline) == read(dali)


def test_a_loop_that_breaks_off_is_carried_on(dali, data_root):
    def read(library, plugin):
        pipeline = numbered(data_root, 7, 2, library, pad_last_batch=True)
        iterator = plugin.DALIGenericIterator(pipeline, ["n"], reader_name="Reader")
        return [labels(itertools.islice(iterator, count)) for count in (1, 2, 9, 4, 1)]

    assert read(feedline, pytorch) == read(dali, dali.plugin.pytorch)

"""A few broken files among good ones: named, skipped, listed; and a lost mount, which is none of these."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.harness.service import FEEDLINE, Service, contents, indices
from tests.support import make_dataset, recipe

# They fail in the decoder's kernels, in its header parser, and in the reader.
TRUNCATED, NOT_IMAGES, REMOVED = [3, 4, 29], [17, 18], [39]
BAD = sorted(TRUNCATED + NOT_IMAGES + REMOVED)


def damaged_copy(service, name, **reader):
    """Registers 40 pictures, of which BAD are bad, and returns their paths."""
    make_dataset(folder := service.data_root / name, 40)
    paths = sorted(folder.glob("*/*"))
    for index in TRUNCATED:
        paths[index].write_bytes(paths[index].read_bytes()[:1200])
    for index, content in zip(NOT_IMAGES, (b"", b"<html>Not found</html>"), strict=True):
        paths[index].write_bytes(content)
    service.client.register(name, recipe(name, size=96, **reader))
    paths[REMOVED[0]].unlink()
    return [str(path.relative_to(folder)) for path in paths]


@pytest.fixture(scope="module")
def names(service):
    make_dataset(service.data_root / "intact", 40)
    service.client.register("intact", recipe("intact", size=96))
    return damaged_copy(service, "damaged")


def rows(loaders):
    """One epoch of all ranks, in the global order: each row's index, mask, pixels and label."""
    steps = zip(*loaders, strict=True)
    return [
        (int(index), bool(mask), image.tobytes(), int(label[0]))
        for step in steps
        for batch in step
        for index, mask, image, label in zip(batch.indices, batch.mask, *batch, strict=True)
    ]


def test_a_bad_sample_raises_with_its_name_the_operator_and_the_cause(client, names):
    with client.loader("damaged") as loader, pytest.raises(feedline.DataError) as error:
        list(loader)
    assert type(error.value) is feedline.DataError
    assert any(f"sample {index} ({names[index]}): " in str(error.value) for index in BAD)
    assert str(error.value).startswith(("fn.decoders.image_random_crop (support.py:", "fn.readers.file (support.py:"))


def test_a_stand_in_takes_only_the_bad_row_and_is_masked_counted_and_listed(client, names, caplog):
    with client.loader("intact") as intact, client.loader("damaged", on_error="skip") as loader:
        for _ in range(2):
            want, got = rows([intact]), rows([loader])
            assert [row[1] for row in got] == [row[0] not in BAD for row in want]
            assert all(ours == theirs for ours, theirs in zip(got, want, strict=True) if ours[1])
            assert all((index, True, *rest) in want and index not in BAD for index, mask, *rest in got if not mask)
        assert (loader.stats()["skipped"], loader.stats()["samples"]) == (12, 68)
        listed = sorted(loader.bad_samples, key=lambda sample: sample.index)
    assert [(sample.index, sample.name) for sample in listed] == [(index, names[index]) for index in BAD]
    assert all(f"({sample.name}): " in sample.reason and caplog.text.count(sample.reason) == 1 for sample in listed)
    assert "No such file" in listed[-1].reason


def test_stand_ins_are_the_same_for_any_batch_size_ranks_and_transport(client, names):
    with client.loader("damaged", on_error="skip") as loader:
        want = rows([loader])
    assert [index for index, mask, *_ in want if not mask] == [10, 25, 7, 13, 37, 5]  # frozen, as the order is
    for size, world_size, transport in (1, 1, "shm"), (40, 1, "grpc"), (5, 2, "shm"):
        options = {"on_error": "skip", "batch_size": size, "world_size": world_size, "transport": transport}
        assert rows([client.loader("damaged", rank=rank, **options) for rank in range(world_size)]) == want


def test_bad_padding_and_stand_ins_of_another_size(service, client, names):
    pipeline = feedline.Pipeline(16)
    pipeline.set_outputs(fn.decoders.image(fn.readers.file(file_root="damaged", files=names[:30])[0]))
    client.register("sizes", pipeline)
    with client.loader("sizes", on_error="skip", last_batch="pad", ragged=True) as loader:
        first, last = loader
        assert last.indices[14:].tolist() == [-1, -1] and not last.mask[13:].any() and loader.stats()["skipped"] == 5
    with client.loader("sizes", on_error="skip", batch_size=1, ragged=True) as loader:
        single = [batch[0][0].copy() for batch in loader]
    assert all(map(np.array_equal, [*first[0], *last[0]], [*single, single[-1], single[-1]]))


def test_skipping_gives_up_past_the_share_and_loses_nothing(client, names):
    with client.loader("damaged", on_error="skip", max_bad_share=0.15) as loader:
        assert len(indices(loader) + indices(loader)) == 68
    with client.loader("damaged", on_error="skip", max_bad_share=0.1, batch_size=1) as loader:
        batches = iter(loader)
        for _ in range(2):
            with pytest.raises(
                feedline.DataError, match=r"5 of the latest 40 samples are bad, and max_bad_share is 0.1"
            ):
                list(batches)
            assert loader.stats()["skipped"] == 4


@pytest.mark.parametrize(
    ("lost", "message"), [(["."], "all 40 samples that were"), (["coffee", "rocket"], "of the latest")]
)
def test_a_lost_mount_is_not_mistaken_for_bad_files(service, client, lost, message):
    make_dataset(folder := service.data_root / "mount", 40)
    client.register("mount", recipe("mount", size=96))
    with client.loader("mount", on_error="skip") as loader:
        want = contents(loader)
    for name in lost:
        shutil.rmtree(folder / name)
    with client.loader("mount", on_error="skip") as loader:
        with pytest.raises(feedline.DataError, match=f"(?i)skipping has given up.*{message}.*mount been lost"):
            list(loader)
        make_dataset(folder, 40)
        loader.set_epoch(0)
        assert contents(loader) == want


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "ignore"}, "one of 'raise', 'skip'"),
        ({"max_bad_share": 0.5}, "is for on_error='skip'"),
        ({"on_error": "skip", "max_bad_share": 5}, "from 0 to 1"),
    ],
)
def test_bad_options(client, options, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        client.loader("train", **options)


def test_a_check_visits_every_sample_whatever_the_order(service, client):
    names = damaged_copy(service, "weighted", class_weights=[0, 1, 0, 0], num_shards=2, shard_id=1)
    steps = []
    found = list(client.check("weighted", progress=lambda *step: steps.append(step)))
    assert [(sample.index, sample.name) for sample in found] == [(index, names[index]) for index in BAD]
    assert steps == [(done, 40) for done in range(0, 41, 8)]
    shutil.rmtree(service.data_root / "weighted")
    assert [sample.index for sample in client.check("weighted")] == list(range(40))


def test_indices_resolve_to_paths_and_labels_to_classes(client, names):
    with client.loader("intact", batch_size=16, last_batch="pad") as loader:
        *_, batch = loader
        got, classes = loader.sample_names(batch.indices), loader.class_names(batch["labels"])
        assert got == [names[index] for index in batch.indices[:8]] + [None] * 8
        assert classes[:8] == [name.partition("/")[0] for name in got[:8]]
        assert loader.sample_names([]) == [] and loader.class_names(3) == ["rocket"]
        for call, message in (
            (lambda: loader.sample_names([40]), "has 40 samples, and so no index 40"),
            (lambda: loader.sample_names([-2]), "numbers from 0"),
            (lambda: loader.sample_names([0.5]), "must be integers"),
            (lambda: loader.class_names([4]), "the label 4 has no name"),
            (lambda: loader.class_names([0], "kind"), "unknown column"),
        ):
            with pytest.raises(feedline.FeedlineError, match=message):
                call()
    assert client.samples("intact", [39, -1]) == [{"index": 39, "name": names[39], "file": None, "label": 3}, None]


def test_more_indices_than_one_request_takes(client, names):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(*fn.readers.file(file_root="intact", files=names * 30))
    client.register("many", pipeline)
    assert [sample["name"] for sample in client.samples("many", np.arange(1200)[::-1])] == (names * 30)[::-1]


@pytest.mark.slow
def test_the_check_command(service, names):
    def check(*arguments):
        return subprocess.run(
            [*FEEDLINE, "check", *arguments, "--control", service.url], capture_output=True, text=True
        )

    good, bad, as_json = check("intact"), check("damaged"), check("damaged", "--json")
    assert (good.returncode, good.stdout) == (0, "") and "40/40" in good.stderr and "All 40" in good.stderr
    assert bad.returncode == as_json.returncode == 3 and "6 of 40 samples are bad" in bad.stderr
    listed = [json.loads(line) for line in as_json.stdout.splitlines()]
    assert [sample["name"] for sample in listed] == [names[index] for index in BAD]
    assert bad.stdout.splitlines() == [sample["reason"] for sample in listed]
    assert check("absent").returncode == 1


@pytest.mark.slow
def test_loaders_that_skip_share_batches_but_not_with_one_that_raises(client, names):
    loaders = [client.loader("damaged", on_error="skip") for _ in range(3)]
    with client.loader("damaged") as strict:
        steps = rows(loaders)
        assert steps[0:8] == steps[8:16] == steps[16:24] and sum(not row[1] for row in steps) == 18
        with pytest.raises(feedline.DataError):
            list(strict)


@pytest.mark.parametrize(
    "device", [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_gpu_worker_skips_and_lists_the_same(client, names, tmp_path, device):
    with client.loader("damaged", on_error="skip") as loader:
        want = [(index, mask, label) for index, mask, _, label in rows([loader])]
    with Service(tmp_path) as service:
        service.add_worker(device)
        damaged_copy(service, "damaged")
        with service.client.loader("damaged", on_error="skip", timeout=300) as loader:
            assert [(index, mask, label) for index, mask, _, label in rows([loader])] == want
        assert [sample.index for sample in service.client.check("damaged")] == BAD


@pytest.mark.frameworks
def test_the_frameworks_skip_too(service, client, names):
    from feedline.plugin.pytorch import DALIGenericIterator
    from feedline.plugin.tf import FeedlineDataset

    with client.loader("damaged", on_error="skip") as loader:
        want = rows([loader])
    labels, mask = [row[3] for row in want], [row[1] for row in want]
    options = {"service": service.url, "on_error": "skip"}
    for more in ({"epochs": 1}, {}):
        batches = FeedlineDataset("damaged", **options, **more).take(5).as_numpy_iterator()
        assert [label for _, batch in batches for label in batch.ravel()] == labels
    batches = FeedlineDataset("damaged", **options, epochs=1, with_mask=True).as_numpy_iterator()
    assert [row for *_, batch in batches for row in batch] == mask
    iterator = DALIGenericIterator("damaged", ["images", "labels"], size=40, **options)
    assert [label for (batch,) in iterator for label in batch["labels"].ravel().tolist()] == labels
    with pytest.raises(feedline.ArgumentError, match="only a service skips"):
        FeedlineDataset(recipe(), on_error="skip")

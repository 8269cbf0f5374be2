"""An independent reader, through a service."""

import itertools

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn
from tests.harness.service import Service, contents
from tests.server.control.preview.tiles import tiles_of
from tests.server.data.formats.shard_files import pipeline_of
from tests.server.ops.readers.independent.clips import clips, columns, numbers, speech_and_noise

pytestmark = pytest.mark.filterwarnings("ignore:.*goes round on its own")


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    with Service(root := tmp_path_factory.mktemp("independent")) as service:
        service.add_worker()
        service.client.register("noisy", speech_and_noise(root, {"random_shuffle": True}))
        # The fourth object and the second background are damaged, and the last background is of another size.
        for kind, count, bad in (("objects", 6, 3), ("backs", 9, 1)):
            (root / kind).mkdir()
            for number in range(count):
                Image.new("L", (2, 2 + (number == 8)), number).save(root / kind / f"{number}.png")
            (root / kind / f"{bad}.png").write_text("damaged")
        objects, backs = (
            fn.decoders.image(fn.readers.file(file_root=kind, independent=kind == "backs")[0], output_type="gray")
            for kind in ("objects", "backs")
        )
        service.client.register("damaged", pipeline_of([objects, backs, fn.cat(objects, backs, axis=1)], 4))
        yield service


def rows(*loaders, steps=None):
    batches = itertools.chain(*itertools.islice(zip(*loaders, strict=True), steps))
    return [row for batch in batches for row in zip(*(numbers(part[batch.mask]) for part in batch), strict=True)]


def test_any_ranks_and_a_resume_on_others_give_what_a_pipeline_computes(serving):
    def ranks(count, batch_size):
        return [serving.client.loader("noisy", rank=n, world_size=count, batch_size=batch_size) for n in range(count)]

    want = list(zip(*columns(speech_and_noise(serving.data_root, {"random_shuffle": True}), 8), strict=True))
    before = ranks(2, 3)
    found, state = rows(*before) + rows(*before, steps=1), before[0].state_dict()
    for loader in before:
        loader.close()
    for loader in (after := ranks(3, 1)):
        loader.load_state_dict(state)
    assert found + rows(*after) + rows(*after) == want[:30]
    for loader in after:
        loader.close()


def test_its_samples_are_described_and_numbered_after_the_leaders(serving):
    described = serving.client.describe("noisy")
    assert (described["samples"], described["independent"]) == (10, [{"readers": ["noise"], "samples": 3}])
    found = serving.client.samples("noisy", [9, 12])
    assert [(one["index"], one["name"]) for one in found] == [(9, "009.wav"), (12, "002.wav")]


@pytest.mark.slow
def test_a_preview_has_the_leaders_samples(serving):
    assert [tile["name"] for tile in tiles_of(serving, "damaged", count=2)] == ["0.png", "1.png"]


def test_a_choice_that_makes_them_equally_long_leaves_them_independent(serving):
    noise = {"random_shuffle": True}
    serving.client.register("cut", speech_and_noise(serving.data_root, {"limit": 3}, noise, 3))
    with serving.client.loader("cut") as loader:
        found = [row for _ in range(4) for row in rows(loader)]
    assert found == list(zip(*columns(speech_and_noise(serving.data_root, {"limit": 3}, noise), 3), strict=True))


def test_an_oversight_is_refused_at_registration(serving):
    root = serving.data_root
    pipeline = pipeline_of([clips(root, "images", 9, random_shuffle=True), clips(root, "masks", 8)])
    with pytest.raises(feedline.ArgumentError, match="'random_shuffle' differs"):
        serving.client.register("pairs", pipeline)


def test_its_bad_sample_is_replaced_and_the_row_is_kept(serving):
    def read(batch_size):
        with serving.client.loader("damaged", on_error="skip", batch_size=batch_size) as loader:
            batches = [batch for _ in range(2) for batch in loader]
            assert sorted((bad.index, bad.name) for bad in loader.bad_samples) == [
                (3, "3.png"),
                (7, "1.png"),
                (14, "8.png"),
            ]
        return [(b[0][n, 0, 0, 0], b[1][n, 0, 0, 0]) for b in batches for n in np.flatnonzero(b.mask)]

    objects, backs = np.array(read(4)).T.tolist()
    assert objects == [0, 1, 2, 4, 5] * 2
    assert backs == [0, 6, 2, 4, 5, 6, 7, 5, 4, 2]  # checkpoints depend on the stand-ins
    assert read(1) == read(4)


def test_a_check_covers_both_and_blames_the_right_one(serving):
    totals = []
    found = list(serving.client.check("damaged", progress=lambda done, total: totals.append(total)))
    assert [(bad.index, bad.name) for bad in found] == [(3, "3.png"), (7, "1.png"), (14, "8.png")]
    assert set(totals) == {15} and ", sample 7 (1.png): " in found[1].reason
    with serving.client.loader("damaged", batch_size=2) as loader, pytest.raises(feedline.DataError) as error:
        list(loader)
    assert str(error.value) == found[1].reason


@pytest.mark.frameworks
@pytest.mark.parametrize("is_served", [False, True])
def test_an_iterator_goes_by_the_leader(serving, is_served):
    from feedline.plugin.pytorch import DALIGenericIterator

    def iterator(reader_name):
        pipeline = speech_and_noise(serving.data_root, {}, {"pad_last_batch": True, "independent": True})
        service = serving.client if is_served else None
        return DALIGenericIterator(pipeline, ["a", "b"], reader_name=reader_name, service=service)

    found = [[numbers(step[key].numpy()) for key in "ab"] for (step,) in iterator("speech")]
    assert found == [[speech, [0, 1, 2, 2]] for speech in ([0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1])]
    with pytest.raises(feedline.ArgumentError, match="'noise', which goes round on its own"):
        iterator("noise")


@pytest.mark.frameworks
@pytest.mark.parametrize("is_served", [False, True])
def test_an_iterators_reader_leads_though_it_is_not_the_first(serving, is_served):
    from feedline.plugin.pytorch import DALIGenericIterator

    def iterator(checkpoint=None):
        noise = clips(serving.data_root, "noise", 3, random_shuffle=True)
        speech = clips(serving.data_root, "speech", 10, pad_last_batch=True)
        pipeline = pipeline_of([speech, noise], 4, checkpoint=checkpoint)
        service = serving.client if is_served else None
        return DALIGenericIterator(pipeline, ["a", "b"], reader_name="speech", service=service)

    def read(steps):
        return [[numbers(step[key].numpy()) for key in "ab"] for (step,) in steps]

    found = read([next(steps := iterator())])
    resumed = iterator(steps.checkpoints()[0])
    found += read(resumed)
    assert [speech for speech, _ in found] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 9, 9]]
    assert found == read(iterator())


@pytest.mark.slow
def test_its_sample_that_is_too_large_is_skipped_and_no_worker_is_blamed(tmp_path):
    (tmp_path / "backs").mkdir()
    for number in range(4):
        Image.new("1", (6000, 6000) if number == 2 else (4, 4)).save(tmp_path / "backs" / f"{number}.png")
    objects, (backs, _) = clips(tmp_path, "objects", 8), fn.readers.file(file_root="backs", independent=True)
    with Service(tmp_path) as service:
        for _ in range(2):
            service.add_worker("cpu", "--memory", "64MiB")
        service.client.register("large", pipeline_of([objects, fn.decoders.image(backs)], 4))
        with service.client.loader("large", on_error="skip") as loader:
            assert [number for batch in loader for number in numbers(batch[0][batch.mask])] == list(range(8))
            assert [(bad.index, bad.name) for bad in loader.bad_samples] == [(10, "2.png")]


@pytest.mark.slow
def test_a_lost_worker_changes_nothing(serving):
    root = serving.data_root
    with Service(root) as service:
        workers = {worker.address: worker for worker in (service.add_worker(), service.add_worker())}
        speech, noise = clips(root, "speech", 120), clips(root, "noise", 7, random_shuffle=True)
        service.client.register("long", pipeline_of([speech, noise], 4))
        with service.client.loader("long", workers=1) as loader:
            want = contents(loader)
            loader.set_epoch(0)
            begun = contents(itertools.islice(batches := iter(loader), 3))
            workers[max(counts := loader.stats()["workers"], key=counts.get)].kill()
            assert begun + contents(batches) == want

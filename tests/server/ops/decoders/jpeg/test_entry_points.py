"""A file's later visits, which start from entry points, against a decoder that remembers nothing."""

import contextlib
import gc
import os
import weakref
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn
from feedline_server.graph.context import SampleError
from feedline_server.graph.memo import PAGE_BYTES, MemoSpace
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.decoders.jpeg.cpu.entry_points import EntryPoints
from feedline_server.ops.decoders.jpeg.cpu.window import decode_jpegs
from feedline_server.ops.decoders.jpeg.layout import lay_out
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, DAMAGED, IRREGULAR
from feedline_server.ops.decoders.on_cpu import decode_on_cpu
from feedline_server.recipe import PHOTOS
from tests.harness.service import eventually
from tests.server.ops.decoders.image_files import SAMPLINGS, encode, planned
from tests.server.ops.decoders.jpeg.fuzz import mutate
from tests.server.ops.decoders.jpeg.writer import FULL, GRAY, QUARTER, write_jpeg
from tests.support import assert_same

PHOTO = np.asarray(Image.open(PHOTOS / "astronaut.jpg"))
FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1500")) // 5  # each decodes eight windows


@pytest.fixture
def memo():
    return MemoSpace(64 * PAGE_BYTES).memo()


def outcome(plan, memo):
    """The verdicts, and the pixels or the error."""
    pictures, files, out = plan
    verdicts = decode_jpegs(replace(pictures, memo=memo), files, out).tolist()
    out.data[:] = 0
    try:
        decode_on_cpu(replace(pictures, memo=memo), files, out)
    except SampleError as error:
        return verdicts, (error.row, str(error))
    return verdicts, out.data.tobytes()


def visits_of(plan, memo):
    pictures, files, out = plan
    rows = np.arange(len(files))
    return EntryPoints(memo, lay_out(pictures, files, out, rows).images, files, rows).visits


def assert_windows_are_the_same(random, file, memo):
    """Returns the visits of those that started from entry points."""
    plan = planned(random, [file] * 25)
    assert outcome(plan, memo) == outcome(plan, None)
    visits = visits_of(plan, memo)
    assert visits["is_known"].sum() > 15
    return visits[visits["is_known"] == 1]


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_windows_of_every_sampling(sampling, memo):
    random = np.random.default_rng(0)
    for restart in (0, 1, 7):
        file = write_jpeg(35, 331, sampling, restart=restart, density=0.5)
        visits = assert_windows_are_the_same(random, file, memo)
        assert visits["spacing"][0] < 331 / (8 * (sampling[0][0] if len(sampling) > 1 else 1)), "one entry a row"
    assert len(memo) == 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_windows_of_photographs_in_every_orientation(orientation, memo):
    options = {"subsampling": orientation % 3, "optimize": orientation > 4, "restart_marker_rows": orientation % 2}
    file = encode(PHOTO[:-3, :-50], "JPEG", orientation, quality=60 + 5 * orientation, **options)
    assert_windows_are_the_same(np.random.default_rng(orientation), file, memo)


def test_a_file_without_its_end_marker(memo):
    assert_windows_are_the_same(np.random.default_rng(0), encode(PHOTO, "JPEG")[:-2], memo)


def test_numbers_that_no_encoder_makes_count_only_within_the_window(memo):
    random = np.random.default_rng(0)

    def blocks(count):
        values = random.integers(-3, 4, (count, 64))
        values[count // 2 + 5] = 1000
        return values

    file = write_jpeg(64, 200, GRAY, blocks=blocks)
    assert_windows_are_the_same(random, file, memo)
    assert set(outcome(planned(random, [file] * 25), memo)[0]) == {COMPLETE, IRREGULAR}


@pytest.mark.filterwarnings("ignore::Warning:PIL")
def test_a_file_that_is_damaged_after_a_visit(memo):
    random, verdicts = np.random.default_rng(FUZZ_ROUNDS), set()
    originals = [write_jpeg(40, 170, form, 0, restart, 0.4) for form in (GRAY, FULL, QUARTER) for restart in (0, 5)]
    originals += [encode(PHOTO[:100, :200], "JPEG", quality=99, subsampling=0, optimize=True)]
    outcome(planned(random, originals * 5), memo)
    assert len(memo) == len(originals)
    for number in range(FUZZ_ROUNDS):
        with contextlib.suppress(SampleError):  # from the header
            plan = planned(random, [mutate(random, originals[number % len(originals)], originals)] * 2)
            if plan[0].headers[0, :2].prod() < 1 << 20:
                want = outcome(plan, None)
                assert outcome(plan, memo) == want
                verdicts.update(want[0])
    assert verdicts >= {COMPLETE, DAMAGED, IRREGULAR} and len(memo) > len(originals)


def test_every_byte_decides_whether_a_file_is_known(memo):
    file = np.frombuffer(write_jpeg(40, 170, GRAY, density=0.4), np.uint8)
    pictures, files, out = planned(np.random.default_rng(1), [file])
    outcome((pictures, files, out), memo)
    changed = np.tile(file, (len(file) + 1, 1))
    changed[np.arange(len(file)), np.arange(len(file))] ^= (1 << np.arange(len(file)) % 8).astype(np.uint8)
    images = lay_out(pictures, files, out, np.zeros(len(changed), np.int64)).images
    visits = EntryPoints(memo, images, Ragged.from_dense(changed), np.arange(len(changed))).visits
    assert np.flatnonzero(visits["is_known"]).tolist() == [len(file)]


def test_entry_points_are_used_and_wrong_ones_stay_within_the_file(memo, monkeypatch):
    random = np.random.default_rng(0)
    plan = planned(random, [write_jpeg(40, 170, FULL, restart=restart) for restart in (0, 3)] * 20)
    want, recall = outcome(plan, memo), memo.recall
    monkeypatch.setattr(memo, "recall", lambda keys: [random.bytes(len(note)) for note in recall(keys)])
    assert outcome(plan, memo) != want


def test_whole_pictures_and_small_files_take_no_room(memo):
    pictures, files, _ = planned(np.random.default_rng(0), [encode(PHOTO, "JPEG")])
    whole = replace(pictures, corners=0 * pictures.corners), files, Ragged.from_dense(np.empty_like(PHOTO[None]))
    outcome(whole, memo)
    outcome(planned(np.random.default_rng(0), [encode(PHOTO[:40, :40], "JPEG")] * 10), memo)
    assert not memo.pages


def test_a_pipeline_has_entry_points_for_as_long_as_it_lives():
    files = [np.fromfile(path, np.uint8) for path in sorted(PHOTOS.glob("*.jpg"))]
    pipeline = feedline.Pipeline(len(files))
    pipeline.set_outputs(fn.decoders.image_crop(fn.external_source(lambda: files), crop=[50, 60]))
    batches = [[image.copy() for image in pipeline.run()[0]] for _ in range(8)]
    assert_same(batches[-1], batches[0])
    memo = weakref.ref(pipeline._run._engine._memo)
    assert len(memo()) == len(files)
    del pipeline
    eventually(lambda: (gc.collect(), memo() is None)[1])

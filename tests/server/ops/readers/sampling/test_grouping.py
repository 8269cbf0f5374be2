"""`group_by` on the readers: what it goes by, what it works with, and what it refuses."""

import json

import numpy as np
import pytest
import soundfile

import feedline
from feedline import fn
from feedline.errors import ArgumentError, DataError, StateError
from tests.harness.service import Service
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.readers import versions

COUNT, GROUP = 203, 8
SIZES = np.random.default_rng(0).permutation(COUNT) * 5 + 20
BY_SIZE = {"group_by": "size", "group_size": GROUP}
# About three groups' worth. A shuffled group spans most of the 1,000.
ALIKE = 3 * GROUP * 5


def body(number):
    return bytes([number]) * SIZES[number]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = versions.write("folder", tmp_path_factory.mktemp("grouping"), [])
    for name in ("clips", "masks"):
        (folder / name).mkdir()
    for number in range(COUNT):
        (folder / f"clips/{number:03}.wav").write_bytes(body(number))
        (folder / f"masks/{number:03}.png").write_bytes(bytes([number]))
    return folder


def pipeline_of(*outputs, batch_size=COUNT, **options):
    pipeline = feedline.Pipeline(batch_size, seed=3, **options)
    pipeline.set_outputs(*outputs)
    return pipeline


def clips(root, **options):
    return fn.readers.file(file_root=str(root / "clips"), **options)[0]


def numbers(batch):
    return [int(sample[-1]) for sample in batch]


def widest(values, size=GROUP):
    return max(np.ptp(values[start : start + size]) for start in range(0, len(values), size))


@pytest.mark.parametrize("kind", ["folder", "coco", "csv", "numpy", "tar", "scattered", "tfrecord", "none", "zstd"])
def test_every_reader_groups_by_size(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(versions.write(kind, tmp_path, list(map(body, range(COUNT)))))
    pipeline = pipeline_of(versions.KINDS[kind][1](**BY_SIZE))
    first, second = (numbers(pipeline.run()[0]) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(COUNT)) and first != second
    assert widest(SIZES[first]) < ALIKE


@pytest.mark.parametrize("shuffling", [{}, {"random_shuffle": True}, {"shuffle_after_epoch": True}])
def test_each_shard_has_groups_of_its_own(root, shuffling):
    shards = [
        numbers(pipeline_of(clips(root, **BY_SIZE, **shuffling, num_shards=2, shard_id=i), batch_size=101 + i).run()[0])
        for i in range(2)
    ]
    assert sorted(shards[0] + shards[1]) == list(range(COUNT))
    assert (max(shards[0]) == 100) == ("shuffle_after_epoch" not in shuffling)
    assert all(widest(SIZES[shard]) < 2 * ALIKE for shard in shards)


def test_a_weighted_epoch_keeps_its_draws(root):
    weights = [number % 3 for number in range(COUNT)]
    plain, grouped = (numbers(pipeline_of(clips(root, weights=weights, **more)).run()[0]) for more in ({}, BY_SIZE))
    assert sorted(plain) == sorted(grouped) and widest(SIZES[grouped]) < ALIKE


@pytest.mark.parametrize("theirs", [{}, {"random_shuffle": True}, BY_SIZE])
def test_a_paired_reader_follows(root, theirs):
    own = clips(root, **BY_SIZE)
    masks = fn.readers.file(file_root=str(root / "masks"), **theirs)[0]
    first, second = map(numbers, pipeline_of(own, masks).run())
    assert first == second and widest(SIZES[first]) < ALIKE


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_column_is_that_of_the_reader_that_has_columns(root, tmp_path, is_mixed):
    (table := tmp_path / "lengths.csv").write_text("length\n" + "\n".join(map(str, SIZES)))
    options = {"group_by": "length", "group_size": GROUP}
    own = {} if is_mixed else options
    pair = clips(root, **own), fn.readers.table(path=str(table), label_columns=["length"], **own)
    found, lengths = map(numbers, pipeline_of(*(fn.readers.mix([pair], **options) if is_mixed else pair)).run())
    assert SIZES[found].tolist() == lengths and widest(lengths) < ALIKE


@pytest.mark.parametrize("options, warnings", [({}, 1), ({"pad_last_batch": True}, 0), ({"limit": 200}, 0)])
def test_batches_that_cut_groups_get_one_warning(root, caplog, options, warnings):
    pipeline = pipeline_of(clips(root, **BY_SIZE, **options), batch_size=GROUP)
    batches = [numbers(pipeline.run()[0]) for _ in range(60)]
    assert any(np.ptp(SIZES[batch]) > ALIKE for batch in batches) == bool(warnings)
    assert caplog.text.count("parts of two groups") == warnings


def test_a_mix_keeps_each_epochs_samples(root, tmp_path):
    write_tar(tmp_path / "s.tar", {f"{number}.wav": body(number) for number in range(150, COUNT)})

    def epochs(**options):
        sources = [clips(root, limit=150), fn.readers.webdataset(paths=str(tmp_path / "s.tar"), ext="wav")]
        pipeline = pipeline_of(fn.readers.mix(sources, weights=[1, 1], epoch_size=240, **options), batch_size=240)
        return [numbers(pipeline.run()[0]) for _ in range(3)]

    for plain, grouped in zip(epochs(), epochs(**BY_SIZE), strict=True):
        assert sorted(plain) == sorted(grouped) and widest(SIZES[grouped]) < ALIKE


def test_a_tar_sample_has_the_size_of_the_members_that_are_read(tmp_path):
    members = {}
    for number in range(COUNT):
        members |= {f"{number}.wav": body(number), f"{number}.big": bytes(number * 9), f"{number}.txt": b"some words"}
    write_tar(tmp_path / "s.tar", members)
    audio, _ = fn.readers.webdataset(paths=str(tmp_path / "s.tar"), ext=["wav", "txt"], **BY_SIZE)
    assert widest(SIZES[numbers(pipeline_of(audio).run()[0])]) < ALIKE


def test_a_speech_manifest_groups_by_duration(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(1100), 1000)
    lines = [{"audio_filepath": str(tmp_path / "long.wav"), "duration": size / 1000} for size in SIZES]

    def lengths():
        (tmp_path / "m.json").write_text("\n".join(map(json.dumps, lines)))
        options = {"read_text": False, "read_sample_rate": False, "group_by": "duration", "group_size": GROUP}
        audio = fn.readers.nemo_asr(manifest_filepaths=str(tmp_path / "m.json"), **options)
        return np.array([len(sample) for sample in pipeline_of(audio).run()[0]])

    assert widest(lengths()) < ALIKE
    del lines[5]["duration"], lines[9]["duration"]
    with pytest.raises(DataError, match=r"'duration', which is missing .* for .*long.wav and 1 more. Fill it in"):
        lengths()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"group_by": "size"}, ArgumentError, "'group_by' needs 'group_size'"),
        ({"group_size": 8}, ArgumentError, "'group_size' needs 'group_by'"),
        ({"group_by": "size", "group_size": 0}, ArgumentError, "1 or more"),
        ({"group_by": "length", "group_size": 8}, DataError, 'no such column. Give "size" or "aspect_ratio"'),
        ({"group_by": "", "group_size": 8}, DataError, "no such column"),
        ({"group_by": "aspect_ratio", "group_size": 8}, DataError, "no image file was found in 000.wav"),
    ],
)
def test_what_cannot_be_grouped_is_refused(root, options, kind, message):
    with pytest.raises(kind, match=message):
        pipeline_of(clips(root, **options)).build()


@pytest.mark.parametrize("other", [{"weights": [1] * COUNT}, {"group_by": "size", "group_size": 4}])
def test_two_readers_cannot_both_decide_the_order(root, other):
    with pytest.raises(ArgumentError, match="Give them to one reader"):
        pipeline_of(clips(root, **BY_SIZE), clips(root, **other)).build()


def test_a_checkpoint_is_for_one_grouping(root):
    def run(size, **options):
        return pipeline_of(clips(root, group_by="size", group_size=size), batch_size=8, **options)

    first = run(8, enable_checkpointing=True)
    first.run()
    checkpoint = first.checkpoint()
    assert numbers(run(8, checkpoint=checkpoint).run()[0]) == numbers(first.run()[0])
    with pytest.raises(StateError, match="another pipeline"):
        run(4, checkpoint=checkpoint).run()


@pytest.fixture(scope="module")
def service(root):
    with Service(root) as running:
        running.add_worker()
        yield running


def read(service, name, world_size=1, state=None, steps=None, **options):
    """What all ranks read in turn, and the state after it."""
    ranks = [
        service.client.loader(name, rank=r, world_size=world_size, ragged=True, **options) for r in range(world_size)
    ]
    for loader in ranks if state else ():
        loader.load_state_dict(state)
    found = []
    for _, step in zip(range(steps or COUNT), zip(*ranks, strict=True), strict=False):
        found += [int(batch[0][row][0]) for batch in step for row in np.flatnonzero(batch.mask)]
    state = ranks[0].state_dict()
    for loader in ranks:
        loader.close()
    return found, state


def test_the_service_gives_one_order_for_any_ranks_and_batch_size(service, root):
    service.client.register("clips", pipeline_of(fn.readers.file(file_root="clips", **BY_SIZE)[0]))
    whole, _ = read(service, "clips")
    assert whole == numbers(pipeline_of(clips(root, **BY_SIZE)).run()[0])
    for ranks, batch_size, later_ranks, later_size in ((2, 4, 3, 7), (3, 5, 1, 64)):
        before, state = read(service, "clips", ranks, steps=4, batch_size=batch_size)
        assert before + read(service, "clips", later_ranks, state, batch_size=later_size)[0] == whole


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_stand_in_is_like_its_group_and_not_of_it(service, root, is_mixed):
    (root / "arrays").mkdir(exist_ok=True)
    for number in range(COUNT):
        np.save(root / f"arrays/{number:03}.npy", np.frombuffer(body(number), np.uint8))
    for number in (bad := [30, 60, 90, 120]):
        (path := root / f"arrays/{number:03}.npy").write_bytes(bytes(path.stat().st_size))
    arrays = fn.readers.numpy(file_root="arrays", **BY_SIZE)
    if is_mixed:
        halves = [fn.readers.numpy(file_root="arrays", indices=list(rows)) for rows in (range(125), range(125, COUNT))]
        arrays = fn.readers.mix(halves, **BY_SIZE)
    service.client.register("arrays", pipeline_of(arrays, batch_size=GROUP))
    with service.client.loader("arrays", on_error="skip", ragged=True) as loader:
        batches = [[int(sample[0]) for sample in batch[0]] for batch in loader]
        assert sorted(sample.index for sample in loader.bad_samples) == bad
    assert not is_mixed or sum(number < 125 for batch in batches for number in batch) == 125
    assert all(np.ptp(SIZES[batch]) < 1.5 * ALIKE and len(set(batch)) == len(batch) for batch in batches)

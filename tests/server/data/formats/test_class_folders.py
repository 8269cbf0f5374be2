"""Which files of a folder are samples, which labels they get, and which doubts a listing names."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import logging

import pytest

import feedline
from feedline import fn, pipeline_def
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.ops.readers.files import entries, listing_of, reader, write

ANIMALS = ["ant", "bee", "cat"]
IMAGES, SOUNDS = ["a/1.GIF", "a/2.avif", "a/3.jfif"], ["a/4.aiff", "a/5.mp3", "a/6.opus"]


def folders(root, parent, names):
    return write(root, *(f"{parent}/{name}/1.jpg" for name in names))


def in_a_branch(files):
    return fn.decoders.image(files) if fn.random.coin_flip() else fn.decoders.image_random_crop(files)


@pytest.mark.parametrize(
    ("decode", "names", "warnings"),
    [
        (fn.decoders.image, IMAGES, ["not images are left out: 2 x .txt, 1 x .aiff, 1 x .mp3, 1 x .opus"]),
        (in_a_branch, IMAGES, ["not images are left out"]),
        (lambda files: fn.decoders.audio(fn.copy(files))[0], SOUNDS, ["not sounds are left out: 2 x .txt, 1 x .GIF"]),
        (fn.copy, IMAGES + SOUNDS, ["not images or sounds are left out: 2 x .txt", "images and sounds are listed (3"]),
    ],
)
def test_a_mixed_folder_gives_what_the_decoder_reads(tmp_path, decode, names, warnings):
    write(tmp_path, *IMAGES, *SOUNDS, "a/1.txt", "a/2.txt", "a/Thumbs.db", "README.md")
    pipeline = pipeline_def(batch_size=1, enable_conditionals=True)(lambda: decode(fn.readers.file(file_root=".")[0]))
    (listing,) = list_dataset(CheckedGraph(pipeline().to_dict()), Roots([tmp_path]))
    assert entries(listing) == [[name, 0] for name in names]
    assert all(part in warning for part, warning in zip(warnings, listing.warnings, strict=True))


def test_files_that_given_filters_leave_out_are_no_doubt(tmp_path):
    listing = listing_of(write(tmp_path, *IMAGES, *SOUNDS), file_root=".", file_filters=["*.gif", "*.mp3"])
    assert (entries(listing), listing.warnings) == ([["a/1.GIF", 0], ["a/5.mp3", 0]], [])


def test_classes_fix_the_labels_of_folders(tmp_path):
    folders(folders(tmp_path, "train", ANIMALS), "val", ["ant", "cafe\u0301"])
    (tmp_path / "val/logs").mkdir()
    classes = ["caf\xe9", "bee", "ant", "cat"]
    listing = listing_of(tmp_path, file_root="val", classes=classes, class_weights=[1, 2, 3, 4])
    assert (listing.labels.tolist(), listing.classes, listing.warnings) == ([2, 0], classes, [])


@pytest.mark.parametrize(
    ("written", "classes", "labels"),
    [("cat ant", ANIMALS, [2, 0]), ("2 0", ANIMALS, [2, 0]), ("10 007", ["007", "2", "10"], [2, 0])],
)
def test_classes_in_a_list(tmp_path, written, classes, labels):
    (write(tmp_path, "a.jpg") / "list.txt").write_text("".join(f"a.jpg {one}\n" for one in written.split()))
    listing = listing_of(tmp_path, file_list="list.txt", classes=classes)
    assert (listing.labels.tolist(), listing.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"file_root": "set", "classes": ["ant", "bees"]}, feedline.DataError, "'bee' is not one .*'bees'.*dir_filt"),
        ({"file_root": "set/ant", "classes": ANIMALS}, feedline.DataError, "no class folders with samples"),
        ({"file_list": "list.txt", "classes": ["ant", "bee"]}, feedline.DataError, "line 1: the label is 2"),
        ({"file_list": "list.txt", "classes": ANIMALS}, feedline.DataError, "line 2: 'cta' is not one of 'classes'"),
        ({"files": "a.jpg", "labels": -1, "classes": ANIMALS}, feedline.DataError, r"labels\[0\]: the label is -1"),
        ({"files": "a.jpg", "classes": ANIMALS}, feedline.ArgumentError, "Give 'labels' too"),
        ({"file_root": "set", "classes": ["ant", "ant"]}, feedline.ArgumentError, "'ant' 2 times"),
        ({"file_list": "list.txt", "recursive": True}, feedline.ArgumentError, "exclude each other"),
    ],
)
def test_what_does_not_fit_classes_is_refused(tmp_path, options, error, message):
    (write(folders(tmp_path, "set", ANIMALS), "a.jpg") / "list.txt").write_text("a.jpg 2\na.jpg cta\n")
    with pytest.raises(error, match=message):
        listing_of(tmp_path, **options)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("set/Training", "set/Test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train2017/images", "val2017/images"),
        ("imagesTrain", "imagesValid"),
        ("trainset", "val_small"),
        ("fold0", "fold1"),
    ],
)
def test_a_sibling_split_that_moves_a_label_is_named(tmp_path, train, val):
    write(folders(folders(tmp_path, train, ANIMALS), val, ["ant", "cat"]), *(f"test.{n}z" for n in "abcdefgh"))
    (warning,) = listing_of(tmp_path, file_root=f"{val}/").warnings
    assert f"those of {train}: 'cat' is 1 here and 2 there (this lacks bee). Give both" in warning
    assert "(that lacks bee)" in listing_of(tmp_path, file_root=tmp_path / train).warnings[0]
    assert listing_of(tmp_path, file_root=val, classes=ANIMALS).warnings == []


def test_one_label_for_two_classes_is_named_in_process_too(tmp_path, caplog):
    folders(folders(tmp_path, "train", ANIMALS), "val", ["ant", "bee", "dog"])
    with caplog.at_level(logging.WARNING):
        reader(file_root=tmp_path / "val").build()
    assert "2 is 'dog' here and 'cat' there (this lacks cat; that lacks dog)" in caplog.text


@pytest.mark.parametrize(
    ("sibling", "names"),
    [
        ("pets_val", ANIMALS),
        ("pets_val", ["ant", "bee"]),
        ("pets_val", ["Ant", "Bee", "Cat", "Dog"]),
        ("pets_test", ["images"]),
        ("pets_test", ["."]),
        ("wild_val", ["bee", "cat"]),
        ("pets_contest", ["bee", "cat"]),
    ],
)
def test_sound_layouts_raise_no_doubt(tmp_path, sibling, names):
    folders(folders(tmp_path, "pets_train", ANIMALS), sibling, names)
    assert listing_of(tmp_path, file_root="pets_train").warnings == []


def test_a_sibling_outside_the_roots_or_beyond_reading_is_passed_over(tmp_path):
    folders(folders(tmp_path, "train", ANIMALS), "set/val", ["ant", "cat"])
    (tmp_path / "set/train").symlink_to(tmp_path / "train")
    (tmp_path / "set/test").symlink_to(tmp_path / "set/test")
    assert len(listing_of(tmp_path, file_root="set/val").warnings) == 1
    assert listing_of(tmp_path / "set", file_root="val").warnings == []
    assert listing_of(tmp_path / "set/val", file_root=tmp_path / "set/val").warnings == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_cloud")
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_siblings_and_inner_folders_in_a_bucket(store, scheme):
    names = [*(f"train/{name}/1.jpg" for name in ANIMALS), "val/ant/x/1.jpg", "val/cat/x/y/1.jpg"]
    url = store.put(dict.fromkeys(names, b"1"), scheme)
    for path in ("val", f"{url}/val"):
        listing = listing_of(url, file_root=path, recursive=True)
        assert entries(listing) == [["ant/x/1.jpg", 0], ["cat/x/y/1.jpg", 1]]
        assert "'cat' is 1 here and 2 there" in listing.warnings[0]


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        ("0 1 2 10", "sorted as text, so the folder '2' has the label 3"),
        ("class_9 class_10", "sorted as text, so the folder 'class_9' has the label 1"),
        ("9_ant 10_bee", "sorted as text"),
        ("1 2 10 other", "sorted as text, so the folder '2' has the label 2"),
        ("background class_10 class_9", "sorted as text, so the folder 'class_9' has the label 2"),
        ("0 1 2 blank", None),
        ("0 1 3", "a number is missing, so the folder '3' has the label 2"),
        ("train val2017", "look like splits"),
        ("0 1 2", None),
        ("01 02 10", None),
        ("n01440764 n02102040", None),
        ("100_grand 3_musketeers twix", None),
        ("bus train", None),
    ],
)
def test_doubts_about_the_names_of_class_folders(tmp_path, names, doubt):
    warnings = listing_of(folders(tmp_path, "set", names.split()), file_root="set").warnings
    assert [doubt in warning and "'classes'" in warning for warning in warnings] == [True] * bool(doubt)
    pinned = listing_of(tmp_path, file_root="set", classes=names.split())
    assert (sorted(entries(pinned)), pinned.warnings) == (
        sorted([f"{name}/1.jpg", label] for label, name in enumerate(names.split())),
        [],
    )


def test_recursive_reads_all_that_a_class_folder_holds(tmp_path):
    names = ["ant/images/1.jpg", "ant/images/more/2.jpg", "ant/old/3.jpg", "bee/images/1.jpg"]
    write(tmp_path, *names, "bee/.cache/1.jpg")
    with pytest.raises(feedline.DataError, match=r"not ant/images, ant/old, bee/images: give recursive=True"):
        listing_of(tmp_path, file_root=".")
    assert "without recursive=True" in listing_of(write(tmp_path, "bee/z.jpg"), file_root=".").warnings[-1]
    listing = listing_of(tmp_path, file_root=".", recursive=True)
    assert entries(listing) == [[name, int(name[0] == "b")] for name in (*names[:3], "bee/z.jpg", names[3])]
    assert (listing.classes, listing.warnings) == (["ant", "bee"], [])


def test_links_are_followed_but_give_no_sample_twice(tmp_path):
    write(tmp_path, "set/ant/x/1.jpg", "set/bee/2.jpg", "other/3.jpg")
    links = {"ant/x/again": ".", "ant/x/up": "..", "ant/top": "../..", "ant/bee": "../bee", "bee/more": "../../other"}
    for link, target in links.items():
        (tmp_path / "set" / link).symlink_to(target)
    listing = listing_of(tmp_path, file_root="set", recursive=True)
    assert entries(listing) == [["ant/x/1.jpg", 0], ["bee/2.jpg", 1], ["bee/more/3.jpg", 1]]
    assert listing.warnings[0].endswith("not read again: ant/bee, ant/top, ant/x/again, ant/x/up")

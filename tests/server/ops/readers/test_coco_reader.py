import json
import random
import sys
from dataclasses import replace

import numpy as np
import pycocotools.mask
import pytest

import feedline
from feedline import fn
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from tests.server.ops.readers.coco_files import note, read, reader, small, square, store
from tests.support import assert_same, outputs_of


@pytest.fixture
def path(tmp_path):
    return store(tmp_path, small())


def edit(path, change):
    change(data := small())
    path.write_text(json.dumps(data))
    return path


def setting(section, number, **fields):
    return lambda data: data[section][number].update(fields)


def as_lists(samples):
    return [sample.tolist() for sample in samples]


def listing_of(path, **options):
    return list_dataset(CheckedGraph(reader(path, **options).to_dict()), Roots([path.parent]))[0]


def test_images_come_by_id_with_their_boxes_and_labels(path):
    contents, boxes, labels, ids = read(path, image_ids=True)
    assert [sample.tobytes().decode() for sample in contents] == ["sub/b é.png", "c.png", "a.png"]
    want = [[[1, 2, 0.1, 3]], np.empty((0, 4)), [[0, 0, 6, 3], [2, 0, 2, 6], [1, 1, 3, 3]]]
    assert_same(boxes, list(map(np.float32, want)))
    assert_same(labels, list(map(np.int32, [[3], [], [1, 3, 2]])))
    assert_same(ids, list(np.int32([[10], [20], [30]])))
    assert listing_of(path).classes == ["background", "cat", "ant", "dog"]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"avoid_class_remapping": True}, [[5], [], [7, 5, 3]]),
        ({"include_iscrowd": False}, [[3], [], [1, 2]]),
        ({"size_threshold": 0}, [[3], [2], [1, 3, 2]]),
        ({"size_threshold": 3}, [[], [], [1, 2]]),
        ({"skip_empty": True}, [[3], [1, 3, 2], [3]]),
        ({"images": ["a.png", "sub\\b é.png", "a.png"]}, [[1, 3, 2], [3], [1, 3, 2]]),
    ],
)
def test_which_objects_are_kept(path, options, labels):
    assert as_lists(read(path, **options)[2]) == labels


def test_classes_are_indexed_by_the_label_delivered(path):
    assert listing_of(path, avoid_class_remapping=True).classes == ["", "", "", "ant", "", "dog", "", "cat"]
    edit(path, lambda data: data["categories"].append({"id": 2**31 - 1, "name": "far"}))
    assert listing_of(path, avoid_class_remapping=True).classes == []


@pytest.mark.parametrize("first", [[], ["background"]])
def test_classes_fix_the_labels(path, first):
    classes = ["ant", "bee", "cat", "dog"]
    edit(path, lambda data: data["categories"].append({"id": 0, "name": "unused"}))
    _, _, labels, masks = read(path, classes=first + classes, pixelwise_masks=True)
    assert (as_lists(labels), np.unique(masks[2]).tolist()) == ([[4], [], [3, 4, 1]], [0, 1, 3, 4])
    listing = listing_of(path, classes=first + classes)
    assert (listing.classes, listing.warnings) == (["background", *classes], [])


def test_a_category_named_background(path):
    edit(path, setting("categories", 0, name="background"))
    assert as_lists(read(path, classes=["background", "ant", "dog"])[2])[2] == [0, 2, 1]
    assert as_lists(read(path, classes=listing_of(path).classes)[2])[2] == [1, 3, 2]


def test_categories_out_of_order_are_named(path):
    (warning,) = listing_of(path).warnings
    assert "not in the order of their ids" in warning and "'ant' has the label 2" in warning
    assert listing_of(path, avoid_class_remapping=True).warnings == []


@pytest.mark.parametrize("layout", ["instances_{}2017.json", "{}/_annotations.coco.json"])
@pytest.mark.parametrize("padded", [None, "before", "after"])
def test_a_sibling_with_other_categories_is_named(path, layout, padded):
    def save(split, names, before="", after=""):
        categories = [{"id": key, "name": name} for key, name in names.items()]
        (file := path.parent / layout.format(split)).parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"info": before, **small(), "categories": categories, "licenses": after}))

    def warnings(**options):
        pipeline = reader(layout.format("val"), file_root=".", **options)
        return list_dataset(CheckedGraph(pipeline.to_dict()), Roots([path.parent]))[0].warnings

    ours = {3: "ant", 5: "dog", 7: "cat"}
    save("val", ours)
    save("train", {3: "ant", 4: "bee", 5: "dog", 7: "cat"}, **({padded: "x" * (9 << 20)} if padded else {}))
    (path.parent / layout.format("test")).parent.mkdir(exist_ok=True)
    (path.parent / layout.format("test")).write_text('{"categories": [{"id": [')
    (warning,) = warnings()
    assert f"{layout.format('train')}: 'dog' is 2 here and 3 there (this lacks bee)" in warning
    assert warnings(classes=["ant", "bee", "dog", "cat"]) == warnings(avoid_class_remapping=True) == []
    save("train", {3: "dog", 5: "ant"})
    assert "'ant' is 3 here and 5 there" in warnings(avoid_class_remapping=True)[0]
    save("train", ours)
    assert warnings() == []


def test_polygons_and_relative_corners(path):
    _, boxes, _, polygons, vertices = read(path, polygon_masks=True, ltrb=True, ratio=True)
    np.testing.assert_allclose(boxes[2] * [8, 6, 8, 6], [[0, 0, 6, 3], [2, 0, 4, 6], [1, 1, 4, 4]], rtol=1e-6)
    assert as_lists(polygons) == [[[0, 0, 4]], [], [[0, 0, 4], [0, 4, 8], [2, 8, 12]]]
    np.testing.assert_allclose(
        (vertices[2] * [8, 6]).ravel(), square(0, 0, 3) + square(5, 0, 1) + square(1, 1, 3), 1e-6
    )
    assert vertices[1].shape == (0, 2)
    assert set(listing_of(path).columns) == {"boxes", "boxes_ends", "labels", "labels_ends", "stated_sizes"}


@pytest.mark.many_kernels
def test_the_highest_label_wins_in_a_mask_that_later_operators_can_use(path, device):
    mask = fn.readers.coco(annotations_file=path, pixelwise_masks=True)[3]
    (got,) = outputs_of(device, fn.transpose(mask, perm=[2, 0, 1]), 3)
    rows = ["11130100", "12230000", "12330000", "02330000", "00330000", "00330000"]
    assert_same(list(got)[1:], [np.zeros((1, 6, 8), np.int32), np.int32([[list(map(int, row)) for row in rows]])])
    assert got.layout() == "CHW"


def random_data(seed, side=60, for_dali=False):
    """Also returns each annotation's mask, by pycocotools.

    DALI loses a run-length mask that shares its label, and misorders objects that overlap in the very last pixel.
    """
    draws, notes, masks = np.random.default_rng(seed), [], []
    sizes = {int(key): draws.integers(side // 2, side, 2).tolist() for key in draws.permutation(100)[:5]}
    categories = draws.permutation(50)[:6] + 1
    for key, (height, width) in list(sizes.items())[1:]:
        for place, category in enumerate(draws.choice(categories, 5, replace=not for_dali).tolist()):
            outlines = [draws.uniform(-5, side, 2 * draws.integers(3, 9)).round(2) for _ in range(draws.integers(1, 4))]
            if for_dali:
                for outline in outlines:
                    outline[::2] = outline[::2].clip(max=width - 1)
            singles = [np.float32(outline).tolist() for outline in outlines]
            merged = pycocotools.mask.merge(pycocotools.mask.frPyObjects(singles, height, width))
            masks.append(pycocotools.mask.decode(merged))
            edges = np.flatnonzero(np.diff(masks[-1].ravel("F"), prepend=0, append=2))
            forms = [merged["counts"].decode(), np.diff(edges, prepend=0).tolist()]
            shape = {"size": [height, width], "counts": forms[place]} if place < 2 else as_lists(outlines)
            notes.append(note(key, category, draws.uniform(0.1, 30, 4).round(2).tolist(), shape, int(place == 1)))
    images = [{"id": key, "file_name": f"{key}.jpg", "height": h, "width": w} for key, (h, w) in sizes.items()]
    order = draws.permutation(len(notes))
    data = {"images": images, "categories": [{"id": int(key)} for key in categories]}
    return data | {"annotations": [notes[n] for n in order]}, [masks[n] for n in order]


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("side", [5, 60, 61, pytest.param(1500, marks=pytest.mark.slow)])
def test_masks_of_every_form_against_pycocotools(tmp_path, side):
    data, masks = random_data(side, side)
    want = {image["id"]: np.zeros((image["height"], image["width"], 1), np.int32) for image in data["images"]}
    for entry, mask in zip(data["annotations"], masks, strict=True):
        want[entry["image_id"]] = np.maximum(want[entry["image_id"]], mask[..., None] * entry["category_id"])
    got = read(store(tmp_path, data), 5, pixelwise_masks=True, avoid_class_remapping=True)[3]
    assert_same(got, [want[key] for key in sorted(want)])


def test_objects_stay_with_their_images_through_shuffled_epochs(tmp_path):
    images = [{"id": n, "file_name": str(n)} for n in range(24)]
    notes = [note(n, 1, [n, k, 1, 1], None) for k in range(3) for n in range(24) if k < n % 4]
    path = store(tmp_path, {"images": images, "annotations": notes, "categories": [{"id": 1}]})
    pipeline, order = reader(path, 8, random_shuffle=True), []
    for _ in range(6):
        for contents, boxes, _ in zip(*pipeline.run(), strict=True):
            order.append(n := int(contents.tobytes()))
            assert boxes.tolist() == [[n, k, 1, 1] for k in range(n % 4)]
    assert sorted(order[:24]) == sorted(order[24:]) == list(range(24))
    assert len({tuple(order[:24]), tuple(order[24:]), tuple(range(24))}) == 3


def respell(section, key, spell):
    return lambda data: [entry.update({key: spell(entry[key])}) for entry in data[section]]


def rename(section, key, spell):
    return lambda data: (respell(section, "id", spell)(data), respell("annotations", key, spell)(data))


SPELLINGS = {
    "ids in words": rename("images", "image_id", "frame-{}".format),
    "huge ids": rename("images", "image_id", lambda key: key + 2**70),
    "ids quoted in one list": respell("annotations", "image_id", str),
    "ids as floats": respell("annotations", "category_id", float),
    "category 0": rename("categories", "category_id", lambda key: key - 3),
    "float sizes": respell("images", "width", float),
    "quoted sizes": respell("images", "height", str),
    "quoted boxes": respell("annotations", "bbox", lambda box: list(map(str, box))),
    "backslashes": respell("images", "file_name", lambda name: name.replace("/", "\\")),
    "decomposed accents": respell("images", "file_name", lambda name: name.replace("é", "e\u0301")),
    "iscrowd true or null": respell("annotations", "iscrowd", lambda crowd: bool(crowd) or None),
    "iscrowd absent": lambda data: data["annotations"][0].pop("iscrowd"),
    "one id for all annotations": respell("annotations", "id", lambda key: 0),
    "a polygon without its outer list": setting("annotations", 1, segmentation=square(1, 1, 2)),
    "float counts": setting("annotations", 2, segmentation={"counts": [14.0, 10.0, 24.0], "size": [6.0, 8.0]}),
    "null elsewhere": setting("annotations", 0, area=None, attributes={"counts": ["a"], "segmentation": [None]}),
}


@pytest.mark.parametrize("spelling", [*SPELLINGS, "utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_tools_write_them(path, spelling):
    def listings():
        options = [{"pixelwise_masks": True}, {"polygon_masks": True, "ratio": True, "include_iscrowd": False}]
        found = [listing_of(path, **one) for one in options]
        return [(one.names.tobytes(), one.classes, one.warnings, as_lists(one.columns.values())) for one in found]

    want = listings()
    if spelling in SPELLINGS:
        edit(path, SPELLINGS[spelling])
    else:
        path.write_text(json.dumps(small(), ensure_ascii=False, indent=2), spelling, newline="\r\n")
    assert listings() == want


@pytest.mark.parametrize(
    ("change", "options", "labels", "warning"),
    [
        (lambda data: data.pop("annotations"), {}, [], "has no 'annotations'"),
        (lambda data: data.update(annotations=None, categories=None), {"pixelwise_masks": True}, [], "has no 'annot"),
        (setting("annotations", 1, image_id=99), {}, [1, 3, 2], "[1] (id 101): left out, since no image has"),
        (setting("annotations", 1, bbox=[5, 5, -2, 2]), {}, [1, 3, 2], "negative width"),
        (setting("annotations", 1, segmentation=None), {"polygon_masks": True}, [3, 1, 3, 2], "no polygons"),
        (setting("annotations", 1, segmentation=[[0, 0, 4, 4]]), {"pixelwise_masks": True}, [3, 1, 3, 2], "not seen"),
        (
            setting("annotations", 1, category_id=0),
            {"pixelwise_masks": True, "avoid_class_remapping": True},
            [0, 7, 5, 3],
            "its label is 0",
        ),
    ],
)
def test_what_is_left_out_is_told(path, change, options, labels, warning):
    (told,) = (one for one in listing_of(edit(path, change), **options).warnings if "order of their ids" not in one)
    assert warning in told
    assert np.concatenate(read(path, **options)[2]).tolist() == labels


def run_lengths(counts, size=(6, 8)):
    return setting("annotations", 2, segmentation={"size": size, "counts": counts})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.pop("images"), r"needs a list of 'images', but has the keys \['categories'"),
        (lambda data: data.update(images=[]), "lists no images"),
        (lambda data: data.update(annotations={"a": 1}), "'annotations' must be a list"),
        (lambda data: data["annotations"].append(None), r"annotations\[5\]: an entry must be an object"),
        (lambda data: data["annotations"][1].pop("bbox"), r"annotations\[1\] \(id 101\): it needs 'bbox'"),
        (respell("annotations", "image_id", "{}.jpg".format), "neither its 'image_id', '30.jpg', nor"),
        (rename("images", "image_id", lambda key: key << 32), r"images\[1\] .* not an integer of 32 bits"),
        (setting("images", 2, id=30.0), r"images\[2\] \(id 30.0\): images\[0\] has the same id"),
        (setting("images", 2, id=None), "'id' must be an integer or a string, not None"),
        (setting("images", 2, file_name="gone.png"), r"images\[2\] \(id 20\): cannot read .*gone.png"),
        (setting("images", 2, file_name="../c.png"), "outside the worker's data roots"),
        (setting("images", 2, file_name="c\0.png"), "'file_name' must be text"),
        (setting("images", 2, width=None), r"images\[2\] \(id 20\): 'width' must be the image's number of pixels"),
        (setting("images", 1, width=10**5, height=10**5), "the limit for a mask"),
        (setting("categories", 2, id=7), r"categories\[0\] has the same id"),
        (setting("annotations", 1, category_id=9), r"\(id 101\): its 'category_id', 9, is not among .*\[7, 3, 5\]"),
        (setting("annotations", 1, bbox=[1, 2, 3, 4, 45]), "'bbox' must be four finite numbers"),
        (setting("annotations", 1, bbox=[1, None, 3, 4]), "'bbox' must be four finite numbers"),
        (setting("annotations", 1, bbox=[1, float("nan"), 3, 4]), "'bbox' must be four finite numbers"),
        (setting("annotations", 1, segmentation="mask.png"), "a list of polygons or a run-length mask"),
        (setting("annotations", 1, segmentation=[[1, 2, 3]]), "polygon 0 must be .* an x and a y"),
        (setting("annotations", 1, segmentation=[[[1, 2], [3, 4]]]), "polygon 0 must be finite numbers"),
        (setting("annotations", 1, segmentation=[[1, 2], [3, 4], [5, 1]]), "is a list of points"),
        (setting("annotations", 1, segmentation=[square(0, 0, 1e9)]), "far outside its 8x6 image"),
        (run_lengths([48], (8, 6)), r"'size' must be the image's height and width, \[6, 8\]"),
        *(
            (run_lengths(bad), "cover the 48 pixels")
            for bad in ([47], [50, -2], None, "", "b'`1'", "`2", "`1o", "o" * 20)
        ),
    ],
)
def test_faults_name_the_file_the_entry_and_the_cause(path, change, message):
    with pytest.raises(feedline.DataError, match=f"notes.json.*{message}"):
        listing_of(edit(path, change), pixelwise_masks=True, image_ids=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"images": [\n{"id": 1,}]}', "not valid JSON: .* line 2"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"images":\n["caf\xe9"]}', "line 2: this is not UTF-8"),
        (b'[{"image_id": 1, "score": 0.5}]', "needs a list of 'images', but is not an object"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(path, text, message):
    path.write_bytes(text)
    with pytest.raises(feedline.DataError, match=f"notes.json.*{message}"):
        listing_of(path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"polygon_masks": True, "pixelwise_masks": True}, feedline.ArgumentError, "exclude each other"),
        ({"preprocessed_annotations": "meta"}, feedline.ArgumentError, "Give 'annotations_file' in its place"),
        ({"classes": ["cat", "dog", "ants"]}, feedline.DataError, r"\(id 103\): its category 'ant' is not one of"),
        ({"classes": ["cat"], "avoid_class_remapping": True}, feedline.ArgumentError, "exclude each other"),
        ({"images": []}, feedline.ArgumentError, "'images' is empty"),
        ({"images": ["a.png", "c.pn"]}, feedline.DataError, r"images\[1\]: 0 images .* Did you mean 'c.png'"),
        ({"skip_empty": True, "size_threshold": 9}, feedline.DataError, "Turn 'skip_empty' off"),
        ({"file_root": "pictures"}, feedline.DataError, "pictures does not exist"),
    ],
)
def test_refusals(path, options, error, message):
    with pytest.raises(error, match=message):
        listing_of(path, **options)


def test_only_pixelwise_masks_need_pycocotools(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    assert len(listing_of(path, polygon_masks=True)) == 3
    with pytest.raises(feedline.DataError, match=r"pip install 'feedline\[coco\]'"):
        listing_of(path, pixelwise_masks=True)


@pytest.mark.parametrize(
    ("column", "damage"),
    [
        ("runs_ends", np.flip),
        ("boxes", np.ravel),
        ("layers_ends", lambda ends: ends + 1),
        ("mask_size", np.negative),
        ("stated_sizes", np.ravel),
    ],
)
def test_a_damaged_snapshot_is_refused(path, column, damage):
    (listing,) = load_snapshot(dump_snapshot([listing_of(path, pixelwise_masks=True)]))
    graph = CheckedGraph(reader(path, pixelwise_masks=True).to_dict())
    graph.learn([listing])
    with pytest.raises(feedline.StateError, match="snapshot is damaged"):
        graph.learn([replace(listing, columns=listing.columns | {column: damage(listing.columns[column])})])


@pytest.mark.dali
@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("seed", range(60))
def test_random_options_against_dali(tmp_path, seed):
    import nvidia.dali

    pick = random.Random(seed)
    data, _ = random_data(seed, for_dali=True)
    flags = ["ltrb", "ratio", "skip_empty", "include_iscrowd", "avoid_class_remapping", "image_ids"]
    options = {flag: pick.random() < 0.5 for flag in flags} | {"size_threshold": pick.choice([0.1, 5.0])}
    options |= [{}, {"polygon_masks": True}, {"pixelwise_masks": True}][seed % 3]
    if pick.random() < 0.3:
        options["images"] = [image["file_name"] for image in pick.choices(data["images"], k=6)]
    path = store(tmp_path, data)
    got, want = (read(path, 7, package, file_root=str(tmp_path), **options) for package in (feedline, nvidia.dali))
    if "pixelwise_masks" in options and options["ratio"]:
        # DALI's outlines then move by a rounding error, and Feedline's do not.
        want[3] = read(path, 7, nvidia.dali, file_root=str(tmp_path), **options | {"ratio": False})[3]
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs)

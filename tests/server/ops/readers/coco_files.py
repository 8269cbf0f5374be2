"""Writes a small COCO data set, and reads one."""

import json

import numpy as np

import feedline


def square(x, y, side):
    return [x, y, x + side, y, x + side, y + side, x, y + side]


def note(image, category, box, segmentation, iscrowd=0):
    return {"image_id": image, "category_id": category, "bbox": box, "segmentation": segmentation, "iscrowd": iscrowd}


def small():
    """By id the images are b, c and a. The labels of cat, ant and dog are 1, 2 and 3."""
    names = {30: "a.png", 10: "sub/b é.png", 20: "c.png"}
    notes = [
        note(30, 7, [0, 0, 6, 3], [square(0, 0, 3), square(5, 0, 1)]),
        note(10, 5, [1, 2, 0.1, 3], [square(1, 1, 2)]),
        note(30, 5, [2, 0, 2, 6], {"size": [6, 8], "counts": [14, 10, 24]}, iscrowd=1),
        note(30, 3, [1, 1, 3, 3], [square(1, 1, 3)]),
        note(20, 3, [0, 0, 0.05, 1], [square(1, 1, 2)]),
    ]
    return {
        "images": [{"id": key, "file_name": name, "width": 8, "height": 6} for key, name in names.items()],
        "categories": [{"id": 7, "name": "cat"}, {"id": 3, "name": "ant"}, {"id": 5, "name": "dog"}],
        "annotations": [entry | {"id": 100 + number} for number, entry in enumerate(notes)],
    }


def store(folder, data):
    """Each image's file holds its own name."""
    for image in data["images"]:
        (folder / image["file_name"]).parent.mkdir(exist_ok=True)
        (folder / image["file_name"]).write_text(image["file_name"], encoding="utf-8")
    (folder / "notes.json").write_text(json.dumps(data))
    return folder / "notes.json"


def reader(path, batch_size=3, package=feedline, **options):
    pipeline = package.Pipeline(batch_size, 1, None, seed=0)
    with pipeline:
        pipeline.set_outputs(*package.fn.readers.coco(annotations_file=str(path), name="reader", **options))
    return pipeline


def read(path, batch_size=3, package=feedline, **options):
    outputs = reader(path, batch_size, package, **options).run()
    return [[np.array(output.at(row)) for row in range(batch_size)] for output in outputs]

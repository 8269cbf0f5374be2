"""Lists the images of a COCO annotation file, with their objects.

The listing's `columns` are the TABLES that were asked for. Each holds the rows of one sample after those of another,
and has a column NAME_ends (int64) that says where each sample's rows end.

- `boxes`, `labels`, `ids`, `polygons` and `vertices` are the reader's outputs, as it delivers them.
- For pixelwise masks, `mask_size` has one row for each sample: height and width. `runs` is the text of its compressed
  run-length masks (see run_lengths.py). `layers` has a row for each of them, in the order of painting: the label, and
  where the mask ends in the sample's `runs`.

The column `stated_sizes` (int32) has each sample's height and width as the file states them, or 0. A listing without it
is not checked against its images.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.schema import brief, suggestion
from feedline.errors import DataError
from feedline_server.data.formats.coco.json_file import (
    CocoFile,
    Fields,
    Id,
    as_int32,
    box_of,
    id_of,
    is_crowd,
    size_of,
    stated_size,
    text_of,
)
from feedline_server.data.formats.coco.labels import Labels
from feedline_server.data.formats.coco.masks import masks_of, polygons_of
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.named_files import list_named, spellings
from feedline_server.data.storage.roots import Roots

# The type of each table, and the shape of one of its rows.
TABLES: dict[str, tuple[np.dtype, tuple[int, ...]]] = {
    "boxes": (np.dtype(np.float32), (4,)),
    "labels": (np.dtype(np.int32), ()),
    "polygons": (np.dtype(np.int32), (3,)),
    "vertices": (np.dtype(np.float32), (2,)),
    "mask_size": (np.dtype(np.int32), (2,)),
    "layers": (np.dtype(np.int32), (2,)),
    "runs": (np.dtype(np.uint8), ()),
    "ids": (np.dtype(np.int32), ()),
}


@dataclass(frozen=True)
class Options:
    """The reader's arguments of the same names."""

    images: Sequence[str] | None
    classes: Sequence[str] | None
    ltrb: bool
    ratio: bool
    size_threshold: float
    skip_empty: bool
    include_iscrowd: bool
    avoid_class_remapping: bool
    image_ids: bool
    polygon_masks: bool
    pixelwise_masks: bool

    @property
    def tables(self) -> list[str]:
        masks = ["polygons", "vertices"] * self.polygon_masks + ["mask_size", "layers", "runs"] * self.pixelwise_masks
        return ["boxes", "labels", *masks, *["ids"] * self.image_ids]


def list_coco(roots: Roots, written: str, folder: str, options: Options, progress: Progress) -> Listing:
    """`written` is the file's path in the pipeline. `folder`, at which the images' names start, is resolved."""
    path = roots.resolve(written)
    file = CocoFile(roots, path, options.polygon_masks or options.pixelwise_masks)
    images = file.index("images")
    if not images:
        raise DataError(f"{path} lists no images. Export the data set again, with at least one.")
    labels = Labels(file, options.classes, options.avoid_class_remapping)
    collector = _Collector(file, options, images, labels)
    kept = [images[image] for image in _chosen(file, images, options.images) if collector.add(image, images[image])]
    if not kept:
        raise DataError(f"no image of {path} has an object that is kept. Turn 'skip_empty' off.")
    names = ((file.place("images", n), file.read("images", n, text_of, "file_name"), None) for n in kept)
    listing = list_named(roots, folder, names, progress)
    warnings = collector.warnings() + labels.warnings(roots, written)
    return replace(listing, classes=labels.classes, warnings=warnings, columns=collector.columns())


def _chosen(file: CocoFile, images: dict[Id, int], wanted: Sequence[str] | None) -> list[Id]:
    if wanted is None:
        return sorted(images, key=lambda image: (isinstance(image, str), image))
    named = defaultdict(list)
    for image, number in images.items():
        named[_plainly(file.read("images", number, text_of, "file_name"))].append(image)
    chosen = []
    for place, name in enumerate(wanted):
        found = named.get(_plainly(name), [])
        if len(found) != 1:
            advice = f"Their ids are {brief(found)}: keep one." if found else suggestion(name, list(named)[:10_000])
            raise DataError(f"images[{place}]: {len(found)} images of {file.path} have the name {name!r}. {advice}")
        chosen += found
    return chosen


def _plainly(name: str) -> str:
    return list(spellings(name))[-1]


class _Collector:
    """Fills the tables, an image at a time."""

    def __init__(self, file: CocoFile, options: Options, images: dict[Id, int], labels: Labels) -> None:
        self._file, self._options, self._labels = file, options, labels
        self._threshold = float(np.float32(options.size_threshold))
        self._tables: dict[str, array[Any]] = {name: array(TABLES[name][0].char) for name in options.tables}
        self._ends = {name: array("q") for name in options.tables}
        self._sizes: list[tuple[int, int]] = []
        self._doubts: dict[str, list[int]] = defaultdict(list)  # the annotations that each warning is about
        self._annotations = self._group(images)

    def add(self, image: Id, number: int) -> bool:
        """Returns whether the image is a sample."""
        file, options, tables = self._file, self._options, self._tables
        read = ((n, file.read("annotations", n, self._add_object, n)) for n in self._annotations.get(image, ()))
        objects = [(annotation, label) for annotation, label in read if label is not None]
        if options.skip_empty and not objects:
            return False
        self._sizes.append(
            file.read("images", number, size_of if options.ratio or options.pixelwise_masks else stated_size)
        )
        if options.polygon_masks:
            self._add_polygons(annotation for annotation, _ in objects)
        if options.pixelwise_masks:
            self._add_layers(objects, self._sizes[-1])
        if options.image_ids:
            advice = "Number the images anew, or leave 'image_ids' off and tell them by batch.indices."
            tables["ids"].append(file.read("images", number, lambda _: as_int32(image, "id", advice)))
        for name, table in tables.items():
            self._ends[name].append(len(table))
        return True

    def columns(self) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {"stated_sizes": np.array(self._sizes, np.int32)}
        for name, table in self._tables.items():
            dtype, row = TABLES[name]
            columns[name] = np.asarray(table, dtype).reshape(-1, *row)
            columns[f"{name}_ends"] = np.asarray(self._ends[name], np.int64) // (row[0] if row else 1)
        if self._options.ltrb:
            columns["boxes"][:, 2:] += columns["boxes"][:, :2]
        if self._options.ratio:
            sizes = np.array(self._sizes, np.float32)[:, ::-1]
            for name, divisors in (("boxes", np.tile(sizes, 2)), ("vertices", sizes)):
                if name in columns:
                    columns[name] /= np.repeat(divisors, np.diff(columns[f"{name}_ends"], prepend=0), axis=0)
        return columns

    def warnings(self) -> list[str]:
        file = self._file
        if not file.entries("annotations"):
            return [f"{file.path} has no 'annotations', so no image has an object"]
        return [
            f"{file.place('annotations', min(found))}{f' and {len(found) - 1:,} more' * (len(found) > 1)}: {doubt}"
            for doubt, found in self._doubts.items()
        ]

    def _group(self, images: dict[Id, int]) -> dict[Id, list[int]]:
        """The numbers of each image's annotations."""
        groups, strays = defaultdict[Id, list[int]](list), list[int]()
        for number, image in enumerate(self._file.ids("annotations", "image_id")):
            (groups[image] if image in images else strays).append(number)
        if strays and not groups:
            first = brief(next(self._file.ids("annotations", "image_id")))
            raise DataError(
                f"{self._file.place('annotations', 0)}: neither its 'image_id', {first}, nor that of any other "
                f"annotation is the id of an image. Those are {brief(list(images))}."
            )
        if strays:
            self._doubts["left out, since no image has that 'image_id'"] = strays
        return groups

    def _add_object(self, annotation: Fields, number: int) -> int | None:
        """Returns its label, if it is kept."""
        if not self._options.include_iscrowd and is_crowd(annotation):
            return None
        box = box_of(annotation)
        if (side := min(box[2], box[3])) < self._threshold:
            if side < 0:
                self._doubts["left out, since the box has a negative width or height"].append(number)
            return None
        label = self._labels.of(id_of(annotation, "category_id"))
        self._tables["boxes"].extend(box)
        self._tables["labels"].append(label)
        return label

    def _add_polygons(self, annotations: Iterable[int]) -> None:
        count = 0
        for place, number in enumerate(annotations):
            polygons = self._file.read("annotations", number, polygons_of)
            if not polygons and not self._file.read("annotations", number, is_crowd):
                self._doubts["no polygons, since 'segmentation' is absent or a run-length mask"].append(number)
            for polygon in polygons:
                self._tables["polygons"].extend((place, count, count := count + len(polygon) // 2))
                self._tables["vertices"].extend(polygon)

    def _add_layers(self, objects: list[tuple[int, int]], size: tuple[int, int]) -> None:
        self._tables["mask_size"].extend(size)
        runs = self._tables["runs"]
        start = len(runs)
        # As in DALI, the highest label wins where objects overlap.
        for number, label in sorted(objects, key=lambda item: item[1]):
            masks = self._file.read("annotations", number, masks_of, *size)
            if not masks or not label:
                cause = "its label is 0, as the background's" if masks else "it has no 'segmentation' with an area"
                self._doubts[f"not seen in the mask, since {cause}"].append(number)
            for mask in masks:
                runs.frombytes(mask)
                self._tables["layers"].extend((label, len(runs) - start))

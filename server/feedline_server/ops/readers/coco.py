"""readers.coco. data/formats/coco/annotations.py describes what its listing holds."""

import functools
import os
from dataclasses import fields

import numpy as np

from feedline.errors import ArgumentError, StateError
from feedline_server.data.formats.coco.annotations import TABLES, Options, list_coco
from feedline_server.data.formats.coco.labels import after_background
from feedline_server.data.formats.coco.run_lengths import paint
from feedline_server.data.listing.classes import check_classes
from feedline_server.data.listing.folders import require_folder
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Ignored, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders.image import ImageDecoder
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.readers.coco_frames import FrameCheck

_SPECS = {name: Spec(dtype, (None, *row)) for name, (dtype, row) in TABLES.items()} | {
    "contents": BYTES,
    "ids": Spec(np.dtype(np.int32), (1,)),
    "mask": Spec(np.dtype(np.int32), (None, None, 1), "HWC"),
}


@operator("readers.coco")
class CocoReader(Reader):
    """Read the images of a COCO annotation file, each with its objects' boxes, labels and masks.

    The images come in the order of their ids. Labels count the file's categories from 1, in the order in which they
    are written, or as `classes` says. An image that is decoded must have the size that the file states.
    """

    contents = Output("Each image file's bytes, as uint8.")
    boxes = Output("float32 of shape [M, 4]: x, y, width and height of each object.")
    labels = Output("int32 of shape [M].")
    polygons = Output("int32 of shape [P, 3]: the object, the first vertex and the end vertex.", "polygon_masks")
    vertices = Output("float32 of shape [V, 2]: x and y.", "polygon_masks")
    mask = Output("int32 of shape [H, W, 1]: the highest label at each pixel, or 0.", "pixelwise_masks")
    ids = Output("The image's id, as int32 of shape [1].", "image_ids")

    annotations_file: str = Arg("str", "The JSON file.", "")
    file_root: str | None = Arg("str", "The folder that images' names start from. The default is the JSON file's.")
    images: list[str] | None = Arg("str", "Read only the images of these names, in this order.", many=True)
    ltrb: bool = Arg("bool", "Give boxes as left, top, right and bottom.", False)
    ratio: bool = Arg("bool", "Give boxes and vertices as fractions of the image's width and height.", False)
    size_threshold: float = Arg("float", "Leave out objects whose box is narrower or lower, in pixels.", 0.1)
    skip_empty: bool = Arg("bool", "Leave out images that have no object left.", False)
    include_iscrowd: bool = Arg("bool", "Keep the objects that are marked `iscrowd`.", True)
    avoid_class_remapping: bool = Arg("bool", "Give each object's `category_id` as its label.", False)
    image_ids: bool = Arg("bool", "Add the output `ids`.", False)
    polygon_masks: bool = Arg("bool", "Add the outputs `polygons` and `vertices`.", False)
    pixelwise_masks: bool = Arg("bool", "Add the output `mask`. Listing then needs the extra `coco`.", False)
    preprocessed_annotations: str = Arg("str", "Refused: registration parses `annotations_file` once for all.", "")
    classes: list[str] | None = Arg(
        "str",
        'Beyond DALI: the names of the categories with the labels 1, 2 and so on. A first item "background" names 0.',
        many=True,
    )
    upright_annotations: bool = Arg(
        "bool",
        "Beyond DALI: the annotations are for each photo as EXIF turns it. Without this, a turned image is a bad "
        "sample unless its stated size shows that.",
        False,
    )
    check_sizes: bool = Arg("bool", "Beyond DALI: refuse an image of another size than the file states.", True)

    save_preprocessed_annotations = Ignored("bool", False)
    save_preprocessed_annotations_dir = Ignored("str", "")

    def check(self) -> None:
        super().check()
        self.refuse_together("polygon_masks", "pixelwise_masks")
        self.refuse_together("classes", "avoid_class_remapping")
        check_classes(self.classes and after_background(self.classes))
        if self.preprocessed_annotations:
            raise ArgumentError(
                "'preprocessed_annotations' names files in DALI's private format, which is not read. Give "
                "'annotations_file' in its place: it is parsed once, at registration, and stored with the version."
            )
        if not self.annotations_file:
            raise ArgumentError("nothing says what to read. Give 'annotations_file'.")
        if self.images == []:
            raise ArgumentError("'images' is empty. Give at least one item, or leave it out.")
        self._options = Options(**{field.name: getattr(self, field.name) for field in fields(Options)})
        self._outputs = [output.name for output in self.schema.outputs_for(self.node.args)]

    def infer(self) -> tuple[Spec, ...]:
        for decoder in (check.decoder for check in self._frame_checks):
            if self.upright_annotations and not decoder.adjust_orientation:
                raise ArgumentError(
                    f"'upright_annotations' is on, but {decoder.node.label} has adjust_orientation=False, so the "
                    "annotations would not fit a turned photo. Leave out one of the two."
                )
        return tuple(_SPECS[name] for name in self._outputs)

    def folder(self, roots: Roots) -> str:
        return roots.resolve(os.path.dirname(self.annotations_file) if self.file_root is None else self.file_root)

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        if self.file_root is not None:
            require_folder(roots, self.file_root)
        return list_coco(roots, self.annotations_file, self.folder(roots), self._options, progress)

    def learn(self, listing: Listing) -> None:
        for name in [*self._options.tables, "stated_sizes"]:
            if not _is_sound(listing, name):
                raise StateError(f"the data set snapshot is damaged (in '{name}'). Register the pipeline again.")
        super().learn(listing)

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        values = {"contents": self.fetch(batch)} | {name: self._take(batch, name) for name in self._options.tables}
        if self._frame_checks and "stated_sizes" in self.listing.columns:
            stated = self.listing.columns["stated_sizes"][self.indices(batch.task)]
            for check in self._frame_checks:
                check.run(values["contents"], stated, values["labels"].counts > 0)
        if self.pixelwise_masks:
            values["mask"] = _masks(batch, values["mask_size"].data.reshape(-1, 2), values["layers"], values["runs"])
        return tuple(values[name] for name in self._outputs)

    def plain_runs(self, output: int) -> Listing:
        return self.listing

    def stated_image_sizes(self) -> np.ndarray | None:
        return self.listing.columns.get("stated_sizes")

    def listed_labels(self, output: int) -> np.ndarray | None:
        return self.listing.columns["labels"] if self._outputs[output] == "labels" else None

    @functools.cached_property
    def _frame_checks(self) -> list[FrameCheck]:
        """One for each way in which the images are decoded, if the pipeline uses any coordinates."""
        used = {name for name, consumers in zip(self._outputs, self.consumers, strict=True) if consumers}
        if used.isdisjoint(("boxes", "vertices", "mask")):
            return []
        decoders = {op.adjust_orientation: op for op in self.consumers[0] if isinstance(op, ImageDecoder)}
        options = self.upright_annotations, self.check_sizes, self.ratio, "mask" in used
        return [FrameCheck(op, *options) for op in decoders.values()]

    def _take(self, batch: Batch, name: str) -> Ragged:
        """The batch's rows of a table."""
        indices, columns = self.indices(batch.task), self.listing.columns
        table, ends = columns[name], columns[f"{name}_ends"]
        starts = np.where(indices > 0, ends[indices - 1], 0)
        counts = ends[indices] - starts
        shapes = np.tile(table.shape, (len(batch), 1))
        shapes[:, 0] = counts
        result = batch.room_for(Extents.of(_SPECS[name], shapes))
        rows = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        table.take(rows, axis=0, out=result.data.reshape(-1, *table.shape[1:]), mode="clip")
        return result


def _masks(batch: Batch, sizes: np.ndarray, layers: Ragged, runs: Ragged) -> Ragged:
    masks = batch.room_for(Extents.of(_SPECS["mask"], np.column_stack([sizes, np.ones(len(sizes), np.int64)])))

    def work(rows: slice) -> None:
        out, own_layers, own_runs = masks.part(rows), layers.part(rows), runs.part(rows)
        paint(out.data, out.shapes, own_layers.data, own_layers.offsets, own_runs.data, own_runs.offsets)

    batch.in_parallel(work, masks.counts * masks.dtype.itemsize)
    return masks


def _is_sound(listing: Listing, name: str) -> bool:
    table, ends = listing.columns.get(name), listing.columns.get(f"{name}_ends")
    if name == "stated_sizes":
        return table is None or (table.dtype, table.shape) == (np.dtype(np.int32), (len(listing), 2))
    if table is None or ends is None or not table.ndim or (table.dtype, table.shape[1:]) != TABLES[name]:
        return False
    if ends.dtype != np.int64 or ends.shape != (len(listing),):
        return False
    counts = np.diff(ends, prepend=0)
    if (counts < 0).any() or counts.sum() != len(table) or (name in ("ids", "mask_size") and (counts != 1).any()):
        return False
    return name != "mask_size" or bool((table > 0).all())

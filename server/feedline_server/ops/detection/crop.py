"""random_bbox_crop"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single
from feedline_server.graph.declaration import Arg, HostOperator, Ignored, Input, Needs, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.detection.checks import refuse_boxes, require_label_for_each, require_table, width_of, written
from feedline_server.ops.detection.crop_search import Rules, find_windows
from feedline_server.ops.detection.labels import describe_kept, kept_rows
from feedline_server.ops.random.base import RandomOperator

_DEFAULT_ATTEMPTS = 10_000
_MOST_ATTEMPTS = 1_000_000
# Annotations often overshoot their image by a pixel. Boxes that are still in pixels overshoot by far more.
_OVERSHOOT = 0.01
_BOX_LAYOUTS = ("xyXY", "xyWH", "xyzXYZ", "xyzWHD")


def _extents(doc: str) -> PerSample:
    return Arg("int", doc, many=True, per_sample=True, minimum=1)


@operator("random_bbox_crop")
class RandomBboxCrop(RandomOperator, HostOperator):
    """Choose a window of an image or a volume that suits its boxes, as SSD does, and move the boxes into it.

    One of `thresholds` is drawn, or no crop at all, and then `num_attempts` windows. A window suits if its overlap
    with the boxes reaches the threshold and it keeps a box; without boxes, any does. Otherwise all is drawn again.
    `slice` or `decoders.image_slice` cuts the window out.
    """

    boxes = Input("float32 `[N, 4]` or `[N, 6]`, as fractions of the extents.", host_needs=Needs.DATA)
    labels = Input("Any tensors with a row for each box.", optional=True, host_needs=Needs.DATA)
    anchor = Output("The window's x, y and perhaps z, as float32: fractions or, with `crop_shape`, pixels.")
    shape = Output("Its width, height and perhaps depth, likewise.")
    kept_boxes = Output("The boxes that it keeps, cut to it, as fractions of it.")
    kept_labels = Output("Their labels.", only_if="labels")
    indices = Output("Their places in the input, as int32.", only_if="output_bbox_indices")

    thresholds: list[float] = Arg("float", "Least overlaps to draw from.", [0.0], many=True, minimum=0, maximum=1)
    threshold_type: str = Arg(
        "str",
        "What an overlap is: the intersection over the union, or over the box's own area.",
        "iou",
        choices=["iou", "overlap"],
    )
    all_boxes_above_threshold: bool = Arg("bool", "Whether every box must reach the threshold, or just one.", True)
    allow_no_crop: bool = Arg("bool", "Whether the whole image is one more outcome. Never with `crop_shape`.", True)
    scaling: list[float] = Arg(
        "float", "The least and greatest fraction of each extent.", [1.0, 1.0], many=True, minimum=0
    )
    aspect_ratio: list[float] = Arg(
        "float",
        "The least and greatest width over height; for volumes, perhaps a pair each for x/y, x/z and y/z. These are "
        "ratios of fractions, unless `input_shape` is given. If a pair is equal, the window's longest side stays and "
        "the others follow, even beyond the image.",
        [1.0, 1.0],
        many=True,
        minimum=0,
    )
    crop_shape = _extents("The window's extents in pixels, in place of `scaling` and `aspect_ratio`.")
    input_shape = _extents("The image's extents in pixels. `crop_shape` needs them.")
    shape_layout: str | None = Arg("str", 'The order of those two. The default is "WH" or "WHD".')
    bbox_layout: str | None = Arg(
        "str",
        "The order of a box's numbers: x, y and z start it, and either X, Y and Z end it or W, H and D are its size. "
        'The default is "xyXY" or "xyzXYZ".',
    )
    ltrb: bool = Arg("bool", 'The older way to say that: false means "xyWH" or "xyzWHD".', True)
    bbox_prune_threshold: float | None = Arg(
        "float",
        "Keep the boxes that touch the window and have this share of their area in it, not those whose centre is.",
        minimum=0,
        maximum=1,
    )
    num_attempts: int = Arg("int", "Windows to try for each threshold drawn.", 1, minimum=1, maximum=_MOST_ATTEMPTS)
    total_num_attempts: int = Arg(
        "int",
        "Windows to try in all. Then the one with the greatest overlap is taken, or the whole image if none had an "
        f"allowed ratio. -1 means {_DEFAULT_ATTEMPTS:,}, where DALI would go on for ever.",
        -1,
        minimum=-1,
        maximum=_MOST_ATTEMPTS,
    )
    output_bbox_indices: bool = Arg("bool", "Whether to give `indices`.", False)
    quiet = Ignored("bool", False)

    def check(self) -> None:
        self.refuse_together("crop_shape", "scaling aspect_ratio")
        self.refuse_together("bbox_layout", "ltrb")
        if self.crop_shape.given and not self.input_shape.given:
            raise ArgumentError("'crop_shape' needs 'input_shape', since boxes are fractions of the image. Give both.")
        if not self.thresholds:
            raise ArgumentError("'thresholds' is empty. Give at least one.")
        if self.total_num_attempts == 0:
            raise ArgumentError("'total_num_attempts' is 0. Give 1 or more, or -1.")
        for name, lengths in (("scaling", [1, 2]), ("aspect_ratio", [1, 2, 6])):
            ends = getattr(self, name)
            if len(ends) not in lengths or any(low > high or high <= 0 for low, high in _pairs(ends)):
                raise ArgumentError(f"'{name}' needs a lower end, then an upper end above 0, not {ends}.")
        if self.bbox_layout and sorted(self.bbox_layout) not in map(sorted, _BOX_LAYOUTS):
            raise ArgumentError(f"'bbox_layout' must be one of {_BOX_LAYOUTS}, in any order, not {self.bbox_layout!r}.")
        self._widths = [len(self.bbox_layout)] if self.bbox_layout else [4, 6]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        boxes = inputs[0]
        require_table(boxes, self._widths)
        width = len(self.bbox_layout) if self.bbox_layout else boxes.shape[1]
        if width:
            self._pixels(None, width // 2)
        window = Spec(boxes.dtype, (width and width // 2,))
        labels = map(describe_kept, inputs[1:])
        indices = [Spec(np.dtype(np.int32), (None,))] * self.output_bbox_indices
        return window, window, Spec(boxes.dtype, (None, width)), *labels, *indices

    def compute(self, batch: Batch, *inputs: Ragged) -> tuple[Ragged, ...]:
        ndim, counts = width_of(inputs[0], self._widths) // 2, inputs[0].shapes[:, 0]
        for labels in inputs[1:]:
            require_label_for_each(inputs[0], labels.shapes[:, 0])
        batch.claim(48 * sum(int(item.offsets[-1]) for item in inputs))
        order, sized = self._box_order(ndim)
        corners = _corners(inputs[0].spread().data.reshape(-1, 2 * ndim), counts, order, sized)
        images, crops = self._pixels(batch, ndim)
        edges = np.concatenate([[0], counts.cumsum()])
        windows, kept = np.empty((len(batch), 2, ndim)), np.empty(len(corners), bool)
        find_windows(self.sample_keys(batch), corners, edges, images, crops, *self._rules(ndim), windows, kept)

        rows = np.repeat(np.arange(len(batch)), counts)[kept]
        moved = np.clip((corners[kept] - windows[rows, :1]) / windows[rows, 1:], 0, 1)
        if sized:
            moved[:, 1] -= moved[:, 0]
        if self.crop_shape.given:
            windows = np.rint(windows * images[:, None])
        left = np.bincount(rows, minlength=len(batch))[:, None]
        numbers = as_single(moved.reshape(-1, 2 * ndim)[:, np.argsort(order)]).ravel()
        results = [Ragged.from_dense(as_single(windows[:, part])) for part in range(2)]
        results.append(Ragged.from_flat(numbers, np.hstack([left, inputs[0].shapes[:, 1:]])))
        results += [kept_rows(labels, kept, left) for labels in inputs[1:]]
        if self.output_bbox_indices:
            results.append(Ragged.from_flat((np.flatnonzero(kept) - edges[rows]).astype(np.int32), left))
        return tuple(results)

    def _box_order(self, ndim: int) -> tuple[list[int], bool]:
        """Where a box has its starts and then its ends or sizes, and whether those are sizes."""
        sized = "W" in self.bbox_layout if self.bbox_layout else not self.ltrb
        usual = "xyz"[:ndim] + ("WHD" if sized else "XYZ")[:ndim]
        return [(self.bbox_layout or usual).index(name) for name in usual], sized

    def _pixels(self, batch: Batch | None, ndim: int) -> list[np.ndarray]:
        """The images' and the windows' extents, from x on. They are ones where they are not given."""
        usual = "WHD"[:ndim]
        if sorted(layout := self.shape_layout or usual) != sorted(usual):
            raise ArgumentError(f"'shape_layout' must be {usual!r} in any order, to match the boxes, not {layout!r}.")
        order, ones = [layout.index(name) for name in usual], np.ones((1 if batch is None else len(batch), ndim))
        return [
            np.ascontiguousarray(np.trunc(part.columns(batch, ndim, "axes"))[:, order]) if part.given else ones
            for part in (self.input_shape, self.crop_shape)
        ]

    def _rules(self, ndim: int) -> tuple[np.ndarray, np.ndarray, Rules]:
        ratios = np.ones((ndim, ndim, 2))
        ratios[np.triu_indices(ndim, 1)] = np.resize(_pairs(self.aspect_ratio), (ndim * (ndim - 1) // 2, 2))
        thresholds = np.array(self.thresholds + [np.nan] * (self.allow_no_crop and not self.crop_shape.given))
        rules = Rules(
            over_union=self.threshold_type == "iou",
            every_box=self.all_boxes_above_threshold,
            least_share=np.nan if self.bbox_prune_threshold is None else self.bbox_prune_threshold,
            fixed_size=self.crop_shape.given,
            smallest=self.scaling[0],
            largest=self.scaling[-1],
            attempts=self.num_attempts,
            total=self.total_num_attempts if self.total_num_attempts > 0 else max(_DEFAULT_ATTEMPTS, self.num_attempts),
        )
        return thresholds, ratios, rules


def _pairs(ends: list[float]) -> np.ndarray:
    return np.reshape(ends * 2 if len(ends) == 1 else ends, (-1, 2))


def _corners(boxes: np.ndarray, counts: np.ndarray, order: list[int], sized: bool) -> np.ndarray:
    """Box, start or end, axis."""
    corners = np.ascontiguousarray(boxes[:, order], np.float64).reshape(len(boxes), 2, len(order) // 2)
    if sized:
        with np.errstate(invalid="ignore"):
            corners[:, 1] += corners[:, 0]
    starts, ends = corners[:, 0], corners[:, 1]
    refuse_boxes(
        ~((starts >= -_OVERSHOOT) & (starts <= ends) & (ends <= 1 + _OVERSHOOT)),
        counts,
        lambda box: (
            f"the box {written(boxes[box])} must lie between 0 and 1, and not end before it starts. "
            "Check 'bbox_layout', and the reader's 'ratio' and 'ltrb'."
        ),
    )
    return corners.clip(0, 1)

"""Decides which of a sample's outputs are images, clips, masks, boxes, sounds and labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline_server.control.preview import clips, labels, panels
from feedline_server.control.preview.boxes import box_count, find_boxes
from feedline_server.control.preview.lineage import Output
from feedline_server.control.preview.panels import Panel
from feedline_server.control.preview.samples import Sample

_MOST_PANELS = 3
# A strip counts as one. Each is kept as floats, of up to 1.6 MB, until the grid's range is known.
_MOST_PANELS_IN_A_GRID = 64
_MOST_MASK_CLASSES_NAMED = 32
# Where nothing else can be drawn, a row of numbers this long is drawn as a curve.
_SHORTEST_CURVE = 32


@dataclass
class Depiction:
    panels: list[Panel] = field(default_factory=list)
    label: str | None = None
    lines: list[str] = field(default_factory=list)  # in the place of panels
    note: str | None = None  # what a strip leaves out


class Depicter:
    """Each step takes the outputs that it explains out of `_left`."""

    def __init__(self, outputs: Sequence[Output], sample: Sample) -> None:
        self._outputs = outputs
        self._sample = sample
        self._left = {output: sample.shape(output.position) for output in outputs}
        self._panels: list[Panel] = []
        self._strips: dict[Output, clips.Strip] = {}
        self._objects: list[str] = []  # what boxes and masks hold

    def depict(self, tiles: int) -> Depiction:
        """`tiles` is how many share the grid."""
        self._add_sounds()
        self._add_images()
        if not self._panels:
            self._add_curves()
        told = {output: self._label(output) for output, shape in self._left.items() if labels.is_label(output, shape)}
        told = {output: text for output, text in told.items() if text}
        parts = [text if each.classes or len(told) == 1 else f"{each.name}: {text}" for each, text in told.items()]
        label = "; ".join(filter(None, [*parts, *self._objects])) or None
        most_panels = max(1, min(_MOST_PANELS, _MOST_PANELS_IN_A_GRID // tiles))
        drawn = sorted({panel.output for panel in self._panels})[:most_panels]
        shown = [panel for position in drawn for panel in self._panels if panel.output == position]
        lines = [] if shown else [labels.summary(each, self._sample) for each in self._outputs]
        notes = dict.fromkeys(strip.note for output, strip in self._strips.items() if output.position in drawn)
        return Depiction(shown, label, lines, "; ".join(filter(None, notes)) or None)

    def _take(self, output: Output) -> np.ndarray:
        del self._left[output]
        if strip := self._strips.get(output):
            return self._sample.pick(output.position, strip.axis, strip.places)
        return self._sample.read(output.position)

    def _filled(self) -> list[tuple[Output, tuple[int, ...]]]:
        return [(output, shape) for output, shape in self._left.items() if math.prod(shape)]

    def _add_sounds(self) -> None:
        for output, shape in self._filled():
            if panels.is_spectrum(output, shape):
                self._panels.append(panels.spectrum_panel(output, self._take(output)))
            elif panels.is_sound(output, shape):
                self._panels.append(panels.wave_panel(output, self._take(output)))

    def _add_curves(self) -> None:
        for output, shape in self._filled():
            is_row = len(shape) <= 2 and max(shape, default=0) >= _SHORTEST_CURVE and output.dtype != np.uint8
            is_row = is_row and not output.nearest("tokenize")
            if is_row and not labels.is_label(output, shape) and len(self._panels) < _MOST_PANELS:
                self._panels.append(panels.wave_panel(output, self._take(output)))

    def _add_images(self) -> None:
        found = [
            (output, layout)
            for output, shape in self._filled()
            if (layout := clips.clip_layout(output, shape) or panels.image_layout(output, shape))
            and box_count(output, shape) is None
        ][: _MOST_PANELS + 1]  # one more, since a mask may need no panel of its own
        if not found:
            return
        self._strips = clips.strips_of({output: self._left[output] for output, _ in found})
        images = {output: panels.as_slices(self._take(output), layout) for output, layout in found}
        masks = [output for output, slices in images.items() if panels.looks_like_a_mask(slices)]
        first = next((output for output in images if output not in masks), next(iter(images)))
        base = images.pop(first)
        extents = self._extents(first, base)
        # A strip lacks frames, so it can lie only over another.
        others = (each for each in masks if each in images and (first in self._strips or each not in self._strips))
        overlay = next((each for each in others if self._extents(each, images[each]) == extents), None)
        middle = panels.middle_of(images[overlay]) if overlay else len(base) // 2
        shown = self._shown(first, middle)
        self._panels += (drawn := [panels.image_panel(first, base[place], frame) for place, frame in shown.items()])
        self._add_boxes(drawn[len(drawn) // 2], (base.shape[2], base.shape[1]))
        if overlay:
            mask = images.pop(overlay)
            mask = mask if len(mask) == len(base) else mask[self._strips[first].places]
            reduced = np.stack([panels.reduced_mask(mask[place], frame) for place, frame in shown.items()])
            for panel, own in zip(drawn, reduced, strict=True):
                panel.mask = own
            self._name_regions(overlay, reduced)
        for output, slices in images.items():
            shown = self._shown(output, middle if len(slices) == len(base) else len(slices) // 2)
            draw = panels.mask_panel if output in masks else panels.image_panel
            self._panels += [draw(output, slices[place], frame) for place, frame in shown.items()]

    def _extents(self, output: Output, slices: np.ndarray) -> tuple[int, ...]:
        """Before a clip was thinned."""
        return self._strips[output].length if output in self._strips else len(slices), *slices.shape[1:3]

    def _shown(self, output: Output, middle: int) -> dict[int, str | None]:
        """Which of the output's slices are drawn, and what a strip calls each."""
        if not (strip := self._strips.get(output)):
            return {middle: None}
        if numbered := clips.frame_numbers_of(output, strip.length, self._outputs):
            self._left.pop(numbered, None)
        return dict(enumerate(strip.names(self._sample.read(numbered.position) if numbered else None)))

    def _add_boxes(self, panel: Panel, size: tuple[int, int]) -> None:
        counts = ((output, box_count(output, shape)) for output, shape in self._left.items())
        boxes, count = next(((output, count) for output, count in counts if count is not None), (None, 0))
        if boxes is None:
            return
        tensor = self._take(boxes)
        # With one box, an image's own label or id has the same shape. But it has that shape whatever the boxes.
        fitting = (
            output
            for output, shape in self._left.items()
            if output.dtype.kind in "iu"
            and shape in ((count,), (count, 1))
            and (output.extents[0] is None or None not in boxes.extents)
        )
        named = next(fitting, None)
        numbers, classes = (self._take(named), named.classes) if named else (None, [])
        panel.boxes = find_boxes(boxes, tensor, numbers, classes, size)
        self._objects.append(labels.counted(box.name for box in panel.boxes))

    def _name_regions(self, output: Output, mask: np.ndarray) -> None:
        values = np.unique(mask[mask != 0])[:_MOST_MASK_CLASSES_NAMED].tolist()
        if values and not any(self._objects):
            names = ", ".join(labels.class_name(value, output.classes) for value in values)
            self._objects.append(names if output.classes else f"mask: {names}")

    def _label(self, output: Output) -> str:
        return labels.label_text(output, self._sample)

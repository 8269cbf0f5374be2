"""What the detection operators ask of boxes and their labels."""

from collections.abc import Callable, Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import SampleError, refuse_rows
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import one_of, require_type, shown


def require_table(spec: Spec, widths: Sequence[int], items: str = "boxes") -> None:
    """float32, with a row for each item."""
    require_type(spec.dtype, ["float32"], f"the input of {items}")
    if spec.ndim != 2 or spec.shape[1] not in (None, *widths):
        raise ArgumentError(_wrong_shape(spec.extents()[0], widths, items))


def width_of(table: Extents, widths: Sequence[int], items: str = "boxes") -> int:
    """The numbers in a row, which all samples must agree on."""
    found = table.shapes[:, 1]
    agreed = [int(found[0])] if found[0] in widths else widths
    refuse_rows(found != agreed[0], lambda row: _wrong_shape(table.shapes[row], agreed, items))
    return agreed[0]


def _wrong_shape(shape: np.ndarray, widths: Sequence[int], items: str) -> str:
    wanted = one_of([f"[N, {width}]" for width in widths])
    return f"the {items} have the shape {shown(shape)}, but need {wanted}. fn.reshape can give them that."


def require_label_for_each(boxes: Extents, labels: np.ndarray) -> None:
    """`labels` is how many each sample has."""
    counts = boxes.shapes[:, 0]
    refuse_rows(counts != labels, lambda row: f"there are {counts[row]} boxes, but {labels[row]} labels.")


def refuse_boxes(bad: np.ndarray, counts: np.ndarray, explain: Callable[[int], str]) -> None:
    """As refuse_rows, where `bad` has a row for each box of the batch and each sample has `counts` of them."""
    if bad.any():
        box = int(np.argwhere(bad)[0][0])
        raise SampleError(int(np.searchsorted(counts.cumsum(), box, side="right")), explain(box))


def written(box: np.ndarray) -> str:
    return f"[{', '.join(f'{number:g}' for number in box)}]"

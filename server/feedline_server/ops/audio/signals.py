"""What the operators that take signals share."""

import numpy as np

from feedline_server.graph.context import refuse_rows
from feedline_server.ops.common.axes import shown

# For `Batch.in_parallel`: about a millisecond of decoding.
VALUES_A_RUN = 1 << 18


def mono_lengths(shapes: np.ndarray) -> np.ndarray:
    """Refuses a shape with more than one long axis. An extent may be NaN."""
    refuse_rows(
        (shapes > 1).sum(axis=1) > 1,
        lambda row: (
            f"the input has the shape {shown(shapes[row])}, but must be a signal of one channel. "
            "Decode it with downmix=True, or pick a channel, as in audio[:, 0]."
        ),
    )
    return shapes.prod(axis=1)

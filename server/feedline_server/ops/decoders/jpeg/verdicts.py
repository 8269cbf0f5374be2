"""What a decoder says of a scan, in bits. Its pixels stand only if the verdict is exactly COMPLETE."""

import numpy as np

from feedline_server.graph.context import SampleError
from feedline_server.ops.decoders.formats.source import damaged

COMPLETE = 1  # the scan held every block, and a marker or the end of the file followed
DAMAGED = 2  # blocks are missing, or it holds an unknown code, a value beyond a block's end or a wrong marker
IRREGULAR = 4  # odd in some other way, such as stray bytes, or values that no picture gives
UNSETTLED = 8  # on a GPU, finding the cursors would take too long


def refuse_damaged(verdicts: np.ndarray, rows: np.ndarray) -> None:
    """Such files must not go on to the libraries, which let many of them pass and give a wrong picture."""
    if (found := verdicts & DAMAGED).any():
        raise SampleError(int(rows[found.argmax()]), str(damaged()))

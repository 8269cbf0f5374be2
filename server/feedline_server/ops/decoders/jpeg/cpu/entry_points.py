"""Places from which a scan can be read without what comes before, so that a window costs only its own codes.

They are noted on a file's first visit, and kept only if all of it was sound. They are found again by a fingerprint of
every byte of the file, so one that has changed in any way is a file that has not been visited.
"""

import secrets

import numpy as np

from feedline_server.graph.memo import Memo
from feedline_server.graph.ragged import Ragged
from feedline_server.native.fingerprint import KEY_WORDS, fingerprint
from feedline_server.native.primitives import native
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE

# The position in bits, and the DC predictions. Each row of MCUs starts at one.
ENTRY = np.dtype([("position", np.uint32), ("predictions", np.int16, 3)])
# What the decoder needs of them for one file. Without any, `count` is 0.
VISIT = np.dtype(
    [
        ("first", np.int64),
        ("count", np.int64),
        ("spacing", np.int64),  # in MCUs, along a row
        ("is_known", np.int64),  # or else the decoder fills them in
    ]
)
# On ImageNet, entries twice as close saved no measurable time.
_BYTES_AN_ENTRY = 1024
# A shorter scan is read in about the time that it takes to look it up.
_LEAST_BYTES = 4096
_KEY = np.frombuffer(secrets.token_bytes(4 * KEY_WORDS), np.uint32)


class EntryPoints:
    """Those of a run of files. `images` are of layout.IMAGE, for these `rows`."""

    def __init__(self, memo: Memo | None, images: np.ndarray, files: Ragged, rows: np.ndarray) -> None:
        self._memo = memo
        self.visits, prints = np.zeros(len(rows), VISIT), np.empty((len(rows), 2), np.uint64)
        total = _survey(images, files.data, files.starts[rows], memo is not None, _KEY, self.visits, prints)
        self.entries = np.empty(total, ENTRY)
        self._bytes = self.entries.view(np.uint8).data
        self._unknown: list[tuple[int, bytes, slice]] = []
        if memo is None or not total:
            return
        numbers = np.flatnonzero(self.visits["count"])
        keys, is_known = prints[numbers].view("V16").ravel().tolist(), self.visits["is_known"]
        found = zip(numbers.tolist(), self.visits[numbers].tolist(), keys, memo.recall(keys), strict=True)
        for number, (first, count, *_), key, note in found:
            place = slice(first * ENTRY.itemsize, (first + count) * ENTRY.itemsize)
            if note is None:
                self._unknown.append((number, key, place))
            else:
                self._bytes[place], is_known[number] = note, True

    def keep(self, verdicts: np.ndarray) -> None:
        """Once the decoder has run. There is a verdict for each image."""
        if self._memo is not None and self._unknown:
            sound = (verdicts == COMPLETE).tolist()
            self._memo.keep({key: bytes(self._bytes[place]) for number, key, place in self._unknown if sound[number]})


@native
def _survey(
    images: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    has_memo: bool,
    key: np.ndarray,
    visits: np.ndarray,
    prints: np.ndarray,
) -> int:
    """Returns the number of entries. Where they lie follows from the file alone, and not from its window."""
    total = 0
    for number in range(len(images)):
        image, visit = images[number], visits[number]
        nbytes, columns, mcus = image["size"] - image.scan, image.mcus_a_row, image.blocks // image.mcu_blocks
        visit.spacing = columns
        if has_memo and nbytes >= _LEAST_BYTES and image.kept_mcus[0] * image.kept_mcus[1] < mcus:
            rows = mcus // columns
            visit.spacing = -(-columns // max(nbytes // (rows * _BYTES_AN_ENTRY), 1))
            visit.first, visit.count = total, rows * -(-columns // visit.spacing)
            total += visit.count
            fingerprint(data, starts[number], image["size"], key, prints[number])
    return total

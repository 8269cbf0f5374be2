"""Decodes a batch of clips on CPU threads. The readers and the decoder share this."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.data.formats.video.clips import ChangedError, Clip
from feedline_server.data.formats.video.library import VideoError, require_av
from feedline_server.graph.context import Batch, MismatchError, SampleError
from feedline_server.graph.hangs import limited, run_watched
from feedline_server.graph.ragged import Ragged

LONGEST_CLIP = 1 << 16

# The most that a decoder refers to, and those on their way out.
_FRAMES_IN_A_DECODER = 20


@dataclass(frozen=True)
class CodedClips:
    """A batch of clips that have been read, and not yet decoded."""

    clips: Sequence[Clip]
    data: Ragged  # each clip's spans

    @property
    def shapes(self) -> np.ndarray:
        """FHWC, upright."""
        return np.array([(len(clip.frames), *clip.track.shape, 3) for clip in self.clips], np.int64)

    def decode(self, batch: Batch, store: Callable[[int, int, np.ndarray, Any], None]) -> None:
        """Gives `store` a row, a count of its frames so far, the places in its clip of the next, and that frame.

        It is called on many threads.
        """
        batch.claim(_FRAMES_IN_A_DECODER * sum(sorted(map(_frame_bytes, self.clips))[-(os.cpu_count() or 1) :]))

        def decode_row(row: int) -> None:
            clip, data = self.clips[row], self.data[row]
            frames, decoded_bytes = clip.decode(data), clip.decoded_frames * _frame_bytes(clip)
            for count in itertools.count():
                with limited(row, data, decoded_bytes):
                    found = next(frames, None)
                if found is None:
                    return
                store(row, count, np.flatnonzero(clip.frames == found[0]), found[1])

        for_each_row(batch, lambda row: run_watched(lambda: decode_row(row)))


def for_each_row(batch: Batch, work: Callable[[int], None]) -> None:
    """On the CPU's threads. Each row is enough work to be handed out alone."""

    def run(rows: slice) -> None:
        try:
            with blaming_row(rows.start):
                work(rows.start)
        except SampleError as error:
            error.row = 0  # of its run
            raise

    batch.in_parallel(run, np.ones(len(batch), np.int64), 1)


@contextlib.contextmanager
def blaming_row(row: int) -> Iterator[None]:
    try:
        yield
    except ChangedError as error:
        raise MismatchError(row, str(error)) from None
    except VideoError as error:
        raise SampleError(row, str(error)) from None


def _frame_bytes(clip: Clip) -> int:
    bits = require_av().VideoFormat(clip.track.pixel_format).padded_bits_per_pixel
    return clip.track.width * clip.track.height * bits // 8

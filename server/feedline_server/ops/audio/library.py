"""The one module that reaches libsndfile, which is loaded only when a file needs it."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._memfd import has_memfd, memfd
from feedline_server.graph.context import SampleError
from feedline_server.graph.ragged import Ragged


@contextlib.contextmanager
def opened(files: Ragged, row: int) -> Iterator[Any]:
    """A `soundfile.SoundFile`, whose errors become SampleError."""
    import soundfile

    try:
        with _as_file(files[row]) as file, soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise SampleError(row, f"the file is damaged, or of a kind that libsndfile cannot decode: {cause}.") from None


def decode(files: Ragged, row: int, out: np.ndarray) -> None:
    """`out` has the shape [frames, channels] that the header gave."""
    with opened(files, row) as sound:
        count = len(sound.read(out=out)) if (sound.frames, sound.channels) == out.shape else 0
    if count != len(out):
        raise SampleError(row, f"the file is damaged: only {count:,} of its {len(out):,} frames can be decoded.")


@contextlib.contextmanager
def _as_file(contents: np.ndarray) -> Iterator[Any]:
    """A path, if possible: each read of a Python object would have to wait for the GIL."""
    if not has_memfd():
        yield io.BytesIO(contents.data)
        return
    with open(memfd("sound"), "wb") as file:
        file.write(contents.data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"

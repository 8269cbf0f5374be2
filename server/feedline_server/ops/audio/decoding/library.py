"""The one module that reaches libsndfile, which is loaded only when a file needs it."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline._transport.memfd import has_memfd, memfd
from feedline_server.graph.context import SampleError


class Part(NamedTuple):
    """The bytes of a file that the library gets."""

    start: int
    end: int
    padded: int = 0  # zeros follow them, up to this size


@contextlib.contextmanager
def opened(file: np.ndarray, row: int, part: Part, name: str | None = None) -> Iterator[Any]:
    """A `soundfile.SoundFile`, whose errors become SampleError. `name` is for a format that it may not know."""
    import soundfile

    sound = None
    try:
        with _as_file(file[part.start : part.end], part.padded) as path, soundfile.SoundFile(path) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        if sound is not None or name is None:
            raise SampleError(row, f"the file is damaged: {cause}.") from None
        # Its errors call a coding that it lacks malformed, so they cannot tell one from damage.
        raise cannot_decode(row, name) from None


def cannot_decode(row: int, name: str) -> SampleError:
    way_out = "Convert it to FLAC or WAV, as with `ffmpeg -i FILE out.flac`."
    return SampleError(row, f"the file's format is {name}, which libsndfile cannot decode. {way_out}")


def decode(file: np.ndarray, row: int, part: Part, out: np.ndarray, first: int = 0) -> None:
    """`out` has the shape [frames, channels], for the frames from `first` on."""
    with opened(file, row, part) as sound:
        if first:  # some codings cannot seek
            sound.seek(first) if sound.seekable() else sound.read(first, "int16")
        count = len(sound.read(out=out)) if sound.channels == out.shape[1] else 0
    if count != len(out):
        raise SampleError(row, f"the file is damaged: only {count:,} of its {len(out):,} frames can be decoded.")


@contextlib.contextmanager
def _as_file(contents: np.ndarray, padded: int) -> Iterator[Any]:
    """A path, if possible: each read of a Python object would have to wait for the GIL."""
    if not has_memfd():
        yield io.BytesIO(contents.tobytes().ljust(padded, b"\0"))
        return
    with open(memfd("sound"), "wb") as file:
        file.write(contents.data)
        file.truncate(max(padded, len(contents)))
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"

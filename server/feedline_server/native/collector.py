"""Says when garbage is collected, which is a fifth of an import's time, and when the system gets its memory back."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

# Python's own is 700 or 2,000. The garbage among this many new objects takes some 20 MB.
_NEW_OBJECTS = 100_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For a block that makes many objects and keeps most of them."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _NEW_OBJECTS))  # 0 turns collections off
    try:
        yield
    finally:
        if before[0] < _NEW_OBJECTS:  # or else another thread's block, which may have ended by now, has raised it
            gc.set_threshold(before[0])


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For the imports of one of Feedline's own processes. No later collection looks at what there is by its end."""
    with rare_collections():
        yield
        gc.freeze()


def trim_heap() -> None:
    """glibc would keep what each thread once allocated."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

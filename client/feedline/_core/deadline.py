"""A timeout that several waits share."""

import time


class Deadline:
    """With `pauses`, the time in which a worker compiles does not count."""

    def __init__(self, seconds: float, pauses: bool = False) -> None:
        self.seconds = seconds
        self._at = time.monotonic() + seconds
        self._pauses = pauses
        self._whole: Deadline | None = None

    @property
    def left(self) -> float:
        return max(0.0, self._at - time.monotonic())

    def part(self, seconds: float) -> "Deadline":
        """For one of the waits. Its pauses are this one's too."""
        part = Deadline(seconds, self._pauses)
        part._whole = self
        return part

    def pause(self, seconds: float) -> None:
        """A worker has been compiling for that long."""
        if self._pauses:
            self._at += seconds
        if self._whole:
            self._whole.pause(seconds)

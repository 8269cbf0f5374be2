"""Which frames a clip has."""

import math
from dataclasses import dataclass

import numpy as np

from feedline_server.data.formats.video.index import Index

PAD_MODES = ["none", "constant", "edge", "repeat", "reflect_1001", "symmetric", "reflect_101", "reflect"]


@dataclass(frozen=True)
class Timeline:
    """The frames from `first` up to `end`. Its places are those frames or, with `fps`, evenly spaced moments."""

    index: Index
    first: int
    end: int
    fps: float | None = None

    def __len__(self) -> int:
        if self.fps is None or self.end <= self.first:
            return max(self.end - self.first, 0)
        end = self.index.duration if self.end == self.index.frames else self._time_of(self.end)
        return min(max(math.ceil((end - self._time_of(self.first) - self.index.slack) * self.fps), 1), 2**48)

    def frames(self, places: np.ndarray, pad_mode: str) -> np.ndarray:
        """Places that lie outside are moved inside, or give -1 if the padding is constant."""
        count = len(self)
        if pad_mode in ("edge", "repeat"):
            places = np.clip(places, 0, count - 1)
        elif pad_mode in ("reflect_1001", "symmetric"):
            places = np.minimum(places % (2 * count), ~places % (2 * count))
        elif pad_mode in ("reflect_101", "reflect"):
            period = max(2 * count - 2, 1)
            places = np.minimum(places % period, -places % period)
        is_inside = (places >= 0) & (places < count)
        frames = np.where(is_inside, self.first + places, -1)
        if self.fps is not None and is_inside.any():
            shown = self.index.frames_at(self._time_of(self.first) + places[is_inside] / self.fps)
            frames[is_inside] = np.minimum(shown, self.end - 1)
        return frames

    def _time_of(self, frame: int) -> float:
        return float(self.index.seconds(np.array([frame]))[0]) if frame else 0.0

"""Boxes of random area and shape, as RandomResizedCrop and RandomErasing try them."""

from collections.abc import Callable

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch
from feedline_server.ops.random.base import RandomOperator
from feedline_server.ops.torchvision.base import require_count

_TRIES = 10
BOX_DRAWS = 2 + 2 * _TRIES


class RandomBox(RandomOperator):
    scale: list[float]
    ratio: list[float]

    def check(self) -> None:
        super().check()
        require_count(self, "scale", 2)
        require_count(self, "ratio", 2)
        if min(self.ratio) < 1e-9:
            raise ArgumentError(f"both ends of 'ratio' must be above 0, not {self.ratio}.")

    def try_boxes(
        self, batch: Batch, sides: np.ndarray, fits: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The corner and size of each sample's first box that fits, and whether one does.

        `ratio` is the box's second side over its first. `fits` compares a box's sides with the image's.
        """
        draws = rng.uniform(self.sample_keys(batch), BOX_DRAWS).reshape(len(batch), -1, 2)
        places, tries = draws[:, 0], draws[:, 1:]
        (least, most), (narrowest, widest) = self.scale, self.ratio
        areas = sides.prod(axis=1, keepdims=True) * (least + tries[..., 0] * (most - least))
        ratios = narrowest * (widest / narrowest) ** tries[..., 1]
        boxes = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)))
        fitting = np.all(fits(boxes, sides[:, None]), axis=2)
        sizes = np.minimum(boxes[np.arange(len(batch)), fitting.argmax(axis=1)], sides).astype(np.int64)
        return placed(places, sides - sizes), sizes, np.any(fitting, axis=1)


def placed(draws: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Whole numbers from 0 to `room`, all equally likely."""
    return (draws * (room + 1)).astype(np.int64)

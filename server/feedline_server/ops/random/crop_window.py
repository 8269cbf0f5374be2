"""The random window of Inception-style augmentation, shared by the operators that cut one."""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data import keys
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg
from feedline_server.ops.random.base import RandomOperator


class RandomWindow(RandomOperator):
    random_area: list[float] = Arg(
        "float", "The least and greatest share of the image's area.", [0.08, 1.0], many=True, minimum=0, maximum=1
    )
    random_aspect_ratio: list[float] = Arg(
        "float", "The least and greatest width over height.", [0.75, 1.333333], many=True, minimum=0
    )
    num_attempts: int = Arg(
        "int", "Tries before the largest window of an allowed ratio is taken.", 10, minimum=1, maximum=10_000
    )

    def check(self) -> None:
        super().check()
        for name in ("random_area", "random_aspect_ratio"):
            ends = getattr(self, name)
            if len(ends) not in (1, 2) or not 1e-9 < ends[0] <= ends[-1]:
                raise ArgumentError(f"'{name}' needs a lower and an upper end, both above 0, not {ends}.")

    def windows(self, batch: Batch, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For images of these heights and widths, each window's top left corner and its size."""
        draws = keys.uniform(self.sample_keys(batch), 2 + 2 * self.num_attempts).reshape(len(batch), -1, 2)
        place, tries = draws[:, 0], draws[:, 1:]
        height, width = np.maximum(extents, 1).T.astype(np.float64)
        smallest, largest = self.random_area[0], self.random_area[-1]
        narrowest, widest = self.random_aspect_ratio[0], self.random_aspect_ratio[-1]

        area = (height * width)[:, None] * (smallest + tries[..., 0] * (largest - smallest))
        ratio = narrowest * (widest / narrowest) ** tries[..., 1]
        sizes = np.maximum(1, np.rint(np.sqrt(np.stack([area / ratio, area * ratio], axis=-1))))
        fits = (sizes <= extents[:, None]).all(axis=-1)

        nearest = np.clip(width / height, narrowest, widest)
        fallback = np.stack([np.minimum(height, width / nearest), np.minimum(width, height * nearest)], axis=-1)
        fallback *= np.sqrt(np.minimum(1, largest * height * width / fallback.prod(axis=1)))[:, None]
        fallback = np.minimum(np.maximum(1, np.rint(fallback)), extents)

        first_fit = sizes[np.arange(len(batch)), fits.argmax(axis=1)]
        size = np.where(fits.any(axis=1)[:, None], first_fit, fallback).astype(np.int64)
        return (place * (extents - size + 1)).astype(np.int64), size

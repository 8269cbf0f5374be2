"""Times the CIFAR recipe, where overhead decides, beside DALI: pad 32x32 by 4, crop at random, flip and normalise.

The samples come from PNG files, from JPEG files and, in-process, from arrays. They are shrunk parts of the demo's
photographs. race.py says how they are timed.
"""

import itertools
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from race import Race, Settings, parser_for

from feedline_server.recipe import PHOTOS

MEAN, STD = [125.3, 123.0, 113.9], [63.0, 62.1, 66.7]
_EPOCH = 50_000  # CIFAR's
_SOURCES = ("png", "jpeg", "arrays")


def pictures(count: int) -> np.ndarray:
    random, photos = np.random.default_rng(0), [Image.open(path) for path in sorted(PHOTOS.glob("*.jpg"))]
    tiles = []
    for photo in itertools.islice(itertools.cycle(photos), count):
        side = int(random.integers(min(photo.size) // 3, min(photo.size)))
        left, top = random.integers(0, np.array(photo.size) - side).tolist()
        tiles.append(np.asarray(photo.resize((32, 32), box=(left, top, left + side, top + side))))
    return np.stack(tiles)


def recipe(samples: list[str] | np.ndarray, batch_size: int, package: Any, settings: Settings) -> Any:
    """`samples` are the names of files, or batches of pixels."""
    fn = package.fn

    @package.pipeline_def(batch_size=batch_size, **settings.for_pipeline())
    def graph() -> Any:
        if isinstance(samples, list):
            files, *labels = fn.readers.file(files=samples, random_shuffle=True, dont_use_mmap=not settings.mmap)
            images = fn.decoders.image(files)
        else:
            images, labels = (
                fn.external_source(lambda step: samples[step % len(samples)], layout="HWC", no_copy=True),
                [],
            )
        images = fn.crop(images, crop=[40, 40], out_of_bounds_policy="pad")
        place = {name: fn.random.uniform(range=[0.0, 1.0]) for name in ("crop_pos_x", "crop_pos_y")}
        flip = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, crop=[32, 32], **place, mirror=flip, mean=MEAN, std=STD), *labels

    return graph()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, batch_size=512, seconds=2)
    parser.add_argument("--sources", nargs="+", choices=_SOURCES, default=_SOURCES)
    options = parser.parse_args(arguments)

    race, pixels = Race(parser, options), pictures(4 * options.batch_size)
    for source in options.sources:
        print(f"\nFrom {source}:")
        if source == "arrays":
            race.run(partial(recipe, pixels.reshape(4, -1, 32, 32, 3), options.batch_size))
            continue
        with tempfile.TemporaryDirectory() as folder:
            files = [f"{folder}/{number}.{source}" for number in range(len(pixels))]
            for name, tile in zip(files, pixels, strict=True):
                Image.fromarray(tile).save(name, quality=90)
            graph = partial(recipe, files * -(-_EPOCH // len(files)), options.batch_size)
            with race.served(graph, Path(folder), ["shm", "tcp"]) as contenders:
                race.run(graph, contenders)


if __name__ == "__main__":
    main()

"""The ResNet-50 input recipe and a few photographs, for the demo and for testing a machine."""

from pathlib import Path
from typing import Any

from feedline import DataNode, Pipeline, fn, types

PHOTOS = Path(__file__).with_name("photos")
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
# The photographs are listed this many times, so that batches are full.
_REPEATS = 256


def photo_files() -> list[Path]:
    return sorted(PHOTOS.glob("*.jpg"))


def augment(jpegs: DataNode) -> tuple[DataNode, DataNode]:
    """The decoded crops, and what a model takes."""
    crops = fn.decoders.image_random_crop(jpegs, device="mixed")
    return crops, to_model_input(crops)


def to_model_input(crops: DataNode) -> DataNode:
    images = fn.resize(crops, size=[224, 224])
    return fn.crop_mirror_normalize(images, dtype=types.FLOAT16, mirror=fn.random.coin_flip(), mean=MEAN, std=STD)


def recipe(batch_size: int, on_photos: bool) -> Pipeline:
    """It reads the data root, which is PHOTOS or else holds class folders."""
    names = [file.name for file in photo_files()]
    listed = {"files": names * _REPEATS, "labels": list(range(len(names))) * _REPEATS}
    reader: dict[str, Any] = listed if on_photos else {"file_root": "."}
    jpegs, labels = fn.readers.file(**reader, random_shuffle=True)
    pipeline = Pipeline(batch_size, seed=7, output_names=["images", "labels"])
    pipeline.set_outputs(augment(jpegs)[1], labels)
    return pipeline

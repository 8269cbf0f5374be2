"""The recipe, and the files that it reads, shared by the benchmarks."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import feedline
from feedline import fn, types
from feedline.auto_aug.rand_augment import rand_augment
from feedline_server.recipe import MEAN, STD


def parser_for(description: str | None, devices: Sequence[str] = ("cpu", "gpu")) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=folder_of_jpegs, help="JPEG files, at any depth")
    parser.add_argument("--device", choices=devices, default="cpu")
    return parser


def jpeg_files(folder: Path, least: int = 1) -> list[str]:
    """The folder's JPEG files, repeated until there are at least `least`."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")]
    return sorted(names) * -(-least // max(len(names), 1))


def recipe(
    files: list[str] | None, size: int, layout: str = "CHW", augments: bool = False, **settings: Any
) -> feedline.Pipeline:
    """Without `files`, it reads the class folders of the data root."""
    labelled: Any = {"files": files, "labels": [i % 1000 for i in range(len(files))]} if files else {"file_root": "."}
    jpegs, labels = fn.readers.file(**labelled, random_shuffle=True)
    images = fn.resize(fn.decoders.image_random_crop(jpegs, device="mixed"), size=[size, size])
    if augments:
        images = rand_augment(images, n=2, m=9, shape=(size, size))
    images = fn.crop_mirror_normalize(
        images, dtype=types.FLOAT16, output_layout=layout, mirror=fn.random.coin_flip(), mean=MEAN, std=STD
    )
    pipeline = feedline.Pipeline(**settings)
    pipeline.set_outputs(images, labels)
    return pipeline


def folder_of_jpegs(name: str) -> Path:
    if not jpeg_files(folder := Path(name).resolve()):
        raise argparse.ArgumentTypeError(f"{folder} holds no JPEG files")
    return folder

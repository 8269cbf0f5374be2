"""Holds the graphs that stand in for torchvision's evaluation recipes against torchvision, on an ImageFolder.

It fails if any image is more than a mean of 1 level away. The last rows are DALI's operators with the same sizes.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torchvision import datasets, transforms
from torchvision.transforms import v2

import feedline
from feedline import DataNode, fn, types
from feedline.plugin._torchvision import native_recipe

_TARGET = 1
_FILTERS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}


def recipes(interpolation: str, shorter: int, side: int) -> dict[str, Any]:
    mode = transforms.InterpolationMode(interpolation)
    in_v1 = [transforms.Resize(shorter, mode), transforms.CenterCrop(side)]
    return {
        "PIL images": transforms.Compose([*in_v1, transforms.PILToTensor()]),
        "tensors, v1": transforms.Compose([transforms.PILToTensor(), *in_v1]),
        "tensors, v2": v2.Compose([v2.ToImage(), v2.Resize(shorter, mode), v2.CenterCrop(side)]),
    }


def by_dalis_operators(dataset: Any, interpolation: str, shorter: int, side: int) -> DataNode:
    files, _ = fn.readers.file(files=[path for path, _ in dataset.samples])
    images = fn.resize(fn.decoders.image(files), resize_shorter=shorter, interp_type=_FILTERS[interpolation])
    return fn.crop_mirror_normalize(images, crop=[side, side], dtype=types.UINT8)


def differences(images: DataNode, dataset: Any, device: str) -> Iterator[tuple[float, int]]:
    """For each image, the mean and the greatest."""
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(images.gpu() if device == "gpu" else images)
    for index in range(len(dataset)):
        distance = np.abs(pipeline.run()[0].at(0).astype(int) - dataset[index][0].numpy())
        yield distance.mean(), distance.max()


def report(name: str, found: Iterator[tuple[float, int]]) -> float:
    means, greatest = np.array(list(found)).T
    print(f"| {name} | {means.mean():.3f} | {means.max():.3f} | {greatest.max():.0f} |")
    return means.max()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder of images for each class")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--resize", type=int, default=256, help="the shorter side")
    parser.add_argument("--crop", type=int, default=224)
    parser.add_argument("--most", type=int, help="look at only so many files")
    options = parser.parse_args(arguments)
    dataset, sizes = datasets.ImageFolder(options.folder), (options.resize, options.crop)
    dataset.samples = dataset.samples[: options.most]

    print(f"{len(dataset)} images; differences in levels of 255")
    print("| Recipe | Mean | Worst image's mean | Worst pixel |\n|---|---|---|---|")
    worst = 0.0
    for interpolation in _FILTERS:
        for name, dataset.transform in recipes(interpolation, *sizes).items():
            if isinstance(recipe := native_recipe(dataset), str):
                sys.exit(recipe)
            found = differences(recipe.outputs()[0], dataset, options.device)
            worst = max(worst, report(f"{interpolation}, {name}", found))
    for interpolation in _FILTERS:
        dataset.transform = recipes(interpolation, *sizes)["PIL images"]
        images = by_dalis_operators(dataset, interpolation, *sizes)
        report(f"{interpolation}, PIL images, by `fn.resize`", differences(images, dataset, options.device))
    if worst > _TARGET:
        sys.exit(f"an image is a mean of {worst:.2f} levels from torchvision's, and the target is {_TARGET}.")


if __name__ == "__main__":
    main()

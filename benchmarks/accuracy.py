"""Compares decoding, and a resize to 224x224, with Pillow over a folder of class folders or images.

It then overwrites 64 random bytes in the second half of each file, and counts the files that are refused.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image, ImageOps

import feedline
from feedline import fn
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.self_test import choose_gpu
from feedline_server.ops.decoders import on_cpu, on_gpu


def files_in(folder: Path) -> list[Path]:
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.readers.file(file_root=str(folder))[0])
    (listing,) = list_dataset(CheckedGraph(pipeline.to_dict()), Roots())
    return [folder / listing.name(index) for index in range(len(listing))]


def pillow(file: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def refuses(decode: Callable[[bytes], Any], file: bytes) -> bool:
    with contextlib.suppress(feedline.DataError, OSError):
        decode(file)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--most", type=int, help="look at only so many files")
    options = parser.parse_args()
    gpu, where = choose_gpu(options.device, 0)
    files = files_in(options.folder)[: options.most]
    print(f"{len(files)} files on {where}")

    pipeline = feedline.Pipeline(1, seed=0)
    decoded = fn.decoders.image(fn.external_source(name="file"))
    pipeline.set_outputs(decoded, fn.resize(decoded, size=[224, 224], device=options.device))

    def decode(file: bytes) -> list[np.ndarray]:
        return [output.at(0) for output in pipeline.run(file=[np.frombuffer(file, np.uint8)])]

    exact, means = 0, []
    module, name = (on_gpu, "decode_on_cpu") if gpu else (on_cpu, "decode_window")
    with mock.patch.object(module, name, wraps=getattr(module, name)) as fallback:
        for file in map(Path.read_bytes, files):
            (whole, small), picture = decode(file), pillow(file)
            exact += np.array_equal(whole, np.asarray(picture))
            resized = np.asarray(picture.resize((224, 224), Image.Resampling.BILINEAR))
            means.append(np.abs(small.astype(int) - resized).mean())
    print(f"decoded exactly as Pillow does: {exact}")
    print(f"left to {'the CPU' if gpu else 'the libraries'}: {fallback.call_count}")
    print(f"difference from Pillow's bilinear resize, in levels: mean {np.mean(means):.3f}, worst {max(means):.3f}")

    random, refused = np.random.default_rng(0), np.zeros(2, int)
    for file in map(Path.read_bytes, files):
        at = random.integers(len(file) // 2, len(file))
        damaged = file[:at] + random.integers(0, 255, 64, np.uint8).tobytes() + file[at + 64 :]
        refused += refuses(decode, damaged), refuses(pillow, damaged)
    print(f"refused once damaged: {refused[0]}, and by Pillow {refused[1]}")
    if exact < len(files):
        sys.exit(f"{len(files) - exact} files were not decoded as Pillow does.")


if __name__ == "__main__":
    main()

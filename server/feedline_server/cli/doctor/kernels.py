"""Holds each family of GPU kernels against the CPU.

Each has a process of its own, which runs this module: a faulty kernel breaks its CUDA context, or hangs.
"""

import concurrent.futures
import importlib.util
import io
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedline import DataNode, FeedlineError, fn, types
from feedline._graph.nodes import add_node
from feedline.auto_aug import augmentations
from feedline.auto_aug.core import select
from feedline_server.cli.doctor.finding import Finding
from feedline_server.data.formats.video.library import require_av
from feedline_server.engine.device import Gpu
from feedline_server.engine.machine import usable_cores
from feedline_server.engine.self_test import compare_with_cpu
from feedline_server.recipe import photo_files

# Each has a CUDA context, of some hundreds of megabytes.
_MOST_PROCESSES = 8
_MOST_SECONDS = 300


class Family(NamedTuple):
    graph: Callable[[DataNode], Sequence[DataNode]]
    tolerance: float  # 1 where pixels are rounded from floats, which may go either way
    files: Callable[[], list[np.ndarray]] | None = None  # it takes these, and not pixels


def _photos() -> list[Image.Image]:
    photos = enumerate(map(Image.open, photo_files()))
    return [photo.resize((97 + 13 * number, 70 - 5 * number)) for number, photo in photos]


def _videos() -> list[np.ndarray]:
    """Each is turned another way, and every other one has an odd height."""
    av, files = require_av(), []
    for number, photo in enumerate(_photos()):
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            stream = container.add_stream("mpeg4", 25, width=photo.width, height=photo.height)
            stream.set_display_rotation(90 * number)
            container.mux(stream.encode(av.VideoFrame.from_image(photo)) + stream.encode())
        files.append(np.frombuffer(file.getvalue(), np.uint8))
    return files


def _audio(pixels: DataNode) -> list[DataNode]:
    sound = fn.audio_resample(fn.reshape(pixels, shape=[-1]), scale=0.9, dtype=types.FLOAT)
    return [fn.mel_filter_bank(fn.spectrogram(fn.preemphasis_filter(sound), power=1))]


def _blur(side: int) -> np.ndarray:
    return np.full((side, side), 1 / side**2, np.float32)


def _every_augmentation(pixels: DataNode) -> list[DataNode]:
    """The four samples take them in turn. The conversion shows the graph that they have three channels."""
    images = fn.color_space_conversion(pixels, image_type=types.RGB, output_type=types.BGR)
    a, turn = augmentations, pixels.shape()[0] % 4
    suites = (a.rotate, a.sharpness, a.color, a.solarize), (a.brightness, a.contrast, a.auto_contrast, a.equalize)
    return [select(suite, turn, images, magnitude_bin=1, num_magnitude_bins=3) for suite in suites]


FAMILIES = {
    "jpeg": Family(
        lambda x: [fn.decoders.image(x)], 0, lambda: [np.fromfile(file, np.uint8) for file in photo_files()]
    ),
    "video": Family(lambda x: [fn.decoders.video(x)], 0, _videos),
    "resize": Family(lambda x: [fn.resize(x, size=[48, 160]), fn.crop_mirror_normalize(x, crop=[32, 32], mirror=1)], 1),
    "audio": Family(_audio, 1e-3),
    "warp": Family(lambda x: [fn.rotate(x, angle=5), fn.jitter(x)], 1),
    "colour": Family(lambda x: [fn.hue(x, hue=30), fn.equalize(x)], 1),
    "filter": Family(lambda x: [fn.filter(x, _blur(3)), fn.filter(x, _blur(9)), fn.gaussian_blur(x, sigma=1)], 1),
    "rank": Family(lambda x: [fn.experimental.median_blur(x), fn.experimental.dilate(x)], 0),
    "compression": Family(lambda x: [fn.jpeg_compression_distortion(x)], 0),
    "clahe": Family(lambda x: [fn.clahe(x, tiles_x=2, tiles_y=2, clip_limit=2)], 0),
    "debayer": Family(lambda x: [fn.debayer(x[:32, :32, 0], blue_position=0)], 0),
    "noise": Family(lambda x: [fn.noise.gaussian(x, stddev=9), fn.noise.shot(x), fn.noise.salt_and_pepper(x)], 1),
    "reductions": Family(lambda x: [fn.reductions.sum(x)], 0),
    "arithmetic": Family(lambda x: [x * [1, 2, 3], fn.lookup_table(x, keys=[128], values=[1.0])], 0),
    "gather": Family(lambda x: [x[::-1]], 0),
    "join": Family(lambda x: [fn.cat(x, x), fn.stack(x, x, axis=-1)], 0),
    "paste": Family(lambda x: [fn.grid_mask(x, tile=16), fn.multi_paste(x, x)], 0),
    "augmentations": Family(_every_augmentation, 1),
    "torchvision": Family(lambda x: [add_node("torchvision.rand_augment", [x], {"num_ops": 8})], 1),
}


def check_kernels() -> Iterator[Finding]:
    pool = concurrent.futures.ThreadPoolExecutor(min(usable_cores(), _MOST_PROCESSES))
    try:
        yield from pool.map(_in_a_process, FAMILIES)
    finally:
        pool.shutdown(cancel_futures=True)


def _in_a_process(family: str) -> Finding:
    name, command = f"kernels {family}", [sys.executable, "-P", "-m", __name__, family]
    if family == "video" and not importlib.util.find_spec("av"):
        return Finding(name, "skipped", "the extra `video` is not installed.")
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(name, "failed", f"no result within {_MOST_SECONDS} s.")
    if result.returncode:
        said = " ".join(result.stderr.split())[-500:]
        return Finding(name, "failed", said or f"the process ended with status {result.returncode}.")
    difference = json.loads(result.stdout.splitlines()[-1])
    detail = f"within {difference:.2g} of the CPU" if difference else "equal to the CPU"
    return Finding(name, "ok", detail, {"difference": difference})


def difference_from_cpu(gpu: Gpu, family: Family) -> float:
    samples = family.files() if family.files else list(map(np.asarray, _photos()))

    def graph(batch: DataNode) -> list[tuple[DataNode, float]]:
        return [(output, family.tolerance) for output in family.graph(batch)]

    return compare_with_cpu(gpu, graph, samples, "" if family.files else "HWC")


if __name__ == "__main__":
    try:
        print(json.dumps(difference_from_cpu(Gpu(0), FAMILIES[sys.argv[1]])))
    except FeedlineError as error:
        sys.exit(str(error))

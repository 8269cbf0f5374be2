"""Times the ResNet-50 input recipe through the service, beside DALI and the PyTorch DataLoader.

Each contender lives in a process of its own for the whole run, on the same cores. They take turns, round
after round, so that a slow spell of the machine falls on all of them. The result is the median of the
rounds, with each contender's ratio to DALI in the same round. Peers that are not installed are left out.
"""

import argparse
import contextlib
import importlib.util
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.engine.cpu import usable_cores

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
# Enough for every contender to use up what it prefetched while it rested: two batches for each worker or stage.
SKIPPED_BATCHES = 6


@dataclass(frozen=True)
class Setup:
    files: list[str]
    url: str
    batch_size: int
    threads: int
    on_gpu: bool


def recipe(package: Any, setup: Setup) -> Any:
    """The one definition serves Feedline and DALI."""
    fn, types = package.fn, package.types

    @package.pipeline_def(batch_size=setup.batch_size, num_threads=setup.threads, device_id=0 if setup.on_gpu else None)
    def graph() -> Any:
        jpegs, labels = fn.readers.file(files=setup.files, random_shuffle=True)
        images = fn.decoders.image_random_crop(jpegs, device="mixed" if setup.on_gpu else "cpu")
        images = fn.resize(images, size=[224, 224])
        dtype = types.FLOAT16 if setup.on_gpu else types.FLOAT
        return fn.crop_mirror_normalize(images, dtype=dtype, mirror=fn.random.coin_flip(), mean=MEAN, std=STD), labels

    return graph()


class TorchImages:
    def __init__(self, files: list[str]) -> None:
        from torchvision import transforms

        self._files = files
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        normalize = transforms.Normalize([value / 255 for value in MEAN], [value / 255 for value in STD])
        self._transform = transforms.Compose([*steps, normalize])

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        return self._transform(Image.open(self._files[index]).convert("RGB")), index


def batches_of(name: str, setup: Setup) -> Iterator[Any]:
    if name == "DALI":
        return iter(recipe(importlib.import_module("nvidia.dali"), setup).run, None)
    if name == "Feedline in-process":
        return iter(recipe(feedline, setup).run, None)
    if name == "PyTorch DataLoader":
        from torch.utils.data import DataLoader

        options = {"shuffle": True, "drop_last": True, "persistent_workers": True, "multiprocessing_context": "fork"}
        loader = DataLoader(TorchImages(setup.files), setup.batch_size, num_workers=setup.threads, **options)
    else:
        transport = name.removeprefix("Feedline over ")
        framework = "cupy" if transport == "cuda" else "numpy"
        loader = feedline.connect(setup.url).loader(
            "recipe", transport=transport, framework=framework, last_batch="drop"
        )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def contend(name: str, setup: Setup, referee: Connection) -> None:
    batches = batches_of(name, setup)
    skipped = max(SKIPPED_BATCHES, 2 * setup.threads + 2) if name == "PyTorch DataLoader" else SKIPPED_BATCHES
    while seconds := referee.recv():
        for _ in range(skipped):
            next(batches)
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            # A DataLoader's workers finish their batches together, so only whole turns give a true rate.
            for _ in range(setup.threads):
                next(batches)
                count += setup.batch_size
        time.sleep(skipped * setup.batch_size * elapsed / count)  # its prefetching must not run into the next turn
        referee.send(count / elapsed)


def contenders(on_gpu: bool) -> list[str]:
    names = [f"Feedline over {transport}" for transport in ["cuda"] * on_gpu + ["shm", "grpc"]]
    names.append("Feedline in-process")
    for name, module in (("DALI", "nvidia.dali"), ("PyTorch DataLoader", "torchvision")):
        if importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module):
            names.append(name)
        else:
            print(f"{name} is left out: {module} is not installed")
    return names


def race(setup: Setup, rounds: int, seconds: float) -> dict[str, list[float]]:
    context, lanes = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        for name in contenders(setup.on_gpu):
            lanes[name], theirs = context.Pipe()
            process = context.Process(target=contend, args=(name, setup, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(lanes[name].send, 0)
        rates: dict[str, list[float]] = {name: [] for name in lanes}
        for number in range(rounds + 1):
            for name, lane in lanes.items():
                lane.send(seconds if number else 0.1)
                rates[name].append(lane.recv())
    return {name: measured[1:] for name, measured in rates.items()}  # the first round only warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="JPEG files, at any depth")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="for each contender in each round")
    options = parser.parse_args()

    folder = options.folder.resolve()
    files = sorted(str(path) for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        parser.error(f"{folder} holds no JPEG files")
    print(f"{len(files)} files, batch {options.batch_size}, {usable_cores()} cores, device {options.device}")
    files *= -(-20_000 // len(files))  # so that the end of an epoch is as rare as in training
    with (
        tempfile.TemporaryDirectory() as state,
        local_service([folder], Path(state), host="127.0.0.1", port=0, device=options.device, quiet=True) as service,
    ):
        setup = Setup(files, service.url, options.batch_size, usable_cores(), options.device == "gpu")
        feedline.connect(service.url).register("recipe", recipe(feedline, setup))
        rates = race(setup, options.rounds, options.seconds)

    print("| | images/s | Range | Ratio to DALI |\n|---|---|---|---|")
    for name, own in rates.items():
        ratios = [rate / peer for rate, peer in zip(own, rates.get("DALI", []), strict=False)]
        ratio = f"{statistics.median(ratios):.2f}" if ratios else ""
        print(f"| {name} | {statistics.median(own):,.0f} | {min(own):,.0f} to {max(own):,.0f} | {ratio} |")


if __name__ == "__main__":
    main()

"""Times Feedline's DataLoader beside PyTorch's, on the same data set and the same cores.

  native   torchvision's ImageFolder with the standard training recipe, which Feedline turns into a graph
  images   plain Python: PIL decodes and crops a photograph, and the sample is 224x224 floats
  small    plain Python: a dictionary of 128 tokens, a label and a name

Each loader lives in a process of its own, and they take turns, round after round. PyTorch's num_workers first race one
another, and the fastest goes on. Feedline has its defaults, and a private service. The ratio is the median of those
within a round. CPU time and memory count the trainer and every process that it has started. To see all of a private
service's memory, this must run as root.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from workload import folder_of_jpegs, jpeg_files

# So that the end of an epoch is as rare as in training.
_LEAST_EPOCH = 20_000
_KINDS = ("native", "images", "small")
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Turn(NamedTuple):
    rate: float  # samples a second
    cpu_seconds: float  # for each sample


class Images:
    def __init__(self, files: list[str]) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import numpy as np
        import torch
        from PIL import Image

        image = Image.open(self._files[index]).convert("RGB")
        side = random.randint(min(image.size) // 2, min(image.size))
        left, top = (random.randint(0, extent - side) for extent in image.size)
        image = image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255), index % 1000


class Small:
    def __len__(self) -> int:
        return 50 * _LEAST_EPOCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        import torch

        tokens = [(index * 7919 + place * 104_729) % 30_000 for place in range(128)]
        tokens[random.randrange(128)] = 0
        return {"tokens": torch.tensor(tokens), "label": index % 5, "name": f"sample-{index}"}


def dataset_of(kind: str, folder: Path) -> Any:
    if kind == "small":
        return Small()
    files = [str(folder / name) for name in jpeg_files(folder, _LEAST_EPOCH)]
    if kind == "images":
        return Images(files)
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.Normalize(_MEAN, _STD)]))
    dataset.samples *= -(-_LEAST_EPOCH // len(dataset))
    return dataset


def _family() -> list[psutil.Process]:
    own = psutil.Process()
    return [own, *own.children(recursive=True)]


def _cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in _family())


def _memory(is_pytorch: bool) -> dict[str, list[tuple[int, int]]]:
    """The USS and PSS of each process, by what it is."""
    found: dict[str, list[tuple[int, int]]] = {"trainer": [], "python": [], "service": []}
    for process in _family():
        with contextlib.suppress(psutil.AccessDenied):
            # A pool's processes are forks of its template, which calls no sample.
            in_a_pool = (
                "user_code.pool" in " ".join(process.parent().cmdline()) and os.getpgid(process.pid) == process.ppid()
            )
            role = "trainer" if process.pid == os.getpid() else "python" if is_pytorch or in_a_pool else "service"
            found[role].append(((memory := process.memory_full_info()).uss, memory.pss))
    return found


def _contend(kind: str, options: argparse.Namespace, workers: int | None, referee: Connection) -> None:
    """`workers` is PyTorch's num_workers, or None for Feedline. Seconds get a Turn, and None the memory."""
    import torch

    from feedline.plugin.pytorch import DataLoader

    dataset, shared = dataset_of(kind, options.folder), {"shuffle": True, "drop_last": True}
    began = time.perf_counter()
    if workers is None:
        loader: Any = DataLoader(dataset, options.batch_size, persistent_workers=True, **shared)  # type: ignore[arg-type]
        if ("natively on" in loader.explain()) != (kind == "native"):
            raise RuntimeError(loader.explain())
    else:
        forked = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        loader = torch.utils.data.DataLoader(dataset, options.batch_size, num_workers=workers, **shared, **forked)
    batches = (batch for _ in iter(int, 1) for batch in loader)
    next(batches)
    referee.send(time.perf_counter() - began)
    together = max(1, len(os.sched_getaffinity(0)) if workers is None else workers)
    ahead = 2 * together + 2  # what either may have prefetched while it rested
    with contextlib.suppress(EOFError):
        while True:
            if (seconds := referee.recv()) is None:
                referee.send(_memory(workers is not None))
                continue
            for _ in range(ahead + together):
                next(batches)
            used, began, samples = _cpu_seconds(), time.perf_counter(), 0
            while not samples or time.perf_counter() - began < seconds:
                for _ in range(together):
                    next(batches)
                samples += together * options.batch_size
            turn = Turn(samples / (time.perf_counter() - began), (_cpu_seconds() - used) / samples)
            time.sleep(ahead * options.batch_size / turn.rate)  # its prefetching must not run into the next turn
            referee.send(tuple(turn))


class Contender:
    def __init__(self, lane: Connection) -> None:
        self._lane = lane
        self.first_batch: float = lane.recv()
        self.turn(0)  # to warm up

    def turn(self, seconds: float) -> Turn:
        self._lane.send(seconds)
        return Turn(*self._lane.recv())

    def memory(self) -> str:
        """A table's cells."""
        self._lane.send(None)
        found = self._lane.recv()
        trainer, python = (max(found[role], default=None) for role in ("trainer", "python"))
        cells = [f"{one[0] >> 20:,} / {one[1] >> 20:,}" if one else "" for one in (trainer, python)]
        return " | ".join([*cells, f"{sum(pss for role in found.values() for _, pss in role) >> 20:,}"])


@contextlib.contextmanager
def _started(kind: str, options: argparse.Namespace, workers: int | None) -> Iterator[Contender]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_contend, args=(kind, options, workers, theirs))
    try:
        with ours:
            with theirs:
                process.start()
            yield Contender(ours)
    except BaseException:
        process.kill()  # it may be the one that hangs
        raise
    finally:
        process.join()


def _best_workers(kind: str, options: argparse.Namespace) -> int:
    cores = len(os.sched_getaffinity(0))
    tried = options.num_workers or sorted({0, cores, cores + 1, 2 * cores})
    rates = dict.fromkeys(tried, 0.0)
    for workers in tried if len(tried) > 1 else ():
        with _started(kind, options, workers) as contender:
            rates[workers] = contender.turn(options.seconds).rate
        print(f"PyTorch with num_workers={workers}: {rates[workers]:,.0f} a second", flush=True)
    return max(rates, key=rates.__getitem__)


def race(kind: str, options: argparse.Namespace) -> None:
    print(f"\n{kind}:")
    workers = _best_workers(kind, options)
    with _started(kind, options, workers) as pytorch, _started(kind, options, None) as feedline:
        rounds = [(pytorch.turn(options.seconds), feedline.turn(options.seconds)) for _ in range(options.rounds)]
        print("\n| | Samples/s | Range | Ratio | CPU µs a sample | First batch, s | Trainer | One process | All |")
        print("|---" * 9 + "|")
        for place, (name, contender) in enumerate(
            {f"PyTorch, {workers} workers": pytorch, "Feedline": feedline}.items()
        ):
            rates, cpu = zip(*(turns[place] for turns in rounds), strict=True)
            ratio = statistics.median(turns[place].rate / turns[0].rate for turns in rounds)
            speed = f"{statistics.median(rates):,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | {ratio:.2f}"
            cost = f"{statistics.median(cpu) * 1e6:,.1f} | {contender.first_batch:.1f}"
            print(f"| {name} | {speed} | {cost} | {contender.memory()} |")
    print(
        "\nMemory is in MiB: USS / PSS of the trainer and of the largest process that calls the data set; PSS of all."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=folder_of_jpegs, help="a folder of JPEG files for each class")
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--num-workers", type=int, nargs="+", help="those to try for PyTorch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="for each loader in each round")
    options = parser.parse_args(arguments)

    print(f"batch {options.batch_size}, {len(os.sched_getaffinity(0))} cores")
    for kind in options.kinds:
        if kind == "native" and not importlib.util.find_spec("torchvision"):
            print("native is left out: torchvision is not installed")
        else:
            race(kind, options)


if __name__ == "__main__":
    main()

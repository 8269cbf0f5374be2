"""Trains ResNet-50 on one synthetic batch, and on batches from a worker that shares the trainer's device.

The ratio is what input costs the trainer, and the target is 0.95. Each value of --burst has a worker of its own. The
contenders take turns, round after round. Rates are medians, and a ratio is the median of the rounds' own ratios.
"""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from workload import jpeg_files, parser_for, recipe

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.worker.settings import WorkerSettings

PEER = "Synthetic batch"


def convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)
        self.path = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.path(x) + self.shortcut(x))


def resnet50() -> nn.Module:
    layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 1 if block else stride))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def trainer(device: str) -> Callable[[Iterator[Any], int], float]:
    """A function that takes this many steps on the batches, and returns the seconds."""
    on_gpu = device == "cuda"
    torch.backends.cudnn.benchmark = True
    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    scaler = torch.amp.GradScaler(device, enabled=on_gpu)

    def train(batches: Iterator[Any], steps: int) -> float:
        started = time.perf_counter()
        for images, labels in itertools.islice(batches, steps):
            images = images.permute(0, 3, 1, 2)  # HWC is channels-last as it lies
            with torch.autocast(device, torch.float16, enabled=on_gpu):
                loss = nn.functional.cross_entropy(model(images if on_gpu else images.float()), labels[:, 0].long())
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return train


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--bursts", type=int, nargs="+", default=[1, 2, 4, 8], help="values of the worker's --burst")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224, help="the images' side")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=48, help="in each turn; best a multiple of every burst")
    options = parser.parse_args()

    rows, device = options.batch_size, "cuda" if options.device == "gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        print("Nothing is measured: this PyTorch sees no GPU.")
        return
    pipeline = recipe(jpeg_files(options.folder, 400 * rows), options.size, "HWC", batch_size=rows)
    images = torch.randn(rows, options.size, options.size, 3, device=device).half()
    synthetic = images, torch.randint(1000, (rows, 1), dtype=torch.int32, device=device)
    contenders: dict[str, Iterator[Any]] = {PEER: itertools.repeat(synthetic)}
    with contextlib.ExitStack() as stack:
        for burst in options.bursts:
            state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            settings = WorkerSettings(options.device, burst=burst, batch_cache=0)
            service = local_service([options.folder], state, settings, quiet=True)
            client = feedline.connect(stack.enter_context(service).url)
            client.register("recipe", pipeline)
            loader = stack.enter_context(client.loader("recipe", framework="torch", device=device, last_batch="drop"))
            name = f"Feedline over {loader.transport}, --burst {burst}"
            contenders[name] = endless(loader)
        # A worker refills its queues during a turn, as it does in training, so a turn costs what it uses.
        train = trainer(device)
        for batches in contenders.values():
            train(batches, min(options.steps, 2 * max(options.bursts) + 4))
        rounds = [{name: train(one, options.steps) for name, one in contenders.items()} for _ in range(options.rounds)]

    print(f"ResNet-50, batch {rows}, on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}\n")
    print("| | images/s | Range | Ratio to synthetic |\n|---|---|---|---|")
    for name in contenders:
        rates = sorted(rows * options.steps / each[name] for each in rounds)
        ratio = statistics.median(each[PEER] / each[name] for each in rounds)
        print(f"| {name} | {statistics.median(rates):,.0f} | {rates[0]:,.0f} to {rates[-1]:,.0f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()

"""`bench`: a pipeline's rate, and what limits it."""

import contextlib
import json
import time
from typing import Annotated, Any

import typer

import feedline
from feedline._arrays.unpack import outputs_of_varying_shape
from feedline._core.order import RowIterator
from feedline_server.cli.access_options import connected_client
from feedline_server.cli.options import flag, flag_group

# The first batches compile kernels and allocate memory, and more are prefetched in the meantime.
_WARM_UP_BATCHES = 8
_TITLES = {"gpu": "GPU", "cpu": "CPU kernels"}


@flag_group("client", connected_client)
def bench(
    client: feedline.Client,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A registered pipeline.")],
    seconds: Annotated[float, flag("seconds", "How long to pull batches for, after a warm-up.", min=0)] = 10,
    step_ms: Annotated[float, flag("step-ms", "Sleep this long after each batch, as a training step.", min=0)] = 0,
    batch_size: Annotated[int | None, flag("batch-size", "[default: the pipeline's]", min=1)] = None,
    transport: Annotated[str, flag("transport", "auto, cuda, shm or grpc.")] = "auto",
    framework: Annotated[str, flag("framework", "numpy, cupy, torch or jax.")] = "numpy",
    to_device: Annotated[str | None, flag("to-device", "Where the batches should be, such as cuda:0.")] = None,
    as_json: Annotated[bool, flag("json", "Print the loader's statistics as JSON.")] = False,
) -> None:
    """Pull a pipeline's batches, and show the rate and what limits it."""
    options = {"batch_size": batch_size, "transport": transport, "framework": framework, "device": to_device}
    rank = client._rank(name, None, None, rank=0, world_size=1, **options)
    share = rank.join()
    order = RowIterator(share.schedule, share.seed)
    fetcher = rank.fetcher(ragged=outputs_of_varying_shape(share.description))
    with contextlib.closing(fetcher.open(share)):

        def step() -> None:
            fetcher.fetch(order.ahead())
            next(order)
            if step_ms:
                time.sleep(step_ms / 1000)

        for _ in range(_WARM_UP_BATCHES):
            step()
        fetcher.reset_stats()
        deadline = time.perf_counter() + seconds
        step()
        step()  # a trainer's time shows only between two batches
        while time.perf_counter() < deadline:
            step()
        stats = fetcher.stats()
    print(json.dumps(stats, indent=1) if as_json else _report(stats))


def _report(stats: dict[str, Any]) -> str:
    batches, rate = stats["batches"], stats["samples_per_second"]
    written = f"{rate:.2g}" if rate < 5 else f"{rate:,.0f}"
    lines = [
        f"Rate       {written} samples/s, {1000 * stats['seconds'] / batches:,.2f} ms a batch",
        f"Transport  {stats['transport']} from {stats['worker']}. {stats['transport_reason']}",
        "",
    ]
    lines.append(f"{'STAGE':<12}{'MS A BATCH':>11}{'BUSY':>7}")
    for name, stage in stats["stages"].items():
        lines.append(f"{_TITLES.get(name, name):<12}{1000 * stage['seconds'] / batches:>11,.2f}{stage['busy']:>7.0%}")
    return "\n".join([*lines, "", f"Limit: {_TITLES.get(stats['limit'], stats['limit'])}. {stats['advice']}"])

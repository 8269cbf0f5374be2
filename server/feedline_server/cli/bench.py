"""`bench`: a pipeline's rate, and what limits it."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import feedline
from feedline._core.settings import check_pipeline_name
from feedline._graph.inputs import refuse_inputs
from feedline._service.readiness import Wanted, wait_until_ready
from feedline_server.cli.access_options import connected_client
from feedline_server.cli.options import flag, flag_group
from feedline_server.cli.trial import endless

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
    # Until its data set is listed, a pipeline's shapes may be unknown.
    description = wait_until_ready(client._control, check_pipeline_name(name), Wanted(), client._control.timeout)
    refuse_inputs(description)
    with client.loader(
        name,
        rank=0,
        world_size=1,
        version=description["version"],
        batch_size=batch_size,
        ragged=[output["name"] for output in description["outputs"] if None in output["shape"]],
        transport=transport,
        framework=framework,
        device=to_device,
    ) as loader:
        steps = _steps(loader, step_ms / 1000)
        for _ in range(_WARM_UP_BATCHES):
            next(steps)
        loader._stats.reset()
        deadline = time.perf_counter() + seconds
        for count, _ in enumerate(steps):
            if count and time.perf_counter() >= deadline:
                break
        stats = loader.stats()
    print(json.dumps(stats, indent=1) if as_json else _report(stats))


def _steps(loader: feedline.Loader, seconds: float) -> Iterator[None]:
    for _ in endless(loader):
        if seconds:
            time.sleep(seconds)
        yield


def _report(stats: dict[str, Any]) -> str:
    batches = stats["batches"]
    lines = [
        f"Rate       {stats['samples_per_second']:,.0f} samples/s, {1000 * stats['seconds'] / batches:,.2f} ms a batch",
        f"Transport  {stats['transport']} from {stats['worker']}. {stats['transport_reason']}",
        "",
    ]
    if not stats["limit"]:
        return "\n".join(
            [*lines, "The worker is of a release that does not time its stages. Upgrade it for a verdict."]
        )
    lines.append(f"{'STAGE':<12}{'MS A BATCH':>11}{'BUSY':>7}")
    for name, stage in stats["stages"].items():
        lines.append(f"{_TITLES.get(name, name):<12}{1000 * stage['seconds'] / batches:>11,.2f}{stage['busy']:>7.0%}")
    return "\n".join([*lines, "", f"Limit: {_TITLES.get(stats['limit'], stats['limit'])}. {stats['advice']}"])

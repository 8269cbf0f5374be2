"""`demo`: the main job from end to end, with nothing to set up."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from feedline_server.cli import options
from feedline_server.cli.options import flag
from feedline_server.cli.pipelines import count_samples, register_with_progress
from feedline_server.cli.trial import endless, private_service, rate_of, unwind_on_signals
from feedline_server.native.collector import lasting_objects
from feedline_server.recipe import PHOTOS, photo_files, recipe

_BATCH_SIZE = 64


def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FOLDER]",
            help="Your images, directly inside or in a sub-folder for each class. [default: a few that are shipped]",
            show_default=False,
        ),
    ] = None,
    device: options.Device = "auto",
    seconds: Annotated[float, flag("seconds", "How long to pull batches for.", min=0)] = 5,
) -> None:
    """Try Feedline, with nothing to set up.

    Starts a service, registers the ResNet-50 input recipe, pulls batches and shows the rate.
    """
    unwind_on_signals()
    with contextlib.ExitStack() as stack:
        with lasting_objects():
            from feedline_server.cli.compile_ahead import compiling_ahead

            compiling = stack.enter_context(compiling_ahead(device))
            client = stack.enter_context(private_service(folder or PHOTOS, device))
        _say("Service", f"{client.url}, with a worker on {client.workers()[0]['device_reason']}")
        found = register_with_progress(client, "demo", recipe(_BATCH_SIZE, on_photos=folder is None))
        note = "" if folder else f" ({len(photo_files())} photographs, repeated)"
        _say("Pipeline", f"decode, random crop, resize, flip, normalize; {count_samples(found)}{note}")
        with client.loader("demo", rank=0, world_size=1) as loader:
            _say("Transport", f"{loader.transport}. {loader.stats()['transport_reason']}")
            _say("Compiling", "the kernels, if this is the first run")
            for waited in compiling:
                _say("Compiling", f"still, after {waited:.0f} s. Later runs find the kernels on disk")
            images, labels = next(batches := endless(loader))
            _say("Batch", f"images {images.dtype} {images.shape}, labels {labels.dtype} {labels.shape}")
            _say("Rate", f"{rate_of(batches, seconds):,.0f} images/s")
    print("\nNext: `feedline serve --data-root DIR`, then feedline.connect().register(...) in your trainer.")


def _say(topic: str, text: str) -> None:
    print(f"{topic:<10} {text}", flush=True)

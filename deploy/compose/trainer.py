"""The demo trainer: registers the ResNet-50 input recipe as "demo", and reads it until it is stopped.

It needs only the client, and finds the service through FEEDLINE_CONTROL and FEEDLINE_TOKEN_FILE.
"""

import contextlib
import itertools
import logging
import os
import signal
import time

import feedline
from feedline import fn, pipeline_def, types

PHOTOS = ["astronaut.jpg", "chelsea.jpg", "coffee.jpg", "rocket.jpg"]
# The few shipped photographs are listed this many times, so that batches are full.
REPEATS = 256
STEP_SECONDS = 0.1
STEPS_PER_REPORT = 50


@pipeline_def(batch_size=32, seed=7, output_names=["images", "labels"])
def recipe(own_data: bool) -> tuple[feedline.DataNode, feedline.DataNode]:
    if own_data:
        jpegs, labels = fn.readers.file(file_root=".", random_shuffle=True)
    else:
        classes = list(range(len(PHOTOS)))
        jpegs, labels = fn.readers.file(files=PHOTOS * REPEATS, labels=classes * REPEATS, random_shuffle=True)
    images = fn.decoders.image_random_crop(jpegs, device="mixed")
    images = fn.resize(images, size=[224, 224])
    images = fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT16,
        mirror=fn.random.coin_flip(),
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
    )
    return images, labels


def train() -> None:
    client = feedline.connect()
    # The folder behind /data may be another one than last time.
    found = client.register("demo", recipe(bool(os.environ.get("FEEDLINE_DATA"))))
    print(f"Registered 'demo', with {found['samples']:,} samples. The first batch may wait for kernels to compile.")
    with client.loader("demo", on_error="skip") as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step, batch in enumerate(batches):
            images = batch["images"]
            if step % STEPS_PER_REPORT == 0:
                print(
                    f"Step {step}, epoch {batch.epoch}: {images.dtype} {images.shape} over {loader.transport}; "
                    f"batches from each worker: {loader.stats()['workers']}"
                )
            time.sleep(STEP_SECONDS)  # a model's step goes here


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("feedline").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        train()

"""Retakes docs/page.png: the web page of a real service on the shipped photographs, while two trainers read.

It needs Chromium and the extra `deploy`, and runs under `unshare` to keep the machine's own name out of the picture.
"""

import contextlib
import io
import itertools
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import feedline
from feedline import fn, pipeline_def, types
from feedline.auto_aug import rand_augment
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.recipe import PHOTOS
from feedline_server.worker.settings import WorkerSettings

PICTURE = Path(__file__).parent.parent / "docs" / "page.png"
_HOST = "node-1"
_COPIES = 256  # of each photograph, so that batches are full
_WATCH_MS = 40_000  # for the lines that show the rates to have a past
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-background-networking"]


def _normalized(images: feedline.DataNode, mirror: feedline.DataNode | int = 0) -> feedline.DataNode:
    mean, std = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    return fn.crop_mirror_normalize(images, dtype=types.FLOAT16, mirror=mirror, mean=mean, std=std)


@pipeline_def(batch_size=64, seed=7, output_names=["images", "labels"])
def _train(automatic: bool) -> tuple[feedline.DataNode, feedline.DataNode]:
    jpegs, labels = fn.readers.file(file_root=".", random_shuffle=True)
    images = fn.decoders.image_random_crop(jpegs, random_area=[0.25, 1.0])
    images = fn.resize(images, size=[224, 224])
    if automatic:
        images = rand_augment.rand_augment(images, n=2, m=9, shape=(224, 224))
    else:
        images = fn.color_twist(images, saturation=fn.random.uniform(range=[0.2, 1.6]))
    return _normalized(images, fn.random.coin_flip()), labels


@pipeline_def(batch_size=64, output_names=["images", "labels"])
def _validate() -> tuple[feedline.DataNode, feedline.DataNode]:
    jpegs, labels = fn.readers.file(file_root=".")
    return _normalized(fn.resize(fn.decoders.image(jpegs), size=[224, 224])), labels


@contextlib.contextmanager
def _trainer(client: feedline.Client, name: str, step_seconds: float) -> Iterator[None]:
    stopping = threading.Event()

    def train() -> None:
        for _ in batches:
            if stopping.wait(step_seconds):
                return

    with client.loader(name, rank=0, world_size=1) as loader:
        next(batches := endless(loader))  # waits for the kernels to compile
        thread = threading.Thread(target=train)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()


def _photograph(url: str) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        # Higher than the page, or the panels' feet would lie over them.
        page = browser.new_page(viewport={"width": 1360, "height": 2000})
        page.goto(url)
        page.locator(".tile").nth(5).click(timeout=300_000)
        page.get_by_role("button", name="crop_mirror_normalize").focus()
        page.wait_for_timeout(_WATCH_MS)
        return page.locator("body").screenshot()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        data = Path(folder, "data")
        for photo, number in itertools.product(PHOTOS.glob("*.jpg"), range(_COPIES)):
            (data / photo.stem).mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, data / photo.stem / f"{number:04}.jpg")
        service = stack.enter_context(local_service([data], Path(folder), WorkerSettings("cpu"), quiet=True))
        client = feedline.connect(service.url, timeout=600)
        for name, pipeline in {"train": _train(False), "train-randaugment": _train(True), "val": _validate()}.items():
            client.register(name, pipeline)
        stack.enter_context(_trainer(client, "train", step_seconds=0.25))
        stack.enter_context(_trainer(client, "train-randaugment", step_seconds=0))
        Image.open(io.BytesIO(_photograph(f"{service.url}/#/train"))).save(PICTURE, optimize=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--unshared"]:
        socket.sethostname(_HOST)
        main()
    else:
        command = ["unshare", "--uts", "--map-root-user", sys.executable, __file__, "--unshared"]
        sys.exit(subprocess.run(command).returncode)

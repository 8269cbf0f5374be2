"""A file on which a decoder's library never ends."""

import os
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import soundfile
from PIL import Image

import feedline
from feedline import fn
from feedline_server.graph import hangs
from feedline_server.ops.audio.decoding import library
from feedline_server.ops.decoders import codecs
from tests.harness.service import Service, eventually, indices

SAMPLES, HANGING = 12, 6
WORDS = rf"sample {HANGING} \(0{HANGING}\.\w+\): it hangs the decoder"
LIMIT = {"FEEDLINE_DECODE_SECONDS": "0.5"}

# A worker whose library stays in native code for hours, on pictures of 9 pixels a side.
HANGING_WORKER = """
import hashlib
from feedline_server import cli
from feedline_server.ops.decoders import codecs
from feedline_server.worker import daemon

def decode(data, header, *others, decode=codecs.decode):
    if header.width == 9:
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 1 << 12)
    return decode(data, header, *others)

codecs.decode, daemon._MOST_STUCK_THREADS = decode, 2
cli.main()
"""


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    monkeypatch.setattr(hangs, "_hung", {})


def write_images(folder, colour=0):
    folder.mkdir(exist_ok=True)
    for index in range(SAMPLES):
        Image.new("RGB", (8 + (index == HANGING), 8), (index, colour, 0)).save(folder / f"{index:02}.bmp")
    return folder


def decoding(folder, decode=lambda files: fn.resize(fn.decoders.image(files), size=[4, 4]), batch_size=4):
    pipeline = feedline.Pipeline(batch_size, seed=1, prefetch_queue_depth=1)
    pipeline.set_outputs(decode(fn.readers.file(file_root=str(folder))[0]))
    return pipeline


def spin():
    while True:
        try:  # noqa: SIM105
            sum(range(1000))
        except Exception:
            pass


@pytest.mark.parametrize(
    ("module", "function"), [(codecs, "read_header"), (codecs, "decode"), (library, "opened"), (library, "decode")]
)
def test_a_loop_in_python_is_named_and_ended(tmp_path, monkeypatch, module, function):
    if module is codecs:
        pipeline = decoding(write_images(tmp_path), batch_size=SAMPLES)
    else:
        for index in range(SAMPLES):
            soundfile.write(tmp_path / f"{index:02}.aiff", np.full(100, index / 100), 8000)
        pipeline = decoding(tmp_path, lambda files: fn.decoders.audio(files)[0], SAMPLES)
    poison, sound, hung = sorted(tmp_path.iterdir())[HANGING].read_bytes(), getattr(module, function), []

    def hanging(file, *others):
        if file.tobytes() == poison:
            hung.append(threading.current_thread())
            spin()
        return sound(file, *others)

    monkeypatch.setattr(module, function, hanging)
    monkeypatch.setattr(os, "environ", os.environ | LIMIT)
    with pytest.raises(feedline.DataError, match=WORDS):
        pipeline.run()
    threads = len(hung)
    with pytest.raises(feedline.DataError, match=WORDS):
        pipeline.run()
    eventually(lambda: not any(thread.is_alive() for thread in hung))
    assert len(hung) <= threads + 1  # one may have been on its way


def test_the_limit_is_on_each_files_cpu_time_and_an_endless_wait_counts_less(monkeypatch):
    monkeypatch.setenv("FEEDLINE_DECODE_SECONDS", "0.3")
    file, released = np.zeros(1, np.uint8), threading.Event()

    def slow():
        time.sleep(0.6)  # as for storage or compiling, outside of a library
        with hangs.limited(0, file):
            until = time.monotonic() + 1
            while time.monotonic() < until:  # as on a busy machine
                time.sleep(0.05)
        for row in range(8):
            with hangs.limited(row, file):
                until = time.thread_time() + 0.1
                while time.thread_time() < until:
                    pass

    def waiting():
        with hangs.limited(3, file):
            released.wait()
        written.append(3)

    began, written = hangs.thread_time(), []
    hangs.run_watched(slow)
    assert hangs.thread_time() - began >= 0.8  # fair shares count it
    with pytest.raises(hangs.HarmfulSampleError) as error:
        hangs.run_watched(waiting)
    assert error.value.row == 3 and hangs.stuck_threads() == 1
    released.set()
    eventually(lambda: not hangs.stuck_threads())
    assert not written


def test_a_limit_that_is_no_number(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_DECODE_SECONDS", "soon")
    with pytest.raises(feedline.ArgumentError, match="FEEDLINE_DECODE_SECONDS must be a number"):
        decoding(write_images(tmp_path)).run()


def idle_threads(worker):
    threads = psutil.Process(worker.process.pid).threads()
    return [thread for thread in threads if os.sched_getscheduler(thread.id) == os.SCHED_IDLE]


@pytest.mark.slow
def test_a_native_loop_takes_one_thread_of_one_worker(tmp_path):
    def add_worker():
        return service.add_worker("cpu", "--threads", 1, program=[sys.executable, "-c", HANGING_WORKER], env=LIMIT)

    def skips(name):
        with service.client.loader(name, on_error="skip") as loader:
            assert indices(loader) == [index for index in range(SAMPLES) if index != HANGING]

    with Service(tmp_path) as service:
        first, client = add_worker(), service.client
        client.register("one", decoding(write_images(tmp_path / "one")))
        with client.loader("one") as loader, pytest.raises(feedline.DataError, match=WORDS):
            indices(loader)
        skips("one")
        assert [sample.index for sample in client.check("one")] == [HANGING]
        assert len(idle_threads(first)) == 1

        first.wait_for("the registry has 1 samples")
        client.register("two", decoding(write_images(tmp_path / "two", colour=1)))
        with client.loader("two", on_error="skip") as loader:
            rows = iter(loader)
            got = indices([next(rows), next(rows)])
            first.wait_for("2 threads are stuck")
            second = add_worker()
            assert got + indices(rows) == [index for index in range(SAMPLES) if index != HANGING]
        assert first.process.wait(60) == 1
        skips("one")
        assert not idle_threads(second)

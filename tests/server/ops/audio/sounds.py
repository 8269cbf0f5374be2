"""Sound files for the decoder's tests."""

import io
import struct

import numpy as np
import soundfile

from feedline import fn
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.audio.decoding.headers import CHANNELS, FRAMES, read_headers
from feedline_server.ops.audio.decoding.on_cpu import Sounds, decode_sounds
from feedline_server.ops.audio.sinc import filters_for
from tests.support import compute


def sound(frames=9000, channels=2):
    time = np.arange(frames)[:, None]
    return 0.6 * np.sin(0.05 * time * (1 + np.arange(channels))) + np.random.default_rng(0).normal(0, 0.01, time.shape)


def encoded(kind, values=None, rate=16000):
    container, coding = kind.split()
    soundfile.write(file := io.BytesIO(), sound() if values is None else values, rate, coding, format=container)
    return file.getvalue()


def read(file, dtype="float32"):
    with soundfile.SoundFile(io.BytesIO(file)) as opened:
        return opened.read(opened.frames, dtype, always_2d=True)


def as_samples(files):
    return [np.frombuffer(file, np.uint8) for file in files]


def decoded(files, device="cpu", **options):
    return compute(device, lambda x: tuple(fn.decoders.audio(x, **options)), as_samples(files))


def patched(file, place, form, value):
    return file[:place] + struct.pack(form, value) + file[place + struct.calcsize(form) :]


def decode_alone(file):
    files = Ragged.from_samples(as_samples([file]), "")
    headers = read_headers(files)
    out = Extents.of(Spec(np.dtype(np.float32), ()), headers[:, [FRAMES, CHANNELS]]).on_host()
    decode_sounds(Sounds(headers, np.zeros(1, np.int64), np.ones(1), filters_for(0, True)), files, out)
    return out[0]

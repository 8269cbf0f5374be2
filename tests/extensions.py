"""A user's module, which tests allow on workers. `install_examples` makes a package of the manual's examples."""

import ctypes
import re
import resource
import runpy
import time
from typing import ClassVar

import numpy as np

from feedline import custom
from tests.support import ROOT

NAME = __name__
BUFFER = np.zeros((), np.int64)


def install_examples(folder):
    """Returns a function that gives the manual's pipeline. The folder must be on the path by then."""
    for name, text in re.findall(
        r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/guides/custom-code.md").read_text(), re.S
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return lambda **settings: runpy.run_path(str(folder / "train.py"))["train"](**settings)


def scaled(x, factor=2):
    return x * factor


def size_and_draw(data, rng):
    return np.int32(data.size), rng.random(2)


def length_unless(data, bad):
    if data.size in bad:
        raise ValueError(f"{data.size} will not do")
    return np.int64(data.size)


def length_in_a_buffer(data):
    BUFFER[...] = data.size
    time.sleep(0.001)  # lets any other call in
    return BUFFER


def crash_on(data, sizes=None):
    if sizes is None or data.size in sizes:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return np.int64(data.size)


class Repeat(custom.Operator):
    """Each row of the first input `times` over, plus the second input's first element and `offset`, as float32."""

    per_sample: ClassVar = {"times": None}
    SOURCE = """
    extern "C" __global__ void repeat(const feedline::Sample<float>* out, const feedline::Sample<T>* in,
                                      const feedline::Sample<int>* add, const int* times, double offset) {
      const int s = blockIdx.x;
      const long long width = out[s].shape[1];
      for (long long i = threadIdx.x; i < out[s].size; i += blockDim.x)
        out[s].data[i] = in[s].data[i / width / times[s] * width + i % width] + (add[s].data[0] + offset);
    }"""

    def __init__(self, offset=0.0):
        self.offset = float(offset)

    def infer(self, rows, add):
        return custom.Spec(np.dtype(np.float32), (None, rows.shape[1]), "AB")

    def shapes(self, batch, rows, add):
        if (batch.args["times"] > 9).any():
            raise ValueError("too often")
        rows[:, 0] *= batch.args["times"].astype(np.int64)
        return rows

    def cpu(self, sample, out, rows, add):
        out[...] = np.repeat(rows, int(sample.args["times"]), axis=0) + (add.flat[0] + self.offset)

    def gpu(self, batch, out, rows, add):
        source, times = f"using T = {rows.c_type};{self.SOURCE}", batch.args["times"].astype(np.int32)
        batch.launch(source, "repeat", len(batch), 32, out, rows, add, times, self.offset)

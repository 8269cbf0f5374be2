"""Fuzzes the JPEG header parser and kernels on the emulation. Run this module with --cases N --seed S.

The kernels run under AddressSanitizer and UndefinedBehaviorSanitizer, on buffers of exactly the size asked for, and
with threads and blocks in reverse order. The parser is Numba code, which checks every index itself.
"""

import argparse
import collections
import ctypes
import functools
import os
import subprocess
import sys
import warnings

import numpy as np
import simplejpeg

from feedline.errors import DataError
from feedline_server.engine.device import COMPILE_OPTIONS
from feedline_server.graph.context import SampleError
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.jpeg.cpu.window import decode_jpegs
from feedline_server.ops.decoders.jpeg.gpu.launch import queue_decoding
from feedline_server.ops.decoders.jpeg.header import BASELINE, OTHER, parse_jpegs
from feedline_server.ops.decoders.jpeg.layout import lay_out
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, DAMAGED
from feedline_server.ops.decoders.on_cpu import decode_on_cpu
from feedline_server.ops.decoders.pictures import Pictures
from tests.emulation.compilers import compile_for_host
from tests.server.ops.decoders.jpeg.writer import FULL, GRAY, QUARTER, exif, with_segments, write_jpeg, xmp
from tests.support import DATA, ROOT

FLAGS = ("-g", "-fsanitize=address,undefined")
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes, libc.free.argtypes = ctypes.c_size_t, [ctypes.c_size_t], [ctypes.c_size_t]


def sanitized(*arguments, **options):
    """Run Python with the sanitizers' runtime, which must be the first library in a process."""
    names = ("libasan.so", "libstdc++.so")
    libraries = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        # Python frees little at exit, and NVRTC maps memory in the gap that the sanitizer would keep.
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0:detect_stack_use_after_return=0",
        "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    }
    return subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, **options)


@functools.cache
def _compiled(kernel):
    # Without LD_PRELOAD, or the compiler itself would run under the sanitizer.
    os.environ.pop("LD_PRELOAD", None)
    return compile_for_host(kernel.source(), kernel.name, COMPILE_OPTIONS, flags=FLAGS, link=FLAGS)


class ExactStream:
    """Runs everything at once, in memory that the sanitizer guards."""

    def __init__(self):
        self.blocks = []

    def allocate(self, nbytes):
        self.blocks.append(libc.malloc(nbytes))
        ctypes.memset(self.blocks[-1], 0xCD, nbytes)
        return self.blocks[-1]

    def upload(self, array):
        return ctypes.memmove(self.allocate(array.nbytes), array.ctypes.data, array.nbytes)

    def copy(self, target, source, nbytes):
        ctypes.memmove(target.ctypes.data, source, nbytes)

    def clear(self, target, nbytes):
        ctypes.memset(target, 0, nbytes)

    def launch(self, kernel, grid, threads, args):
        _compiled(kernel).run(grid, threads, np.array(args, np.int64), backwards=True)

    def close(self):
        for block in self.blocks:
            libc.free(block)


def seeds():
    files = [path.read_bytes() for path in sorted((DATA / "field-inputs" / "images").glob("*.jpg"))]
    for seed, sampling in enumerate([GRAY, FULL, QUARTER, [(2, 2), (1, 2), (1, 2)], [(4, 2), (1, 1), (1, 1)]]):
        files += [write_jpeg(45, 70, sampling, seed, restart, fill=restart // 4) for restart in (0, 1, 5)]
    files += [write_jpeg(170, 200, FULL, restart=restart) for restart in (0, 25)]  # of several tiles
    small = write_jpeg(9, 20, QUARTER, steps=(200, 400))
    metadata = exif(6, before=[(0x010F, 2, 9, 8)]), exif(None, "<") + xmp(b'<x tiff:Orientation="5"/>')
    return [*files, *(with_segments(small, segments) for segments in metadata)]


def mutate(random, original, files):
    data = bytearray(original)
    scan = data.rindex(b"\xff\xda")
    for _ in range(random.geometric(0.6)):
        # Headers are short, so they get more than their share.
        at = random.integers(min(len(data), scan + 14) if random.random() < 0.4 else len(data))
        length = random.geometric(random.choice([0.5, 0.02]))
        match random.integers(9):
            case 0:
                data[at] ^= 1 << random.integers(8)
            case 1:
                data[at] = random.choice([0, 1, 2, 3, 4, 0x11, 0x12, 0x21, 0x22, 0x41, 0x7F, 0xFF])
            case 2:
                data[at : at + length] = random.bytes(length)
            case 3:
                data[at : at + length] = [b"\0", b"\xff", b"\xff\0", b"\xff\xd0"][random.integers(4)] * length
            case 4:
                del data[at + 1 : at + 1 + length]
            case 5:
                data[at:at] = bytes([0xFF, random.choice([0xD0, 0xD1, 0xD7, 0xD9, 0xDA, 0xC0, 0xC4, 0xFF])])
            case 6:
                data[at + 1 :] = b"\xff\xd9" * random.integers(2)
            case 7:
                other = files[random.integers(len(files))]
                data[at + 1 :] = other[random.integers(len(other)) :]
            case 8:
                data[-2:-2] = random.bytes(length)
    return np.frombuffer(data, np.uint8)


def run_kernels(random, samples):
    """A random window of each file: the verdicts, the headers, the corners and the pixels."""
    files = Ragged.from_samples(samples, "")
    jpegs, headers = read_headers(files, True)
    sizes = np.minimum(random.integers(1, 2 * headers[:, :2] + 1), headers[:, :2])
    pictures = Pictures("rgb", jpegs, headers, random.integers(0, headers[:, :2] - sizes + 1))
    result = Extents.of(Spec(np.dtype(np.uint8), ()), np.column_stack([sizes, np.full(len(sizes), 3)])).on_host()
    stream, verdicts = ExactStream(), np.empty(len(files), np.uint32)
    out = result.on_device(stream.allocate(result.nbytes))
    layout = lay_out(pictures, files, result, np.arange(len(files)))
    queue_decoding(stream, layout, "rgb", files.on_device(stream.upload(files.data)), out, verdicts)
    stream.copy(result.data, out.pointer, result.nbytes)
    stream.close()
    return verdicts, pictures, result


def assert_librarys_pixels(data, pictures, result, row):
    whole = codecs.decode(data, pictures.header(row), "rgb").numbers
    (top, left), (height, width, _) = pictures.corners[row], result[row].shape
    assert np.array_equal(result[row], whole[top : top + height, left : left + width]), "the pixels differ"


def is_harmless(data, original):
    """Whether bytes were only put in at one place, where libjpeg skips them, and the picture is the same."""
    ends = [data.tobytes(), original], [data.tobytes()[::-1], original[::-1]]
    if sum(len(os.path.commonprefix(pair)) for pair in ends) < len(original):  # noqa: RUF071
        return False
    try:
        simplejpeg.decode_jpeg(data, strict=True)
    except (ValueError, KeyError) as error:
        if "extraneous bytes" not in str(error):
            return False  # blocks that lie outside a tiny picture can be lost without a trace in its pixels
    try:
        both = np.frombuffer(original, np.uint8), data
        return np.array_equal(*(codecs.decode(file, codecs.read_header(file, True), "rgb")[0] for file in both))
    except DataError:
        return False


def check(random, data, original, neighbour):
    """Return what became of the file."""
    files = Ragged.from_samples([data], "")
    (jpeg,) = parse_jpegs(files)
    if jpeg["kind"] == OTHER or jpeg["height"] * jpeg["width"] > 1 << 22:
        return "left to the libraries"
    try:
        header = codecs.read_header(data, True)
    except DataError:
        pass  # Pillow stumbles over metadata that no decoder needs
    else:
        assert Pictures("rgb", *read_headers(files, True), None).header(0) == header, "the headers differ"
    if jpeg["kind"] != BASELINE:
        return "left to the libraries"
    # Alone, the file's buffers have guards on both sides. Among good files, it must not harm them.
    samples = [data] if random.random() < 0.7 else [neighbour, data, neighbour]
    verdicts, pictures, result = run_kernels(random, samples)
    row = len(samples) // 2
    for other in {0, len(samples) - 1} - {row}:
        assert verdicts[other] == COMPLETE, "a good file was refused"
        assert_librarys_pixels(neighbour, pictures, result, other)
    files = Ragged.from_samples(samples, "")
    on_cpu = decode_jpegs(pictures, files, Extents.on_host(result))[row]
    # The CPU gives up sooner, but where it has a verdict, the kernels must not have the opposite one.
    assert on_cpu != (COMPLETE if verdicts[row] & DAMAGED else DAMAGED), "the CPU and the kernels disagree"
    if verdicts[row] & DAMAGED:
        assert not is_harmless(data, original), "a harmless change was called damage"
        try:
            decode_on_cpu(pictures, files, result)
        except SampleError:
            return "damaged"
        return "damaged, but a library lets it pass on the CPU"
    if verdicts[row] != COMPLETE:
        return "doubted"
    assert_librarys_pixels(data, pictures, result, row)
    return "decoded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not hasattr(libc, "__asan_init"):
        sys.exit(sanitized("-m", __spec__.name, *sys.argv[1:]).returncode)
    warnings.simplefilter("ignore")
    files, outcomes = seeds(), collections.Counter()
    neighbour = np.frombuffer(write_jpeg(17, 19, QUARTER), np.uint8)
    for case in range(options.cases):
        random = np.random.default_rng([options.seed, case])
        try:
            original = files[random.integers(len(files))]
            outcomes[check(random, mutate(random, original, files), original, neighbour)] += 1
        except Exception as error:
            error.add_note(f"in case {case} of seed {options.seed}")
            raise
    print(*(f"{name}: {count}" for name, count in sorted(outcomes.items())), sep="\n")


if __name__ == "__main__":
    main()

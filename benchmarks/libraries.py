"""Times each part that is written by hand against the library that could replace it, on the work it does in Feedline.

Both must give the same results. They take turns, round after round, on data in memory or in the page cache. Times are
medians of the process's CPU time. A gain is the median of the rounds' own ratios, to the fastest of the libraries.
With several threads, each does all the work, and the gain in elapsed time shows what the GIL costs.
"""

import io
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.fft
import simplejpeg
import soundfile
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from PIL import Image
from shards import record
from speech import write_clips
from workload import jpeg_files, parser_for

import feedline
from feedline import fn
from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.data.formats.tfrecord.examples import CHECKSUM_BYTES, Feature, parse_examples
from feedline_server.data.formats.webdataset.tar import read_members
from feedline_server.data.listing.shards import Shard
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.graph.context import Batch, Task
from feedline_server.graph.declaration import HostOperator, as_tuple
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.on_cpu import decode_on_cpu
from feedline_server.ops.decoders.pictures import Pictures
from feedline_server.ops.readers.base import BYTES
from feedline_server.ops.readers.fetch.checksums import weigh_pieces

_RATE = 16000
_ROW_GROUP = 100  # as Hugging Face writes images
_EXAMPLE = """
    name: "example.proto" syntax: "proto3"
    message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
    message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
    message_type {
        name: "Feature"
        field { name: "bytes" number: 1 type_name: "Bytes" } field { name: "integers" number: 3 type_name: "Integers" }
    }
    message_type {
        name: "Features"
        field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
        nested_type {
            name: "FeatureEntry" options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
        }
    }
    message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""

_Work = Callable[[], Any]  # returns a result for each sample


class Case(NamedTuple):
    name: str
    own: _Work
    libraries: dict[str, _Work]


def ragged(files: Sequence[bytes]) -> Ragged:
    return Ragged.from_samples([np.frombuffer(file, np.uint8) for file in files], "")


def graph_of(output: Any) -> CheckedGraph:
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(output)
    return CheckedGraph(pipeline.to_dict())


def at_once(work: Callable[[], None]) -> Future[None]:
    work()
    done = Future[None]()
    done.set_result(None)
    return done


def by_operator(build: Callable[[Any], Any], data: Ragged) -> _Work:
    """One operator's planning and computing, on the calling thread."""
    graph, rows = graph_of(build(fn.external_source(name="data"))), np.arange(len(data))
    op: Any = graph.operators[-1]
    specs = graph.infer({op.node.inputs[0]: Spec(data.dtype, (None,))})
    task = Task(0, rows * 0, rows, rows >= 0)
    batch = Batch(task, lambda read: None, lambda nbytes: None, partial(np.empty, dtype=np.uint8), at_once)

    def run() -> Any:
        if isinstance(op, HostOperator):
            return as_tuple(op.compute(batch, data))[0]
        plan = op.plan(batch, data)
        op.cpu(plan.params, [data], out := Extents.of(specs[op.node.outputs[0]], plan.shapes).on_host())
        return out

    return run


def for_each(function: Callable[..., Any], *samples: Iterable[Any]) -> _Work:
    return lambda: list(map(function, *samples))


def saved(picture: np.ndarray, kind: str) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), kind, quality=90)
    return file.getvalue()


def by_pillow(file: bytes) -> np.ndarray:
    picture = Image.open(io.BytesIO(file))
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def small_copies(photos: Sequence[bytes], kind: str) -> list[bytes]:
    return [saved(np.asarray(Image.fromarray(by_pillow(file)).resize((32, 32))), kind) for file in photos] * 4


def png(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    large = [saved(by_pillow(file), "PNG") for file in photos[:24]]
    decoders: dict[str, Any] = {
        "libpng": imagecodecs.png_decode,
        "libspng": imagecodecs.spng_decode,
        "Pillow": by_pillow,
    }
    for name, files in (("PNG, photographs", large), ("PNG, 32x32", small_copies(photos, "PNG"))):
        libraries = {library: for_each(decode, files) for library, decode in decoders.items()}
        yield Case(name, by_operator(fn.decoders.image, ragged(files)), libraries)


def jpeg(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    decoders = {"simplejpeg": simplejpeg.decode_jpeg, "Pillow": by_pillow}
    for name, files in (("JPEG, photographs", photos), ("JPEG, 32x32", small_copies(photos, "JPEG"))):
        libraries = {library: for_each(decode, files) for library, decode in decoders.items()}
        yield Case(name, by_operator(partial(fn.decoders.image, adjust_orientation=False), ragged(files)), libraries)
    # The recipe's random windows have about 40% of the area.
    sizes = [simplejpeg.decode_jpeg_header(file)[:2] for file in photos]
    windows = np.array([(h // 6, w // 6, h * 5 // 8, w * 5 // 8) for h, w in sizes])

    def cropped(file: bytes, window: np.ndarray) -> np.ndarray:
        top, left, height, width = window.tolist()
        return simplejpeg.decode_jpeg(file)[top : top + height, left : left + width].copy()

    def own() -> Ragged:
        out = Extents.of(BYTES, np.column_stack([windows[:, 2:], np.full(len(windows), 3)])).on_host()
        jpegs, headers = read_headers(batch, False)
        decode_on_cpu(Pictures("rgb", jpegs, headers, windows[:, :2]), batch, out)
        return out

    batch = ragged(photos)
    yield Case("JPEG, a window of 39%", own, {"simplejpeg": for_each(cropped, photos, windows)})


def fft(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    clips = list(np.random.default_rng(0).normal(0, 0.1, (8, 12 * _RATE)).astype(np.float32))

    def by_library(transform: Callable[..., np.ndarray], size: int, window: np.ndarray, clip: np.ndarray) -> np.ndarray:
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(clip, len(window) // 2, "reflect"), len(window))
        spectra = np.abs(transform(frames[::160] * window, size))
        return np.ascontiguousarray(np.square(spectra, out=spectra).T)

    for size, length in ((512, 320), (400, 400)):
        window = np.hanning(length).astype(np.float32)
        build = partial(fn.spectrogram, nfft=size, window_length=length, window_step=160, window_fn=window.tolist())
        libraries = {
            module.__name__: for_each(partial(by_library, module.rfft, size, window), clips)
            for module in (scipy.fft, np.fft)
        }
        yield Case(f"FFT of {size}, a clip of 12 s", by_operator(build, Ragged.from_samples(clips, "")), libraries)


def wav(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    for seconds in (1, 12):
        soundfile.write(file := io.BytesIO(), np.sin(np.arange(seconds * _RATE)) / 2, _RATE, "PCM_16", format="WAV")
        files = [file.getvalue()] * 64
        library = for_each(lambda file: soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0], files)
        own = by_operator(lambda data: fn.decoders.audio(data)[0], ragged(files))
        yield Case(f"WAV, {seconds} s", own, {"soundfile": library})


def flac(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    files = [Path(name).read_bytes() for name in write_clips(folder, 16, longest=16.5)]
    library = for_each(lambda file: soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0], files)
    own = by_operator(lambda data: fn.decoders.audio(data)[0], ragged(files))
    yield Case("FLAC, a clip of speech", own, {"soundfile": library})


def tar(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    with tarfile.open(path := folder / "shard.tar", "w") as archive:
        for number, photo in enumerate(photos):
            for extension, data in (("cls", b"1"), ("jpg", photo)):
                member = tarfile.TarInfo(f"{number:08}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))

    def own() -> np.ndarray:
        with path.open("rb", buffering=0) as file:
            lots = read_members(Shard(file, path.stat().st_size))
            return np.concatenate([lot.table["offset"].copy() for lot in lots])

    def by_tarfile() -> list[int]:
        with tarfile.open(path, "r:") as archive:
            return [member.offset_data for member in archive]

    yield Case("Tar, listing a member", own, {"tarfile": by_tarfile})


def crc(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    """A sample is summed as soon as it is read, so its bytes are in the processor's cache."""
    link_crc32c()
    data, count = np.random.default_rng(0).integers(0, 256, 110_000, np.uint8), 256

    def own() -> np.ndarray:
        sums, zeros = np.zeros((2, count), np.int64)
        weigh_pieces(zeros + data.ctypes.data, zeros + len(data), zeros, sums)
        return sums

    yield Case("CRC-32C, 110 kB", own, {"google_crc32c": for_each(google_crc32c.value, [data.tobytes()] * count)})


def example(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE, descriptor_pb2.FileDescriptorProto()))
    message: Any = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
    features = [Feature("jpg", "string", []), Feature("cls", "int64", [1])]

    def by_protobuf(records: Sequence[bytes]) -> list[bytes]:
        images, labels = [], []
        for data in records:
            google_crc32c.value(data)
            found = message.FromString(data).features.feature
            images.append(found["jpg"].bytes.value[0])
            labels.append(found["cls"].integers.value[0])
        b"".join(images), np.array(labels)  # a batch is one buffer
        return images

    for name, files in (("photographs", photos), ("32x32", small_copies(photos, "JPEG"))):
        records = [record(file, 7)[12:] for file in files]  # without the length that comes first
        library = partial(by_protobuf, [data[:-CHECKSUM_BYTES] for data in records])
        own = partial(lambda batch: parse_examples(batch, features)[0], ragged(records))
        yield Case(f"tf.Example, {name}", own, {"protobuf": library})


def parquet(photos: Sequence[bytes], folder: Path) -> Iterator[Case]:
    """pyarrow reads no less than a column of a row group. Among many groups, shuffled rows seldom share one."""
    rows = np.random.default_rng(0).permutation(len(photos))[:8]

    def own(source: Any, sizes: np.ndarray) -> Ragged:
        contents = Extents.of(BYTES, sizes[rows, None]).on_host()
        source.read(rows, np.zeros(len(rows), np.int64), contents, slice(0, len(rows)))
        return contents

    def by_pyarrow(path: Path) -> list[bytes]:
        table = pq.ParquetFile(path, memory_map=True)
        groups = ((table.read_row_group(row // _ROW_GROUP, use_threads=False), row % _ROW_GROUP) for row in rows)
        return [group["image"][place].as_py() for group, place in groups]

    for compression in ("none", "snappy"):
        options = {"compression": compression, "row_group_size": _ROW_GROUP, "use_dictionary": False}
        pq.write_table(pa.table({"image": photos}), path := folder / f"{compression}.parquet", **options)
        graph = graph_of(fn.readers.table(path=path, data_column="image"))
        (listing,) = list_dataset(graph, Roots())
        read = partial(own, graph.readers[0].source(Roots()), listing.sizes)
        yield Case(f"Parquet, a shuffled row, compression {compression}", read, {"pyarrow": partial(by_pyarrow, path)})


PARTS = {part.__name__: part for part in (png, jpeg, fft, wav, flac, tar, crc, example, parquet)}


def require_same_results(case: Case) -> int:
    """Returns how many samples there are."""
    own = case.own()
    for library, work in case.libraries.items():
        for row, result in zip(range(len(own)), work(), strict=True):
            theirs = np.frombuffer(result, np.uint8) if isinstance(result, bytes) else np.asarray(result)
            tolerance = 1e-5 * theirs.max() if theirs.dtype.kind == "f" else 0
            if not np.allclose(own[row], theirs, rtol=0, atol=tolerance):
                raise SystemExit(f"{case.name}: {library} gives another result for sample {row}")
    return len(own)


def timed(work: _Work, pool: ThreadPoolExecutor, threads: int, seconds: float) -> tuple[float, float]:
    """The CPU seconds and the elapsed seconds of one call."""
    began, computed, calls = time.perf_counter(), time.process_time(), 0
    while not calls or time.process_time() - computed < seconds:
        calls += len([call.result() for call in [pool.submit(work) for _ in range(threads)]])
    return (time.process_time() - computed) / calls, (time.perf_counter() - began) / calls


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, ["cpu"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--samples", type=int, default=250, help="how many of the folder's files to use at most")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.1, help="the least CPU time of a turn")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args(arguments)

    photos = [(options.folder / name).read_bytes() for name in jpeg_files(options.folder)[: options.samples]]
    print("| Work | Feedline, µs | Fastest library | Its µs | Gain | Gain in elapsed time |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.threads) as pool:
        turn = partial(timed, pool=pool, threads=options.threads, seconds=options.seconds)
        for case in (case for part in options.parts for case in PARTS[part](photos, Path(folder))):
            samples, contenders = require_same_results(case), [case.own, *case.libraries.values()]
            times = np.array([list(map(turn, contenders)) for _ in range(options.rounds)])
            micros = np.median(times[..., 0], axis=0) * 1e6 / samples
            best = 1 + int(micros[1:].argmin())
            gain, elapsed_gain = np.median(times[:, best] / times[:, 0], axis=0)
            library = f"{list(case.libraries)[best - 1]} | {micros[best]:,.1f}"
            print(f"| {case.name} | {micros[0]:,.1f} | {library} | {gain:.2f} | {elapsed_gain:.2f} |", flush=True)


if __name__ == "__main__":
    main()

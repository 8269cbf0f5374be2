"""Times the readers and operators that ported DALI programs use beyond the usual recipes, in-process, beside DALI.

It writes its own data, and needs the extras `dali` and `lmdb`. Both have all cores and their default settings, and take
turns as in operator_table.py. A time is that of a whole `run()`, so a row includes what feeds its operator.
A ratio is DALI's time over Feedline's, as the median of the rounds' own ratios.
"""

import argparse
import functools
import importlib
import json
import struct
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import soundfile
from operator_table import take_turns
from PIL import Image
from race import in_new_process
from shards import field, varint
from speech import RATE, write_clips

import feedline
from feedline_server.engine.machine import usable_cores

# ImageNet's usual shape, and the mean size of its files. A thumbnail or a short array has the smaller size.
HEIGHT, WIDTH, LARGE, SMALL = 375, 500, 110_000, 6_000
_BATCHES_OF_RECORDS = 8  # so that they outgrow the processor's caches
# DALI's readers are slower until the buffers that they shuffle have grown to the size of the larger records.
_WARM_UP_BATCHES = 100
# Both packages have then touched each buffer of their queues. A virtual machine's first touch can take a second.
_FILLING_BATCHES = 12
_CLIPS, _FRAMES = 32, 8
_RECORDIO_MAGIC = 0xCED7230A


@dataclass(frozen=True)
class Data:
    """Each method writes or makes the inputs of one pipeline's rows, alike for both packages."""

    folder: Path
    batch_size: int

    def payloads(self, mean: int, batches: int = _BATCHES_OF_RECORDS) -> list[bytes]:
        random = np.random.default_rng(0)
        return [random.bytes(size) for size in random.integers(mean // 2, 3 * mean // 2, batches * self.batch_size)]

    def recordio(self, mean: int) -> dict[str, Any]:
        records = [
            struct.pack("<IIIf16x", _RECORDIO_MAGIC, 24 + len(one), 0, 1) + one + bytes(-len(one) % 4)
            for one in self.payloads(mean)
        ]
        (path := self.folder / "train.rec").write_bytes(b"".join(records))
        offsets = np.cumsum([0, *map(len, records[:-1])])
        (index := self.folder / "train.idx").write_text("".join(f"{key}\t{at}\n" for key, at in enumerate(offsets)))
        return {"path": str(path), "index_path": str(index), "random_shuffle": True}

    def database(self, mean: int, encode: Callable[[bytes], bytes]) -> dict[str, Any]:
        with (
            lmdb.open(str(self.folder), map_size=1 << 36, sync=False) as database,
            database.begin(write=True) as change,
        ):
            for number, payload in enumerate(self.payloads(mean)):
                change.put(b"%08d" % number, encode(payload))
        return {"path": str(self.folder), "random_shuffle": True}

    def manifest(self, extension: str) -> dict[str, Any]:
        entries = []
        for name in write_clips(self.folder, min(_CLIPS, self.batch_size), longest=16.5):
            sound, _ = soundfile.read(name, dtype="int16")
            soundfile.write(path := Path(name).with_suffix(extension), sound, RATE)
            entries.append({"audio_filepath": str(path), "duration": len(sound) / RATE, "text": "a few words " * 15})
        (path := self.folder / "train.json").write_text("".join(json.dumps(entry) + "\n" for entry in entries) * 64)
        return {"manifest_filepaths": str(path), "random_shuffle": True}

    def videos(self) -> dict[str, Any]:
        (self.folder / "video").mkdir()
        for number, frame in enumerate(pictures(self.batch_size + _FRAMES)):
            Image.fromarray(frame).save(self.folder / f"video/{number:05}.jpg", quality=90)
        return {"file_root": str(self.folder), "sequence_length": _FRAMES}

    def arrays(self, mean: int, batches: int) -> list[str]:
        names = []
        for number, payload in enumerate(self.payloads(mean, batches)):
            (folder := self.folder / f"n{number:08}").mkdir()  # a batch has few samples of one class
            names.append(str(folder / "sample.npy"))
            np.save(names[-1], np.frombuffer(payload, np.float32, len(payload) // 4))
        return names


def pictures(count: int, height: int = HEIGHT, width: int = WIDTH) -> list[np.ndarray]:
    """Smooth shapes with some grain, which compress about as photographs do."""
    random = np.random.default_rng(0)
    grain = random.integers(0, 16, (height, width, 1), np.uint8)
    coarse = random.integers(0, 240, (count, height // 16, width // 16, 3), np.uint8)
    return [np.asarray(Image.fromarray(one).resize((width, height))) + grain for one in coarse]


def given(fn: Any, samples: Any, layout: str = "") -> Any:
    return fn.external_source(lambda: samples, no_copy=True, **{"layout": layout} if layout else {})


Graph = Callable[[Any], Any]  # of `fn`


def datum(image: bytes) -> bytes:
    return field(4, image) + bytes([5 << 3, 1, 7 << 3, 1])


def tensor_protos(image: bytes) -> bytes:
    return field(1, bytes([2 << 3, 4]) + field(6, image)) + field(1, bytes([2 << 3, 2]) + field(4, varint(1)))


def reader(name: str, arguments: dict[str, Any]) -> Graph:
    return lambda fn: getattr(fn.readers, name)(**arguments)


def read_by_path(mean: int, data: Data) -> Graph:
    paths = np.array([np.frombuffer(name.encode(), np.uint8) for name in data.arrays(mean, 1)])
    return lambda fn: fn.io.file.read(given(fn, paths))


def decode_arrays(mean: int, data: Data) -> Graph:
    # All differ: DALI does not open a file again while its shuffle buffer holds it, which a data set rarely allows.
    names = data.arrays(mean, _BATCHES_OF_RECORDS)
    return lambda fn: fn.decoders.numpy(fn.readers.file(files=names, random_shuffle=True)[0])


def source_info(data: Data) -> Graph:
    records = reader("mxnet", data.recordio(SMALL))

    def graph(fn: Any) -> Any:
        contents, _ = records(fn)
        return contents, fn.get_property(contents, key="source_info")

    return graph


def on_images(name: str, channels: int, data: Data, **arguments: Any) -> Graph:
    images = np.stack(pictures(data.batch_size, HEIGHT + 1))[..., :channels].copy()  # a mosaic's extents are even
    return lambda fn: getattr(fn, name)(given(fn, images, "HWC"), **arguments)


def on_clips(name: str, data: Data, **arguments: Any) -> Graph:
    clips = np.stack(pictures(data.batch_size * _FRAMES, 224, 224)).reshape(-1, _FRAMES, 224, 224, 3)
    return lambda fn: getattr(fn, name)(given(fn, clips, "FHWC"), **arguments)


def boxes_and_labels(count: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Seven to an image, as in COCO."""
    random = np.random.default_rng(0)
    corners = [np.sort(random.random((boxes, 2, 2), np.float32), axis=1) for boxes in random.integers(1, 14, count)]
    return [one.reshape(-1, 4) for one in corners], [np.arange(len(one), dtype=np.int32) for one in corners]


def rotate_boxes(data: Data) -> Graph:
    boxes, labels = boxes_and_labels(data.batch_size)
    return lambda fn: fn.bbox_rotate(
        given(fn, boxes), given(fn, labels), angle=fn.random.uniform(range=[-30, 30]), input_shape=[HEIGHT, WIDTH]
    )


def crop_for_ssd(data: Data) -> Graph:
    images, (boxes, labels) = np.stack(pictures(data.batch_size)), boxes_and_labels(data.batch_size)
    return lambda fn: fn.ssd_random_crop(given(fn, images, "HWC"), given(fn, boxes), given(fn, labels))


def select_masks(data: Data) -> Graph:
    _, masks = boxes_and_labels(data.batch_size)
    polygons = [np.stack([ids, 24 * ids, 24 * ids + 24], axis=1) for ids in masks]
    inputs = [ids[::2].copy() for ids in masks], polygons, [np.ones((24 * len(ids), 2), np.float32) for ids in masks]
    return lambda fn: fn.segmentation.select_masks(*(given(fn, samples) for samples in inputs))


class _Capsule:
    """What np.from_dlpack takes."""

    def __init__(self, capsule: Any) -> None:
        self.__dlpack__ = lambda **_: capsule


def inverted(capsules: Sequence[Any]) -> list[Any]:
    images: list[Any] = [np.from_dlpack(_Capsule(one)) for one in capsules]
    return [(~image).__dlpack__() for image in images]


@dataclass(frozen=True)
class Row:
    name: str
    prepare: Callable[[Data], Graph]
    divisor: int = 1  # of the batch size, where samples are long
    reads_records: bool = False


def sized_rows(mean: int) -> list[Row]:
    graphs: dict[str, Callable[[Data], Graph]] = {
        "readers.mxnet": lambda data: reader("mxnet", data.recordio(mean)),
        "readers.caffe": lambda data: reader("caffe", data.database(mean, datum)),
        "readers.caffe2": lambda data: reader("caffe2", data.database(mean, tensor_protos)),
        "io.file.read": functools.partial(read_by_path, mean),
        "decoders.numpy after readers.file": functools.partial(decode_arrays, mean),
    }
    return [Row(f"{name}, {mean // 1000} kB", prepare, reads_records=True) for name, prepare in graphs.items()]


ROWS = [
    *sized_rows(LARGE),
    *sized_rows(SMALL),
    Row("get_property beside readers.mxnet, 6 kB", source_info, reads_records=True),
    Row("readers.nemo_asr, WAV", lambda data: reader("nemo_asr", data.manifest(".wav")), 8),
    Row("readers.nemo_asr, FLAC", lambda data: reader("nemo_asr", data.manifest(".flac")), 8),
    Row("readers.sequence", lambda data: reader("sequence", data.videos()), 32),
    Row("jpeg_compression_distortion", functools.partial(on_images, "jpeg_compression_distortion", 3), 4),
    Row("clahe", functools.partial(on_images, "clahe", 3, tiles_x=8, tiles_y=8, clip_limit=2.0), 8),
    Row("debayer", functools.partial(on_images, "debayer", 1, blue_position=[0, 0])),
    Row("element_extract", functools.partial(on_clips, "element_extract", element_map=[0, 4]), 8),
    Row("sequence_rearrange", functools.partial(on_clips, "sequence_rearrange", new_order=[7, 5, 3, 1]), 8),
    Row("bbox_rotate", rotate_boxes),
    Row("segmentation.select_masks", select_masks),
    Row("ssd_random_crop", crop_for_ssd, 4),
    Row(
        "dl_tensor_python_function", functools.partial(on_images, "dl_tensor_python_function", 3, function=inverted), 4
    ),
]


def pipeline_of(package: Any, graph: Graph, batch_size: int) -> Any:
    with package.Pipeline(batch_size, usable_cores(), None, seed=0) as pipeline:
        with warnings.catch_warnings(record=True):  # DALI forces its notes on deprecated operators past any filter
            outputs = graph(package.fn)
        pipeline.set_outputs(*outputs if isinstance(outputs, list | tuple) else [outputs])
    return pipeline


def measure(number: int, options: argparse.Namespace) -> str:
    row, packages = ROWS[number], (feedline, importlib.import_module("nvidia.dali"))
    batch_size = max(options.batch_size // row.divisor, 1)
    with tempfile.TemporaryDirectory() as folder:
        graph = row.prepare(Data(Path(folder), batch_size))
        pipelines = [pipeline_of(package, graph, batch_size) for package in packages]
        for pipeline in pipelines * (_WARM_UP_BATCHES if row.reads_records else _FILLING_BATCHES):
            pipeline.run()
        times = take_turns(pipelines, options.rounds, options.seconds)
    figures = [*1000 * np.median(times[..., 0], axis=0), *np.median(times[:, 1] / times[:, 0], axis=0)]
    return f"| {row.name} | {batch_size} | {' | '.join(f'{figure:,.2f}' for figure in figures)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=256, help="rows with long samples have a part of it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender in each round")
    parser.add_argument("--only", default="", help="only the rows whose names hold this")
    options = parser.parse_args(arguments)

    print(f"{usable_cores()} cores")
    print(f"| Reader or operator | Batch | ms | DALI ms | Ratio of rates | Ratio of CPU time |\n{'|---' * 6}|")
    for number, row in enumerate(ROWS):
        if options.only in row.name:
            # What earlier rows leave in the allocator decides whether a package faults in fresh pages.
            print(in_new_process(measure, number, options), flush=True)


if __name__ == "__main__":
    main()

"""Small data sets for every reader that can be written again at the same sizes, and a worker's way to read them."""

import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline
from feedline import fn, tfrecord
from feedline._core.order import Rows
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import attach_dataset, list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.graph.context import MismatchError
from tests.server.data.formats.shard_files import example, pipeline_of, strings, write_records, write_tar

LONG_AGO = 10**18


def bodies(count=6, size=300, salt=0):
    return [np.random.default_rng([salt, number]).bytes(size) for number in range(count)]


def _loose(folder, contents):
    (folder / "d").mkdir(exist_ok=True)
    for number, content in enumerate(contents):
        (folder / f"d/{number}.jpg").write_bytes(content)
    names = [f"d/{number}.jpg" for number in range(len(contents))]
    (folder / "t.csv").write_text("\n".join(["file", *names]))
    pq.write_table(pa.table({"file": names}), folder / "paths.parquet")
    images = [{"id": number, "file_name": name, "width": 1, "height": 1} for number, name in enumerate(names)]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": [], "categories": []}))


def _arrays(folder, contents):
    for number, content in enumerate(contents):
        np.save(saved := io.BytesIO(), np.frombuffer(content, np.uint8))
        (folder / f"{number}.npy").write_bytes(saved.getvalue())


def _tar(folder, contents):
    write_tar(folder / "s.tar", {f"{number}.bin": content for number, content in enumerate(contents)})


def _scattered_tar(folder, contents):
    """Each sample's larger member lies far from the one that is looked at, and never changes."""
    members = {f"{number}.bin": content for number, content in enumerate(contents)} | {"gap": bytes(200_000)}
    write_tar(folder / "s.tar", members | {f"{n}.big": bytes(len(one) + 1) for n, one in enumerate(contents)})


def _records(folder, contents):
    write_records(folder / "s.tfrecord", [example(x=strings(content)) for content in contents])


def _parquet(compression):
    def write(folder, contents):
        pq.write_table(pa.table({"x": contents}), folder / "s.parquet", compression=compression, write_statistics=False)

    return write


_FEATURES = {"x": tfrecord.FixedLenFeature([], tfrecord.string)}
# How to write a kind of data set, and how to read its samples' bytes.
KINDS = {
    "folder": (_loose, lambda **more: fn.readers.file(file_root="d", **more)[0]),
    "named": (_loose, lambda **more: fn.readers.file(files=[f"d/{n}.jpg" for n in range(6)], **more)[0]),
    "coco": (_loose, lambda **more: fn.readers.coco(annotations_file="coco.json", **more)[0]),
    "csv": (_loose, lambda **more: fn.readers.table(path="t.csv", data_column="file", **more)),
    "paths": (_loose, lambda **more: fn.readers.table(path="paths.parquet", data_column="file", **more)),
    "numpy": (_arrays, lambda **more: fn.readers.numpy(file_root=".", **more)),
    "tar": (_tar, lambda **more: fn.readers.webdataset(paths="s.tar", ext="bin", **more)),
    "scattered": (_scattered_tar, lambda **more: fn.readers.webdataset(paths="s.tar", ext=["bin", "big"], **more)[0]),
    "tfrecord": (_records, lambda **more: fn.readers.tfrecord(path="s.tfrecord", features=_FEATURES, **more)["x"]),
    **{
        name: (_parquet(name), lambda **more: fn.readers.table(path="s.parquet", data_column="x", **more))
        for name in ("none", "snappy", "zstd")
    },
}


def write(kind, folder, contents, time=LONG_AGO):
    """All files get this time, in nanoseconds."""
    folder.mkdir(exist_ok=True)
    KINDS[kind][0](folder, contents)
    set_times(folder, time)
    return folder


def set_times(folder, time):
    for path in folder.rglob("*"):
        os.utime(path, ns=(time, time))


class Version:
    """A data set as the service lists it. `reader` is a kind, or a reader's results."""

    def __init__(self, reader, root, earlier=(), **options):
        self._document = pipeline_of(KINDS[reader][1](**options) if isinstance(reader, str) else reader).to_dict()
        self.snapshot = dump_snapshot(list_dataset(CheckedGraph(self._document), Roots([root]), earlier=earlier))
        self.listings = load_snapshot(self.snapshot)

    def on(self, root):
        return Worker(CheckedGraph(self._document), self.listings, root)


class Worker:
    def __init__(self, graph, listings, root):
        attach_dataset(graph, listings, Roots([root]))
        self._engine, self._program, self._count = Engine(None, 2), Program(graph, on_gpu=False), len(listings[0])
        self.messages = []

    def read(self, start=0, count=None):
        """The bytes of the first output."""
        task = task_for([Rows(0, 0, start, count or self._count, 0, start)])
        contents = self._engine.prepare(self._program, task).places[0].value
        return [contents[row].tobytes() for row in range(len(contents))]

    def each(self):
        """Sample by sample, with None for a mismatch."""
        found = []
        for index in range(self._count):
            try:
                found += self.read(index, 1)
            except feedline.DataError as error:
                assert isinstance(error.__context__, MismatchError), error
                self.messages.append(str(error))
                found.append(None)
        return found

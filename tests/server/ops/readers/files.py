"""Writes files, and lists and reads them with readers.file."""

import os

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.ops.readers.fetch.cache import CachePartition


def reader(batch_size=1, **options):
    pipeline = feedline.Pipeline(batch_size, seed=0)
    pipeline.set_outputs(*fn.readers.file(**options, name="reader"))
    return pipeline


def listing_of(root, **options):
    return list_dataset(CheckedGraph(reader(**options).to_dict()), Roots([root]))[0]


def entries(listing):
    return [[listing.name(i), int(listing.labels[i])] for i in range(len(listing))]


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


class Files:
    def __init__(self, roots, names, cache=None, **options):
        graph = CheckedGraph(reader(files=names, **options).to_dict())
        (listing,) = list_dataset(graph, Roots(roots))
        self.cache_partition = graph.readers[0].cache_partition = cache and CachePartition(cache, listing.sizes)
        self.engine, self.program, self.count = Engine(None, 2), Program(graph, on_gpu=False), len(names)

    def prepare(self, start=0, count=None, epoch=0, padding=0):
        rows = Rows(0, epoch, start, count or self.count, padding, start)
        return self.engine.prepare(self.program, task_for([rows]))

    def read(self, *rows, **options):
        contents = self.prepare(*rows, **options).places[0].value
        return [contents[row].tobytes() for row in range(len(contents))]

    def readable(self):
        """The files that can be read now."""
        found = []
        for index in range(self.count):
            try:
                found += self.read(index, 1)
            except feedline.DataError:
                continue
        return found


def failing(monkeypatch, name, numbers):
    """Make a function of `os` fail with each of the errors in turn, and then work."""
    real, left = getattr(os, name), iter(numbers)

    def fake(*arguments, **options):
        if number := next(left, 0):
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, fake)
    return left

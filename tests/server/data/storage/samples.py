"""Reads from a store without a pipeline."""

import dataclasses

import numpy as np
import pytest

from feedline_server.data.listing.listing import ListingBuilder, Packing
from feedline_server.data.listing.named_files import list_named
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import OutageError, SampleError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.fetch.sources import CheckedSource
from tests.harness.stores import KEY_ID, SECRET

ODD_NAMES = ["a b+c.jpg", "100%.jpg", "a%20b.jpg", "#1?.jpg", "caf\xe9/猫.jpg", "x=1&y;~(2)*.jpg", "a::b.jpg"]


class Samples:
    """A Source by itself, where the kind of an error can be seen. With `parts`, ranges of the one file named."""

    def __init__(self, root, names, parts=None):
        roots = Roots([root])
        self.listing = list_named(roots, roots.resolve(""), [("here", name, 0) for name in names], lambda _: None)
        if parts:
            builder = ListingBuilder()
            for _, size in parts:
                builder.add(None, None, size)
            packing = Packing(self.listing, np.zeros(len(parts), np.int32), np.array([start for start, _ in parts]))
            self.listing = dataclasses.replace(builder.finish(), packing=packing)
        self.source = CheckedSource(roots, roots.resolve(""), self.listing)

    def read(self):
        sizes, rows = self.listing.sizes, len(self.listing)
        contents = Ragged.from_flat(np.zeros(sizes.sum(), np.uint8), sizes[:, None])
        self.source.read(np.arange(rows), np.zeros(rows, np.int64), contents, slice(0, rows))
        return [contents[row].tobytes() for row in range(rows)]

    def error(self, match):
        with pytest.raises((SampleError, OutageError), match=match) as caught:
            self.read()
        assert KEY_ID not in str(caught.value) and SECRET not in str(caught.value)
        return type(caught.value), getattr(caught.value, "row", None)

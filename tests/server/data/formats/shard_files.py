"""Writes shards, and reads them back through a pipeline."""

import io
import struct
import tarfile

import google_crc32c
import numpy as np

import feedline
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset


def pipeline_of(results, batch_size=1, **settings):
    pipeline = feedline.Pipeline(batch_size, **({"seed": 0} | settings))
    results = list(results.values()) if isinstance(results, dict) else results
    pipeline.set_outputs(*(results if isinstance(results, list) else [results]))
    return pipeline


def listed(results, roots=None):
    """The reader, with a listing that has been through its stored form."""
    graph = CheckedGraph(pipeline_of(results).to_dict())
    graph.learn(load_snapshot(dump_snapshot(list_dataset(graph, roots or Roots()))))
    return graph.readers[0]


def samples_of(results):
    """One epoch, as a tuple of arrays for each sample."""
    outputs = pipeline_of(results, len(listed(results).listing)).run()
    return list(zip(*([np.array(sample) for sample in output] for output in outputs), strict=True))


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """A member is a name with its bytes, or with its type and its link's target."""
    with tarfile.open(path, "w", format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def varint(number):
    number %= 2**64
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def floats(*values):
    return field(2, field(1, np.float32(values).tobytes()))


def integers(*values):
    return field(3, field(1, b"".join(map(varint, values))))


def example(**features):
    return field(1, b"".join(field(1, field(1, name.encode()) + field(2, one)) for name, one in features.items()))


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def write_records(path, records):
    path.write_bytes(b"".join(checked(struct.pack("<Q", len(one))) + checked(one) for one in records))
    return path

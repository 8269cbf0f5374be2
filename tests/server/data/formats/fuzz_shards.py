"""Feeds damaged shards to the parsers, and holds their results against tarfile's and protobuf's.

Run it with NUMBA_BOUNDSCHECK=1 and a NUMBA_CACHE_DIR of its own, so that a stray index raises.
"""

import argparse
import collections
import io
import random
import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from feedline.errors import DataError
from feedline_server.data.formats.tfrecord.examples import Feature, feature_types, parse_examples
from feedline_server.data.formats.tfrecord.records import _find_records
from feedline_server.data.formats.webdataset import tar
from feedline_server.data.formats.webdataset.keys import Keys
from feedline_server.data.listing.shards import Shard
from feedline_server.graph.context import SampleError
from feedline_server.graph.ragged import Ragged
from tests.server.data.formats.shard_files import checked, example, field, floats, integers, strings, varint, write_tar

FEATURES = [Feature("s", "string", [], ""), Feature("f", "float32", [-1]), Feature("i", "int64", [-1])]


def example_class():
    """tf.train.Example, with its map written out as entries."""
    kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    layouts = {
        "Bytes": [("value", kind.TYPE_BYTES, True)],
        "Floats": [("value", kind.TYPE_FLOAT, True)],
        "Integers": [("value", kind.TYPE_INT64, True)],
        "Feature": [("s", "Bytes", False), ("f", "Floats", False), ("i", "Integers", False)],
        "Entry": [("key", kind.TYPE_BYTES, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, fields in layouts.items():
        own = file.message_type.add(name=name)
        for number, (key, of, many) in enumerate(fields, start=1):
            typed = {"type": kind.TYPE_MESSAGE, "type_name": f".{of}"} if isinstance(of, str) else {"type": of}
            own.field.add(name=key, number=number, label=kind.LABEL_REPEATED if many else kind.LABEL_OPTIONAL, **typed)
        if name == "Feature":
            own.oneof_decl.add(name="kind")
            for one in own.field:
                one.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def damaged(pick, data, places=None):
    data = bytearray(data)
    for _ in range(pick.randint(0, 3)):
        at = pick.choice(places) if places else pick.randrange(len(data))
        new = pick.choice([pick.randbytes(1), bytes([data[at] ^ 1 << pick.randrange(8)]), b"\0", b"\x80", b"9" * 20])
        new = pick.choice([new, new, new, varint(-1), bytes([pick.choice(b"0125LKxS \n\x0a\x12\x1a")])])
        data[at : at + len(new)] = new[: len(data) - at]
    return data[: pick.randrange(len(data))] if pick.random() < 0.1 else data


def try_example(pick, reference):
    ids = integers(*(pick.getrandbits(pick.randint(1, 64)) for _ in range(pick.randint(0, 4))))
    ids += field(3, b"\x08" + varint(pick.getrandbits(20))) * pick.randint(0, 1)
    data = bytes(damaged(pick, example(s=strings(pick.randbytes(5)), i=ids, f=floats(1, 2))))
    record = np.frombuffer(bytearray(checked(data)), np.uint8)
    feature_types(record)
    try:
        got = [result.data for result in parse_examples(Ragged.from_dense(record[None]), FEATURES)]
    except SampleError:
        return "example refused"
    try:
        entries = {entry.key: entry.value for entry in reference.FromString(data).features.feature}
    except message.DecodeError:
        return "example damaged where it is not read"
    want = [getattr(entries[key.encode()], key).value if key.encode() in entries else [] for key in "sfi"]
    assert got[0].tobytes() == b"".join(want[0][:1]) and got[2].tolist() == list(want[2]), data
    assert np.array_equal(got[1], np.float32(want[1]), equal_nan=True), data
    return "example read"


def try_records(pick):
    lengths = [pick.choice([0, 5, 5, 5, 5, 5000, 2**63 - 1, 2**64 - 16]) for _ in range(3)]
    data = damaged(pick, b"".join(checked(struct.pack("<Q", n)) + checked(bytes(min(n, 5000))) for n in lengths))
    try:
        records = np.concatenate([lot.copy() for lot in _find_records(Shard(io.BytesIO(data), len(data)))])
    except DataError:
        return "records refused"
    assert (records[:, 1] + 12).sum() == len(data)
    return "records read"


def try_tar(pick, archives):
    whole, headers = pick.choice(archives)
    data = damaged(pick, whole, [at + pick.choice([pick.randrange(640), 124, 135, 156, 482, 512]) for at in headers])
    # A wrong checksum would stop nearly every case at the door.
    for at in (at for at in headers if at + 512 <= len(data)):
        data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148]) + 256 + sum(data[at + 156 : at + 512]))
    shard, keys, members = Shard(io.BytesIO(data), len(data)), Keys([b"jpg", b"cls"], False), []
    try:
        for lot in tar.read_members(shard):
            keys.add(lot)
            members += lot.each()
    except DataError:
        assert data != whole
        return "tar refused"
    assert all(member.offset + member.size <= len(data) for member in members)
    if data == whole:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            assert [(m.name.decode(), m.offset, m.size) for m in members] == [
                (m.name, m.offset_data, m.size) for m in archive
            ]
    return "tar read"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    members = {"a.jpg": bytes(700), "a.cls": b"1", "é" * 90 + ".JPG": b"", "l.cls": (tarfile.LNKTYPE, "x" * 120)}
    archives = []
    with tempfile.TemporaryDirectory() as folder:
        for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            data = write_tar(Path(folder, "a.tar"), members, format).read_bytes()
            archives.append((data, [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]))
    pick, reference, outcomes = random.Random(options.seed), example_class(), collections.Counter()
    for _ in range(options.cases):
        outcomes.update([try_example(pick, reference), try_records(pick), try_tar(pick, archives)])
    for outcome, count in sorted(outcomes.items()):
        print(f"{outcome}: {count}")


if __name__ == "__main__":
    main()

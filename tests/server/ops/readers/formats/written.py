"""Writes RecordIO files, LMDB databases, manifests and folders of frames, and reads them with Feedline or DALI."""

import io
import json
import random
import struct

import numpy as np
import soundfile
from PIL import Image

import feedline
from feedline_server.graph.ragged import Ragged

MAGIC = struct.pack("<I", 0xCED7230A)


def read(graph, count):
    """For each output, the samples of one batch. `graph` is given `fn`."""
    pipeline = feedline.Pipeline(count, seed=0)
    pipeline.set_outputs(*_listed(graph(feedline.fn)))
    return [[output.at(row) for row in range(count)] for output in pipeline.run()]


def read_with_dali(graph, count):
    from nvidia import dali

    with dali.Pipeline(count, 1, None, seed=0) as pipeline:
        pipeline.set_outputs(*_listed(graph(dali.fn)))
    return [[np.array(output[row]) for row in range(count)] for output in pipeline.run()]


def _listed(outputs):
    return outputs if isinstance(outputs, list | tuple) else [outputs]


def texts(samples):
    return [sample.tobytes().decode() for sample in samples]


def as_bytes(text):
    return np.frombuffer(text.encode(), np.uint8)


def saved(array):
    np.save(buffer := io.BytesIO(), array)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def batch_of(*records):
    return Ragged.from_samples([np.frombuffer(one, np.uint8) for one in records], "")


def damaged(good, count):
    """Copies with a few bytes changed, some of them also cut short."""
    draw = random.Random(0)
    for _ in range(count):
        wrong = bytearray(good)
        for _ in range(draw.randint(1, 3)):
            wrong[draw.randrange(len(wrong))] = draw.choice([0, 1, 127, 128, 255, draw.randrange(256)])
        yield bytes(wrong[: draw.randrange(4 * len(wrong))])


def record(payload, label):
    """As MXNet writes it: in parts, wherever the data has the magic number at a multiple of 4."""
    many = isinstance(label, list)
    data = struct.pack(f"<If2Q{len(label)}f", len(label), 0, 1, 2, *label) if many else struct.pack("<If16x", 0, label)
    data += payload
    cuts = [at for at in range(0, len(data), 4) if data[at : at + 4] == MAGIC]
    parts = [data[start + 4 : end] for start, end in zip([-4, *cuts], [*cuts, len(data)], strict=True)]
    kinds = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    return b"".join(
        MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
        for kind, part in zip(kinds, parts, strict=True)
    )


def write_records(folder, *files):
    """The arguments of readers.mxnet."""
    paths = [folder / f"{number}.rec" for number in range(len(files))]
    for path, records in zip(paths, files, strict=True):
        path.write_bytes(b"".join(records))
    offsets = np.cumsum([0, *(len(one) for records in files for one in records)])[:-1]
    (folder / "all.idx").write_text("".join(f"{key}\t{offset}\n" for key, offset in enumerate(offsets)))
    return {"path": list(map(str, paths)), "index_path": str(folder / "all.idx")}


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    return (
        varint(number << 3 | 5) + struct.pack("<f", value)
        if isinstance(value, float)
        else varint(number << 3) + varint(value)
    )


def datum(image, label=None):
    """Of a file's bytes, or of pixels."""
    if isinstance(image, bytes):
        start = field(4, image) + field(7, 1)
    else:
        height, width, channels = image.shape
        start = field(1, channels) + field(2, height) + field(3, width) + field(4, image.tobytes()) + field(7, 0)
    return start + (b"" if label is None else field(5, label))


def tensors(*values, packed=True):
    def tensor(value):
        if isinstance(value, bytes):
            return field(2, 4) + field(6, value)
        if value.dtype == np.uint8:
            return b"".join(field(1, extent) for extent in value.shape) + field(2, 3) + field(5, value.tobytes())
        code, number = {"float32": (1, 3), "int32": (2, 4), "int64": (10, 10)}[value.dtype.name]
        if not packed:
            return field(2, code) + b"".join(field(number, one) for one in value.tolist())
        return field(2, code) + field(number, value.tobytes() if code == 1 else b"".join(map(varint, value.tolist())))

    return b"".join(field(1, tensor(value)) for value in values)


def write_database(folder, values):
    import lmdb  # only here, since a bare GPU host runs this folder's other tests

    with lmdb.open(str(folder), map_size=1 << 30, sync=False) as database, database.begin(write=True) as transaction:
        for number, value in reversed(list(enumerate(values))):
            transaction.put(b"%05d" % number, value)
    return str(folder)


def write_sound(path, frames, channels=1, rate=8000):
    values = np.random.default_rng(frames).integers(-9000, 9000, (frames, channels), np.int16)
    soundfile.write(path, values, rate)
    return values


def write_manifest(path, entries):
    path.write_text("".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries), "utf-8")
    return str(path)


def png(value, height=4):
    pixels = (np.arange(height * 6 * 3).reshape(height, 6, 3) + value).astype(np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_videos(folder, **lengths):
    """A frame's first value counts the frames before it, of all videos."""
    names = [f"{video}/{frame:02}.png" for video, length in lengths.items() for frame in range(length)]
    for value, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(value))
    return str(folder)

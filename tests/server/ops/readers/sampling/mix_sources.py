"""Small data sets of several kinds. A sample's bytes are its data set's name and its number, such as b"tar 3"."""

import numpy as np

from feedline import fn, tfrecord
from tests.server.data.formats.shard_files import example, integers, strings, write_records, write_tar


def folder(root, name, count, kinds=("cat", "dog"), /, **reader):
    """The classes have equal runs of the numbers."""
    for number in range(count):
        (own := root / name / kinds[number * len(kinds) // count]).mkdir(parents=True, exist_ok=True)
        if not (path := own / f"{number:03}.jpg").exists():
            path.write_text(f"{name} {number}")
    return fn.readers.file(file_root=str(root / name), **reader)


def tar(root, count, **reader):
    members = [((f"{n:03}.bin", b"tar %d" % n), (f"{n:03}.cls", b"%d" % (n % 2))) for n in range(count)]
    path = write_tar(root / "shard.tar", [member for pair in members for member in pair])
    return fn.readers.webdataset(paths=str(path), ext=["bin", "cls"], numbers=["cls"], **reader)


def records(root, name, count, keys=("data", "label"), label_shape=(1,)):
    path = root / f"{name}.tfrecord"
    write_records(path, [example(data=strings(f"{name} {n}".encode()), label=integers(n % 2)) for n in range(count)])
    features = {
        "data": tfrecord.FixedLenFeature([], tfrecord.string, ""),
        "label": tfrecord.FixedLenFeature(list(label_shape), tfrecord.int64, -1),
    }
    return fn.readers.tfrecord(path=str(path), features={key: features[key] for key in keys})


class Numbers:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return f"python {index}".encode(), np.array([index % 2], np.int32)

"""Small pipelines for the tests of the DALI-style iterators."""

import numpy as np

import feedline


def numbered(data_root, count, batch_size, library=feedline, **reader):
    """`library` may be DALI."""
    files = sorted(str(path) for path in data_root.glob("train/*/*.jpg"))[:count]

    @library.pipeline_def(batch_size=batch_size, num_threads=1, device_id=None, seed=0)
    def pipeline():
        return library.fn.readers.file(files=files, labels=list(range(count)), name="Reader", **reader)[1]

    return pipeline()


def padded_files(data_root):
    """Five files of different sizes and their numbers, in batches of three."""

    @feedline.pipeline_def(batch_size=3, num_threads=1, seed=0)
    def pipeline():
        files = [str(path) for path in _five_files(data_root)]
        contents, numbers = feedline.fn.readers.file(files=files, labels=list(range(5)), name="Reader")
        return feedline.fn.pad(contents), numbers

    return pipeline()


def assert_padded_files(data_root, rows, numbers):
    contents = [_five_files(data_root)[number].read_bytes() for number in numbers.ravel()]
    assert [row.tobytes() for row in rows] == [each.ljust(max(map(len, contents)), b"\0") for each in contents]


def _five_files(data_root):
    return sorted(data_root.glob("train/*/*.jpg"))[:5]


def from_source(source, library=feedline, batch_size=2, **options):
    @library.pipeline_def(batch_size=batch_size, num_threads=1, device_id=None)
    def pipeline():
        return library.fn.external_source(source, **options)

    return pipeline()


def batches_of(*rows):
    return [np.array(batch, np.int32).reshape(-1, 1) for batch in rows]


def labels(steps):
    """For each step, each pipeline's rows."""
    return [[part["n"].flatten().tolist() for part in step] for step in steps]

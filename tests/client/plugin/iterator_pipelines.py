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

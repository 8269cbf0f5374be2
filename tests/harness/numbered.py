"""Data sets of small arrays whose values tell which file, and which copy of it, a row came from."""

import numpy as np

from feedline import Pipeline, fn


def write_arrays(folder, count, base=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        np.save(folder / f"{number:05}.npy", np.full(4, base + number, np.int32))


def numbered(folder, seed=7, function=None, **reader):
    pipeline = Pipeline(4, seed=seed)
    arrays = fn.readers.numpy(file_root=str(folder), random_shuffle=True, **reader)
    pipeline.set_outputs(fn.python_function(arrays, function=function) if function else arrays)
    return pipeline


def values(batches):
    return [value for batch in batches for value in batch[0][batch.mask, 0].tolist()]

"""Writes arrays for readers.numpy."""

import io

import numpy as np


def saved(array, save=np.save, **options):
    save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def store(folder, samples):
    """Arrays or bytes, by name or in a list."""
    named = samples if isinstance(samples, dict) else {f"{n:03}.npy": sample for n, sample in enumerate(samples)}
    for name, sample in named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(sample if isinstance(sample, bytes) else saved(sample))
    return folder


def in_every_storage(array):
    swapped = array.astype(array.dtype.newbyteorder())
    return [array, swapped, np.array(array, order="F"), np.array(swapped, order="F")]

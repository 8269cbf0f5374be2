"""The headers of NumPy's .npy files, versions 1.0 to 3.0. Nothing in a file is ever unpickled or run."""

import functools
import io
import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from feedline._core.schema import ENUMS, brief
from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import refuse_rows
from feedline_server.graph.ragged import MAX_BATCH_BYTES, Ragged
from feedline_server.native.fields import checked, checked_entry, little, starts_with, text

_MAGIC = b"\x93NUMPY"
# The magic, two bytes of version, and the length of the text: two bytes in version 1 and four after it.
_PREAMBLE = 12
_LONGEST_HEADER = 10_000  # NumPy's own limit
_PROBED_FILES = 16
_VERSION_1, _CLOSING, _BETWEEN_EXTENTS = text(_MAGIC + b"\1\0"), text(b",), }"), int.from_bytes(b", ", "little")
_ZERO, _SPACE, _NEWLINE = b"0 \n"

_OTHER_FORMATS = {
    b"PK": "this is a zip archive such as .npz, not a .npy file. Save each array in a file of its own with np.save.",
    b"\x1f\x8b": "this is a gzip file, not a .npy file. Decompress it first.",
    b"\x80": "this is a pickle, which is never loaded, not a .npy file. Save the array with np.save.",
    b"version https://git-lfs": "this is a Git LFS pointer, not a .npy file. Fetch the data with 'git lfs pull'.",
}
_OTHER_KINDS = {
    "O": "Python objects, which are never unpickled. Save a plain array of numbers.",
    "V": "records or raw bytes. Save each field as an array of numbers, in a file of its own.",
    "c": "complex numbers. Save the real and imaginary parts along an axis of two.",
    **dict.fromkeys("SU", "strings. Save numbers, or the strings' bytes as uint8."),
    **dict.fromkeys("mM", "dates or durations. Save them as int64."),
}


class Header(NamedTuple):
    dtype: np.dtype  # in this machine's byte order
    shape: tuple[int, ...]
    is_fortran: bool
    is_swapped: bool
    data_start: int
    data_end: int


def common_type(roots: Roots, folder: str, listing: Listing) -> tuple[np.dtype, int]:
    """The type and number of axes that most of a few files have, so that one odd file does not decide."""
    votes, faults = Counter[tuple[np.dtype, int]](), []
    for index in np.linspace(0, len(listing) - 1, min(len(listing), _PROBED_FILES)).round().astype(int):
        path = roots.join(folder, listing.name(index))
        try:
            with roots.open(roots.resolve(path)) as file:
                header = parse_header(file.read(_LONGEST_HEADER))
            votes[header.dtype, len(header.shape)] += 1
        except (OSError, DataError) as error:
            faults.append(f"{path}: {getattr(error, 'strerror', None) or error}")
    if not votes:
        raise DataError(f"none of the {len(faults)} files tried holds an array. " * (len(faults) > 1) + faults[0])
    return votes.most_common(1)[0][0]


def plain_arrays(files: Ragged, dtype: np.dtype, ndim: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The shapes and where the data starts, if all files are whole and as np.save writes such arrays in C order.

    Arrays of many lengths have as many headers, which would take NumPy's parser longer than reading does.
    """
    opening = text(f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': (".encode())
    shapes, starts = np.empty((len(files), ndim), np.int64), np.empty(len(files), np.int64)
    are_plain = _read_plain(files.data, files.starts, files.counts, opening, dtype.itemsize, shapes, starts)
    return (shapes, starts) if are_plain else None


@checked_entry
def _read_plain(
    data: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    opening: np.ndarray,
    itemsize: int,
    shapes: np.ndarray,
    starts: np.ndarray,
) -> bool:
    for row in range(len(starts)):
        file = data[offsets[row] : offsets[row] + counts[row]]
        start = starts[row] = _PREAMBLE - 2 + little(file, 8, 2)
        header = file[_PREAMBLE - 2 : start]
        if start > _LONGEST_HEADER or not (starts_with(file, _VERSION_1) and starts_with(header, opening)):
            return False
        count = _read_shape(header[len(opening) :], shapes[row])
        if not 0 < count * itemsize <= len(file) - start:
            return False
    return True


@checked
def _read_shape(rest: np.ndarray, shape: np.ndarray) -> float:
    """From after its bracket to the header's end. Returns the number of elements, or 0 for any other text."""
    at, count = 0, 1.0
    for axis in range(len(shape)):
        if axis and little(rest, at, 2) != _BETWEEN_EXTENTS:
            return 0.0
        at, shape[axis] = at + 2 * (axis > 0), 0
        while _ZERO + (shape[axis] == 0) <= little(rest, at, 1) <= _ZERO + 9 and shape[axis] < MAX_BATCH_BYTES:
            at, shape[axis] = at + 1, 10 * shape[axis] + rest[at] - _ZERO
        count *= shape[axis]
    closing = _CLOSING[0 if len(shape) == 1 else 1 :]
    if not starts_with(rest[at:], closing):
        return 0.0
    at += len(closing)
    while at < len(rest) and rest[at] == _SPACE:
        at += 1
    return count if at == len(rest) - 1 and rest[at] == _NEWLINE else 0.0


def distinct_headers(files: Ragged) -> tuple[list[bytes], np.ndarray]:
    """What to give `parse_header` for a batch of files, with no repeats, and which of these each row has."""
    preambles = _beginnings(files, np.minimum(files.counts, _PREAMBLE), _PREAMBLE)
    is_short = preambles[:, 6] == 1
    lengths = preambles[:, 8:].copy().view("<u4")[:, 0].astype(np.int64)
    lengths = np.where(is_short, (lengths & 0xFFFF) + _PREAMBLE - 2, lengths + _PREAMBLE)
    lengths = np.minimum(np.minimum(lengths, _LONGEST_HEADER), files.counts)
    # Quicker than np.unique, which sorts.
    data, numbers = files.data.data, dict[bytes, int]()
    bounds = zip(files.starts.tolist(), (files.starts + lengths).tolist(), strict=True)
    which = [numbers.setdefault(data[start:end].tobytes(), len(numbers)) for start, end in bounds]
    return list(numbers), np.array(which)


def require_whole(files: Ragged, shapes: np.ndarray, data_ends: np.ndarray) -> None:
    refuse_rows(
        files.counts < data_ends,
        lambda row: (
            f"the file is cut short: it has {files.counts[row]:,} bytes, and an array of shape "
            f"{shapes[row].tolist()} needs {data_ends[row]:,}. Copy or save it again."
        ),
    )


def _beginnings(files: Ragged, lengths: np.ndarray, width: int) -> np.ndarray:
    """A row for each file: so many of its first bytes, and then zeros."""
    columns = np.arange(width)
    data = files.data if files.size else np.zeros(1, np.uint8)
    return data.take(files.starts[:, None] + columns, mode="clip") * (columns < lengths[:, None])


# NumPy's parser takes longer than reading a small file does, and a data set has few shapes as a rule.
@functools.lru_cache(4096)
def parse_header(start: bytes) -> Header:
    """From the first bytes of a file. Raises DataError unless they describe an array that operators can take."""
    if not start.startswith(_MAGIC):
        known = (advice for magic, advice in _OTHER_FORMATS.items() if start.startswith(magic))
        unknown = f"this is not a .npy file: it begins with {brief(start[:16])}." if start else "the file is empty."
        raise DataError(next(known, f"{unknown} Write it with np.save."))
    shape, is_fortran, stored, data_start = _fields(start)
    if stored.name not in ENUMS["dtype"]:
        what = _OTHER_KINDS.get(stored.kind, "numbers that no operator takes. Save them as float64 or a smaller type.")
        raise DataError(f"the array's type is {brief(str(stored))}: {what}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * stored.itemsize > MAX_BATCH_BYTES:
        raise DataError(f"the shape {brief(shape)} is negative or takes more than {MAX_BATCH_BYTES >> 30} GiB.")
    data_end = data_start + math.prod(shape) * stored.itemsize
    return Header(np.dtype(stored.name), shape, is_fortran, not stored.isnative, data_start, data_end)


def _fields(start: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    version = tuple(start[6:8])
    if len(version) == 2 and version not in ((1, 0), (2, 0), (3, 0)):
        raise DataError(f"the file has the .npy version {version[0]}.{version[1]}, and only 1.0 to 3.0 are read.")
    # Python 2 wrote (3L, 4L), about which NumPy would warn. Version 3 differs from 2 only in the names of fields.
    file = io.BytesIO(start[:_PREAMBLE] + re.sub(rb"(?<=\d)L", b" ", start[_PREAMBLE:]))
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        file.seek(8)
        return (*read(file), file.tell())
    except Exception as error:  # NumPy lets through whatever Python's tokenizer and parser raise
        raise DataError(f"the .npy header is damaged or cut short ({brief(str(error))}). Save it again.") from None

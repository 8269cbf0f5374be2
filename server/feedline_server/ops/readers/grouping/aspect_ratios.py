"""Measures all of a reader's images, from as few of their bytes as give the size that a decoder would."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing, Packing
from feedline_server.data.listing.shards import in_order
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, SampleError, StorageError, Task
from feedline_server.graph.declaration import as_tuple
from feedline_server.graph.hangs import limited, run_watched
from feedline_server.graph.ragged import Extents, Ragged
from feedline_server.ops.decoders import codecs
from feedline_server.ops.decoders.image import ImageDecoder
from feedline_server.ops.decoders.jpeg.header import OTHER, parse_jpegs
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.readers.fetch.copies import some_of
from feedline_server.ops.readers.fetch.sources import storage_for

# Most headers fit the first, and a camera's, with its preview, the second.
_HEADS = 1 << 14, 1 << 17, 1 << 62
_BYTES_AT_ONCE, _SAMPLES_AT_ONCE = 8 << 20, 256
_SAMPLES_PROBED = 64

_PNG, _PNG_EXIF = b"\x89PNG", b"eXIf"
# A TIFF's pages lie anywhere, and a WebP with one of these flags has EXIF or XMP data at its end.
_NEEDS_ALL = re.compile(rb"II[*+]\0|MM\0[*+]|(?s:RIFF....WEBPVP8X....)[\x04-\x0f\x14-\x1f\x24-\x2f\x34-\x3f]")
# These have their size at the start, but their libraries want to see a file of the stated length.
_NEEDS_LENGTH = re.compile(rb"(?s)RIFF....WEBP|....ftyp")

# Gives the aspect ratios of some entries, with 0 for those that it cannot tell, and -1 if more bytes would not help.
_Measure = Callable[[np.ndarray], np.ndarray]


def aspect_ratios(reader: Reader, roots: Roots) -> np.ndarray:
    """Width over height. An image without a readable header gets a neighbour's, so that bad samples stay spread out."""
    stated = reader.stated_image_sizes()
    ratios = np.zeros(len(reader.listing), np.float32) if stated is None else _ratios(stated)
    if ratios.all():
        return ratios
    probed = some_of(len(ratios), _SAMPLES_PROBED)
    images = next((one for one in _candidates(reader, roots) if ratios.any() or one.measure(probed).any()), None)
    if not images:
        raise DataError(
            f"'group_by' is \"aspect_ratio\", and no image file was found in {reader.sample_place(0)} or in the other "
            'samples that were tried. Group by "size" or by a column.'
        )
    ratios[ratios == 0] = images.measure(np.flatnonzero(ratios == 0))
    if len(unread := np.flatnonzero(ratios == 0)):
        reader.listing.warnings.append(
            f"images whose headers cannot be read are in any group: {reader.sample_place(int(unread[0]))}"
            + f" and {len(unread) - 1:,} more" * (len(unread) > 1)
        )
        known = np.flatnonzero(ratios)
        ratios[unread] = ratios[known[np.searchsorted(known, unread) - 1]]
    return ratios


def _candidates(reader: Reader, roots: Roots) -> Iterator["_Images"]:
    """The outputs that may hold images: first those that the pipeline decodes."""
    specs = () if reader.node.refs else reader.describe_outputs({})  # other nodes supply only parts of arrays
    outputs = [number for number, spec in enumerate(specs) if spec == BYTES]
    decoders = {number: op for number in outputs for op in reader.consumers[number] if isinstance(op, ImageDecoder)}
    for number in dict.fromkeys([*decoders, *outputs]):
        yield _Images(reader, roots, number, number not in decoders or decoders[number].adjust_orientation)


class _Images:
    """Those of one output."""

    def __init__(self, reader: Reader, roots: Roots, output: int, upright: bool) -> None:
        self._reader, self._roots, self._output, self._upright = reader, roots, output, upright
        self._runs = reader.plain_runs(output)
        if self._runs is None:
            reader.attach(roots)
        else:
            self._folder = reader.folder(roots)
            self._storage = storage_for(self._folder, self._runs.files)

    def measure(self, entries: np.ndarray) -> np.ndarray:
        if self._runs is None:
            return _in_parallel(self._of_records, entries, self._reader.listing.sizes[entries]).clip(0)
        ratios, sizes, done = np.zeros(len(entries), np.float32), self._runs.sizes[entries], 0
        for head in _HEADS:
            rows = np.flatnonzero((ratios == 0) & (sizes > done))
            measure = functools.partial(self._of_heads, self._runs, head)
            ratios[rows], done = _in_parallel(measure, entries[rows], np.minimum(sizes[rows], head)), head
        return ratios.clip(0)

    def _of_records(self, entries: np.ndarray) -> np.ndarray:
        """Where only the reader can find the image, as in a compressed page."""

        def read(some: Callable[[slice], float]) -> None:
            some(slice(0, len(entries)))

        positions = self._reader.first_entry + entries
        task = Task(0, 0 * entries, positions, np.ones(len(entries), bool), in_listing_order=True)
        with ThreadPoolExecutor(1) as pool:
            batch = Batch(task, read, lambda size: None, lambda size: np.empty(size, np.uint8), pool.submit)
            files = as_tuple(self._reader.compute(batch))[self._output]
        return _measured(files, files.counts, self._upright)

    def _of_heads(self, runs: Listing, head: int, entries: np.ndarray) -> np.ndarray:
        sizes = runs.sizes[entries]
        heads = self._read(runs, entries, 0 * sizes, np.minimum(sizes, head))
        ratios = _measured(heads, sizes, self._upright)
        cut = np.flatnonzero((ratios > 0) & (sizes > head) & self._upright)
        # Some programs write a PNG's EXIF data behind its pixels.
        pngs = cut[heads.data[heads.starts[cut]] == _PNG[0]]
        try:
            tails = self._read(runs, entries[pngs], sizes[pngs] - head, np.full(len(pngs), head))
        except SampleError as error:
            error.row = int(pngs[error.row])
            raise
        ratios[[row for place, row in enumerate(pngs) if _PNG_EXIF in tails[place].tobytes()]] = 0
        return ratios

    def _read(self, runs: Listing, entries: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> Ragged:
        contents, rows = Extents.of(BYTES, sizes[:, None]).on_host(), np.arange(len(entries))
        if packing := runs.packing:
            entries, starts = packing.file[entries], starts + packing.offsets[entries]
        if len(rows):
            parts = replace(runs.files, sizes=sizes, packing=Packing(runs.files, entries, starts))
            self._storage(self._roots, self._folder, parts).read(rows, 0 * rows, contents, slice(0, len(rows)))
        return contents


def _in_parallel(measure: _Measure, entries: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    parts = np.cumsum(np.maximum(sizes, _BYTES_AT_ONCE // _SAMPLES_AT_ONCE)) // _BYTES_AT_ONCE
    pieces = np.split(entries, np.flatnonzero(np.diff(parts)) + 1)
    return np.concatenate(list(in_order(functools.partial(_of_sound_ones, measure), pieces, threading.Event())))


def _of_sound_ones(measure: _Measure, entries: np.ndarray) -> np.ndarray:
    ratios, waiting = np.zeros(len(entries), np.float32), [np.arange(len(entries))]
    while waiting:
        if not len(rows := waiting.pop()):
            continue
        try:
            ratios[rows] = measure(entries[rows])
        except StorageError as error:  # it says nothing of the sample, and the keys go into the version's digest
            raise DataError(str(error)) from None
        except SampleError as error:
            waiting += np.array_split(np.delete(rows, error.row), 2)
        advance()
    return ratios


def _measured(heads: Ragged, sizes: np.ndarray, upright: bool) -> np.ndarray:
    """`sizes` has those of the whole files."""
    jpegs = parse_jpegs(heads)
    shapes = np.stack([jpegs["height"], jpegs["width"]], axis=1) * (jpegs["kind"] != OTHER)[:, None]
    shapes = np.where(((jpegs["orientation"] > 4) & upright)[:, None], shapes[:, ::-1], shapes)
    is_foreign = jpegs["kind"] == OTHER
    others = [row for row in np.flatnonzero(is_foreign).tolist() if codecs.may_be_image(heads[row])]
    is_foreign[others] = False

    def read_the_rest() -> None:
        while others:
            file = heads[row := others.pop()]
            if len(file) < sizes[row] and _NEEDS_ALL.match(file.data):
                continue
            if _NEEDS_LENGTH.match(file.data):
                file = np.pad(file, (0, sizes[row] - len(file)))
            with contextlib.suppress(DataError), limited(row, file):
                shapes[row] = codecs.read_header(file, upright)[:2]

    while others:
        with contextlib.suppress(SampleError):  # one has hung its library
            run_watched(read_the_rest)
    return _ratios(shapes) - is_foreign


def _ratios(shapes: np.ndarray) -> np.ndarray:
    """Of heights and widths. 0 where one is 0."""
    return (shapes[:, 1] / np.maximum(shapes[:, 0], 1) * (shapes[:, 0] > 0)).astype(np.float32)

"""readers.nemo_asr

Its columns are `offsets` and `durations` in seconds, `numbers` and, with `read_text`, `text` and `text_ends`. Where
entries have offsets there is `wav_headers` too. A row of it that has frames stands for a run of just those frames.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError
from feedline_server.data.formats.nemo_manifest import EXAMPLE, UNSTATED, read_manifest
from feedline_server.data.formats.tables.json_lines import JsonLines
from feedline_server.data.listing.filters import Filters
from feedline_server.data.listing.listing import Kept, Listing, Packing, Progress
from feedline_server.data.listing.named_files import Entry, list_named
from feedline_server.data.listing.shards import find_shards, open_shard
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, SampleError, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.audio.decoding.decoder import DecodeAudio, SoundDecoding
from feedline_server.ops.audio.decoding.headers import (
    CHANNELS,
    FLOAT_WAV,
    FRAMES,
    KIND,
    OFFSET,
    RATE,
    WIDTH,
    read_headers,
)
from feedline_server.ops.audio.sinc import ANTIALIAS, QUALITY
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.readers.order.positions import require_fit

# A WAV file's other chunks lie within this much of its ends.
_WAV_MARGIN = 1 << 16


@operator("readers.nemo_asr")
class NemoAsrReader(Reader, SoundDecoding):
    """Read and decode the speech that NeMo's manifests list. docs/guides/tables.md has the details.

    It decodes what `decoders.audio` does. An entry's `offset` and `duration` choose a part of its file.
    """

    audio = Output("The signals, in the shape [time], or [time, channels] without `downmix`.")
    rate = Output("The files' own rates in Hz, before any resampling, as float32 scalars.", only_if="read_sample_rate")
    text = Output("The transcripts in UTF-8, as uint8.", only_if="read_text")
    index = Output("Each entry's place among those kept of its manifest, as int64 of shape [1].", only_if="read_idxs")

    manifest_filepaths: list[str] = Arg("str", "The manifests.", required=True, many=True)
    read_sample_rate: bool = Arg("bool", "Give the rates.", True)
    read_text: bool = Arg("bool", "Give the transcripts.", True)
    read_idxs: bool = Arg("bool", "Give the entries' places.", False)
    sample_rate: float = Arg("float", "The rate to resample to. One that is not above 0 keeps the file's.", -1.0)
    downmix: bool = Arg("bool", "Give the mean of the channels.", True)
    dtype: np.dtype = DecodeAudio.dtype
    quality: float = QUALITY
    antialias: bool = ANTIALIAS
    min_duration: float = Arg("float", "If above 0, leave out entries that state a shorter duration, or none.", 0.0)
    max_duration: float = Arg("float", "If above 0, leave out entries that state a longer duration.", 0.0)
    filters: list[Any] | None = Arg(
        "filters",
        'Beyond DALI: keep only the entries that pass, as in [("lang", "==", "en")]. See docs/guides/sampling.md.',
    )

    def check(self) -> None:
        super().check()
        if not self.manifest_filepaths:
            raise ArgumentError("'manifest_filepaths' is empty. Give at least one item.")
        if self.group_by not in (None, "duration", "size"):
            raise ArgumentError(
                f'\'group_by\' is {brief(self.group_by)}. Give "duration" or "size", or use readers.table.'
            )

    def infer(self) -> tuple[Spec, ...]:
        rate, index = Spec(np.dtype(np.float32), ()), Spec(np.dtype(np.int64), (1,))
        return (self.signals, *[rate] * self.read_sample_rate, *[BYTES] * self.read_text, *[index] * self.read_idxs)

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        manifests = find_shards(roots, self.manifest_filepaths)
        shortest, longest = (max(float(as_single(limit)), 0) for limit in (self.min_duration, self.max_duration))
        offsets, durations, numbers, text, text_ends = array("d"), array("d"), array("q"), bytearray(), array("q")
        left_out, unstated = 0, list[str]()
        filters, table, passes = Filters(self.filters) if self.filters else None, JsonLines(EXAMPLE), bytearray()

        def kept() -> Iterator[Entry]:
            nonlocal left_out
            for path in map(manifests.name, range(len(manifests))):
                first = len(numbers)
                for one in read_manifest(roots, path, self.read_text, filters, table):
                    if (shortest and one.duration < shortest) or (longest and one.duration > longest):
                        left_out += 1
                        unstated.extend([one.where] * (one.duration == UNSTATED and not unstated))
                        continue
                    passes.append(bool(one.path))
                    if not one.path:
                        continue
                    offsets.append(one.offset)
                    durations.append(one.duration)
                    numbers.append(len(numbers) - first)
                    text.extend(one.text)
                    text_ends.append(len(text))
                    yield one.where, one.path, None

        listing = list_named(roots, self.folder(roots), kept(), progress)
        if filters and passes:
            table.require(filters.columns)
            filters.require_some(len(listing), len(passes))
        if not len(listing):
            why = f"'min_duration' and 'max_duration' leave out all {left_out:,}" if left_out else "there are no"
            raise DataError(f"{why} entries in {manifests.name(0)}{' and the other manifests' * (len(manifests) > 1)}.")
        columns = {"offsets": np.asarray(offsets), "durations": np.asarray(durations), "numbers": np.asarray(numbers)}
        if self.group_by == "duration":
            columns["group_keys"] = np.where(columns["durations"] == UNSTATED, np.nan, columns["durations"])
        if self.read_text:
            columns |= {"text": np.frombuffer(text, np.uint8), "text_ends": np.asarray(text_ends)}
        warnings = [f"'min_duration' leaves out the entries without a 'duration', such as {one}" for one in unstated]
        warnings += table.warnings(filters.columns) + filters.warnings() if filters else []
        whole = replace(listing, columns=columns, warnings=warnings)
        whole = _with_wav_parts(roots, listing, whole) if max(offsets) > 0 else whole
        return replace(whole, kept=Kept(np.flatnonzero(np.asarray(passes)), len(passes))) if filters else whole

    def learn(self, listing: Listing) -> None:
        super().learn(listing)
        columns, needed = listing.columns, ["offsets", "durations", "numbers", *["text_ends"] * self.read_text]
        require_fit(len(listing.name_ends) and all(len(columns.get(name, ())) == len(listing) for name in needed))
        if (headers := columns.get("wav_headers")) is not None:  # native loops read as many bytes as these say
            require_fit(headers.shape == (len(listing), OFFSET) and headers.dtype == np.int64 and headers.min() >= 0)
            cut = headers[:, FRAMES] > 0
            require_fit((headers[cut][:, [FRAMES, CHANNELS, WIDTH]].prod(axis=1) == listing.sizes[cut]).all())

    def sample_place(self, index: int) -> str:
        offset = self.listing.columns["offsets"][index]
        return self.sample_name(index) + f" from {offset:g} s" * bool(offset > 0)

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        return list(map(self.sample_name, indices.tolist()))

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        indices, files, columns = self.indices(batch.task), self.fetch(batch), self.listing.columns
        headers, is_cut = self._headers(files, indices)
        whole = headers[:, FRAMES].copy()
        firsts, counts = _parts(headers, columns["offsets"][indices], columns["durations"][indices])
        firsts, headers[:, FRAMES] = np.where(is_cut, 0, firsts), np.where(is_cut, whole, counts)
        refuse_rows(
            headers[:, FRAMES] <= 0,
            lambda row: (
                f"its 'offset' and 'duration' choose nothing of the file's {whole[row] / headers[row, RATE]:g} s. "
                "Correct the manifest."
            ),
        )
        audio, _ = self.decode(batch, files, headers, np.full(len(batch), as_single(self.sample_rate), float), firsts)
        outputs = [audio]
        if self.read_sample_rate:
            outputs.append(Ragged.from_dense(headers[:, RATE].astype(np.float32)))
        if self.read_text:
            ends = columns["text_ends"][indices]
            lengths = ends - columns["text_ends"][indices - 1] * (indices > 0)
            places = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
            outputs.append(Ragged.from_flat(columns["text"][places], lengths[:, None]))
        if self.read_idxs:
            outputs.append(Ragged.from_dense(columns["numbers"][indices, None]))
        return tuple(outputs)

    def _headers(self, files: Ragged, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And which rows have only the chosen frames of their files."""
        listed = self.listing.columns.get("wav_headers")
        is_cut = np.zeros(len(indices), bool) if listed is None else listed[indices, FRAMES] > 0
        if listed is None or not is_cut.any():
            return read_headers(files), is_cut
        headers = np.zeros((len(indices), 8), np.int64)
        headers[:, :OFFSET] = listed[indices]
        for row in np.flatnonzero(~is_cut).tolist():
            try:
                headers[row] = read_headers(files.part(slice(row, row + 1)))[0]
            except SampleError as error:
                error.row = row
                raise
        return headers, is_cut


def _parts(headers: np.ndarray, offsets: np.ndarray, durations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first frames, and how many there are from them on."""
    frames, rates = headers[:, FRAMES], headers[:, RATE]
    with np.errstate(over="ignore"):
        firsts = np.clip(offsets * rates, 0, frames).astype(np.int64)
        counts = np.minimum(np.where(durations < 0, frames, durations * rates), frames - firsts)
    return firsts, counts.astype(np.int64)


def _with_wav_parts(roots: Roots, files: Listing, listing: Listing) -> Listing:
    """So that a few seconds of a long recording take a read of only those."""
    headers, offsets = np.zeros((len(files), 8), np.int64), listing.columns["offsets"]
    known: dict[str, np.ndarray | int] = {}
    for row in np.flatnonzero(offsets >= 0).tolist():
        if (name := files.name(row)) not in known:
            known[name] = _wav_header(roots, files, row)
        headers[row] = known[name]
        advance()
    firsts, headers[:, FRAMES] = _parts(headers, offsets, listing.columns["durations"])
    is_cut, frame_bytes = headers[:, FRAMES] > 0, headers[:, CHANNELS] * headers[:, WIDTH]
    starts = (headers[:, OFFSET] + firsts * frame_bytes) * is_cut
    sizes = np.where(is_cut, headers[:, FRAMES] * frame_bytes, files.sizes)
    packing = Packing(files, np.arange(len(files), dtype=np.int32), starts)
    columns = listing.columns | {"wav_headers": headers[:, :OFFSET].copy()}
    return Listing(files.names, files.name_ends, files.labels, sizes, [], listing.warnings, packing, columns=columns)


def _wav_header(roots: Roots, files: Listing, entry: int) -> np.ndarray | int:
    """0 unless it is a sound, plain WAV file. Others are judged when they are read."""
    with open_shard(roots, files, entry) as shard:
        start = shard.read(0, np.empty(min(shard.size, _WAV_MARGIN), np.uint8))
        if start[8:12].tobytes() != b"WAVE":
            return 0
        file = np.zeros(shard.size, np.uint8)  # its untouched pages cost nothing
        file[: len(start)] = start
        shard.read(shard.size - len(start), file[-len(start) :])
    try:
        header = read_headers(Ragged.from_dense(file[None]))[0]
    except SampleError:
        return 0
    return header if header[KIND] <= FLOAT_WAV else 0

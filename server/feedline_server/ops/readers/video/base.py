"""What the video readers share: a listing of clips, and reading a batch of them.

A clip is packed in its video, with no bytes of its own: the video's index has the checksums. The column `starts` has
its first place in its Timeline, unless that is drawn. Where a list gives bounds, `segments` has the Timeline's frames.
"""

import contextlib
import functools
import math
from dataclasses import replace

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.video.catalogue import TRACK_COLUMNS, Catalogue, CatalogueBuilder
from feedline_server.data.formats.video.clips import Clip
from feedline_server.data.formats.video.index import Index
from feedline_server.data.formats.video.library import require_av
from feedline_server.data.formats.video.segment_list import Bounds
from feedline_server.data.formats.video.timeline import Timeline
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing, Progress
from feedline_server.data.listing.rows import take_rows
from feedline_server.data.order import rng
from feedline_server.data.order.split import path_keys, rows_within
from feedline_server.data.storage.entries import some
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import Status
from feedline_server.graph.context import Batch, MismatchError, SampleError, Task
from feedline_server.graph.declaration import Arg, Output
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.base import BYTES
from feedline_server.ops.readers.fetch.copies import status_check
from feedline_server.ops.readers.fetch.local_files import changed
from feedline_server.ops.readers.fetch.sources import Source, storage_for
from feedline_server.ops.readers.fetch.summing import identities_of, wait_for_next_tick
from feedline_server.ops.readers.order.positions import require_fit
from feedline_server.ops.readers.video.sources import VideoFiles
from feedline_server.ops.video.decoder import FPS
from feedline_server.ops.video.decoding import LONGEST_CLIP, CodedClips, blaming_row
from feedline_server.ops.video.pixels import VideoOperator

_START_STREAM = 32 << 40
_MOST = 2**31 - 1
_MOST_CLIPS = 1 << 28


class ClipReader(VideoOperator, VideoFiles):
    video = Output("The frames, upright, in the layout FHWC.")
    label = Output("The video's label, as int32 of shape [1].", only_if="labels or file_root or file_list")
    frame_num = Output(
        "The first frame's number or each frame's, as int32. Constant padding has -1.",
        only_if="enable_frame_num != none",
    )
    timestamps = Output(
        "Each frame's seconds since the video's first, as float64. Constant padding has -1.",
        only_if="enable_timestamps",
    )

    sequence_length: int = Arg("int", "The frames in a clip.", required=True, minimum=1, maximum=LONGEST_CLIP)
    stride: int = Arg("int", "From one frame of a clip to the next.", 1, minimum=1, maximum=_MOST)
    step: int = Arg(
        "int",
        "From one clip's first frame to the next one's. Below 1 it is `sequence_length` times `stride`.",
        -1,
        minimum=-_MOST,
        maximum=_MOST,
    )
    clips_per_video: int | None = Arg(
        "int",
        "Beyond DALI: in place of steps, give each video or line of a list so many clips, whose starts are drawn anew "
        "each epoch.",
        minimum=1,
        maximum=1 << 20,
    )
    fps: float | None = FPS
    image_type: str = Arg(
        "image_type", "RGB, or the file's own YCbCr with the chroma at full size.", "rgb", choices=["rgb", "ycbcr"]
    )
    enable_frame_num: str = Arg(
        "str",
        'Give the first frame\'s number ("scalar" or True), or that of each ("sequence").',
        "none",
        choices=["none", "scalar", "sequence"],
    )
    enable_timestamps: bool = Arg("bool", "Give the frames' times.", False)

    whole_columns = TRACK_COLUMNS
    split_by = "the names of their videos"

    @property
    def padding(self) -> str:
        """One of PAD_MODES."""
        raise NotImplementedError

    @property
    def bounds(self) -> Bounds:
        raise NotImplementedError

    def stepped_starts(self, count: int, step: int) -> range:
        """Those of the clips in a Timeline of this length."""
        raise NotImplementedError

    @property
    def span(self) -> int:
        return (self.sequence_length - 1) * self.stride + 1

    def places(self, start: int, count: int) -> np.ndarray:
        """Those of a clip in a Timeline of this length."""
        return start + self.stride * np.arange(self.sequence_length)

    def check(self) -> None:
        super().check()
        self.refuse_together("step", "clips_per_video")

    def infer(self) -> tuple[Spec, ...]:
        length, whole = self.sequence_length, np.dtype(np.int32)
        numbers = {"none": [], "scalar": [Spec(whole, (1,))], "sequence": [Spec(whole, (length,))]}
        times = [Spec(np.dtype(np.float64), (length,))] * self.enable_timestamps
        labels = [Spec(whole, (1,))] * self.has_labels
        return self.pixels.spec(length), *labels, *numbers[self.enable_frame_num], *times

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        require_av()
        segments, written = self.list_segments(roots)
        has_bounds, wanted = written.any(), math.inf
        # Weights may be given for the clips that are not chosen too, which must then be counted.
        if self.is_alone and self.weights is None:
            rows, wanted = self._in_split(segments), self._clips_wanted
            segments, written = take_rows(segments, rows), written[rows]
        # A video is scanned and stored once, however many lines name it.
        of_video: dict[str, list[int]] = {}
        for segment in range(len(segments)):
            of_video.setdefault(segments.name(segment), []).append(segment)
        firsts = [own[0] for own in of_video.values()]
        videos = take_rows(segments, np.array(firsts))
        videos = replace(videos, labels=videos.labels[:0], classes=[], warnings=[], facts={})
        catalogue = CatalogueBuilder(roots, folder := self.folder_of(roots, segments), videos, self.checksums)
        if self.earlier is not None:
            wait_for_next_tick(videos)
            catalogue.reuse(identities_of(folder, [videos]), self.earlier)
        # For each segment: its video, its first frame, its end, its Timeline's length, and how many clips it has.
        table, bad = np.zeros((len(segments), 5), np.int64), {}
        ends, clips, has_sound_clip = [*firsts[1:], len(segments)], 0, False
        with contextlib.closing(catalogue.scan_all(self.fps)) as each:
            for video, (found, (name, own)) in enumerate(zip(each, of_video.items(), strict=True)):
                if isinstance(found, str):
                    bad[name] = found
                table[own] = [(video, *self._measured(found, *written[segment])) for segment in own]
                progress(int(table[own, 4].sum()))
                done = table[firsts[video] : ends[video]]
                clips += done[:, 4].sum()
                has_sound_clip |= bool(done[:, 3:].all(axis=1).any())
                if clips >= wanted and has_sound_clip:
                    break
        table = table[: ends[video]]
        warnings = segments.warnings + self._losses(segments, table[:, 3], table[:, 4], bad)
        counts = table[:, 4]
        of_clip = np.repeat(np.arange(len(table)), counts)
        columns = catalogue.track_columns()
        if not self.clips_per_video:
            columns["starts"] = (np.arange(len(of_clip)) - (np.cumsum(counts) - counts)[of_clip]) * self._step
        if has_bounds:
            columns["segments"] = table[of_clip, 1:3].astype(np.int32)
        nothing = np.zeros(len(of_clip), np.int64)
        return replace(
            ListingBuilder().finish(segments.classes, warnings),
            labels=segments.labels[of_clip] if self.has_labels else segments.labels[:0],
            sizes=nothing,
            packing=Packing(catalogue.files(video + 1), table[of_clip, 0].astype(np.int32), nothing),
            columns=columns,
            facts=segments.facts,
        )

    def split_keys(self, listing: Listing) -> np.ndarray:
        """Clips of one video overlap or look alike, so they stay together."""
        assert listing.packing
        return path_keys(listing.files.names, listing.files.name_ends, self.split_parts)[listing.packing.file]

    def learn(self, listing: Listing) -> None:
        super().learn(listing)
        require_fit(listing.packing and Catalogue.fits(listing))
        require_fit(self.clips_per_video or len(listing.columns.get("starts", ())) == len(listing))
        self._catalogue = Catalogue(listing)

    def sample_sizes(self) -> np.ndarray:
        """Decoded, since that is what a clip costs."""
        return self.stated_image_sizes().prod(axis=1) * 3 * self.sequence_length

    def stated_image_sizes(self) -> np.ndarray:
        assert self.listing.packing
        return self._catalogue.shapes()[self.listing.packing.file]

    def source(self, roots: Roots) -> Source:
        """Each batch has its own runs, and so its own Source."""
        folder, files = self.folder(roots), self.listing.files
        self._source_for = functools.partial(storage_for(folder, files), roots, folder)
        self._folder, self._status_check = folder, functools.cache(lambda: status_check(roots, folder, self.listing))
        return self._source_for(files)

    def listed_labels(self, output: int) -> np.ndarray | None:
        return self.listing.labels if output == 1 and self.has_labels else None

    def sample_name(self, index: int) -> str:
        return self.listing.container(index) or ""

    def sample_place(self, index: int) -> str:
        return self.sample_name(index)

    def coded(self, batch: Batch) -> tuple[CodedClips, list[Ragged]]:
        require_av()
        assert self.listing.packing
        indices, columns = self.indices(batch.task), self.listing.columns
        videos, draws = self.listing.packing.file[indices], self._draws(batch.task)
        clips, times = [], np.full((len(batch), self.sequence_length), -1.0)
        batch.claim(3 * times.nbytes)
        for row, (entry, video) in enumerate(zip(indices.tolist(), videos.tolist(), strict=True)):
            with blaming_row(row):
                index = self._catalogue.index(video)
            first, end = columns["segments"][entry].tolist() if "segments" in columns else (0, index.frames)
            count = len(timeline := Timeline(index, first, end, self.fps))
            start = draws[row] * (max(count - self.span, 0) + 1) if self.clips_per_video else columns["starts"][entry]
            frames = timeline.frames(self.places(int(start), count), self.padding)
            clips.append(Clip(index, frames, int(self.listing.files.sizes[video])))
            if self.enable_timestamps:
                times[row, frames >= 0] = index.seconds(frames[frames >= 0])
        numbers = np.array([clip.frames for clip in clips], np.int32)
        others = [self.listing.labels[indices, None]] if self.has_labels else []
        others += {"none": [], "scalar": [numbers[:, :1]], "sequence": [numbers]}[self.enable_frame_num]
        others += [times] * self.enable_timestamps
        data = self._read(batch, videos, clips)
        if (confirmed := [clip.confirmed(data[row]) for row, clip in enumerate(clips)]) != clips:
            data = self._read(batch, videos, confirmed)
        return CodedClips(confirmed, data), list(map(Ragged.from_dense, others))

    @property
    def _clips_wanted(self) -> float:
        """How many from the start `indices` and `limit` choose among."""
        if self.chosen_indices:
            return max(self.chosen_indices) + 1 if min(self.chosen_indices) >= 0 else math.inf
        return self.limit or math.inf

    def _in_split(self, segments: Listing) -> np.ndarray:
        if not self.split_bounds:
            return np.arange(len(segments))
        keys = path_keys(segments.names, segments.name_ends, self.split_parts)
        self.split_parts = self.split_parts or 1  # `split_keys` sees one side, whose few names it must not refuse
        return rows_within(keys, self.split_bounds, "videos", "their names")

    def _measured(self, found: Index | str, start: float, end: float) -> tuple[int, int, int, int]:
        """A segment's row of the table, but for its video."""
        if isinstance(found, str):
            return 0, 0, 0, self.clips_per_video or 1
        first, last = self.bounds.frames(found, start, end)
        count = len(Timeline(found, first, last, self.fps))
        return first, last, count, self._clips_in(count)

    @property
    def _step(self) -> int:
        return self.step if self.step > 0 else self.sequence_length * self.stride

    def _clips_in(self, count: int) -> int:
        if self.clips_per_video:
            return self.clips_per_video * (count >= (self.span if self.padding == "none" else 1))
        return len(self.stepped_starts(count, self._step))

    def _losses(self, segments: Listing, lengths: np.ndarray, counts: np.ndarray, bad: dict[str, str]) -> list[str]:
        """Warnings of what gives no clips. Raises if nothing does."""
        first_bad = next((f"{name}: {why}" for name, why in bad.items()), "")
        if not counts[lengths > 0].any():
            if bad and counts.all():
                raise DataError(f"none of the {len(bad):,} videos can be read. {first_bad}")
            raise DataError(
                f"a clip needs more frames than any video has: the longest has {lengths.max():,}"
                f"{f' at {self.fps:g} a second' if self.fps else ''}. Lower 'sequence_length' or 'stride', or pad."
            )
        if counts.sum() > _MOST_CLIPS:
            raise DataError(f"there would be {counts.sum():,} clips, and the limit is {_MOST_CLIPS:,}. Raise 'step'.")
        warnings = []
        if len(short := np.flatnonzero(counts == 0)):
            names = some([segments.name(segment) for segment in short.tolist()])
            warnings.append(f"videos that are too short for a clip are left out ({len(short):,}): {names}")
        if bad:
            warnings.append(f"videos that cannot be read are bad samples ({len(bad):,}), such as {first_bad[:-1]}")
        return warnings

    def _draws(self, task: Task) -> np.ndarray:
        """Readers in step draw alike, so their clips of equally long videos match."""
        keys = rng.epoch_keys(task.seed if self.seed < 0 else self.seed, _START_STREAM, task.epochs)
        return rng.uniform(rng.derive(keys, task.positions), 1)

    def _read(self, batch: Batch, videos: np.ndarray, clips: list[Clip]) -> Ragged:
        data = batch.room_for(Extents.of(BYTES, np.array([[clip.nbytes] for clip in clips])))
        starts, sizes = np.concatenate([clip.spans for clip in clips]).T.copy()
        rows = np.repeat(np.arange(len(clips)), [len(clip.spans) for clip in clips])
        files, spans = self.listing.files, np.arange(len(rows))
        source = self._source_for(replace(files, sizes=sizes, packing=Packing(files, videos[rows], starts)))
        contents = Ragged.from_flat(data.data, sizes[:, None])

        is_unsummed = np.array([not clip.is_summed for clip in clips])[rows] & (sizes > 0)
        seen = np.zeros((len(rows), len(Status._fields)), np.int64) if is_unsummed.any() else None

        def read(some_rows: slice) -> float:
            try:
                own = slice(*rows.searchsorted([some_rows.start, some_rows.stop]))
                return source.read(spans, 0 * spans, contents, own, seen=seen)
            except SampleError as error:
                error.row = int(rows[error.row])
                raise

        batch.read(read)
        if seen is not None:
            in_doubt, why = self._status_check()
            for row in rows[in_doubt(files.status(videos[rows]), Status(*seen.T)) & is_unsummed].tolist():
                raise MismatchError(row, changed(Roots.join(self._folder, files.name(videos[row])), why))
        return data

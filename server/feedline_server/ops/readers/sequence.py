"""readers.sequence

Its listing's files are the frames, and a sample is packed as its first frame.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.folders import LeftOut, require_folder
from feedline_server.data.listing.listing import Listing, ListingBuilder, Packing, Progress
from feedline_server.data.listing.rows import take_rows
from feedline_server.data.order.split import folder_keys
from feedline_server.data.storage.entries import entries_of, entries_of_each
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, SampleError, refuse_rows
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.document import Node
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders.extensions import EXTENSIONS
from feedline_server.ops.decoders.image import DecodeImage
from feedline_server.ops.decoders.pictures import channels_of
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.readers.fetch.sources import CheckedSource, Source
from feedline_server.ops.readers.order.positions import require_fit

# Bytes of pixels, which take about a millisecond to decode.
_A_RUN = 1 << 19


@operator("readers.sequence")
class SequenceReader(Reader):
    """Read and decode runs of frames, from a folder of image files for each video.

    Folders and frames are in sorted order, so number the files with leading zeros. A sequence stays within a folder,
    and one that would run past its end is left out. A GPU worker decodes on CPU threads too.
    """

    frames = Output("The pixels, as uint8 in the layout FHWC.")

    file_root: str = Arg("str", "The folder that holds the videos' folders.", required=True)
    sequence_length: int = Arg("int", "The frames in a sequence.", required=True, minimum=1, maximum=2**31 - 1)
    step: int = Arg("int", "From one sequence's first frame to the next one's.", 1, minimum=1, maximum=2**31 - 1)
    stride: int = Arg("int", "From one frame of a sequence to the next.", 1, minimum=1, maximum=2**31 - 1)
    image_type: str = Arg("image_type", "The colour space, as in `decoders.image`.", "rgb")

    reads_several_files = True
    split_by = "the names of their folders"

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._decoder = DecodeImage(replace(node, args={"output_type": self.image_type, "adjust_orientation": False}))
        self._span = (self.sequence_length - 1) * self.stride + 1

    def infer(self) -> Spec:
        return Spec(np.dtype(np.uint8), (self.sequence_length, None, None, channels_of(self.image_type)), "FHWC")

    def folder(self, roots: Roots) -> str:
        return roots.resolve(self.file_root)

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        folder = require_folder(roots, self.file_root)
        videos = sorted(entries_of(roots, folder).folders, key=lambda name: name + "/")  # as DALI sorts whole paths
        frames, left_out, starts, short, most = ListingBuilder(), LeftOut(), [], [], 0
        with contextlib.closing(entries_of_each(roots, folder, videos)) as each:
            for video, entries in zip(videos, each, strict=True):
                first = len(frames)
                for place, name in enumerate(entries.files):
                    if os.path.splitext(name)[1][1:].lower() in EXTENSIONS:
                        frames.add_file(f"{video}/{name}", None, entries.status(place))
                    else:
                        left_out.add(name)
                starts.append(np.arange(first, max(first, len(frames) - self._span + 1), self.step, dtype=np.int32))
                short += [video] * (not len(starts[-1]))
                most = max(most, len(frames) - first)
                progress(len(starts[-1]))
        if len(short) == len(videos):
            raise DataError(
                f"a sequence spans {self._span:,} frames, and no folder in {folder} has more than {most:,} images. "
                "Give 'file_root' a folder of frames for each video, or lower 'sequence_length' or 'stride'."
            )
        warnings = left_out.warnings("files that are not images")
        if short:
            others = f" and {len(short) - 1:,} more" * (len(short) > 1)
            warnings.append(f"folders with too few frames for a sequence are left out: {short[0]}{others}")
        files, firsts = frames.finish(), np.concatenate(starts)
        packing = Packing(files, firsts, np.zeros(len(firsts), np.int64))
        return replace(ListingBuilder().finish(warnings=warnings), sizes=files.sizes[firsts], packing=packing)

    def split_keys(self, listing: Listing) -> np.ndarray:
        """Sequences of one video overlap or look alike, so they stay together."""
        assert listing.packing
        return folder_keys(listing.files.names, listing.files.name_ends)[listing.packing.file]

    def take_samples(self, listing: Listing, rows: np.ndarray) -> Listing:
        return take_rows(listing, rows, span=self._span)

    def learn(self, listing: Listing) -> None:
        super().learn(listing)
        require_fit(listing.packing and int(listing.packing.file.max()) + self._span <= len(listing.files))

    def source(self, roots: Roots) -> Source:
        return CheckedSource(roots, self.folder(roots), self.listing.files)

    def sample_name(self, index: int) -> str:
        return self.listing.container(index) or ""

    def sample_place(self, index: int) -> str:
        return f"the sequence from {self.sample_name(index)}"

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        return list(map(self.sample_name, indices.tolist()))

    def compute(self, batch: Batch) -> Ragged:
        assert self.listing.packing
        length, listed = self.sequence_length, self.listing.files
        firsts = self.listing.packing.file[self.indices(batch.task), None]
        entries = (firsts + np.arange(0, self._span, self.stride)).reshape(-1)
        files, copies = batch.room_for(Extents.of(BYTES, listed.sizes[entries, None])), np.zeros_like(entries)

        def read(rows: slice) -> float:
            return self._source.read(entries, copies, files, slice(rows.start * length, rows.stop * length))

        with self._naming_frames(entries):
            batch.read(read)
            plan = self._decoder.plan(replace(batch, memo=None), files)
            shapes, wanted = plan.shapes, np.repeat(plan.shapes[::length], length, axis=0)
            refuse_rows(
                shapes != wanted,
                lambda row: f"it has the shape {shapes[row].tolist()}, and the first frame {wanted[row].tolist()}.",
            )
            pixels = batch.room_for(Extents.of(Spec(np.dtype(np.uint8), (), "HWC"), shapes))
            batch.in_parallel(
                lambda run: self._decoder.cpu(plan.params[run], [files.part(run)], pixels.part(run)),
                pixels.counts,
                _A_RUN,
            )
        return Ragged.from_flat(pixels.data, np.insert(shapes[::length], 0, length, axis=1), "FHWC")

    @contextlib.contextmanager
    def _naming_frames(self, entries: np.ndarray) -> Iterator[None]:
        """Within it, a SampleError's row is a frame's."""
        try:
            yield
        except SampleError as error:
            error.args = (f"the frame {self.listing.files.name(entries[error.row])}: {error}",)
            error.row //= self.sequence_length
            raise

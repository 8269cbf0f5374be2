"""readers.file"""

import os
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.formats.class_folders import ClassFolders, Selection
from feedline_server.data.formats.file_list import FileList
from feedline_server.data.formats.video.library import EXTENSIONS as VIDEO_EXTENSIONS
from feedline_server.data.listing.classes import Classes, check_classes
from feedline_server.data.listing.folders import Filter, glob_filter, require_folder
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.named_files import list_named
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.audio.decoding.decoder import DecodeAudio
from feedline_server.ops.audio.decoding.extensions import EXTENSIONS as SOUND_EXTENSIONS
from feedline_server.ops.decoders.extensions import EXTENSIONS as IMAGE_EXTENSIONS
from feedline_server.ops.decoders.image import ImageDecoder
from feedline_server.ops.decoders.peek import PeekImageShape
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.video.decoder import DecodeVideo

_EXTENSIONS = {"images": IMAGE_EXTENSIONS, "sounds": SOUND_EXTENSIONS, "videos": VIDEO_EXTENSIONS}
_DECODERS = {"images": (ImageDecoder, PeekImageShape), "sounds": (DecodeAudio,), "videos": (DecodeVideo,)}


@operator("readers.file")
class FileReader(Reader):
    """Read whole files, each with an integer label.

    With only `file_root`, its sub-folders are the classes, labelled 0, 1, ... in sorted order. If they
    hold no samples, the files in `file_root` itself are read, all with label 0. Hidden files and folders
    are left out, unless `files` names them.
    """

    contents = Output("Each file's bytes, as uint8.")
    label = Output("Each file's label, as int32 of shape [1].")

    file_root: str | None = Arg("str", "The folder to list, or the one that `files` and `file_list` start from.")
    file_list: str | None = Arg(
        "str", "A text file with a path and a label on each line. Without `file_root`, paths start from its folder."
    )
    files: list[str] | None = Arg("str", "The paths to read.", many=True)
    labels: list[int] | None = Arg(
        "int", "A label for each of `files`. The default is its index.", many=True, minimum=-(2**31), maximum=2**31 - 1
    )
    file_filters: list[str] | None = Arg(
        "str",
        "Glob patterns for the files of a listed folder. The default is all that the pipeline's decoder reads or, "
        "without one, all images and sounds.",
        many=True,
    )
    dir_filters: list[str] | None = Arg("str", "Glob patterns for the class folders.", many=True)
    case_sensitive_filter: bool = Arg("bool", "Whether the patterns tell upper case from lower.", False)
    classes: list[str] | None = Arg(
        "str",
        "Beyond DALI: the names of the classes, in label order. The default is the class folders, sorted.",
        many=True,
    )
    recursive: bool = Arg("bool", "Beyond DALI: also read the folders inside each class folder, at any depth.", False)

    def check(self) -> None:
        super().check()
        self.refuse_together("files", "file_list")
        if self.file_root is None and self.files is None and self.file_list is None:
            raise ArgumentError("nothing says what to read. Give 'file_root', 'files' or 'file_list'.")
        for name in ("files", "file_filters", "dir_filters"):
            if getattr(self, name) == []:
                raise ArgumentError(f"'{name}' is empty. Give at least one item, or leave it out.")
        if self.labels is not None and len(self.labels) != len(self.files or ()):
            raise ArgumentError(f"'labels' has {len(self.labels)} items and 'files' has {len(self.files or ())}.")
        self.refuse_together("recursive", "files file_list")
        check_classes(self.classes)
        if self.classes and self.files and self.labels is None:
            raise ArgumentError("nothing shows which of 'classes' each of 'files' has. Give 'labels' too.")

    def infer(self) -> tuple[Spec, Spec]:
        return BYTES, Spec(np.dtype(np.int32), (1,))

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        file_list = None if self.file_list is None else roots.resolve(self.file_list)
        if self.file_root is not None:
            require_folder(roots, self.file_root)
        folder = self.folder(roots)
        classes = Classes(self.classes) if self.classes else None
        if file_list is not None:
            written = FileList(roots, file_list, folder)
            listing = list_named(roots, folder, written.labelled_paths(classes), progress)
            return replace(listing, classes=self.classes or [], warnings=written.warnings)
        if self.files is None:
            return self._list_folder(roots, classes, progress)
        labels = self.labels or range(len(self.files))
        if classes:
            labels = [classes.label(label, f"labels[{i}]") for i, label in enumerate(labels)]
        entries = ((f"files[{i}]", name, labels[i]) for i, name in enumerate(self.files))
        return replace(list_named(roots, folder, entries, progress), classes=self.classes or [])

    def compute(self, batch: Batch) -> tuple[Ragged, Ragged]:
        return self.fetch(batch), Ragged.from_dense(self.listing.labels[self.indices(batch.task), None])

    def plain_runs(self, output: int) -> Listing:
        return self.listing

    def listed_labels(self, output: int) -> np.ndarray | None:
        return self.listing.labels if output else None

    def folder(self, roots: Roots) -> str:
        return roots.resolve(os.path.dirname(self.file_list or "") if self.file_root is None else self.file_root)

    def _list_folder(self, roots: Roots, classes: Classes | None, progress: Progress) -> Listing:
        # By the decoder, so that a picture's sound clip, or a sound's cover, is not taken for a sample.
        decoded = [kind for kind, ops in _DECODERS.items() if any(isinstance(op, ops) for op in self.consumers[0])]
        kinds = decoded or ["images", "sounds"]
        selection = Selection(
            glob_filter(self.file_filters, self.case_sensitive_filter) if self.file_filters else self._filter(*kinds),
            glob_filter(self.dir_filters or ["*"], self.case_sensitive_filter),
            classes,
            self.recursive,
            "" if self.file_filters else f"without 'file_filters', files that are not {' or '.join(kinds)}",
        )
        listing = ClassFolders(roots, self.file_root or "", selection, progress).listing()
        if not (decoded or self.file_filters):
            sounds = sum(map(bool, map(self._filter("sounds"), map(listing.name, range(len(listing))))))
            if 0 < sounds < len(listing):
                counts = f"{len(listing) - sounds:,} and {sounds:,}"
                listing.warnings.append(f"both images and sounds are listed ({counts}). Choose with 'file_filters'")
        return listing

    def _filter(self, *kinds: str) -> Filter:
        endings = {f".{extension}" for kind in kinds for extension in _EXTENSIONS[kind]}
        as_compared = str if self.case_sensitive_filter else str.lower
        return lambda name: as_compared(name[name.rfind(".") :]) in endings

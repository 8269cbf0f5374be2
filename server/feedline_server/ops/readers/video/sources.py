"""Finds a video reader's files, and the parts of them that it is to read."""

import os
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.data.formats.class_folders import ClassFolders, Selection
from feedline_server.data.formats.video.library import EXTENSIONS
from feedline_server.data.formats.video.segment_list import SegmentList
from feedline_server.data.listing.classes import Classes, check_classes
from feedline_server.data.listing.folders import glob_filter, require_folder
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.named_files import list_named, spellings
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.declaration import Arg
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.file import FileReader


class VideoFiles(Reader):
    filenames: list[str] = Arg("str", "The videos' paths.", [], many=True)
    labels: list[int] | None = Arg(
        "int",
        "A label for each of `filenames`. An empty list gives their indices.",
        many=True,
        minimum=-(2**31),
        maximum=2**31 - 1,
    )
    file_root: str = Arg("str", "A folder with a folder of videos for each class, as in `readers.file`.", "")
    file_list: str = Arg(
        "str",
        "A text file whose lines are `path label [start [end]]`. Paths start at `file_root` if that is given, and else "
        "at the working folder or, if the first is not there, at the list's.",
        "",
    )
    file_filters: list[str] | None = Arg(
        "str", "Beyond DALI: glob patterns for the files in `file_root`. The default is all videos.", many=True
    )
    classes: list[str] | None = FileReader.classes
    recursive: bool = FileReader.recursive

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or not self.filenames

    def check(self) -> None:
        super().check()
        if not (self.filenames or self.file_root or self.file_list):
            raise ArgumentError("nothing says what to read. Give 'filenames', 'file_root' or 'file_list'.")
        self.refuse_together("filenames labels", "file_root file_list")
        self.refuse_together("filenames file_list", "recursive file_filters")
        if self.labels and len(self.labels) != len(self.filenames):
            raise ArgumentError(f"'labels' has {len(self.labels)} items and 'filenames' has {len(self.filenames)}.")
        check_classes(self.classes)
        if self.classes and self.filenames and not self.labels:
            raise ArgumentError("nothing shows which of 'classes' each of 'filenames' has. Give 'labels' too.")

    def folder(self, roots: Roots) -> str:
        return self.folder_of(roots, self.listing)

    def folder_of(self, roots: Roots, listing: Listing) -> str:
        return roots.resolve(os.path.dirname(self.file_list) if listing.facts.get("beside_list") else self.file_root)

    def list_segments(self, roots: Roots) -> tuple[Listing, np.ndarray]:
        """A file for each segment, so that one may come often; and each one's start and end, as they are written."""
        classes, bounds = Classes(self.classes) if self.classes else None, []
        folder = require_folder(roots, self.file_root) if self.file_root else roots.resolve("")
        if self.file_list:
            beside_list = not self.file_root and not self._starts_in(roots, folder, classes)
            folder = roots.resolve(os.path.dirname(self.file_list)) if beside_list else folder
            written = SegmentList(roots, roots.resolve(self.file_list), folder)
            entries = list(written.labelled_paths(classes))
            bounds = [written.bounds.get(where, (0, 0)) for where, _, _ in entries]
            files = replace(list_named(roots, folder, entries, _stepped), warnings=written.warnings)
            files.facts.update({"beside_list": True} if beside_list else {})
        elif self.filenames:
            labels = self.labels or range(len(self.filenames))
            if classes:
                labels = [classes.label(label, f"labels[{i}]") for i, label in enumerate(labels)]
            named = ((f"filenames[{i}]", name, labels[i]) for i, name in enumerate(self.filenames))
            files = list_named(roots, folder, named, _stepped)
        else:
            is_video = glob_filter(self.file_filters or [f"*.{extension}" for extension in EXTENSIONS], False)
            left_out = "" if self.file_filters else "without 'file_filters', files that are not videos"
            selection = Selection(is_video, lambda name: True, classes, self.recursive, left_out)
            files = ClassFolders(roots, self.file_root, selection, _stepped).listing()
        return replace(files, classes=self.classes or files.classes), np.array(bounds or np.zeros((len(files), 2)))

    def _starts_in(self, roots: Roots, folder: str, classes: Classes | None) -> bool:
        """Whether the list's first file is found from there."""
        try:
            _, name, _ = next(SegmentList(roots, roots.resolve(self.file_list), folder).labelled_paths(classes))
        except DataError:  # it is raised again when the list is read, unless the folder was its cause
            return False
        return any(roots.is_file(roots.join(folder, one)) for one in spellings(name))


def _stepped(count: int) -> None:
    """Files are not yet samples."""
    advance()

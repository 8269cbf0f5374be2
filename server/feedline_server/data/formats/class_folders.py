"""Lists a folder of class folders, or a flat folder of samples, and says what that leaves out."""

import contextlib
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from feedline.errors import DataError
from feedline_server.data.listing.classes import Classes, numbering_warnings
from feedline_server.data.listing.folder_files import Run, add_runs, runs_of
from feedline_server.data.listing.folders import Filter, LeftOut
from feedline_server.data.listing.listing import Listing, ListingBuilder, Progress
from feedline_server.data.listing.splits import Names, is_split, split_warnings
from feedline_server.data.storage.entries import Entries, entries_of, entries_of_each, first_names, some
from feedline_server.data.storage.roots import Roots

_DEEPEST = 100


@dataclass(frozen=True)
class Selection:
    is_sample: Filter
    is_class: Filter
    classes: Classes | None
    recursive: bool
    left_out: str  # how the warning describes the files that are no samples; empty if the user chose the samples


class ClassFolders:
    """`path` is as written. Sub-folders are classes. If none holds a sample, the folder's own files get label 0."""

    def __init__(self, roots: Roots, path: str, selection: Selection, progress: Progress) -> None:
        self._roots, self._path, self._selection = roots, path, selection
        self._folder = roots.resolve(path)
        self._top = entries_of(roots, self._folder)
        self._names = [name for name in self._top.folders if selection.is_class(name)]
        self._builder, self._unmatched = ListingBuilder(progress), LeftOut()
        self._empty: list[str] = []
        self._nested: list[str] = []
        self._repeated: list[str] = []
        self._class_folders = {self._real(name) for name in self._names if selection.recursive}

    def listing(self) -> Listing:
        selection, builder, given = self._selection, self._builder, self._selection.classes
        with contextlib.closing(self._runs_of_classes()) as runs:
            add_runs(builder, runs)
        if len(builder):
            classes = given.names if given else self._names
            beside = list(filter(selection.is_sample, self._top.files))
            warnings = _warning("files beside the class folders are left out", beside)
            if not given:
                warnings += _warning("class folders have a label but no samples", self._empty) + self._doubts()
        else:
            classes, warnings = [], []
            self._add_own_files()
        warnings += _warning("folders inside class folders are not read without recursive=True", self._nested)
        warnings += _warning("folders that links lead to once more are not read again", self._repeated)
        return builder.finish(classes, warnings + self._unmatched.warnings(selection.left_out))

    def _runs_of_classes(self) -> Generator[Run, None, None]:
        given = self._selection.classes
        with contextlib.closing(entries_of_each(self._roots, self._folder, self._names)) as each:
            for place, (name, found) in enumerate(zip(self._names, each, strict=True)):
                has_samples, label = False, given.find(name) if given else place
                for folder, entries in self._walk(name, found, set()):
                    for run in runs_of(entries, f"{folder}/", label or 0, self._selection.is_sample, self._unmatched):
                        has_samples = True
                        yield run
                if not has_samples:
                    self._empty.append(name)
                elif given and label is None:
                    raise DataError(
                        f"{self._folder}: the folder {given.lacks(name)} Add it, or leave it out with 'dir_filters'."
                    )

    def _add_own_files(self) -> None:
        add_runs(self._builder, runs_of(self._top, "", 0, self._selection.is_sample, self._unmatched))
        if not len(self._builder):
            raise DataError(self._explain_empty())
        if self._selection.classes:
            raise DataError(
                f"{self._folder} has no class folders with samples, so nothing shows which of 'classes' a file has. "
                f"Give the labels in a 'file_list', or leave 'classes' out.{self._advice_on_depth()}"
            )

    def _walk(self, name: str, found: Entries, seen: set[str]) -> Iterator[tuple[str, Entries]]:
        """A folder and then, if `recursive`, those inside it. `seen` has the real paths of its class so far."""
        yield name, found
        inner = [f"{name}/{one}" for one in found.folders]
        if not self._selection.recursive:
            self._nested += inner
            return
        if inner and name.count("/") >= _DEEPEST:
            raise DataError(f"{self._folder}: {name} is {_DEEPEST} folders deep, which is the limit. Use 'file_list'.")
        fresh: list[str] = []
        for one in inner:
            real = self._real(one)
            leads_up = os.path.join(self._folder, "").startswith(os.path.join(real, ""))
            (self._repeated if leads_up or real in seen or real in self._class_folders else fresh).append(one)
            seen.add(real)
        with contextlib.closing(entries_of_each(self._roots, self._folder, fresh)) as each:
            for one, entries in zip(fresh, each, strict=True):
                yield from self._walk(one, entries, seen)

    def _real(self, name: str) -> str:
        return self._roots.resolve(self._roots.join(self._folder, name))

    def _doubts(self) -> list[str]:
        if self._holds_splits() and len(self._names) > 1:
            return [f"the classes {some(self._names)} look like splits. Point 'file_root' at one, or give 'classes'"]
        ours, advice = dict(enumerate(self._names)), "Give both readers the same 'classes'"
        return numbering_warnings(self._names) + split_warnings(self._roots, self._path, ours, self._names_in, advice)

    def _names_in(self, sibling: str) -> Names:
        # A glance first, since a flat split may hold millions of files.
        if {*map(str.casefold, first_names(self._roots, sibling))}.isdisjoint(map(str.casefold, self._names)):
            return {}
        return dict(enumerate(filter(self._selection.is_class, entries_of(self._roots, sibling).folders)))

    def _holds_splits(self) -> bool:
        return all(map(is_split, self._names))

    def _advice_on_depth(self) -> str:
        if not self._nested:
            return ""
        lower = "point 'file_root' one level down"
        deeper = "give recursive=True to read all that each class folder holds, or name the files in a 'file_list'"
        advice = lower if self._holds_splits() else f"{deeper}. If these are the classes, {lower}"
        return f" Only it and its class folders are read, not {some(self._nested)}: {advice}."

    def _explain_empty(self) -> str:
        causes = self._advice_on_depth()
        if kinds := self._unmatched.kinds():
            causes += f" Files that 'file_filters' does not match: {kinds}."
        advice = causes or " Put files in it, or in one sub-folder for each class."
        return f"the folder {self._folder} has no samples.{advice}"


def _warning(what: str, names: Sequence[str]) -> list[str]:
    return [f"{what}: {some(names)}"] if names else []

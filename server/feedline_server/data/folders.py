"""Lists a folder of class folders, or a flat folder of samples."""

import contextlib
import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

from feedline.errors import DataError
from feedline_server.data.entries import Entries, entries_of, entries_of_each, is_folder, some
from feedline_server.data.listing import Listing, ListingBuilder, Progress
from feedline_server.data.roots import Roots

Filter = Callable[[str], object]


def glob_filter(patterns: Sequence[str], case_sensitive: bool) -> Filter:
    expression = "|".join(fnmatch.translate(pattern) for pattern in patterns)
    return re.compile(expression, 0 if case_sensitive else re.IGNORECASE).match


def require_folder(roots: Roots, path: str) -> str:
    """A folder on a web server, or in a bucket that may not be listed, is taken on trust."""
    folder = roots.resolve(path)
    try:
        exists = is_folder(roots, folder)
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}.") from None
    if not exists:
        if roots.is_file(folder):
            raise DataError(f"{folder} is a file, and 'file_root' must be a folder. For a list, use 'file_list'.")
        raise DataError(f"the folder {folder} does not exist.{_neighbours(roots, folder)}")
    return folder


def entry_names(roots: Roots, folder: str) -> tuple[list[str], list[str]]:
    """The visible files and folders in a resolved folder, each sorted. Raises DataError if it cannot be listed."""
    found = entries_of(roots, folder)
    return found.files, found.folders


def list_folder(roots: Roots, folder: str, is_sample: Filter, is_class: Filter, progress: Progress) -> Listing:
    """Sub-folders are classes, in sorted order. If none holds a sample, the folder's own files get label 0."""
    builder = ListingBuilder(progress)
    unmatched = Counter[str]()

    def add(found: Entries, prefix: str, label: int) -> bool:
        before = len(builder)
        for index, name in enumerate(found.files):
            if is_sample(name):
                builder.add_file(prefix + name, label, found.status(index))
            else:
                unmatched[_extension(name)] += 1
        return len(builder) > before

    top = entries_of(roots, folder)
    classes = [name for name in top.folders if is_class(name)]
    nested: list[str] = []
    empty: list[str] = []
    with contextlib.closing(entries_of_each(roots, folder, classes)) as each:
        for label, (name, found) in enumerate(zip(classes, each, strict=True)):
            nested += [f"{name}/{inner}" for inner in found.folders]
            if not add(found, f"{name}/", label):
                empty.append(name)
    if len(builder):
        left_out = _warning("files beside the class folders are left out", list(filter(is_sample, top.files)))
        left_out += _warning("class folders have a label but no samples", empty)
    elif add(top, "", 0):
        classes, left_out = [], []
    else:
        raise DataError(_explain_empty(folder, nested, unmatched))
    return builder.finish(classes, left_out + _warning("folders inside class folders are not read", nested))


def _extension(name: str) -> str:
    return os.path.splitext(name)[1] or name


def _warning(what: str, names: Sequence[str]) -> list[str]:
    return [f"{what}: {some(names)}"] if names else []


def _neighbours(roots: Roots, missing: str) -> str:
    try:
        parent = roots.resolve(os.path.dirname(missing))
        names = entries_of(roots, parent).folders
    except DataError:
        names = []
    there = f" Folders beside it: {some(names)}." if names else ""
    return there + (f" Relative paths start at the data root {roots.folders[0]}." if roots.folders else "")


def _explain_empty(folder: str, nested: Sequence[str], unmatched: Counter[str]) -> str:
    message = f"the folder {folder} has no samples."
    if nested:
        message += f" Only it and its class folders are read, not {some(nested)}: point 'file_root' one level down."
    if unmatched:
        kinds = some([f"{count:,} x {extension}" for extension, count in unmatched.most_common()])
        message += f" Files that 'file_filters' does not match: {kinds}."
    return message if nested or unmatched else message + " Put files in it, or in one sub-folder for each class."

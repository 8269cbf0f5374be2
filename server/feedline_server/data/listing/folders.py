"""What the readers that list folders share."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

from feedline.errors import DataError
from feedline_server.data.storage.entries import entries_of, is_folder, some
from feedline_server.data.storage.roots import Roots

Filter = Callable[[str], object]

# What file managers leave in a folder, without a leading dot.
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}


def glob_filter(patterns: Sequence[str], case_sensitive: bool) -> Filter:
    expression = "|".join(fnmatch.translate(pattern) for pattern in patterns)
    return re.compile(expression, 0 if case_sensitive else re.IGNORECASE).match


def require_folder(roots: Roots, path: str) -> str:
    """A folder on a web server, or in a bucket that may not be listed, is taken on trust."""
    folder = roots.resolve(path)
    if not is_folder(roots, folder):
        if roots.is_file(folder):
            raise DataError(f"{folder} is a file, and 'file_root' must be a folder. For a list, use 'file_list'.")
        raise DataError(f"the folder {folder} does not exist.{_neighbours(roots, folder)}")
    return folder


class LeftOut:
    """Counts the files that are no samples, by extension."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, name: str) -> None:
        if name.lower() not in _SYSTEM_FILES:
            self._counts[os.path.splitext(name)[1] or "no extension"] += 1

    def kinds(self) -> str:
        return some([f"{count:,} x {extension}" for extension, count in self._counts.most_common()], 10)

    def warnings(self, which: str) -> list[str]:
        """`which` describes the files. Without it there is no warning."""
        return [f"{which} are left out: {self.kinds()}"] if which and self._counts else []


def _neighbours(roots: Roots, missing: str) -> str:
    try:
        parent = roots.resolve(os.path.dirname(missing))
        names = entries_of(roots, parent).folders
    except DataError:
        names = []
    there = f" Folders beside it: {some(names)}." if names else ""
    return there + (f" Relative paths start at the data root {roots.folders[0]}." if roots.folders else "")

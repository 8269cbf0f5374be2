"""Leaves hidden files out of a list or a table, as a folder's listing does."""

import os
import re
from collections.abc import Iterable

from feedline_server.data.storage.entries import SYSTEM_FOLDERS

# A part that starts with a dot and is neither "." nor "..", or a system's own folder.
_HIDDEN = re.compile(rf"/(\.(?!\.?/|\.?$)|({'|'.join(map(re.escape, sorted(SYSTEM_FOLDERS)))})/)")


class HiddenEntries:
    """A hidden folder that holds every entry, such as ~/.cache, is where the data set lies, and hides nothing."""

    def __init__(self, all_paths: Iterable[str]) -> None:
        """`all_paths` is gone through at most once, when the first path with a hidden part turns up."""
        self._all_paths = all_paths
        self._shared: int | None = None  # how many characters of each path the shared folders take
        self._first: list[str] = []
        self.count = 0

    def leaves_out(self, path: str) -> bool:
        plain = _plain(path)
        if not _HIDDEN.search(plain):
            return False
        if self._shared is None:
            shared = plain.rpartition("/")[0]
            for other in map(_plain, self._all_paths):
                if not other.startswith(shared + "/"):
                    shared = os.path.commonprefix([shared + "/", other]).rpartition("/")[0]  # noqa: RUF071
            self._shared = len(shared)
        if not _HIDDEN.search(plain, self._shared):
            return False
        self.count += 1
        self._first += [path] * (self.count <= 5)
        return True

    def warnings(self, source: str) -> list[str]:
        more = f" and {self.count - 5:,} more" if self.count > 5 else ""
        return [f"hidden files in {source} are left out: {', '.join(self._first)}{more}"] if self.count else []


def _plain(path: str) -> str:
    return ("/" + path.replace("\\", "/")).replace("/./", "/")

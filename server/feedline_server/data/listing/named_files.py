"""Lists samples that the user names one by one: in a list, a table, annotations or the graph itself."""

import difflib
import functools
import itertools
import os
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing, ListingBuilder, Progress
from feedline_server.data.storage.entries import MOST_NAMES, first_names, some
from feedline_server.data.storage.progress import advance
from feedline_server.data.storage.retries import StoreError, with_retries
from feedline_server.data.storage.roots import Roots, require_short
from feedline_server.data.storage.status import Status, local_status
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.store import Read

# Where it was written, for messages; a path; and a label, if the samples have labels.
Entry = tuple[str, str, int | None]
# A file's status, or why it has none.
_Found = Status | OSError | DataError

# Enough to keep a store's connections busy, and few enough to report a wrong 'file_root' at once.
_AT_ONCE = 4096
_FOLDERS_REMEMBERED = 1 << 16


def list_named(roots: Roots, folder: str, entries: Iterable[Entry], progress: Progress) -> Listing:
    """Relative paths start at `folder`, and a name may be a whole URL. A file that is not there is refused."""
    builder, finder, entries = ListingBuilder(progress), _Finder(roots, folder), iter(entries)
    while part := list(itertools.islice(entries, _AT_ONCE)):
        names, found = finder.find([written for _, written, _ in part])
        for (_, _, label), name, status in zip(part, names, found, strict=True):
            if not isinstance(status, Status):
                raise _refusal(roots, folder, part, found, len(part) == _AT_ONCE)
            builder.add_file(name, label, status)
    return builder.finish()


def look_up(roots: Roots, folder: str, names: list[str]) -> list[_Found]:
    """For each name as it is spelled. Of what lies outside the roots it tells only that."""
    return _Finder(roots, folder).look_up(names)


def spellings(name: str) -> Iterator[str]:
    """The name as written, then as Windows or macOS may have changed it. On disk it is UTF-8, whatever the locale."""
    yield _as_on_disk(name)
    for form in ("NFC", "NFD"):
        yield _as_on_disk(unicodedata.normalize(form, name.replace("\\", "/")))


def _as_on_disk(name: str) -> str:
    return name if name.isascii() else os.fsdecode(name.encode(errors="surrogateescape"))


class _Finder:
    def __init__(self, roots: Roots, folder: str) -> None:
        self._roots, self._folder = roots, folder
        self._is_remote = urls.is_url(folder)
        # Resolving every path in full would take a system call for each of its parts.
        self._real_folder = functools.lru_cache(_FOLDERS_REMEMBERED)(
            lambda parent: os.path.join(roots.resolve(roots.join(folder, parent)), "")
        )

    def find(self, written: Sequence[str]) -> tuple[list[str], list[_Found]]:
        """For each, the spelling that is there, and its status."""
        names = list(map(_as_on_disk, written))
        found = self.look_up(names)
        for spelling in (1, 2):
            if any(isinstance(one, StoreError) for one in found):
                break
            others = {
                i: list(spellings(written[i]))[spelling] for i, one in enumerate(found) if isinstance(one, OSError)
            }
            others = {i: name for i, name in others.items() if name != names[i]}
            for (i, name), status in zip(others.items(), self.look_up(list(others.values())), strict=True):
                names[i], found[i] = name, status
        return names, found

    def look_up(self, names: list[str]) -> list[_Found]:
        found: dict[str, _Found] = {}
        reads: dict[str, Read] = {}
        for name in names:
            advance()
            try:
                require_short(name)
                if urls.is_url(name) or (self._is_remote and not name.startswith("/")):
                    reads[name] = Read(self._roots.resolve(self._roots.join(self._folder, name)))
                else:
                    found[name] = with_retries(self._local_status, name)
            except StoreError as error:
                # Each of the others would be tried for as long, and their sizes no longer matter.
                return [error if one == name else Status(0) for one in names]
            except (OSError, DataError) as error:
                found[name] = error
        self._roots.stores.fetch(list(reads.values()))
        found |= {name: read.error or read.status for name, read in reads.items()}
        return [found[name] for name in names]

    def _local_status(self, name: str) -> Status:
        parent, slash, leaf = name.rpartition("/")
        status = os.lstat(path := self._real_folder(parent + slash) + leaf)
        if stat.S_ISLNK(status.st_mode):
            status = os.stat(self._roots.resolve(path))
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{self._roots.join(self._folder, name)} is not a file.")
        return local_status(status)


def _refusal(roots: Roots, folder: str, part: Sequence[Entry], found: Sequence[_Found], goes_on: bool) -> DataError:
    """For the first failure of the storage, or else the first entry that is not there."""
    failed = [(entry, error) for entry, error in zip(part, found, strict=True) if not isinstance(error, Status)]
    (where, written, _), error = max(failed, key=lambda pair: isinstance(pair[1], StoreError))
    if isinstance(error, DataError):
        return DataError(f"{where}: {error}")
    message = f"{where}: cannot read {roots.join(folder, written)}: {error.strerror}."
    if isinstance(error, StoreError):
        return DataError(message)
    message += " Check the name and 'file_root'."
    if (missing := sum(isinstance(error, OSError) for _, error in failed)) > 1:
        message += f" {'At least ' * goes_on}{missing:,} of the named files are missing."
    return DataError(message + _what_is_there(roots, roots.join(folder, written.replace("\\", "/"))))


def _what_is_there(roots: Roots, path: str) -> str:
    """In the nearest folder above it that holds anything, the most alike first."""
    while True:
        path, leaf = os.path.split(path)
        try:
            if not leaf or path.endswith(":") or urls.is_web(folder := roots.resolve(path)):
                return ""
        except DataError:
            return ""
        if names := first_names(roots, folder):
            alike = difflib.get_close_matches(leaf, names, 5)
            return f" {folder} holds {some(list(dict.fromkeys(alike + names)), is_all=len(names) < MOST_NAMES)}."

"""Lists the files of a folder and then those of its sub-folders, without labels."""

from collections.abc import Iterator

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.listing.folder_files import Run, add_runs, runs_of
from feedline_server.data.listing.folders import LeftOut, glob_filter
from feedline_server.data.listing.listing import Listing, ListingBuilder, Progress
from feedline_server.data.storage.entries import entries_of
from feedline_server.data.storage.roots import Roots

DEFAULT_PATTERN = "*.npy"


def list_two_levels(roots: Roots, folder: str, pattern: str, progress: Progress) -> Listing:
    """`folder` is resolved. The glob pattern is for a file's own name, and tells upper case from lower."""
    is_sample = glob_filter([pattern], case_sensitive=True)
    builder, left_out = ListingBuilder(progress), LeftOut()
    too_deep: list[str] = []
    unmatched: list[str] = []

    def runs_in(prefix: str) -> Iterator[Run]:
        found = entries_of(roots, roots.resolve(roots.join(folder, prefix)))
        yield from runs_of(found, prefix, None, is_sample, left_out)
        unmatched.extend(prefix + name for name in found.files[:3])
        for name in found.folders:
            if prefix:
                too_deep.append(prefix + name)
            else:
                yield from runs_in(f"{name}/")

    add_runs(builder, runs_in(""))
    warnings = [f"folders inside sub-folders are not read: {brief(too_deep)}"] if too_deep else []
    if not len(builder):
        raise DataError(
            f"the folder {folder} and its sub-folders have no file that 'file_filter' ({pattern!r}) matches."
            + (f" They hold {brief(unmatched)}." if unmatched else "")
            + (f" Deeper folders, such as {too_deep[0]}, are not read: point 'file_root' lower." if too_deep else "")
        )
    if pattern == DEFAULT_PATTERN:
        warnings += left_out.warnings(f"files that the default 'file_filter' ({pattern}) does not match")
    return builder.finish(warnings=warnings)

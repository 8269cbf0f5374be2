"""Lists the files of a folder and then those of its sub-folders, without labels."""

from feedline._schema import brief
from feedline.errors import DataError
from feedline_server.data.folders import entry_names, glob_filter, list_folder
from feedline_server.data.listing import Listing, ListingBuilder, Progress
from feedline_server.data.roots import Roots


def list_two_levels(roots: Roots, folder: str, pattern: str, progress: Progress) -> Listing:
    """`folder` is resolved. The glob pattern is for a file's own name, and tells upper case from lower."""
    is_sample = glob_filter([pattern], case_sensitive=True)
    builder = ListingBuilder()
    too_deep: list[str] = []
    unmatched: list[str] = []

    def add_files(prefix: str) -> list[str]:
        place = roots.resolve(roots.join(folder, prefix))
        files, folders = entry_names(roots, place)
        if not any(map(is_sample, files)):
            unmatched.extend(prefix + name for name in files[:3])
            return folders
        found = list_folder(roots, place, is_sample, lambda name: False, progress)
        for index in range(len(found)):
            builder.add_file(prefix + found.name(index), None, found.status(index))
        return folders

    for name in add_files(""):
        too_deep += [f"{name}/{inner}" for inner in add_files(f"{name}/")]
    warnings = [f"folders inside sub-folders are not read: {brief(too_deep)}"] if too_deep else []
    if not len(builder):
        raise DataError(
            f"the folder {folder} and its sub-folders have no file that 'file_filter' ({pattern!r}) matches."
            + (f" They hold {brief(unmatched)}." if unmatched else "")
            + (f" Deeper folders, such as {too_deep[0]}, are not read: point 'file_root' lower." if too_deep else "")
        )
    return builder.finish(warnings=warnings)

"""Lists a table, and gives its labels back from the listing.

The stored form, beside the samples' own names, sizes and packing:

- `facts["format"]`: 1;
- `facts["folder"]`: where relative paths start, unless the pipeline has a `file_root`;
- `facts["tables"]`, and the column `table_starts`: the table's files, and the first row of each;
- the column `rows`, if only some were chosen: each sample's row, which like those counts through all files;
- `facts["shapes"]`: the shape of each label, with null for a first extent that varies;
- the column `label.N`: the values of label N, flat and in their final type; and if its first extent varies,
  `label.N.ends`: the sum of that extent up to each sample's end;
- the column `weights`, in float64, if there is a column of weights;
- the column `group_keys`, in float64, if a column gives them;
- for compressed bytes, the columns that `runs` describes, and for text those of `texts`.
"""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError, StateError
from feedline_server.data.formats.tables import formats, texts
from feedline_server.data.formats.tables.columns import Column, Rows, as_weights, finish_column
from feedline_server.data.formats.tables.csv.rows import read_csv
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.tables.runs import PAGE_CACHE_BYTES, has_runs, runs_are_sound
from feedline_server.data.listing.listing import Kept, Listing, ListingBuilder, Progress
from feedline_server.data.listing.splits import Names, split_warnings
from feedline_server.data.order import split
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.ragged import Extents, Ragged, Spec

TABLE_FORMAT = 1
# Of a sibling table: text that is read whole, or Parquet of which one column is.
_LARGEST_TEXT, _LARGEST_PARQUET = 8 << 20, 256 << 20


def list_table(roots: Roots, files: Listing, request: Request, weight: str | None, progress: Progress) -> Listing:
    """`files` has the paths as the pipeline would write them: workers may have their roots in different places."""
    names, labels = [files.name(number) for number in range(len(files))], request.labels
    if weight:
        request = replace(request, labels=[*labels, Wanted(weight, "float64")])
    rows = _read(roots, files, request, progress)
    listing, where = rows.samples, rows.origins
    if request.filters and where.is_kept:
        request.filters.require_some(len(listing), len(where.is_kept))
        listing.warnings.extend(request.filters.warnings())
        listing = replace(listing, kept=Kept(np.flatnonzero(np.frombuffer(where.is_kept, bool)), len(where.is_kept)))
    if not len(listing):
        others = f", nor have the {len(names) - 1:,} other files" * (len(names) > 1)
        raise DataError(f"{where.paths[0]} has no samples{others}. {' '.join(listing.warnings) or 'It needs rows.'}")
    columns = [finish_column(column, wanted, where) for column, wanted in zip(rows.columns, labels, strict=False)]
    arrays = listing.columns | {"table_starts": np.array(where.first_rows, np.int64)}
    for number, column in enumerate(columns):
        arrays[f"label.{number}"] = column.values
        if column.ends is not None:
            arrays[f"label.{number}.ends"] = column.ends
    if weight:
        arrays["weights"] = as_weights(rows.columns[-1], weight, where)
    if request.group and request.group in request.texts:
        arrays["group_keys"] = rows.texts[request.texts.index(request.group)].sizes().astype(np.float64)
    elif rows.group_keys is not None:
        arrays["group_keys"] = rows.group_keys
    if columns and _can_be_classes(columns[0]):
        listing = replace(listing, labels=columns[0].values.astype(np.int32), classes=columns[0].classes or [])
    shapes = [list(column.shape or [1]) for column in columns]
    facts = {"format": TABLE_FORMAT, "folder": os.path.dirname(names[0]), "tables": names, "shapes": shapes}
    classes = {one.name: column.classes for one, column in zip(labels, columns, strict=True) if column.classes}
    warnings = [warning for pair in zip(labels, rows.columns, strict=False) for warning in _caption_warnings(*pair)]
    listing = replace(
        listing, columns=arrays, facts=facts, column_classes=classes, warnings=listing.warnings + warnings
    )
    return _with_texts(listing, files, rows) if rows.texts else listing


def _with_texts(listing: Listing, files: Listing, rows: Rows) -> Listing:
    facts, warnings = listing.facts | {"texts": len(rows.texts)}, list(listing.warnings)
    for number, builder in enumerate(rows.texts):
        columns, more = builder.finish(number, rows.rewrite)
        listing, warnings = replace(listing, columns=listing.columns | columns), warnings + more
        if not texts.has_long_texts(listing, number):
            continue
        facts |= {"spellings": list(map(list, rows.spellings)), "table_sizes": files.sizes.tolist()}
        if any(one.is_zipped for one in rows.spellings) and builder.sizes().sum() > PAGE_CACHE_BYTES:
            warnings.append(
                f"shuffled reading of the column {brief(builder.name)} will be slow: gzip cannot be read at an offset, "
                "and the texts do not fit the cache. Decompress the table with gunzip."
            )
    return replace(listing, facts=facts, warnings=warnings)


def _caption_warnings(wanted: Wanted, column: Column) -> list[str]:
    """For a label whose texts are mostly sentences, and mostly differ."""
    words = column.words or []
    if wanted.classes or wanted.type != "auto" or 2 * len(words) <= len(column.values):
        return []
    first = words[:100]
    if 2 * sum(word.count(" ") > 1 or len(word.encode()) > 30 for word in first) <= len(first):
        return []
    return [
        f"the column {brief(wanted.name)} looks like captions, such as {brief(words[0])}, and as a label each becomes "
        "a class's number. Move it to 'text_columns' to get the text, or give 'text' in 'label_types' to keep classes"
    ]


def class_warnings(roots: Roots, listing: Listing, request: Request) -> list[str]:
    """For each column of classes that a sibling split would number otherwise. Only for a table of one file."""

    def classes_in(wanted: Wanted, sibling: str) -> Names:
        status, is_parquet = roots.status(sibling), formats.format_of(roots, sibling, request) == formats.PARQUET
        if status.size > (_LARGEST_PARQUET if is_parquet else _LARGEST_TEXT):
            return {}
        files = ListingBuilder()
        files.add_file(sibling, None, status)
        alone = replace(request, data=None, labels=[wanted], texts=(), filters=None, group=None)
        other = list_table(roots, files.finish(), alone, None, lambda _: None)
        return dict(enumerate(other.column_classes.get(wanted.name, ())))

    warnings = []
    path, *others = listing.facts["tables"]
    for number, wanted in enumerate(request.labels):
        if wanted.classes is None and not others:
            ours = dict(enumerate(listing.column_classes.get(wanted.name, ())))
            advice = f"Give both readers the same 'classes' for the column {brief(wanted.name)}"
            advice += ", which must then be a reader's first label column" * bool(number)
            warnings += split_warnings(roots, path, ours, functools.partial(classes_in, wanted), advice)
    return warnings


def check_table(listing: Listing, label_count: int, text_count: int) -> None:
    if (version := listing.facts.get("format")) != TABLE_FORMAT:
        raise StateError(f"the table's listing has format {version}; this release reads {TABLE_FORMAT}.")
    try:
        sound = len(listing.facts["shapes"]) == label_count and isinstance(listing.facts["folder"], str)
        sound &= len(listing.facts["tables"]) == len(listing.columns["table_starts"])
        sound &= all(_label_is_sound(listing, number) for number in range(label_count))
        sound &= listing.facts.get("texts", 0) == text_count
        sound &= all(texts.texts_are_sound(listing, number) for number in range(text_count))
        sound &= runs_are_sound(listing) if has_runs(listing) else True
    except (KeyError, TypeError, IndexError):
        sound = False
    if not sound:
        raise StateError("the table's listing is damaged. Register the pipeline again.")


def label_spec(listing: Listing, number: int) -> Spec:
    return Spec(listing.columns[f"label.{number}"].dtype, tuple(listing.facts["shapes"][number]))


def label_values(listing: Listing, number: int, indices: np.ndarray, claim: Callable[[int], None]) -> Ragged:
    spec, values = label_spec(listing, number), listing.columns[f"label.{number}"]
    shapes = np.full((len(indices), spec.ndim), [extent or 0 for extent in spec.shape], np.int64)
    first, *inner = listing.facts["shapes"][number]
    if first is None:
        ends = listing.columns[f"label.{number}.ends"]
        shapes[:, 0] = ends[indices] - np.where(indices > 0, ends[indices - 1], 0)
    extents = Extents.of(spec, shapes)
    claim(extents.nbytes)
    if first is not None:
        return extents.on_host(values.reshape(len(listing), first * math.prod(inner))[indices].reshape(-1))
    shifts = ends[indices] * math.prod(inner) - extents.offsets[1:]
    return extents.on_host(values[np.repeat(shifts, extents.counts) + np.arange(extents.size)])


def row_name(listing: Listing, index: int) -> str:
    table, row = _place_of(listing, index)
    return f"{listing.facts['tables'][table]}, row {row}"


def split_keys(listing: Listing, parts: int | None) -> np.ndarray:
    """By a row's path or, if it has none, by its table's name and its number there."""
    keys = split.record_keys(listing.facts["tables"], *_place_of(listing, np.arange(len(listing))))
    if len(named := np.flatnonzero(np.diff(listing.name_ends, prepend=0))):
        keys[named] = split.path_keys(listing.names, listing.name_ends[named], parts)
    return keys


def tables_of(listing: Listing) -> np.ndarray:
    """Each sample's entry in `facts["tables"]`."""
    return _place_of(listing, np.arange(len(listing)))[0]


def _place_of(listing: Listing, indices: Any) -> tuple[Any, Any]:
    """The tables of these samples, and their rows there."""
    starts, rows = listing.columns["table_starts"], listing.whole_rows(indices)
    tables = np.searchsorted(starts, rows, side="right") - 1
    return tables, rows - starts[tables]


def _read(roots: Roots, files: Listing, request: Request, progress: Progress) -> Rows:
    paths = [roots.resolve(files.name(number)) for number in range(len(files))]
    kind = formats.format_of(roots, paths[0], request)
    named = {formats.named_format(path): path for path in reversed(paths)}
    for other in named.keys() - {kind, formats.named_format(paths[0]), None}:
        if formats.format_of(roots, named[other], request) != kind:
            raise DataError(f"{named[other]} is {other} file, and {paths[0]} {kind} file. Give files of one format.")
    if kind == formats.CSV:
        return read_csv(roots, paths, request, progress)
    formats.require_pyarrow(paths[0], kind)
    from feedline_server.data.formats.tables.typed_rows import read_typed

    return read_typed(roots, kind, paths, files, request, progress)


def _can_be_classes(column: Column) -> bool:
    values = column.values
    return (
        not column.shape and values.dtype.kind in "biu" and -(2**31) <= int(values.min()) <= int(values.max()) < 2**31
    )


def _label_is_sound(listing: Listing, number: int) -> bool:
    values, (first, *inner) = listing.columns[f"label.{number}"], listing.facts["shapes"][number]
    if first is not None:
        items = len(listing) * first
    else:
        ends = listing.columns[f"label.{number}.ends"]
        if ends.dtype != np.int64 or ends.shape != listing.sizes.shape or (np.diff(ends, prepend=0) < 0).any():
            return False
        items = ends[-1]
    return values.dtype.kind in "biuf" and values.shape == (items * math.prod(inner),)

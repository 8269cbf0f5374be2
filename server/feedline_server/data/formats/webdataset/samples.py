"""Lists the samples of tar shards.

A sample's name is its key, and its run of bytes covers those of its components that lie close together. The columns
are part of the stored format. For output i they are:

- `i.numbers`, of the output's type, if its text is parsed. The first such output of an integer type gives the labels.
- Otherwise `i.sizes` and `i.offsets`, both int64: the component's length, 0 if it is missing, and where it lies in the
  shard. A component of up to INLINE bytes is never read again: its entry in `i.offsets` holds the bytes themselves.
  Both columns are left out if every component is exactly its sample's run, as an image beside a label is.
"""

import collections
import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.text import index_lines
from feedline_server.data.formats.webdataset import tar
from feedline_server.data.formats.webdataset.keys import Keys, extension_of
from feedline_server.data.formats.webdataset.metadata import Metadata, ShardMetadata
from feedline_server.data.listing.listing import Kept, Listing, Progress
from feedline_server.data.listing.shards import Found, Shard, list_shards, name_shards, open_shard
from feedline_server.data.storage.entries import some
from feedline_server.data.storage.roots import Roots

INLINE = 8
# Bytes that lie between components are read and thrown away, up to this many or as many as are wanted.
_HARMLESS_GAP = 1 << 16
_ROWS_AT_ONCE = 1 << 16
_MISSING = -1
_NUMBER = re.compile(r"[+-]?([0-9]++\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")


@dataclass(frozen=True)
class Component:
    """What one output is made of."""

    ext: str  # as the pipeline wrote it
    alternatives: tuple[bytes, ...]
    dtype: np.dtype
    is_number: bool


@dataclass(frozen=True)
class Request:
    components: Sequence[Component]
    case_sensitive: bool  # otherwise the alternatives are in lower case
    if_missing: str  # "empty", "skip", "error", or "" for "empty" with a warning

    @functools.cached_property
    def extensions(self) -> list[bytes]:
        return list(dict.fromkeys(one for component in self.components for one in component.alternatives))

    def wants(self, extension: bytes) -> bool:
        return (extension if self.case_sensitive else extension.lower()) in self.extensions


def list_tars(
    roots: Roots,
    files: Listing,
    indices: Sequence[str],
    request: Request,
    metadata: Metadata | None,
    progress: Progress,
) -> Listing:
    """`indices` is empty, or names an index file for each shard."""
    matched: set[int] = set()

    def scan(number: int, shard: Shard, report: Progress) -> Found:
        samples = _Samples(request, metadata, shard)
        indexed = _read_index(roots, indices[number], request) if indices else None
        samples.read(report, indexed)
        matched.update(place for place, sizes in enumerate(samples.sizes) if (sizes != _MISSING).any())
        return samples.finish()

    def contents() -> str:
        with open_shard(roots, files, int(files.sizes.argmax())) as largest:
            return _what_is_in(largest)

    listing = list_shards(roots, files, scan, progress)
    for place, component in enumerate(request.components):
        if place not in matched:
            raise DataError(f"nothing in {name_shards(files)} has the extension '{component.ext}'. {contents()}")
    if metadata:
        metadata.require_keys(name_shards(files), contents)
    if metadata and metadata.filters and len(passed := listing.columns.pop("passed")):
        metadata.filters.require_some(len(listing), len(passed))
        listing.warnings.extend(metadata.filters.warnings())
        listing = replace(listing, kept=Kept(np.flatnonzero(passed), len(passed)))
    if not len(listing):
        wanted = [component.ext for component in request.components]
        raise DataError(f"no sample in {name_shards(files)} has all of {wanted}, so all were skipped. Check 'ext'.")
    return _without_redundancy(listing, request)


def _without_redundancy(listing: Listing, request: Request) -> Listing:
    assert listing.packing
    columns, labels = dict(listing.columns), listing.labels
    for place, component in enumerate(request.components):
        if component.is_number:
            numbers = columns[f"{place}.numbers"]
            if not len(labels) and numbers.dtype.kind in "iu" and numbers.min() >= -(2**31) and numbers.max() < 2**31:
                labels = numbers.astype(np.int32, copy=False)
        elif np.array_equal(columns[f"{place}.sizes"], listing.sizes) and np.array_equal(
            columns[f"{place}.offsets"], listing.packing.offsets
        ):
            del columns[f"{place}.sizes"], columns[f"{place}.offsets"]
    return replace(listing, columns=columns, labels=labels)


class _Samples:
    """Those of one shard. Each output has an entry for each in `sizes`, and its offset or its number in `values`.

    The JSON member of `metadata` is found as one more component would be.
    """

    def __init__(self, request: Request, metadata: Metadata | None, shard: Shard) -> None:
        self._request, self._shard = request, shard
        self._metadata = metadata and ShardMetadata(metadata, shard)
        self._is_filtered, self._is_grouped = bool(metadata and metadata.filters), bool(metadata and metadata.group_by)
        extensions = [metadata.extension] if metadata else []
        more = [Component(os.fsdecode(one), (one,), np.dtype(np.uint8), False) for one in extensions]
        self._sought = replace(request, components=[*request.components, *more])
        self._keys = Keys(self._sought.extensions, request.case_sensitive)
        self._notes: dict[str, tuple[int, str]] = {}
        self._faults: dict[int, str] = {}  # by sample, until it is known which pass the filters
        self.sizes = [np.zeros(0, np.int64) for _ in self._sought.components]
        self._values = [np.zeros(0, one.dtype if one.is_number else np.int64) for one in self._sought.components]

    def read(self, progress: Progress, indexed: np.ndarray | None) -> None:
        """`indexed` has the offset and size of each wanted file, according to an index."""
        links: list[tuple[int, int, tar.Member]] = []
        checked = 0
        for members in tar.read_members(self._shard, self._metadata.look if self._metadata else None):
            before = self._keys.count
            samples, extensions = self._keys.add(members)
            for place, component in enumerate(self._sought.components):
                wanted = np.array([one in component.alternatives for one in self._sought.extensions] + [False])
                rows = self._first_matches(place, samples, np.flatnonzero(wanted[extensions]))
                is_file = members.table["kind"][rows] == tar.FILE
                self._store(place, samples[rows[is_file]], members._replace(table=members.table[rows[is_file]]))
                others = members._replace(table=members.table[rows[~is_file]]).each()
                links += [(place, *pair) for pair in zip(samples[rows[~is_file]].tolist(), others, strict=True)]
            if indexed is not None:
                is_output = (extensions >= 0) & (extensions < len(self._request.extensions))
                files = members.table[is_output & (members.table["kind"] == tar.FILE)]
                _require_same(indexed[checked : checked + len(files)], np.stack([files["offset"], files["size"]], 1))
                checked += len(files)
            progress(self._keys.count - before)
        self._store_links(links)
        if indexed is not None:
            _require_same(indexed[checked:], indexed[:0])

    def _first_matches(self, place: int, samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are the first for their sample, which from now on has this component."""
        sizes, before = self.sizes[place], len(self.sizes[place])
        sizes.resize(self._keys.count, refcheck=False)
        self._values[place].resize(self._keys.count, refcheck=False)
        sizes[before:] = _MISSING
        first = rows[np.unique(samples[rows], return_index=True)[1]]
        first = first[sizes[samples[first]] == _MISSING]
        sizes[samples[first]] = 0
        component = self._sought.components[place]
        if len(first) < len(rows) and self._sought.components.index(component) == place:
            what = f"several members match '{component.ext}', and only the first is read"
            self._note(what, samples[np.setdiff1d(rows, first)])
        return first

    def _store(self, place: int, samples: np.ndarray, files: tar.Members) -> None:
        if self._metadata and place == len(self._request.components):
            return self._metadata.add(samples, files, self._keys.name)
        component, sizes = self._request.components[place], files.table["size"]
        self.sizes[place][samples] = sizes
        if component.is_number:
            self._values[place][samples] = self._numbers(component, samples, files)
            return
        values, small = files.table["offset"].copy(), sizes <= INLINE
        if small.any():
            contents = files.text.take(files.table["body"][small, None] + np.arange(INLINE), mode="clip")
            values[small] = (contents * (np.arange(INLINE) < sizes[small, None])).view(np.int64)[:, 0]
        self._values[place][samples] = values
        if component.dtype.itemsize > 1 and len(samples):
            self._check_binary(component, samples, files)

    def _numbers(self, component: Component, samples: np.ndarray, files: tar.Members) -> list[float]:
        text, bounds = files.text.tobytes(), (files.table[end].tolist() for end in ("body", "end"))
        bodies = [text[start:end] for start, end in zip(*bounds, strict=True)]
        parsed = {body: _parse(body, component.dtype) for body in set(bodies)}
        numbers = [parsed[body] for body in bodies]

        def explain(row: int) -> str:
            size = files.table["size"][row]
            held = f"{size:,} bytes" if size > tar.SMALL else brief(_decode(bodies[row]))
            advice = "For fractions, give it a float type in 'dtypes'. " * (component.dtype.kind != "f")
            return (
                f"the '{component.ext}' of {self._keys.name(samples[row])} holds {held}, which is not one number of "
                f"type {component.dtype}. {advice}For its bytes, take it out of 'numbers'."
            )

        if None in parsed.values():
            self._refuse(samples, [row for row, number in enumerate(numbers) if number is None], explain)
        return [0 if number is None else number for number in numbers]

    def _refuse(self, samples: np.ndarray, rows: list[int], explain: Callable[[int], str]) -> None:
        """A sample that the filters leave out need not be sound."""
        if rows and not self._is_filtered:
            raise DataError(explain(rows[0]))
        self._faults.update({int(samples[row]): explain(row) for row in rows})

    def _check_binary(self, component: Component, samples: np.ndarray, files: tar.Members) -> None:
        """`dtypes` looks like the way to get a label, but it takes the digits' bytes for a binary number."""
        advice = f"'dtypes' only reinterprets bytes; to parse text, pass numbers=[{json.dumps(component.ext)}]"
        self._refuse(
            samples,
            np.flatnonzero(files.table["size"] % component.dtype.itemsize).tolist(),
            lambda row: (
                f"the '{component.ext}' of {self._keys.name(samples[row])} has {files.table['size'][row]:,} "
                f"bytes, which is not a whole number of {component.dtype} values. {advice}."
            ),
        )
        if all(_NUMBER.fullmatch(file.body.strip().decode("latin-1")) for file in files.each()):
            self._note(f"'{component.ext}' looks like a number written as text ({advice})", samples)

    def _store_links(self, links: Sequence[tuple[int, int, tar.Member]]) -> None:
        targets = tar.follow_links(self._shard, [member for _, _, member in links])
        for (_, _, member), target in zip(links, targets, strict=True):
            if target.kind == tar.SPARSE:
                raise DataError(f"{os.fsdecode(member.name)} is stored as a sparse file. Pack it without `--sparse`.")
        for place in {place for place, _, _ in links}:
            rows = [row for row, link in enumerate(links) if link[0] == place]
            self._store(place, np.array([links[row][1] for row in rows]), tar.Members.of([targets[r] for r in rows]))

    def _note(self, what: str, samples: np.ndarray) -> None:
        if len(samples):
            count, first = self._notes.get(what, (0, self._keys.name(samples[0])))
            self._notes[what] = count + len(samples), first

    def finish(self) -> Found:
        repeats, are_partial = self._keys.repeats()
        if are_partial.any():
            raise DataError(
                f"only some members of {self._keys.name(repeats[are_partial][0])} come twice, as after `tar --append`, "
                "so it is unclear which belong together. Unpack the shard and pack it again."
            )
        self._note("a key comes again in the same shard, and counts as another sample", repeats)
        count = self._keys.count
        passed, group_keys = self._metadata.finish(count) if self._metadata else (np.ones(count, bool), np.zeros(0))
        is_complete = self._complete(passed)
        keep = is_complete & passed
        if faults := [fault for sample, fault in self._faults.items() if keep[sample]]:
            raise DataError(faults[0])
        names, ends = self._keys.names()
        del self._keys  # its hash table is as large as the runs will be
        arrays = {"name_ends": ends} | ({"group_keys": group_keys} if self._is_grouped else {})
        stored = []
        for place, component in enumerate(self._request.components):
            if component.is_number:
                arrays[f"{place}.numbers"] = self._values[place]
            else:
                stored.append((self._values[place], np.maximum(self.sizes[place], 0, out=self.sizes[place])))
                arrays[f"{place}.offsets"], arrays[f"{place}.sizes"] = stored[-1]
        arrays["offsets"], arrays["sizes"] = _runs(stored, len(ends))
        if not keep.all():
            lengths = np.diff(ends, prepend=0)
            arrays = {name: array[keep] for name, array in arrays.items()} | {"name_ends": lengths[keep].cumsum()}
            names = names[np.repeat(keep, lengths)]
        if self._is_filtered:
            arrays["passed"] = passed[is_complete]
        return Found(arrays | {"names": names}, self._notes)

    def _complete(self, passed: np.ndarray) -> np.ndarray:
        """Which samples are not skipped, after dealing with the missing components of those that passed the filters."""
        keep, behavior = np.ones(self._keys.count, bool), self._request.if_missing
        for component, sizes in zip(self._request.components, self.sizes, strict=False):
            lacking = np.flatnonzero((sizes == _MISSING) & passed)
            if behavior == "skip":
                keep[sizes == _MISSING] = False
            elif len(lacking) and (behavior == "error" or component.is_number):
                there = f" {_what_is_in(self._shard)}" if len(lacking) == len(sizes) else ""
                raise DataError(
                    f"the sample {self._keys.name(lacking[0])} has no member with the extension '{component.ext}'."
                    f'{there} To leave such samples out, pass missing_component_behavior="skip".'
                )
            elif not behavior:
                self._note(f"'{component.ext}' is missing and read as empty (see missing_component_behavior)", lacking)
        return keep


def _runs(components: Sequence[tuple[np.ndarray, np.ndarray]], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's offset and size: of all its components if they are close together, and else of the largest."""
    starts, lengths = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for first in range(0, count if components else 0, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        offsets, sizes = (np.stack([column[rows] for column in columns]) for columns in zip(*components, strict=True))
        offsets, sizes = offsets * (sizes > INLINE), sizes * (sizes > INLINE)
        largest = np.take_along_axis(offsets, sizes.argmax(0)[None], 0)[0]
        start, wanted = np.where(sizes, offsets, largest).min(0), sizes.sum(0)
        span = (offsets + sizes).max(0) - start
        is_close = span - wanted <= np.maximum(wanted, _HARMLESS_GAP)
        starts[rows], lengths[rows] = np.where(is_close, start, largest), np.where(is_close, span, sizes.max(0))
    return starts, lengths


def _decode(body: bytes) -> str:
    return body.decode(json.detect_encoding(body), "replace")


def _parse(body: bytes, dtype: np.dtype) -> float | None:
    if not _NUMBER.fullmatch(text := _decode(body).strip()):
        return None
    if dtype.kind == "f":
        return float(text) if abs(float(text)) <= float(np.finfo(dtype).max) else None
    number = Decimal(text)  # NumPy writes a whole number as 7.000000000000000000e+00
    return int(number) if np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number) else None


def _what_is_in(shard: Shard) -> str:
    names = [member.name for member in next(tar.read_members(shard)).each()]
    counts = collections.Counter(filter(None, map(extension_of, names)))
    if not counts:
        there = some([os.fsdecode(name) for name in names], 3) or "no files"
        return f"Hidden files and those without an extension are never read, and there are no others ({there})."
    there = some([os.fsdecode(extension) for extension, _ in counts.most_common()], 8)
    return f"An extension is all that follows the first dot of a file's name, and there are: {there}."


def _read_index(roots: Roots, path: str, request: Request) -> np.ndarray:
    """The offset and size of each wanted file in an index of DALI's `wds2idx`."""
    lines = index_lines(roots, path)
    number, heading = next(lines, (1, []))
    advice = "Make it again with wds2idx, or leave 'index_paths' out."
    if not (width := {"v1.1": 3, "v1.2": 4}.get(heading[0] if heading else "")):
        raise DataError(f"its index {path}, line {number}: expected the version v1.1 or v1.2. {advice}")
    found = []
    for number, fields in lines:
        if len(fields) % width or not all(re.fullmatch("[0-9]{1,18}", n) for n in fields[1::width] + fields[2::width]):
            raise DataError(f"its index {path}, line {number}: cannot read {brief(' '.join(fields))}. {advice}")
        entries = zip(fields[::width], fields[1::width], fields[2::width], strict=True)
        found += [(int(offset), int(size)) for ext, offset, size in entries if request.wants(ext.encode())]
    return np.array(found, np.int64).reshape(-1, 2)


def _require_same(indexed: np.ndarray, found: np.ndarray) -> None:
    if not np.array_equal(indexed, found):
        raise DataError(
            "its index does not list the members that it has, in their order. Make the index again with wds2idx, or "
            "leave 'index_paths' out: none is needed."
        )

"""readers.table"""

import functools
import os
from typing import Any

import numpy as np

from feedline._core.schema import ENUMS, brief
from feedline.errors import ArgumentError
from feedline_server.data.formats.tables import formats, stored, texts
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.tables.runs import has_runs
from feedline_server.data.listing.classes import check_classes
from feedline_server.data.listing.filters import Filters
from feedline_server.data.listing.folders import require_folder
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.shards import find_shards
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.readers.base import BYTES, Reader
from feedline_server.ops.readers.fetch.parquet_values import ParquetValues, stored_runs
from feedline_server.ops.readers.fetch.sources import CheckedSource, Source
from feedline_server.ops.readers.fetch.table_texts import TableTexts


@operator("readers.table")
class TableReader(Reader):
    """Read a table with a row for each sample: CSV, JSON Lines, Parquet or Arrow. DALI has no such operator.

    A column is given by its name, or by its position as in "#0" for the first. "objects.bbox" is a field of a
    struct or of a JSON object. CSV and JSON Lines may be compressed with gzip.
    """

    contents = Output("Each sample's bytes, as uint8.", only_if="data_column")
    label = Output(
        "A column's value, of shape [1], or its list. Text is given as its class's number, in int32.",
        for_each="label_columns",
    )
    text = Output("A column's text in UTF-8, as uint8. A missing one is empty.", for_each="text_columns")

    path: list[str] = Arg(
        "str",
        "The table's files, patterns for them with braces or `*`, or a folder from `save_to_disk`.",
        required=True,
        many=True,
    )
    data_column: str | None = Arg(
        "str", "The column that holds paths or, in Parquet and Arrow, the encoded bytes themselves."
    )
    label_columns: list[str] | None = Arg("str", "The columns to give as labels, one output for each.", many=True)
    file_root: str | None = Arg("str", "The folder at which the column's paths start. The default is the table's.")
    classes: list[str] | None = Arg(
        "str",
        "The classes of the first label column, in label order. The default is its texts, sorted.",
        many=True,
    )
    label_types: list[str] = Arg(
        "str",
        "The type of all label columns, or of each. 'text' makes classes of numbers too. 'auto' keeps the file's "
        "types, and gives CSV int64, float64, bool or classes.",
        ["auto"],
        many=True,
        choices=["auto", "text", *ENUMS["dtype"]],
    )
    fill_value: Any = Arg(
        "float",
        "What a missing label becomes, in all columns or in each. Without it, one is refused.",
        many=True,
        finite=False,
    )
    weight_column: str | None = Arg("str", "The column with each sample's weight for sampling.")
    delimiter: str | None = Arg("str", "CSV: the character between cells. The default is to find it.")
    decimal: str | None = Arg(
        "str", "CSV: the decimal mark. With it, thousands may be set apart by the other or a space.", choices=[".", ","]
    )
    encoding: str = Arg("str", "CSV and JSON Lines: the encoding of a file without a byte order mark.", "utf-8")
    skip_lines: int | None = Arg(
        "int",
        "CSV: how many lines at the top to pass over. The default is to find the header or first path.",
        minimum=0,
    )
    quoting: str = Arg(
        "str",
        "CSV: with 'csv' a quoted cell may hold delimiters and line breaks, and with 'none' quotes are plain text. "
        "'auto' is 'csv', but reads a TSV a row a line if each line has the header's cells.",
        "auto",
        choices=["auto", "csv", "none"],
    )
    text_columns: list[str] | None = Arg("str", "The columns to give as text, one output for each.", many=True)
    filters: list[Any] | None = Arg(
        "filters", 'Keep only the rows that pass, as in [("score", ">", 5)]. See docs/guides/sampling.md.'
    )

    typed_by_data = needs_rows = True
    whole_columns = ("table_starts",)
    split_by = "their paths or, without those, their rows"

    def check(self) -> None:
        super().check()
        labels = self.label_columns or []
        if not self.path:
            raise ArgumentError("'path' is empty. Give at least one file.")
        if self.data_column == "" or self.weight_column == "" or "" in labels + (self.text_columns or []):
            raise ArgumentError("a column's name is empty. Give an unnamed column by its position, such as '#0'.")
        if not self.data_column and not labels and not self.text_columns:
            raise ArgumentError(
                "nothing says which columns to read. Give 'data_column', 'label_columns' or 'text_columns'."
            )
        for name in ("label_types", "fill_value", "classes"):
            if name in self.node.args and not labels:
                raise ArgumentError(f"'{name}' is for labels. Give 'label_columns' too.")
        for name in ("label_types", "fill_value"):
            if (count := len(self.node.args.get(name, [None]))) not in (1, len(labels)):
                raise ArgumentError(
                    f"'{name}' has {count} items. Give one, or one for each of the {len(labels)} columns."
                )
        check_classes(self.classes)
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ArgumentError(
                f"'delimiter' must be one character, such as ';' or a tab, not {brief(self.delimiter)}."
            )
        try:
            "".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise ArgumentError(
                f"'encoding' is {brief(self.encoding)}. Give one such as 'utf-8' or 'cp1252'."
            ) from None

    @property
    def is_weighted(self) -> bool:
        return self.weight_column is not None or super().is_weighted

    def infer(self) -> tuple[Spec, ...]:
        labels = (stored.label_spec(self.listing, number) for number in range(len(self.label_columns or ())))
        return *[BYTES] * bool(self.data_column), *labels, *[BYTES] * len(self._texts)

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        files = find_shards(roots, formats.without_folders(roots, self.path))
        folders = {roots.resolve(os.path.dirname(files.name(number))) for number in range(len(files))}
        if self.file_root is not None:
            folders = {require_folder(roots, self.file_root)}
        folder = folders.pop() if len(folders) == 1 else None
        dialect = self.delimiter, self.decimal, self.encoding, self.skip_lines, self.quoting
        filters = Filters(self.filters) if self.filters else None
        request = Request(folder, self.data_column, self._labels(), *dialect, self._texts, filters, self.group_by)
        listing = stored.list_table(roots, files, request, self.weight_column, progress)
        listing.warnings.extend(stored.class_warnings(roots, listing, request))
        return listing

    def has_names(self, listing: Listing) -> bool:
        return bool(listing.name_ends.any())

    def split_keys(self, listing: Listing) -> np.ndarray:
        return stored.split_keys(listing, self.split_parts)

    def learn(self, listing: Listing) -> None:
        stored.check_table(listing, len(self.label_columns or ()), len(self._texts))
        super().learn(listing)

    def sample_sizes(self) -> np.ndarray:
        return sum((texts.text_sizes(self.listing, number) for number in range(len(self._texts))), self.listing.sizes)

    def attach(self, roots: Roots) -> None:
        if any(name.endswith("run.codec") for name in self.listing.columns):
            formats.require_pyarrow(self.listing.facts["tables"][0], "a compressed Parquet or Arrow")
        super().attach(roots)
        tables = functools.partial(stored.tables_of, self.listing)
        self._text_sources = [TableTexts(roots, self.listing, number, tables) for number in range(len(self._texts))]

    def runs(self) -> list[Listing]:
        return [stored_runs(self.listing) if has_runs(self.listing) else self.listing]

    def plain_runs(self, output: int) -> Listing | None:
        return self.listing if self.data_column and not output and not has_runs(self.listing) else None

    def source(self, roots: Roots) -> Source:
        if not has_runs(self.listing):
            return super().source(roots)
        return ParquetValues(self.listing, functools.partial(CheckedSource, roots, self.folder(roots)))

    def folder(self, roots: Roots) -> str:
        if self.listing.packing:
            return super().folder(roots)
        return roots.resolve(self.listing.facts["folder"] if self.file_root is None else self.file_root)

    def listed_labels(self, output: int) -> np.ndarray | None:
        return self.listing.columns.get(f"label.{output - bool(self.data_column)}")

    def label_column(self, output: int) -> str:
        """Empty for an output that is no label."""
        return dict(enumerate(self.label_columns or (), bool(self.data_column))).get(output, "")

    def classes_of(self, output: int) -> list[str]:
        return self.listing.column_classes.get(self.label_column(output), [])

    def sample_name(self, index: int) -> str:
        return self._own_name(index) or stored.row_name(self.listing, index)

    def sample_place(self, index: int) -> str:
        name = self._own_name(index)
        if name and self.listing.packing:
            return f"{name} in {stored.row_name(self.listing, index)}"
        return self.sample_name(index)

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        indices, results = self.indices(batch.task), [self.fetch(batch)] if self.data_column else []
        for number in range(len(self.label_columns or ())):
            results.append(stored.label_values(self.listing, number, indices, batch.claim))
        return *results, *(source.read(batch, indices) for source in self._text_sources)

    @property
    def _texts(self) -> list[str]:
        return self.text_columns or []

    def _own_name(self, index: int) -> str:
        return self.listing.name(index) if len(self.listing.name_ends) else ""

    def _labels(self) -> list[Wanted]:
        # The attribute has been rounded to single precision, as DALI's floats are.
        fills: list[float | None] = [float(fill) for fill in self.node.args.get("fill_value", ())] or [None]
        return [
            Wanted(
                name, self.label_types[i % len(self.label_types)], fills[i % len(fills)], None if i else self.classes
            )
            for i, name in enumerate(self.label_columns or ())
        ]

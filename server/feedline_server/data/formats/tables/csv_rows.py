"""Reads the samples and labels of text tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.cells import Cells
from feedline_server.data.formats.tables.columns import Origins, Rows
from feedline_server.data.formats.tables.delimited import DelimitedFile
from feedline_server.data.formats.tables.request import Request
from feedline_server.data.listing.hidden import HiddenEntries
from feedline_server.data.listing.listing import ListingBuilder, Progress
from feedline_server.data.listing.named_files import Entry, list_named
from feedline_server.data.storage.roots import Roots


def read_csv(roots: Roots, paths: Sequence[str], request: Request, progress: Progress) -> Rows:
    origins = Origins("line")
    columns = [Cells(wanted, request.decimal, origins) for wanted in request.labels]
    warnings: list[str] = []
    delimiters = set()

    def entries() -> Iterator[Entry]:
        for path in paths:
            table = DelimitedFile(roots, path, request)
            hidden = HiddenEntries(cells[0] for _, cells in table if cells[0])
            delimiters.add(table.delimiter)
            origins.begin(path)
            for line, cells in table:
                where, name = f"{path}, line {line}", cells.pop(0) if request.data else ""
                if request.data and not name:
                    raise DataError(
                        f"{where}, column {brief(request.data)}: the path is missing. Add it or remove the row."
                    )
                if hidden.leaves_out(name):
                    continue
                origins.numbers.append(line)
                for column, cell in zip(columns, cells, strict=True):
                    column.add(cell)
                yield where, name, None
            warnings.extend(table.warnings() + hidden.warnings(path))

    if request.data:
        samples = list_named(roots, request.folder, entries(), progress)
    else:
        builder = ListingBuilder(progress)
        for _ in entries():
            builder.add(None, None, 0)
        samples = builder.finish()
    finished = [column.finish(delimiters == {","}) for column in columns if len(samples)]
    return Rows(replace(samples, warnings=samples.warnings + warnings), finished, origins)

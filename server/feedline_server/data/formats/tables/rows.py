"""What reading a table's files gives, in either format."""

import bisect
from array import array
from dataclasses import dataclass, field

from feedline_server.data.formats.tables.columns import Column
from feedline_server.data.listing.listing import Listing


@dataclass
class Origins:
    """Where each sample was written."""

    unit: str  # "line" or "row"
    paths: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # each file's first sample
    numbers: array = field(default_factory=lambda: array("q"))

    def begin(self, path: str) -> None:
        self.paths.append(path)
        self.starts.append(len(self.numbers))

    def __call__(self, sample: int) -> str:
        return f"{self.paths[bisect.bisect_right(self.starts, sample) - 1]}, {self.unit} {self.numbers[sample]}"


@dataclass(frozen=True)
class Rows:
    samples: Listing
    columns: list[Column]  # one for each of the request's labels; none if there are no samples
    origins: Origins

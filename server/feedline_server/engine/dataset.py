"""Lists a graph's data set, and gives its readers the listing."""

from collections.abc import Sequence

from feedline.errors import DataError
from feedline_server.data.roots import Roots
from feedline_server.data.snapshot import Listing, Progress
from feedline_server.engine.analysis import CheckedGraph
from feedline_server.graph.document import blaming


def list_dataset(graph: CheckedGraph, roots: Roots, progress: Progress = lambda count: None) -> list[Listing]:
    listings = []
    for reader in graph.readers:
        with blaming(reader.node.label):
            listings.append(reader.list_samples(roots, progress))
    attach_dataset(graph, listings, roots)
    return listings


def attach_dataset(graph: CheckedGraph, listings: Sequence[Listing], roots: Roots) -> None:
    for reader, listing in zip(graph.readers, listings, strict=True):
        with blaming(reader.node.label):
            if len(listing) != len(listings[0]):
                raise DataError(
                    f"it has {len(listing):,} samples and {graph.readers[0].node.label} has {len(listings[0]):,}. "
                    "The readers of a pipeline must have equally many."
                )
            reader.attach(listing, roots)


def sample_count(graph: CheckedGraph) -> int | None:
    """None for a graph without a reader, which never ends."""
    return len(graph.readers[0].listing) if graph.readers else None

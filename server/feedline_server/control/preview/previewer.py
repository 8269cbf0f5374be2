"""From a request for a preview to its picture."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from feedline._core.deadline import Deadline
from feedline._core.error_codes import decode_error
from feedline._core.order import Schedule, Sharding
from feedline._fetch.fetcher import Share
from feedline.errors import ArgumentError, NotFoundError, StateError
from feedline_server.control.fleet import Fleet
from feedline_server.control.preview.depiction import Depicter, Depiction
from feedline_server.control.preview.labels import class_name
from feedline_server.control.preview.lettering import as_unicode
from feedline_server.control.preview.lineage import trace_outputs
from feedline_server.control.preview.samples import Sample, Selection, map_samples
from feedline_server.control.preview.sheet import Sheet, Tile, draw_sheet
from feedline_server.control.registry import Registry
from feedline_server.control.samples import SampleDirectory
from feedline_server.net.access import Access


@dataclass(frozen=True)
class Wanted:
    name: str
    version: str | None
    count: int
    start: int
    epoch: int
    seed: int | None


@dataclass(frozen=True)
class Preview:
    version: str
    tiles: list[Tile]
    sheet: Sheet


@dataclass(frozen=True)
class Previewer:
    registry: Registry
    fleet: Fleet
    directory: SampleDirectory
    access: Access

    def make(self, wanted: Wanted, deadline: Deadline) -> Preview:
        description = self.registry.describe(wanted.name, wanted.version)
        _require_samples(description)
        selection, version = _select(description, wanted), description["version"]
        if not (graph := self.registry.graph(version)):
            raise NotFoundError(f"pipeline '{wanted.name}' has just been deleted.")
        outputs = trace_outputs(graph, description)

        def tile_of(sample: Sample) -> Tile:
            if sample.fault:
                fault = f"bad sample: {sample.fault}"
                return Tile(sample.index, None, Depiction(label=fault), fault)
            return Tile(sample.index, None, Depicter(outputs, sample).depict(selection.stop - selection.start))

        tiles = map_samples(tile_of, selection, self.fleet.live_workers, self.access, deadline)
        if description["samples"] is not None:
            entries = self.directory.look_up(wanted.name, version, ",".join(str(tile.index) for tile in tiles))
            tiles = [_named(tile, entry, description["classes"]) for tile, entry in zip(tiles, entries, strict=True)]
        return Preview(version, tiles, draw_sheet(tiles))


def _require_samples(description: Mapping[str, Any]) -> None:
    name = description["name"]
    if description["status"] == "failed":
        raise decode_error(description["error"], description["reason"])
    if inputs := [each["name"] for each in description["inputs"]]:
        raise ArgumentError(
            f"pipeline '{name}' takes the inputs {inputs} from its caller, so it has no samples to show."
        )
    if description["status"] == "pending":
        raise StateError(f"pipeline '{name}' is not ready yet: {description['reason']}")


def _select(description: Mapping[str, Any], wanted: Wanted) -> Selection:
    """The batches are those of a lone trainer, since an operator such as MixUp depends on a sample's neighbours."""
    samples, size = description["samples"], description["batch_size"]
    schedule = Schedule(samples, Sharding(**description["sharding"]), size)
    begin, end = (
        (0, wanted.start + wanted.count) if samples is None else schedule.sharding.bounds(samples, wanted.epoch)
    )
    if wanted.start >= end - begin:
        raise ArgumentError(
            f"'start' is {wanted.start:,}, and must be below the {end - begin:,} samples that '{wanted.name}' has in "
            "an epoch."
        )
    stop = min(wanted.start + wanted.count, end - begin)
    seed = description["seed"] if wanted.seed is None else wanted.seed
    return Selection(Share(description, seed, schedule), wanted.epoch, wanted.start, stop)


def _named(tile: Tile, entry: Mapping[str, Any], classes: list[str]) -> Tile:
    """A pipeline that gives no label may still have a data set with classes."""
    label = tile.depiction.label
    if label is None and classes and entry["label"] is not None:
        label = class_name(entry["label"], classes)
    depiction = replace(tile.depiction, label=label and as_unicode(label))
    return replace(tile, name=as_unicode(entry["name"]), depiction=depiction, source=entry.get("source"))

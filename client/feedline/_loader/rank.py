"""Settles what one rank reads, with the control plane and so with the other ranks of its job."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feedline._core.order import Place, Schedule, Sharding
from feedline._fetch.fetcher import Fetcher, Share
from feedline._fetch.options import LoaderOptions
from feedline._graph.inputs import refuse_inputs
from feedline._service.checkpoint import Checkpoint
from feedline._service.job import agree
from feedline._service.ranks import group_may_follow, resolve_ranks
from feedline._service.readiness import Wanted, wait_until_ready
from feedline._service.rest import ControlPlane
from feedline.errors import StateError

log = logging.getLogger("feedline")


class Rank:
    """One loader's, iterator's or dataset's. It holds no connection. Get one from `Client._rank`."""

    def __init__(self, control: ControlPlane, name: str, wanted: Wanted, options: LoaderOptions) -> None:
        self.control, self.name, self.options = control, name, options
        self._wanted = wanted
        self._awaits_group = self._has_resumed = self._has_compared = False

    def join(self, can_follow_group: bool = False) -> Share:
        """With `can_follow_group`, a rank that nothing has numbered yet reads alone until `follow_group`."""
        options = self.options
        description = wait_until_ready(self.control, self.name, self._wanted, options.timeout)
        refuse_inputs(description)
        sharding, given = Sharding(**description["sharding"]), (options.rank, options.world_size)
        self._awaits_group = can_follow_group and sharding.num_shards == 1 and group_may_follow(*given)
        ranks = (0, 1) if self._awaits_group else resolve_ranks(*given, sharding.num_shards)
        batch_size = options.batch_size or description["batch_size"]
        schedule = Schedule(description["samples"], sharding, batch_size, *ranks, options.last_batch)
        return self._settle(Share(description, description["seed"] if options.seed is None else options.seed, schedule))

    def follow_group(self, share: Share) -> Share | None:
        """The share in a process group that has started since `join`, as Lightning's does in `fit`."""
        if not self._awaits_group or share.schedule.world_size > 1:
            return None
        rank, world_size = resolve_ranks(None, None, 1)
        if world_size == 1:
            return None
        return self._settle(replace(share, schedule=replace(share.schedule, rank=rank, world_size=world_size)))

    def resume(self, share: Share, saved: Checkpoint) -> Share:
        """The share on the state's version and seed."""
        if self.options.seed not in (None, saved.seed):
            raise StateError(
                f"the state has the seed {saved.seed}, and the loader was opened with seed={self.options.seed}. "
                "Leave out 'seed' to resume, or use set_epoch to go on in another order."
            )
        description = saved.version_for(self.control, share.description, self._wanted.is_fixed, self.options.timeout)
        refuse_inputs(description)
        share = replace(_on_version(share, description), seed=saved.seed)
        place = {"seed": saved.seed, "epoch": saved.epoch, "offset": saved.offset}
        agree(self.control, "resume", description, _ranks_of(share), place)
        self._has_resumed, self._has_compared = True, False
        return share

    def compare_reading(self, share: Share, start: Place) -> None:
        """At a loop's second batch, since a first alone may be one rank's look at the data."""
        if not self._has_compared:
            agree(self.control, "read", share.description, _ranks_of(share), {"seed": share.seed}, place=start)
            self._has_compared = True

    def open_fetcher(self, share: Share, **changes: Any) -> Fetcher:
        """`changes` replace options."""
        fetcher = Fetcher(self.control, replace(self.options, **changes))
        fetcher.open(share)
        return fetcher

    def _settle(self, share: Share) -> Share:
        """On the version that the job's ranks read."""
        own = share.description["version"]
        is_fixed = self._wanted.is_fixed or self._has_resumed
        version = agree(self.control, "open", share.description, _ranks_of(share), _settings_of(share), is_fixed)
        if version == own:
            return share
        message = "'%s' is read at version %s and not %s, since another rank of this job has begun with that"
        log.warning(message, self.name, version, own)
        return _on_version(share, wait_until_ready(self.control, self.name, Wanted(version), self.options.timeout))


def _ranks_of(share: Share) -> tuple[int, int]:
    return share.schedule.rank, share.schedule.world_size


def _settings_of(share: Share) -> dict[str, int | str]:
    return {"seed": share.seed, "batch_size": share.schedule.batch_size, "last_batch": share.schedule.last_batch}


def _on_version(share: Share, description: Mapping[str, Any]) -> Share:
    return Share(description, share.seed, replace(share.schedule, samples=description["samples"]))

"""Settles what one rank reads, with the control plane and so with the other ranks of its job."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from feedline._core.order import Schedule, Sharding
from feedline._core.settings import is_generated_name
from feedline._core.warning import warn_once
from feedline._fetch.fetcher import Fetcher, Share
from feedline._fetch.options import LoaderOptions
from feedline._graph.inputs import refuse_inputs
from feedline._loader.progress import Report
from feedline._service.checkpoint import Checkpoint
from feedline._service.holds import Hold
from feedline._service.job import RANKS_PATH, Stage, claimant
from feedline._service.local_jobs import LocalJob, join_local_job
from feedline._service.ranks import group_may_follow, resolve_ranks
from feedline._service.readiness import Wanted, wait_until_ready
from feedline._service.rest import ControlPlane
from feedline._service.worker_list import Directory
from feedline.errors import NotFoundError, StateError, UnavailableError

log = logging.getLogger("feedline")

# A trainer is waiting for its batch, which must not depend on the control plane.
_REPORT_SECONDS = 1.0
_NO_JOB = (
    "nothing says which job this rank belongs to, so nothing checks that its ranks in other processes read the same "
    "version, seed and epoch. Set FEEDLINE_JOB to one name on all of them."
)
_OTHER_START = (
    "rank %d began to read '%s' in epoch %d at %d, and rank %d in epoch %d at %d, so samples are lost and repeated. "
    "Call load_state_dict and set_epoch on every rank."
)
_A_PASS_BEHIND = (
    "rank %d is a whole pass over '%s' ahead of this one. If they train in step, they read different epochs, so "
    "samples are lost and repeated: call set_epoch before each loop."
)


class Rank:
    """One loader's, iterator's or dataset's. It holds no connection. Get one from `Client._rank`."""

    def __init__(self, control: ControlPlane, name: str, wanted: Wanted, options: LoaderOptions) -> None:
        self.control, self.name, self.options = control, name, options
        self._wanted = wanted
        self._awaits_group = self._has_resumed = self._has_compared = False
        self._number: int | None = None  # among its loaders on this name, as the control plane counts them
        self._local_job: LocalJob | None = None
        self._holds: dict[str, Hold] = {}  # on each version that it has read

    def join(self, can_follow_group: bool = False) -> Share:
        """With `can_follow_group`, a rank that nothing has numbered yet reads alone until `follow_group`."""
        options = self.options
        description = wait_until_ready(self.control, self.name, self._wanted, options.timeout)
        refuse_inputs(description)
        self._holds[description["version"]] = Hold(self.control, description)
        sharding, given = Sharding(**description["sharding"]), (options.rank, options.world_size)
        self._awaits_group = can_follow_group and sharding.num_shards == 1 and group_may_follow(*given)
        ranks = (0, 1) if self._awaits_group else resolve_ranks(*given, sharding.num_shards)
        batch_size = options.batch_size or description["batch_size"]
        samples = options.epoch_samples or description["samples"]
        schedule = Schedule(samples, sharding, batch_size, *ranks, options.last_batch)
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
        share = replace(self._on_version(share, description), seed=saved.seed)
        place = {"seed": saved.seed, "epoch": saved.epoch, "offset": saved.offset}
        self._compare(share, "resume", {"settings": place})
        self._has_resumed, self._has_compared = True, False
        return share

    def report(self, share: Share, reports: Iterable[Report]) -> None:
        """Raises StateError if the ranks certainly read different samples, and warns if they may."""
        for stage, facts in reports:
            if self._number is None or (stage == "read" and self._has_compared):
                continue
            first = self._compare(share, stage, {"loader": self._number, **facts}, timeout=_REPORT_SECONDS)
            self._has_compared |= stage == "read"
            # Only a warning, since one rank may have looked at some batches and will then set its epoch.
            if first.get("place") and "place" in facts and tuple(first["place"]) != facts["place"]:
                own = share.schedule.rank, *facts["place"]
                log.warning(_OTHER_START, first["rank"], self.name, *first["place"], *own)
            if "ahead" in first:
                warn_once(_A_PASS_BEHIND, first["ahead"], self.name)

    def leave(self) -> None:
        self._holds.clear()
        if self._local_job:
            self._local_job.open.discard(self)

    def fetcher(self, purpose: Literal["train", "check"] = "train", **changes: Any) -> Fetcher:
        """One that is not open yet. `changes` replace options."""
        return Fetcher(Directory(self.control.url, self.control.credentials), replace(self.options, **changes), purpose)

    def _settle(self, share: Share) -> Share:
        """On the version that the job's ranks read."""
        own, is_fixed = share.description["version"], self._wanted.is_fixed or self._has_resumed
        if share.schedule.world_size == 1:
            return share
        if claimant(None, None):
            first = self._compare(share, "open", {"is_fixed": is_fixed})
            self._number = first.get("loader")
        else:
            first = self._compare_within_process(share, is_fixed)
        version = first.get("version", own)
        if version == own:
            return share
        message = "'%s' is read at version %s and not %s, since another rank of this job has begun with that"
        log.warning(message, self.name, version, own)
        return self._on_version(share, wait_until_ready(self.control, self.name, Wanted(version), self.options.timeout))

    def _on_version(self, share: Share, description: Mapping[str, Any]) -> Share:
        self._holds[description["version"]] = Hold(self.control, description)
        samples = self.options.epoch_samples or description["samples"]
        return Share(description, share.seed, replace(share.schedule, samples=samples))

    def _compare_within_process(self, share: Share, is_fixed: bool) -> dict[str, Any]:
        warn_once(_NO_JOB)
        subject = self.control.url, "" if is_generated_name(self.name) else self.name, share.schedule.world_size
        terms = share.description["version"], _settings_of(share)
        self._local_job = job = join_local_job(subject, share.schedule.rank, terms)
        first = self._compare(share, "open", {"is_fixed": is_fixed or not job.open}, job.name)
        job.open.add(self)
        return first

    def _compare(
        self, share: Share, stage: Stage, facts: dict[str, Any], job: str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """The terms of the first rank that came this far, or none. Raises StateError if this one differs."""
        description, schedule = share.description, share.schedule
        if schedule.world_size == 1 or not (who := claimant(schedule.rank, schedule.world_size, job)):
            return {}
        reading = {"pipeline": self.name, "version": description["version"], "digest": description["digest"]}
        reading |= {"stage": stage, "settings": _settings_of(share)}
        try:
            return self.control.json("POST", RANKS_PATH, timeout, json=who | reading | facts)
        except (UnavailableError, NotFoundError) as error:  # neither a full disk nor a deletion stops a loader
            log.warning("could not check that the ranks of this job read the same version and seed: %s", error)
            return {}


def _settings_of(share: Share) -> dict[str, int | str]:
    return {"seed": share.seed, "batch_size": share.schedule.batch_size, "last_batch": share.schedule.last_batch}

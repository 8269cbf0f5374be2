"""Checks that the ranks of a process group share each epoch exactly, through the group's store.

Private services cannot compare ranks as a shared control plane does. Whichever rank comes first leaves its terms, and
the others compare theirs, so there is no collective and a rank may read alone without hanging.
"""

import collections
import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from feedline._core.deadline import Deadline
from feedline._loader.progress import Progress
from feedline._service.job import group_store
from feedline._service.ranks import torch_distributed
from feedline.errors import StateError
from feedline.plugin._dataloader.epochs import Pass

log = logging.getLogger("feedline")

# How long rank 0 waits for the others to begin, once it has finished its part of a loader's first epoch.
_LATE_RANK_SECONDS = 120.0
_SILENT_SECONDS = 5.0
_ALONE = "A loader that only one rank reads, or whose data set is this rank's part already, needs world_size=1."
_STORE_LOST = "'%s' is no longer compared with the other ranks, since their store is gone, as when rank 0 has ended: %s"
_WAYS_OUT = {
    "name": f"Build the data set alike on every rank. {_ALONE}",
    "seed": "Give all ranks one seed, and load the same state on each. Each sample has draws of its own.",
    "samples": f"Build the data set alike on every rank, and seed any random split. {_ALONE}",
    "start": "Call load_state_dict and set_epoch on every rank.",
    "epoch": "One has left an epoch that the other finished. Call set_epoch before each loop, on every rank.",
}

_made = collections.Counter[str]()  # loaders, by name
_read: list[str] = []  # those that have given more than a first batch


def store_of(rank: int, world_size: int) -> Any:
    """None unless these are the ranks of the process group, and it has several."""
    group = torch_distributed()
    is_the_group = group and world_size > 1 and (group.get_rank(), group.get_world_size()) == (rank, world_size)
    return group_store() if is_the_group else None


class Agreement:
    """One loader's. Ranks run one program, so the n-th loader of a name belongs with every other rank's n-th."""

    def __init__(self, name: str, awaits_all: bool) -> None:
        """With `awaits_all`, nothing but the group has said that the epoch is to be divided."""
        _made[name] += 1
        self._name, self._id, self._awaits_all = name, f"{name}/{_made[name]}", awaits_all
        self._progress = Progress(f"'{name}'")
        self._starts = collections.Counter[str]()
        self._marks: set[str] = set()
        self._has_finished = False
        self._lost_store: Any = None

    def announce(self, rank: int, world_size: int) -> None:
        if (store := store_of(rank, world_size)) is not None:
            with self._unless_lost(store):
                self._count(store, "made")

    def check(self, loop: Pass, terms: dict[str, Any]) -> None:
        """Before each of the loop's batches. Raises StateError if the ranks certainly read different samples."""
        store = store_of(loop.schedule.rank, loop.schedule.world_size)
        if store is not None and store is not self._lost_store:
            with self._unless_lost(store):
                self._check(store, loop, terms)

    @contextlib.contextmanager
    def _unless_lost(self, store: Any) -> Iterator[None]:
        """Without torchrun the store lives in rank 0's process, which may end while the others are still reading."""
        try:
            yield
        except StateError:
            raise
        except RuntimeError as error:
            self._lost_store = store
            log.warning(_STORE_LOST, self._name, str(error).partition("\n")[0])

    def _check(self, store: Any, loop: Pass, terms: dict[str, Any]) -> None:
        schedule, step = loop.schedule, loop.steps
        rank, is_last = schedule.rank, loop.steps_left == 1
        if not step:
            self._count(store, "made")
            self._count(store, "began")
        # A first batch alone may be one rank's look at the data.
        if step == 1 or (is_last and not step):
            start = "{}/{}".format(*loop.start)
            self._compare(store, f"{self._id}/terms/{start}/{self._starts[start]}", rank, terms)
            self._compare_names(store, rank)
            self._starts[start] += 1
        if is_last and not self._has_finished:
            self._compare(store, f"{self._id}/first", rank, {"start": list(loop.start), "seed": terms["seed"]})
            if self._awaits_all and not rank:
                self._await_others(store, schedule.world_size)
            self._has_finished = True
        for stage, facts in self._progress.note(schedule, loop.start, step, loop.is_chosen):
            if stage == "finish" and terms["shuffle"]:
                subject = "{}/finish/{}/{}/{}".format(self._id, *facts["since"], facts["finished"])
                self._compare(store, subject, rank, facts["settings"])

    def _count(self, store: Any, mark: str, loader: str | None = None) -> int:
        """How many ranks have come this far with a loader. Of this one, this rank is now among them."""
        is_news = loader is None and mark not in self._marks
        self._marks.add(mark)
        return store.add(_key(f"{loader or self._id}/{mark}"), int(is_news))

    def _compare(self, store: Any, subject: str, rank: int, terms: dict[str, Any]) -> None:
        first, theirs = _first_terms(store, subject, rank, terms)
        if differing := [name for name in terms if terms[name] != theirs[name]]:
            way_out = _WAYS_OUT.get(differing[0], "Build the loader alike on every rank.")
            raise StateError(
                f"the ranks would not share the epochs of '{self._name}' exactly: rank {first} has "
                f"{_described(theirs)}, and rank {rank} has {_described(terms)}. {way_out}"
            )

    def _compare_names(self, store: Any, rank: int) -> None:
        """Two ranks that each read a loader that no other has made would never meet under its name."""
        turn = _read.index(self._id) if self._id in _read else len(_read)
        if turn == len(_read):
            _read.append(self._id)
        if self._count(store, "made") > 1:
            return
        first, theirs = _first_terms(store, f"alone/{turn}", rank, {"id": self._id})
        if first != rank and self._count(store, "made", theirs["id"]) == 1:
            raise StateError(
                f"the ranks would not share their epochs exactly: rank {first} reads "
                f"'{theirs['id'].rpartition('/')[0]}', and rank {rank} reads '{self._name}'. {_WAYS_OUT['name']}"
            )

    def _await_others(self, store: Any, world_size: int) -> None:
        """Or validation on rank 0 alone would cover a part of the data in silence."""
        deadline, silence = Deadline(_LATE_RANK_SECONDS), Deadline(_SILENT_SECONDS)
        while (count := self._count(store, "began")) < world_size:
            fault = f"'{self._name}' is divided among {world_size} ranks, and only {count} of them began to read it"
            if not deadline.left:
                raise StateError(f"{fault}, so the others' samples are lost. {_ALONE}")
            if not silence.left:
                log.warning("%s. Rank 0 waits for the others for %g s. %s", fault, _LATE_RANK_SECONDS, _ALONE)
                silence = Deadline(2 * _LATE_RANK_SECONDS)
            time.sleep(0.02)


def _first_terms(store: Any, subject: str, rank: int, terms: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    return json.loads(store.compare_set(_key(subject), "", json.dumps([rank, terms])))


def _key(subject: str) -> str:
    # torchrun keeps its store through a restart.
    return f"feedline/dataloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{subject}"


def _described(terms: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value!r}" for name, value in terms.items())

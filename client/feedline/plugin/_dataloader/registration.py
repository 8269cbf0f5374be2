"""Chooses a data set's plan and its service, and registers it there whenever it has changed."""

import contextlib
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline._client import Client
from feedline._core.settings import MAX_QUEUE_DEPTH
from feedline._core.warning import warn_once
from feedline.errors import DataError, FeedlineError, LimitError
from feedline.plugin._dataloader.plans import Plan, Work, native_plan, python_plan, queue_depth
from feedline.plugin._dataloader.private_service import own_gpu, private_service

# Without num_workers. A program has several loaders, and the processes of each hold a copy of what they touch.
_MOST_PROCESSES_BY_DEFAULT = 16
_INIT_NOT_CALLED = (
    "worker_init_fn is not called, since the ImageFolder runs natively and each sample has its own seed. If it does "
    "more than seeding, pass native=False."
)


@dataclass(frozen=True, eq=False)
class Version:
    client: Client
    description: Mapping[str, Any] = field(repr=False)
    key: object  # equal if registering again would change nothing
    is_private: bool

    @property
    def samples(self) -> str:
        """Equal for versions that give the same samples, as far as is known."""
        return self.description.get("probe_digest") or self.description["digest"]


@dataclass(frozen=True)
class Registration:
    work: Work
    plan: Plan
    version: Version
    obstacle: str | None  # to the native plan

    def explain(self) -> str:
        name, version = self.work.name, self.version
        where = "a private service" if version.is_private else version.client.url
        if self.plan.steps is None:
            return f"'{name}' runs as Python, in a pool of processes on {where}. Not natively: {self.obstacle}"
        unused = [one for one in ("num_workers", "prefetch_factor", "worker_init_fn") if getattr(self.work, one)]
        note = f" It runs on the worker's threads, and so does not use {' or '.join(unused)}." if unused else ""
        return f"'{name}' runs natively on {where}: {', '.join(['decoding', *self.plan.steps])}.{note}"


class Registrar:
    """One loader's. Without a client, it uses this process's private service."""

    def __init__(self, client: Client | None, native: bool, device: str | None) -> None:
        self._client, self._native, self._device = client, native, device
        self._refused: tuple[str, str] | None = None  # a native plan's key, and why the service cannot run it

    def register(self, work: Work, present: Version | None) -> Registration:
        """`present` is kept if it will do."""
        # A private service lists the files anew in every run, and would read all of them for their checksums.
        native = native_plan(work, None if self._client else False) if self._native else "native=False was passed."
        if isinstance(native, str):
            return self._as_python(work, present, native)
        if not self._refused or self._refused[0] != native.key:
            try:
                version = self._version(work, native, present, None if self._client else own_gpu(self._device))
            except (DataError, LimitError) as error:
                self._refused = native.key, f"The service cannot read the files itself: {error}"
            else:
                if work.worker_init_fn:
                    warn_once(_INIT_NOT_CALLED)
                return Registration(work, native, version, None)
        try:
            return self._as_python(work, present, self._refused[1])
        except FeedlineError as error:
            raise type(error)(f"{error} It would not have had to run as Python, but: {self._refused[1]}") from None

    def _as_python(self, work: Work, present: Version | None, obstacle: str) -> Registration:
        if not self._client:
            private_service()  # it starts while the data set is pickled
        if work.num_workers > MAX_QUEUE_DEPTH:
            warn_once("num_workers is %d, and a loader uses up to %d processes", work.num_workers, MAX_QUEUE_DEPTH)
        plan = python_plan(work)
        return Registration(work, plan, self._version(work, plan, present, None), obstacle)

    def _version(self, work: Work, plan: Plan, present: Version | None, gpu: int | None) -> Version:
        is_python = plan.steps is None
        client = self._client or private_service(gpu, is_python).started().client
        processes = work.num_workers if is_python else 0
        if is_python and not (processes or self._client):
            processes = min(private_service().started().threads, _MOST_PROCESSES_BY_DEFAULT)
        depth = queue_depth(processes, work.prefetch_factor) if processes else None
        key = client, work.name, plan.key, str(depth)
        if present and present.key == key:
            return present
        with contextlib.nullcontext() if self._client else _registering:
            description = client.register(work.name, plan.pipeline(work.batch_size or 1, depth))
            del description["graph"]
            version = Version(client, description, key, is_private=not self._client)
            if version.is_private:
                _keep_only_those_in_use(version)
        return version


_in_use = weakref.WeakSet[Version]()
_stored: set[tuple[Client, str, str]] = set()
# Or one thread would delete the unused version that another's registration has just been given.
_registering = threading.RLock()


def _keep_only_those_in_use(new: Version) -> None:
    """Or a data set that changes in every epoch would fill the private service's folder."""
    _in_use.add(new)
    used = {(one.client, one.description["name"], one.description["version"]) for one in _in_use}
    _stored.update(used)
    for client, name, version in _stored - used:
        _stored.discard((client, name, version))
        if client is new.client:  # and not one of the process that this one is a fork of
            with contextlib.suppress(FeedlineError):
                client.delete(name, version)


def _renew_lock() -> None:
    global _registering
    _registering = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)

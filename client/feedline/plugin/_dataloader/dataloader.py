"""The DataLoader, with PyTorch's arguments and attributes."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch.utils.data import DistributedSampler, default_collate, default_convert

from feedline._arrays.frameworks import framework_for
from feedline._client import Client, client_for
from feedline._core.order import Place, Schedule, Sharding
from feedline._core.schema import brief, check_value
from feedline._core.warning import warn_once
from feedline._fetch.bad_samples import BadSample
from feedline._fetch.options import LoaderOptions
from feedline._loader.misuse import RefusesMisuse
from feedline._service.checkpoint import Checkpoint
from feedline.errors import ArgumentError, StateError
from feedline.plugin._dataloader.agreement import Agreement, store_of
from feedline.plugin._dataloader.arguments import Ranks, Seed, batching, checked_callable
from feedline.plugin._dataloader.epochs import Epochs, Pass, Sampler
from feedline.plugin._dataloader.order import epoch_samples, order_of, require_map_style
from feedline.plugin._dataloader.placement import placed
from feedline.plugin._dataloader.plans import Work, is_bundling
from feedline.plugin._dataloader.registration import Registrar
from feedline.plugin._dataloader.session import Reading, Session

log = logging.getLogger("feedline")

T_co = TypeVar("T_co", covariant=True)

_UNCHECKED = (
    "these ranks are not those of a torch.distributed group and share no service, so nothing checks that they have the "
    "same data set, seed and epoch. Start the group first, or pass service=URL."
)
_OTHER_SAMPLES = (
    "'%s' resumes at its place, but its samples are not those that the state was saved with: the data, the transforms "
    "or the sampler have changed, or the path that explain() names."
)


class DataLoader(RefusesMisuse, Generic[T_co]):
    """PyTorch's DataLoader for a map-style data set, with its batches made by a Feedline service.

    It divides each epoch among the ranks itself. It is no subclass of PyTorch's, from which accelerate would build a
    plain one in silence. docs/guides/dataloader.md has the details.

    Args:
        dataset, batch_size, shuffle, sampler, batch_sampler, collate_fn, pin_memory, drop_last: As in PyTorch.
        num_workers: The processes that call the data set on each worker. 0 leaves it to the service.
        timeout: The seconds that a sample may take. 0 allows it 30, and a batch 10 minutes.
        worker_init_fn, prefetch_factor: As in PyTorch.
        generator: Where the seed of a single rank comes from, in place of PyTorch's global generator.
        persistent_workers: Read the data set as it was at the first loop, and do not look for changes.
        multiprocessing_context, pin_memory_device, in_order: Have no effect. Batches always come in order.
        seed: Fixes the order and every random draw. It must be equal on all ranks.
        service: A URL or a Client. By default this process starts a private service.
        on_error, max_bad_share, rank, world_size, transport: As for `Client.loader`.
        device: Where to put the batch's tensors. By default they are on the CPU.
        native: False runs an ImageFolder's transforms as Python, even where Feedline has operators for them.

    Attributes:
        indices: For each row of the latest batch, its index in the data set, or -1 for padding.
        mask: For each, False if it is padding or stands in for a bad sample.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        service: str | Client | None = None,
        on_error: str = "raise",
        max_bad_share: float | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: Any = None,
        transport: str = "auto",
        native: bool = True,
    ) -> None:
        require_map_style(dataset)
        if not isinstance(service, Client | str | None):
            raise ArgumentError(f"'service' must be a URL or a Client, not {brief(service)}.")
        self._dataset, self._shuffle, self._batch_sampler = dataset, bool(shuffle), batch_sampler
        self._given, self._batch_size, self._drop_last = batching(
            batch_size, shuffle, sampler, batch_sampler, drop_last
        )
        self.collate_fn = collate_fn or (default_convert if self._batch_size is None else default_collate)
        self.num_workers, self.prefetch_factor, self.timeout = num_workers, prefetch_factor, timeout
        self.worker_init_fn, self.persistent_workers = worker_init_fn, persistent_workers
        self.pin_memory, self.pin_memory_device, self.in_order = pin_memory, pin_memory_device, in_order
        self.multiprocessing_context, self.generator = multiprocessing_context, generator
        self.indices, self.mask = np.zeros(0, np.int64), np.zeros(0, np.bool_)

        self._options: dict[str, Any] = {"on_error": on_error, "max_bad_share": max_bad_share, "transport": transport}
        LoaderOptions(**self._options)  # for its checks, before anything is started
        self._service, self._native = service, check_value("native", native, "bool")
        self._device = framework_for("torch", device).device
        work = self._work()
        self._distributed = self._given if type(self._given) is DistributedSampler else None
        self._ranks = Ranks.of(rank, world_size, self._distributed)
        self._seed = Seed(seed, self._distributed, getattr(self._given, "generator", None) or generator)
        self._epochs = Epochs(self._distributed)
        self._agreement = None if self._ranks.world_size == 1 else Agreement(work.name, self._ranks.are_implicit)
        self._has_looped = False
        self._sessions: list[Session] = []  # those of the processes that this one is a fork of come first
        if self._agreement:
            self._agreement.announce(*self._ranks.now())
        self._session(work)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def batch_sampler(self) -> Any:
        """The one that was given, or None."""
        return self._batch_sampler

    @property
    def sampler(self) -> Any:
        """It has `set_epoch`, and a length."""
        if self._distributed is not None:
            return self._distributed
        return Sampler(self._epochs, self._given, lambda: -(-self._samples() // self.world_size))

    @property
    def rank(self) -> int:
        return self._ranks.now()[0]

    @property
    def world_size(self) -> int:
        return self._ranks.now()[1]

    @property
    def seed(self) -> int:
        return self._seed.among(self.world_size)

    @property
    def bad_samples(self) -> list[BadSample]:
        """Those that `on_error="skip"` has met, each once."""
        return list(self._session().bad_samples.values())

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on all ranks."""
        return self._schedule(self._samples()).steps() or 0

    def __iter__(self) -> Iterator[Any]:
        session, work = self._session(), self._work()
        present = session.registration
        if not (self.persistent_workers and self._has_looped and present and present.work.order == work.order):
            session.register(work)
        self._has_looped = True
        return _Loop(self, session)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A loaded checkpoint of that epoch keeps its place."""
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """JSON values that mark the place after the last batch handed out."""
        registration, place = self._session().registration, self._epochs.checkpoint()
        if not registration:
            return Checkpoint(self._work().name, "", self.seed, *place).to_json()
        version = registration.version
        identity = registration.work.name, version.description["version"], self.seed
        return Checkpoint(*identity, *place, version.description["digest"]).to_json() | {"samples": version.samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop starts at the state's place and with its seed, in this loader's own data set."""
        saved, name = Checkpoint.from_json(state), self._work().name
        if saved.pipeline != name:
            raise StateError(
                f"the state is from '{saved.pipeline}', and this loader reads '{name}': another class or length. To "
                f"start at its epoch, call set_epoch({saved.epoch}) instead."
            )
        registration = self._session().registration
        if registration and state.get("samples") not in (None, registration.version.samples):
            log.warning(_OTHER_SAMPLES, name)
        self._seed.resume(saved.seed)
        self._epochs.resume(Place(saved.epoch, saved.offset))

    def explain(self) -> str:
        """Whether the data set runs natively, with which steps, or what has prevented that."""
        registration = self._session().registration
        return registration.explain() if registration else "The epochs have no samples, so nothing runs."

    def stats(self) -> dict[str, Any]:
        """As `Loader.stats`, since the data set last changed."""
        return self._session().stats()

    def close(self) -> None:
        """Give its processes and memory back. Batches that are still held stay valid, and a new loop starts anew."""
        for session in self._sessions:
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has the place in the epochs, and connects by itself."""
        if is_bundling.get():
            return type(None), ()
        if isinstance(self._service, Client):
            raise StateError("a DataLoader that was given a Client cannot be pickled. Pass the service's URL instead.")
        return object.__new__, (type(self),), vars(self) | {"_sessions": []}

    def _samples(self) -> int:
        return epoch_samples(self._dataset, self._given)

    def _schedule(self, samples: int) -> Schedule:
        last_batch = "drop" if self._drop_last else "partial"
        return Schedule(samples, Sharding(), self._batch_size or 1, *self._ranks.now(), last_batch)

    def _work(self) -> Work:
        factor = self.prefetch_factor
        return Work(
            self._dataset,
            order_of(self._dataset, self._given, self._shuffle),
            self._batch_size,
            checked_callable("collate_fn", self.collate_fn),
            checked_callable("worker_init_fn", self.worker_init_fn),
            check_value("num_workers", self.num_workers, "int", minimum=0),
            None if factor is None else check_value("prefetch_factor", factor, "int", minimum=1),
            check_value("timeout", self.timeout, "float", minimum=0, maximum=900_000),
        )

    def _session(self, work: Work | None = None) -> Session:
        if not self._sessions or self._sessions[-1].pid != os.getpid():
            client = client_for(self._service) if isinstance(self._service, str) else self._service
            session = Session(Registrar(client, self._native, self._device), self._options, self._device)
            session.register(work or self._work())
            self._sessions.append(session)
        return self._sessions[-1]


class _Loop(Iterator[Any]):
    """It is no generator, because one that has raised would next report the end of the epoch."""

    def __init__(self, loader: DataLoader, session: Session) -> None:
        self._loader, self._session, self._registration = loader, session, session.registration
        self._begun_before = loader._epochs.begun
        self._resumes = 0
        self._pass: Pass | None = None
        self._reading: Reading | None = None
        self._terms: dict[str, Any] = {}
        self._pins = bool(loader.pin_memory) and torch.cuda.is_available()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, loop = self._loader, self._pass
        if not (loop and loop.steps):
            loop = self._begin()
        if not (loop and self._reading and loop.steps_left):
            raise StopIteration
        if self._resumes != loader._epochs.resumes:
            raise StateError("this loop cannot finish its epoch, since load_state_dict() has been called meanwhile.")
        if loader._agreement:
            loader._agreement.check(loop, self._terms)
        batch, loader.indices, loader.mask = self._reading.next()
        loader._epochs.advance(loop)
        if not loop.steps_left:
            self._reading.close()
        return placed(batch, loader._device, self._pins)

    def _begin(self) -> Pass | None:
        loader, registration = self._loader, self._registration
        if not registration:
            return None
        if self._reading:  # its first batch has failed
            self._reading.close()
        work, epochs = registration.work, loader._epochs
        self._pass = loop = epochs.begin(schedule := loader._schedule(work.order.samples), self._begun_before)
        self._resumes, self._reading = epochs.resumes, None
        if not loop.steps_left:
            loop.is_over = True
            epochs.advance(loop)
            return loop
        is_checked = not registration.version.is_private or store_of(schedule.rank, schedule.world_size) is not None
        if schedule.world_size > 1 and not is_checked:
            warn_once(_UNCHECKED)
        self._terms = {"name": work.name, "seed": loader.seed, "batch_size": work.batch_size}
        self._terms |= {"drop_last": loader.drop_last, "shuffle": work.order.shuffles, "length": work.order.samples}
        self._terms |= {"samples": registration.version.samples}
        self._reading = self._session.read(registration, loop, loader.seed)
        return loop

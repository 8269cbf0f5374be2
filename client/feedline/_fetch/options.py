"""A loader's keyword arguments, checked once and passed on as one object."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline._core import timing
from feedline._core.order import LAST_BATCH_POLICIES
from feedline._core.schema import check_value
from feedline._core.settings import check_batch_size, check_seed
from feedline._transport.registry import TRANSPORTS
from feedline.errors import ArgumentError


@dataclass(kw_only=True)
class LoaderOptions:
    """`Client.loader` describes them. Ranks, outputs, `framework` and `device` are checked where they are resolved."""

    rank: int | None = None
    world_size: int | None = None
    batch_size: int | None = None
    seed: int | None = None
    last_batch: str = "partial"
    on_error: str = "raise"
    max_bad_share: float | None = None
    ragged: Any = ()
    strings: Any = ()
    transport: str = "auto"
    framework: str = "numpy"
    device: Any = None
    zero_copy: bool | None = None
    workers: int | None = None
    helper: bool | None = None
    timeout: float = timing.TIMEOUT
    epoch_samples: int | None = None  # for a sampler that ends each epoch early, after this many positions

    def __post_init__(self) -> None:
        self.batch_size = None if self.batch_size is None else check_batch_size(self.batch_size)
        self.seed = None if self.seed is None else check_seed(self.seed)
        self.last_batch = check_value("last_batch", self.last_batch, "str", choices=LAST_BATCH_POLICIES)
        self.on_error = check_value("on_error", self.on_error, "str", choices=["raise", "skip"])
        self.max_bad_share = _optional("max_bad_share", self.max_bad_share, "float", minimum=0, maximum=1)
        self.ragged = list(self.ragged) if isinstance(self.ragged, Iterator) else self.ragged
        self.strings = list(self.strings) if isinstance(self.strings, Iterator) else self.strings
        self.transport = check_value("transport", self.transport, "str", choices=["auto", *TRANSPORTS])
        self.zero_copy = _optional("zero_copy", self.zero_copy, "bool")
        self.workers = _optional("workers", self.workers, "int", minimum=1)
        self.helper = _optional("helper", self.helper, "bool")
        if self.max_bad_share is not None and self.on_error != "skip":
            raise ArgumentError("'max_bad_share' is for on_error='skip'. Pass that too, or leave it out.")


def _optional(name: str, value: Any, kind: str, **rules: Any) -> Any:
    return None if value is None else check_value(name, value, kind, **rules)

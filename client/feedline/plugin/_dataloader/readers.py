"""The Loaders behind a DataLoader: one for each of its loops that run at once."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

from feedline._loader.loader import Loader
from feedline._service.readiness import Wanted
from feedline.errors import StateError
from feedline.plugin._dataloader.registration import Version

_open = weakref.WeakSet["Readers"]()


class Readers:
    """Those of one version and one set of options. They close when this is dropped."""

    def __init__(self, version: Version, options: Mapping[str, Any]) -> None:
        if any(other._pid != os.getpid() for other in _open):
            raise StateError(
                "this process is a fork of one in which a DataLoader was reading, and gRPC does not survive that. "
                "Call close() on every loader that has been read before the fork, or start processes with 'spawn'."
            )
        self.version, self.options = version, options
        self._pid: int = os.getpid()
        name, wanted = version.description["name"], Wanted.of(version.description)
        self._all = [Loader(version.client._rank(name, wanted, **options))]
        self._free = list(self._all)
        _open.add(self)

    def take(self) -> Loader:
        if not self._free:
            self._all.append(twin := self._all[0].twin())
            return twin
        return self._free.pop()

    def give_back(self, loader: Loader) -> None:
        """Safe in a finalizer."""
        self._free.append(loader)

    def close(self) -> None:
        if self._pid == os.getpid():
            _open.discard(self)
        for loader in self._all:
            loader.close()

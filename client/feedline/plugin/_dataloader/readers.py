"""The Loaders behind a DataLoader: one for each of its loops that run at once."""

from collections.abc import Mapping
from typing import Any

from feedline._loader.loader import Loader
from feedline._service.readiness import Wanted
from feedline.plugin._dataloader.registration import Version


class Readers:
    """Those of one version and one set of options. They close when this is dropped."""

    def __init__(self, version: Version, options: Mapping[str, Any]) -> None:
        self.version, self.options = version, options
        name, wanted = version.description["name"], Wanted.of(version.description)
        self._all = [Loader(version.client._rank(name, wanted, **options))]
        self._free = list(self._all)

    def take(self) -> Loader:
        if not self._free:
            self._all.append(twin := self._all[0].twin())
            return twin
        return self._free.pop()

    def give_back(self, loader: Loader) -> None:
        """Safe in a finalizer."""
        self._free.append(loader)

    def close(self) -> None:
        for loader in self._all:
            loader.close()

"""The one place where an import path from a pipeline becomes code."""

import contextlib
import importlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedline._code.files import code_files, digest_of
from feedline._core.error_codes import OtherCodeError
from feedline._core.schema import brief
from feedline._graph.user_code import named_here, packages_in, require_importable
from feedline.custom import Operator
from feedline.errors import ArgumentError
from feedline_server.user_code.data_files import DataFiles
from feedline_server.user_code.faults import described
from feedline_server.user_code.kept_sources import KeptSources


def is_operator(code: object) -> bool:
    return isinstance(code, type) and issubclass(code, Operator)


class Package:
    """What the code of one top-level package shares in a worker, or in one in-process pipeline."""

    def __init__(self) -> None:
        # Its functions may share a buffer or a generator, so one is called at a time.
        self.lock = threading.RLock()
        self.data_files = DataFiles()


class Packages:
    """What a worker may import: these packages, or modules, with all that lies under them."""

    def __init__(self, allowed: Sequence[str] = ()) -> None:
        self.allowed = tuple(allowed)
        self._in_memory: dict[str, str] = {}  # the digest that each file had when its code was imported
        self._sources = KeptSources()
        self._packages: dict[str, Package] = {}

    def package_of(self, module: str) -> Package:
        return self._packages.setdefault(module.partition(".")[0], Package())

    def require_allowed(self, path: str) -> None:
        """As far as the path shows. It imports nothing."""
        require_importable(path)
        module, name = path.split(":")
        if not self._allows(module):
            raise ArgumentError(f"{path} is not in an allowed package. {self._way_out(module.partition('.')[0])}")
        if name.startswith("__"):
            raise ArgumentError(f"{path} is a name of Python's own, which a pipeline may not call.")

    @contextlib.contextmanager
    def importing(self, paths: Sequence[str], files: Mapping[str, str]) -> Iterator[None]:
        """For a block that finds these paths. It raises unless this process would then run the code of `files`."""
        modules = [path.partition(":")[0] for path in paths]
        importlib.invalidate_caches()
        # A worker may have a file from outside the packages in another place, or fetch it on first use.
        files = {name: sha for name, sha in files.items() if not os.path.isabs(name) or os.path.isfile(name)}
        if files and all(map(self._allows, modules)) and any(map(digest_of, files)):  # or else `find` says more
            self._require_same(files)
        present = files or code_files(filter(self._allows, modules), self.allowed)
        self._sources.keep({name: sha for name, sha in files.items() if name not in self._in_memory})
        try:
            yield
        finally:
            # A failed import may leave its package behind.
            loaded = {name: sha for name, sha in present.items() if name.split("/")[0].split(".")[0] in sys.modules}
            self._in_memory = loaded | self._in_memory
        self._in_memory = dict(present) | self._in_memory
        for module in modules:
            self.package_of(module).data_files.watch(files, self.allowed)

    def find(self, path: str, value: str) -> Any:
        """The code of the node whose first output is `value`."""
        self.require_allowed(path)
        module, name = path.split(":")
        found = self._imported(module, name)
        if not self._allows(home := getattr(found, "__module__", None)):
            raise ArgumentError(
                f"{path} is only imported or made there: it is defined in {home or 'no module'}, which is not in an "
                f"allowed package. Wrap it in a function of {module}."
            )
        if isinstance(found, type) and not is_operator(found):  # its constructor may be inherited from anywhere
            raise ArgumentError(f"{path} is a class, and no feedline.custom.Operator. Wrap it in a function.")
        return found

    def _require_same(self, files: Mapping[str, str]) -> None:
        for name, wanted in files.items():
            if (on_disk := digest_of(name)) != wanted and self._in_memory.get(name) != wanted:
                raise OtherCodeError(
                    f"{self._who} has other code than this version was registered with: {name} "
                    f"{'differs' if on_disk else 'is missing'}. Install that release there, or register the pipeline "
                    "again once all workers have the new one."
                )
            if self._in_memory.get(name, wanted) != wanted:
                raise OtherCodeError(
                    f"{self._who} has other code than this version was registered with: it imported {name} before "
                    "that was changed. Restart the worker."
                )

    def _allows(self, module: object) -> bool:
        return isinstance(module, str) and any(f"{module}.".startswith(f"{name}.") for name in self.allowed)

    @property
    def _who(self) -> str:
        return f"the worker on {socket.gethostname()}"

    def _way_out(self, package: str) -> str:
        return (
            f"Start every worker with --allow-package {package}; {self._who} allows "
            f"{', '.join(self.allowed) or 'none'}."
        )

    def _imported(self, module: str, name: str) -> Any:
        try:
            # Not getattr, by which a module may import whatever it is asked for.
            members = vars(importlib.import_module(module))
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise ArgumentError(f"{self._who} has no module {brief(error.name)}. Install it there.") from None
            raise ArgumentError(f"in {self._who}, importing {module} {described(error, module)}") from None
        if name not in members:
            raise ArgumentError(
                f"{self._who} has no {brief(name)} in {module}. A process keeps a module as it first imported it."
            )
        return members[name]


class OwnCode(Packages):
    """What an in-process pipeline may run: all that its program named. Stored JSON is held to a worker's rule.

    `objects` has what was given as a callable, by the node's first output.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__(packages_in([os.environ.get("FEEDLINE_ALLOW_PACKAGE", "")]))
        self._objects = objects

    def find(self, path: str, value: str) -> Any:
        if value in self._objects:
            return self._objects[value]
        if path in named_here and "<" not in path:
            return self._imported(*path.split(":"))
        return super().find(path, value)

    @property
    def _who(self) -> str:
        return "this process"

    def _way_out(self, package: str) -> str:
        return f"The pipeline was loaded, not built here. If you trust it, set FEEDLINE_ALLOW_PACKAGE={package}."

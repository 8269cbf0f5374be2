"""The one place that unpickles what was sent. Only a pool imports it. `feedline/_code/bundle.py` has the format."""

import contextlib
import importlib.util
import io
import json
import logging
import os
import socket
import sys
import zipfile
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from feedline._code.bundle import BUNDLE_FORMAT, python_release
from feedline._code.files import module_in
from feedline._code.module_state import pickled
from feedline._code.unpickling import Unpickler
from feedline._core.error_codes import OtherCodeError
from feedline.errors import ArgumentError, FeedlineError
from feedline_server.user_code.faults import described, missing_module
from feedline_server.user_code.kept_sources import SourceLoader

log = logging.getLogger("feedline")


class Bundles:
    """Loads bundles into this process, and is the finder of their modules.

    Attributes:
        generators: The random generators that their objects and modules hold.
    """

    def __init__(self) -> None:
        self.generators: list[Any] = []
        self._sources: dict[str, tuple[str, bytes]] = {}  # a module's path where it was written, and its text
        self._states: dict[str, dict[str, bytes]] = {}  # what is still to be restored
        self._importing = 0
        sys.meta_path.insert(0, self)

    def load(self, descriptor: int, module: str) -> Any:
        """`module` is the one whose lines an error should name."""
        with zipfile.ZipFile(f"/dev/fd/{descriptor}") as archive:
            self._take_modules(archive)
            try:
                with archive.open("object") as member:
                    return Unpickler(member, self.generators).load()
            except FeedlineError:
                raise
            except ModuleNotFoundError as error:
                raise missing_module(error) from None
            except (Exception, SystemExit) as error:
                raise ArgumentError(
                    f"on {socket.gethostname()}, loading it {described(error, module)}. Does the worker have the same "
                    "releases of its libraries, and the same files?"
                ) from None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._sources:
            origin, source = self._sources[name]
            loader = SourceLoader(name, origin, source, self._restoring)
            return importlib.util.spec_from_file_location(name, origin, loader=loader)
        if any(module.startswith(f"{name}.") for module in self._sources):  # a folder without __init__.py
            return ModuleSpec(name, None, is_package=True)
        return None

    def _take_modules(self, archive: zipfile.ZipFile) -> None:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] > BUNDLE_FORMAT:
            raise OtherCodeError(f"its code has format {manifest['format']}. Upgrade the workers.")
        if manifest["python"] != python_release():
            raise OtherCodeError(
                f"it was sent from Python {manifest['python']}, and the worker on {socket.gethostname()} runs "
                f"{python_release()}. Use one release of Python on trainers and workers."
            )
        with contextlib.suppress(OSError):
            os.chdir(manifest["folder"])
        for name, origin in manifest["origins"].items():
            self._sources[module_in(name)] = origin, archive.read(f"modules/{name}")
        for member in archive.namelist():
            if member.startswith("state/"):
                _, module, variable = member.split("/")
                self._states.setdefault(module, {})[variable] = archive.read(member)

    @contextlib.contextmanager
    def _restoring(self) -> Any:
        """Around a module's first run. Its variables wait for the outermost import, since they may be of any module."""
        self._importing += 1
        try:
            yield
        finally:
            self._importing -= 1
        while not self._importing and (ready := sorted(self._states.keys() & sys.modules.keys())):
            for variable, data in self._states.pop(ready[0]).items():
                self._restore(sys.modules[ready[0]], variable, data)

    def _restore(self, module: ModuleType, variable: str, data: bytes) -> None:
        """What the import has made alike stays, since other objects may hold it."""
        owner_name, _, name = variable.rpartition(".")
        owner, generators = getattr(module, owner_name, None) if owner_name else module, list[Any]()
        is_same = False
        with contextlib.suppress(Exception):
            is_same = pickled(getattr(owner, name))[0] == data
        if is_same and b"generator" not in data:
            return
        try:
            value = Unpickler(io.BytesIO(data), generators).load()
            if generators or not is_same:
                setattr(owner, name, value)
        except Exception as error:
            log.warning("%s.%s stays as its import made it, since loading it %s", module.__name__, variable, error)
        self.generators += generators

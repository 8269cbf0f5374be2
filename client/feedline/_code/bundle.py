"""An object of the user's with the code that it needs, in the form in which it is uploaded and stored.

Format 1 is a ZIP archive without compression or dates, cut into pieces that are named by their SHA-256:

- `object`: its pickle. It comes first, so that an edit of the code leaves the pieces of large arrays as they are.
- `modules/PATH`: the source of each of the program's own modules that it reaches.
- `state/MODULE/NAME`: a pickle of each variable of those modules.
- `manifest.json`: `format`, `python`, the working `folder`, and the `origins` of the modules.
"""

import hashlib
import importlib.util
import json
import os
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from feedline._code.files import module_files, module_in
from feedline._service.rest import ControlPlane
from feedline.errors import ArgumentError, LimitError

BUNDLE_FORMAT = 1
CODE_PATH = "/v1/code"
PIECE_BYTES = 16 << 20
MOST_PIECES = 512

# So that an edit of a file does not reach a running job. Reloading a module gives it a new spec.
_sources = weakref.WeakKeyDictionary[ModuleType, tuple[object, bytes]]()


def python_release() -> str:
    return f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


class Bundle:
    """`what` names the object in messages. Equal programs give equal `pieces`."""

    def __init__(self, obj: Any, what: str) -> None:
        if not importlib.util.find_spec("cloudpickle"):
            raise ArgumentError(f"sending {what} to a worker needs cloudpickle. Run `pip install cloudpickle`.")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._classes: dict[tuple[str, str], type] = {}
        self._modules: set[str] = set()
        self.module_generators: list[Any] = []  # the random generators in its modules' variables
        with zipfile.ZipFile(self._file, "w") as archive:
            self._write(archive, obj, what)
        self._file.flush()
        if (size := self._file.tell()) > MOST_PIECES * PIECE_BYTES:
            raise LimitError(
                f"{what} holds {size / 2**30:,.1f} GiB, and the limit is {MOST_PIECES * PIECE_BYTES >> 30} GiB. Keep "
                "its arrays in files, and open them with np.load(path, mmap_mode='r')."
            )
        self.pieces = [hashlib.sha256(self._piece(number)).hexdigest() for number in range(-(-size // PIECE_BYTES))]

    def fileno(self) -> int:
        return self._file.fileno()

    def upload(self, control: ControlPlane, name: str) -> None:
        """Only the pieces that the control plane lacks. `name` is the pipeline's, under which a refusal is kept."""
        for digest in control.json("POST", CODE_PATH, json={"pieces": self.pieces, "name": name})["missing"]:
            control.request("PUT", f"{CODE_PATH}/{digest}", content=self._piece(self.pieces.index(digest)))

    def own_class(self, module: str, name: str) -> type | None:
        """The class of this process that has this name in a pool, if it is the program's own."""
        if copied := self._classes.get((module, name.rpartition(".")[2])):
            return copied
        return imported_class(module, name) if module in self._modules else None

    def _piece(self, number: int) -> bytes:
        return os.pread(self.fileno(), PIECE_BYTES, number * PIECE_BYTES)

    def _write(self, archive: zipfile.ZipFile, obj: Any, what: str) -> None:
        from feedline._code.pickling import Pickler  # only now is cloudpickle needed

        with archive.open(zipfile.ZipInfo("object"), "w", force_zip64=True) as member:
            pickler = Pickler(member)
            try:
                pickler.dump(obj)
            except OSError:
                raise
            except Exception as error:
                raise ArgumentError(
                    f"{what} cannot be sent to another process: {str(error).rstrip('.')}. Open files, databases and "
                    "connections when the first sample needs them, and not before."
                ) from None
        self._classes, origins = pickler.classes, {}
        self.holds_generators = bool(pickler.generators)
        for name, path, module, state in self._reached(pickler.modules):
            origins[name] = str(path)
            archive.writestr(zipfile.ZipInfo(f"modules/{name}"), _source(path, module))
            for variable, data in state.items():
                archive.writestr(zipfile.ZipInfo(f"state/{module_in(name)}/{variable}"), data)
        manifest = {"format": BUNDLE_FORMAT, "python": python_release(), "folder": os.getcwd(), "origins": origins}
        archive.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest))

    def _reached(self, named: set[str]) -> Iterator[tuple[str, Path, ModuleType | None, dict[str, bytes]]]:
        """The program's own modules, from those that are named, through their imports and their variables."""
        from feedline._code.module_state import state_of

        while named:
            files, named = module_files(named, ()), set()
            for name, path in sorted(files.items()):
                if module_in(name) in self._modules or path.suffix != ".py":
                    continue
                self._modules.add(module_in(name))
                module, state = sys.modules.get(module_in(name)), {}
                for variable, data, pickler in state_of(module) if module else ():
                    state[variable] = data
                    self.module_generators += pickler.generators
                    named |= pickler.modules - self._modules
                    self._classes = pickler.classes | self._classes
                yield name, path, module, state


def imported_class(module: str, name: str) -> type | None:
    """It imports nothing, and calls nothing."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found if isinstance(found, type) else None


def _source(path: Path, module: ModuleType | None) -> bytes:
    if module is None:
        return path.read_bytes()
    if module not in _sources or _sources[module][0] is not module.__spec__:
        _sources[module] = module.__spec__, path.read_bytes()
    return _sources[module][1]

"""`feedline`, with the fault that the link $FAULT_FILE names for as long as it names it."""

import errno
import os
import time

from numba.core.compiler_lock import global_compiler_lock

from feedline.errors import DeviceError, UnavailableError
from feedline_server.cli import main
from feedline_server.data.storage import retries
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import outages
from feedline_server.engine.core import Engine
from feedline_server.ops.readers.fetch import local_files
from feedline_server.worker.programs.versions import Versions
from feedline_server.worker.rpc import service

ERRORS = {
    "load unreachable": lambda: UnavailableError("cannot reach the service"),
    "prepare internal": lambda: KeyError("planted"),
    "start full": lambda: DeviceError("cudaErrorMemoryAllocation: out of memory"),
    **{f"open {name}": lambda name=name: OSError(getattr(errno, name), name) for name in ("ESTALE", "EIO", "EACCES")},
}


def fault():
    return os.readlink(os.environ["FAULT_FILE"])


def wait_while(name):
    while fault() == name:
        time.sleep(0.02)


def plant(owner, method, place):
    sound = getattr(owner, method)

    def faulty(*arguments, **keywords):
        if fault() == f"{place} compiles":
            with global_compiler_lock:
                wait_while(f"{place} compiles")
        wait_while(f"{place} hangs")
        if (name := fault()) in ERRORS and name.startswith(place):
            raise ERRORS[name]()
        return sound(*arguments, **keywords)

    setattr(owner, method, faulty)


if __name__ == "__main__":
    plant(Versions, "using", "load")
    plant(Engine, "prepare", "prepare")
    plant(Engine, "start", "start")
    plant(Roots, "open", "open")
    service.WorkerService.loaders = property(lambda self: service.MAX_LOADERS * (fault() == "crowded"))
    local_files._FSTAT = 0  # so that Python opens each file
    retries.RETRY_SECONDS = outages.RETRY_SECONDS = 0.1
    main()

"""What runs in a pool: a template process that loads the code once, and its forks, which share that memory.

The template is a new interpreter, so it holds none of a worker's secrets. `processes.py` is the other end.
"""

import contextlib
import gc
import hashlib
import json
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from feedline._code.decoding import decode
from feedline._code.encoding import encode
from feedline._code.module_state import pickled
from feedline._code.seeding import next_draws, seed_all, seed_new_generators_from_random
from feedline._core.error_codes import blaming_the_worker, encode_error
from feedline.errors import FeedlineError
from feedline_server.graph.context import MismatchError, SampleError
from feedline_server.graph.document import blaming
from feedline_server.native.collector import rare_collections
from feedline_server.user_code.bundles import Bundles
from feedline_server.user_code.calls import Call, Context, FunctionCall, Request
from feedline_server.user_code.collation import CollatingCall
from feedline_server.user_code.dlpack import DlpackCall
from feedline_server.user_code.packages import Packages
from feedline_server.user_code.pool.processes import POSITION
from feedline_server.user_code.pool.shared_file import PROGRESS, REQUEST_START, write_at
from feedline_server.user_code.served_sources import BatchSourceCall, SampleSourceCall
from feedline_server.user_code.source_batches import SourceCall

_KINDS: dict[str, type[Call]] = {
    kind.__name__: kind
    for kind in (Call, FunctionCall, DlpackCall, CollatingCall, SourceCall, SampleSourceCall, BatchSourceCall)
}
_Result = TypeVar("_Result")


class _SeededContext(Context):
    """It also tells the pool which row is running, so that a crash or a hang can be put down to it."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self.descriptor = -1
        self._generators = generators
        self._calls = 0

    def run(self, row: int, key: int, call: Callable[[], _Result]) -> _Result:
        self._calls += 1
        os.pwrite(self.descriptor, PROGRESS.pack(row, self._calls), 0)
        seeded = self._present()
        seed_all(key, self._generators)
        result = call()
        # An import within the call may have brought generators that were not seeded.
        return result if self._present() == seeded else self.run(row, key, call)

    def has_drawn(self, key: int) -> bool:
        after = next_draws(self._generators)
        seed_all(key, self._generators)
        return next_draws(self._generators) != after

    def _present(self) -> tuple[bool, int]:
        return "torch" in sys.modules, len(self._generators)


class _Code:
    def __init__(self, setup: Mapping[str, Any]) -> None:
        if setup["folder"]:
            with contextlib.suppress(OSError):
                os.chdir(setup["folder"])
        seed_new_generators_from_random()
        seed_all(0, [])  # for what the code draws as it is loaded
        bundles, nodes = Bundles(), setup["nodes"]
        self._context, self._packages = _SeededContext(bundles.generators), Packages(setup["allowed"])
        self._calls: dict[str, Call] = {}
        paths = [node["settings"]["path"] for node in nodes.values() if node["bundle"] is None]
        with self._packages.importing(paths, setup["files"] if paths else {}):
            for value, node in nodes.items():
                path = node["settings"]["path"]
                with blaming(node["label"]):
                    if node["bundle"] is None:
                        code = self._packages.find(path, value)
                    else:
                        code = bundles.load(node["bundle"], path.partition(":")[0])
                    self._calls[value] = _KINDS[node["kind"]](code, self._context, **node["settings"])

    def serve(self, pool: socket.socket, number: int, processes: int) -> None:
        unstarted = [call for call in self._calls.values() if isinstance(call, CollatingCall)]
        while True:
            message, descriptors, _, _ = socket.recv_fds(pool, POSITION.size, 1)
            if not descriptors:
                return
            (end,), self._context.descriptor = POSITION.unpack(message), descriptors[0]
            try:
                while unstarted:
                    with blaming_the_worker():
                        unstarted[-1].start_process(number, processes)
                    unstarted.pop()
                end = write_at(descriptors[0], end, encode({"rows": self._answer(descriptors[0], end)}))
            except SampleError as error:
                fault = {"row": error.row, "reason": str(error), "is_mismatch": isinstance(error, MismatchError)}
                end = write_at(descriptors[0], end, encode(fault))
            except FeedlineError as error:
                end = write_at(descriptors[0], end, encode({"error": encode_error(error)}))
            os.close(descriptors[0])
            sys.stdout.flush()
            pool.sendall(POSITION.pack(end))

    def _answer(self, descriptor: int, end: int) -> Any:
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(REQUEST_START)
            value, is_probe, fields = decode(np.frombuffer(file.read(end - REQUEST_START), np.uint8))
        call, request = self._calls[value], Request(**fields)
        with self._packages.package_of(call.module).data_files.calling():
            return [_digest(call.sample(request, 0))] if is_probe else call.rows(request)


def _digest(sample: Any) -> str:
    try:
        return hashlib.sha256(pickled(sample)[0]).hexdigest()
    except Exception:
        return type(sample).__name__


def _serve_in_fork(code: _Code, descriptor: int, number: int, processes: int) -> NoReturn:
    try:
        code.serve(socket.socket(fileno=descriptor), number, processes)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(pool: Connection, renumbered: Mapping[int, int]) -> None:
    """`renumbered` has the descriptors whose numbers here are not the worker's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # one sample that crashes ends several of these processes
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, these go and the worker stays
    setup = json.loads(pool.recv_bytes())
    for node in setup["nodes"].values():
        node["bundle"] = renumbered.get(node["bundle"], node["bundle"])
    try:
        with rare_collections():
            code = _Code(setup)
    except FeedlineError as error:
        return pool.send_bytes(json.dumps(encode_error(error)).encode())
    sys.stdout.flush()
    gc.freeze()  # or a collection in a fork would write to every object, and so copy its page
    pool.send_bytes(b"null")
    while True:
        command, number = json.loads(pool.recv_bytes())
        if command == "end":
            os.kill(number, signal.SIGKILL)
            answer = os.waitstatus_to_exitcode(os.waitpid(number, 0)[1])
        else:
            descriptor = recv_handle(pool)
            if not (answer := os.fork()):
                pool.close()
                _serve_in_fork(code, descriptor, number, setup["processes"])
            os.close(descriptor)
        pool.send_bytes(json.dumps(answer).encode())


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])), {})

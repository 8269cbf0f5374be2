"""The trainer's end of a helper process, which makes a stream's gRPC calls where the trainer's GIL cannot slow them.

A thread waits up to 5 ms whenever it needs the GIL from running Python code, and grpcio needs it several times for
each message. Here that leaves one socket write for any number of requests, and one read for any number of answers.
`helper_main` is the other end.
"""

import contextlib
import enum
import io
import json
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from feedline._core import timing
from feedline._core.error_codes import decode_error
from feedline._service.endpoint import Endpoint
from feedline._transport.link import OnActivity, Responses
from feedline._transport.memfd import has_memfd
from feedline.errors import TransportError
from feedline.v1 import worker_pb2 as wire

_HEADER = struct.Struct("<BQd")
# grpcio allocates and frees a few buffers for each chunk. By default glibc hands them back to the system and faults
# them in again, which was measured at up to half of a helper's time.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
# An empty stand-in for the package skips its __init__, which is half of the time that a helper takes to start.
_PROGRAM = """
import signal, sys, types
signal.signal(signal.SIGINT, signal.SIG_IGN)
package = sys.modules["feedline"] = types.ModuleType("feedline")
package.__path__, sys.path[:] = sys.argv[6:7], sys.argv[7:]
from feedline._transport.helper_main import main
main(*sys.argv[1:6])
"""


class HelperError(TransportError):
    """The helper process could not start, or has died."""


class Kind(enum.IntEnum):
    READY = 0
    MESSAGE = 1  # a FeedRequest or a FeedResponse
    ENDING = 2  # a Failure that ends the stream
    ENDPOINT = 3
    ACTIVITY = 4  # the answer to an empty FeedRequest: one byte if the worker is compiling, and otherwise none


class Frame(NamedTuple):
    kind: int
    body: bytes = b""
    seconds: float = 0.0

    def pack(self) -> bytes:
        return _HEADER.pack(self.kind, len(self.body), self.seconds) + self.body


def read_frames(source: io.BufferedIOBase) -> Iterator[Frame]:
    """Until the other process has gone, which may be in the middle of one."""
    with contextlib.suppress(ConnectionError):
        while len(header := source.read(_HEADER.size)) == _HEADER.size:
            kind, size, seconds = _HEADER.unpack(header)
            if len(body := source.read(size)) == size:
                yield Frame(kind, body, seconds)


class HelperLink:
    """A Link whose call runs in a helper. Batches that the helper reads arrive in segments that `claim` gives out."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        if not has_memfd():
            raise HelperError("this system has no memfd.")
        if getattr(sys, "frozen", False) or not sys.executable:
            raise HelperError("this program has no Python interpreter that it could start.")
        self.outbox = queue.SimpleQueue[wire.FeedRequest | None]()
        self._address = endpoint.address
        self._asking = queue.SimpleQueue[OnActivity]()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            try:
                self._messages, messages = map(ours.enter_context, socket.socketpair())
                self._descriptors, descriptors = map(ours.enter_context, socket.socketpair())
                numbers = [theirs.enter_context(end).fileno() for end in (messages, descriptors)]
                self._process = _start(timeout, numbers)
                ours.callback(self._end_process)
                theirs.close()
                self._frames = read_frames(ours.enter_context(self._messages.makefile("rb")))
                self._messages.settimeout(timeout)
                with contextlib.suppress(ConnectionError):  # if it has ended already, its exit status says more
                    # Not among the arguments, where any user could read the token.
                    self._messages.sendall(Frame(Kind.ENDPOINT, endpoint.pack()).pack(), socket.MSG_NOSIGNAL)
                if next(self._frames, None) is None:
                    raise HelperError(f"the helper process {self._exit_reason()} as it started.")
                self._messages.settimeout(None)
            except OSError as error:
                raise HelperError(f"the helper process did not start: {error}.") from None
            self._sockets = ours.pop_all()
        self._sender = threading.Thread(target=self._send_loop, name="feedline-send", daemon=True)
        self._sender.start()

    def responses(self) -> Responses:
        try:
            for frame in self._frames:
                if frame.kind == Kind.ENDING:
                    failure = wire.Failure.FromString(frame.body)
                    raise decode_error(failure.type, failure.message)
                if frame.kind == Kind.ACTIVITY:
                    self._asking.get()(bool(frame.body))
                else:
                    yield wire.FeedResponse.FromString(frame.body), frame.seconds
            raise HelperError(f"the helper process that received from {self._address} {self._exit_reason()}.")
        finally:
            self.close()
            self._sender.join()
            self._sockets.close()

    def ask_activity(self, on_answer: OnActivity) -> None:
        """The helper asks, since this process may be a fork in which gRPC does not work."""
        self._asking.put(on_answer)
        self.outbox.put(wire.FeedRequest())

    def claim(self, _: wire.Segment) -> int:
        """The descriptor of the next new segment. The helper sends it before the batch that names it."""
        (descriptor,) = socket.recv_fds(self._descriptors, 1, 1)[1]
        return descriptor

    def close(self) -> None:
        self.outbox.put(None)
        self._end_process()

    def _end_process(self) -> None:
        self._process.kill()  # all that it holds goes with it
        self._process.wait()

    def _exit_reason(self) -> str:
        self._end_process()
        status = self._process.returncode
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def _send_loop(self) -> None:
        with contextlib.suppress(OSError):  # `responses` reports a helper that has gone
            ended = False
            while not ended:
                waiting = [self.outbox.get() for _ in range(max(1, self.outbox.qsize()))]
                frames = [Frame(Kind.MESSAGE, item.SerializeToString()) for item in waiting if item is not None]
                self._messages.sendall(b"".join(frame.pack() for frame in frames), socket.MSG_NOSIGNAL)
                ended = len(frames) < len(waiting)
            self._messages.shutdown(socket.SHUT_WR)


def _start(timeout: float, sockets: list[int]) -> subprocess.Popen[bytes]:
    """A fresh interpreter: a fork would copy the trainer's threads' locks, and multiprocessing imports its script."""
    waits = json.dumps({name: value for name, value in vars(timing).items() if name.isupper()})
    arguments = [waits, timeout, os.getpid(), *sockets, os.path.dirname(os.path.dirname(__file__)), *sys.path]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=sockets,
        process_group=0,  # out of the way of the terminal's Ctrl-C
        env=os.environ | KEEP_FREED_MEMORY | {"OPENBLAS_NUM_THREADS": "1"},
    )

"""Runs many transfers at once over kept connections, on one thread that ends when it has been idle for a while."""

import collections
import contextlib
import errno
import os
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Sequence

import certifi
import pycurl

from feedline_server.data.storage.retries import StoreError, passing
from feedline_server.data.storage.stores.transfer import Transfer

# A whole batch of the usual size, and a quarter of the descriptors that a process usually may have.
MOST_IN_FLIGHT = 256
# A request has stalled if in this time it has neither ended nor brought so many bytes.
STALL_SECONDS = 8
_LEAST_PROGRESS = 8000
_WATCH_SECONDS = 0.5
_IDLE_SECONDS = 30

# In our own words, since libcurl's name the endpoint and the proxy.
_REASONS = {
    pycurl.E_COULDNT_RESOLVE_HOST: "the server's name is not known",
    pycurl.E_COULDNT_RESOLVE_PROXY: "the proxy's name is not known",
    pycurl.E_COULDNT_CONNECT: "no connection to the server could be made",
    pycurl.E_SSL_CONNECT_ERROR: "the TLS handshake failed",
    pycurl.E_OPERATION_TIMEDOUT: "the server did not answer in time",
    pycurl.E_PARTIAL_FILE: "the answer was cut short",
    **dict.fromkeys((pycurl.E_GOT_NOTHING, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR), "the connection was lost"),
}
_UNTRUSTED = (pycurl.E_SSL_CACERT, pycurl.E_SSL_CACERT_BADFILE)
_EVENTS = {
    pycurl.POLL_IN: selectors.EVENT_READ,
    pycurl.POLL_OUT: selectors.EVENT_WRITE,
    pycurl.POLL_INOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}


class _Call:
    def __init__(self, count: int) -> None:
        self.left = count
        self.done = threading.Event()


_Job = tuple[Transfer, _Call]


class Connections:
    """Many threads may call `run` at once. It does not outlive a fork."""

    def __init__(self, ca_file: str | None = None) -> None:
        self._ca_file = ca_file or ssl.get_default_verify_paths().cafile or certifi.where()
        self._lock = threading.Lock()
        self._loop: _EventLoop | None = None

    def run(self, transfers: Sequence[Transfer]) -> None:
        call = _Call(len(transfers))
        with self._lock:
            if not self._loop or self._loop.has_ended:
                self._loop = _EventLoop(self._lock, self._ca_file)
            self._loop.add([(transfer, call) for transfer in transfers])
        call.done.wait()


class _EventLoop:
    """`add` and `has_ended` need the lock. All else belongs to the thread."""

    def __init__(self, lock: threading.Lock, ca_file: str) -> None:
        self.has_ended = False
        self._lock, self._ca_file = lock, ca_file
        self._waiting = collections.deque[_Job]()
        self._running: dict[pycurl.Curl, _Job] = {}
        self._progress: dict[pycurl.Curl, tuple[float, int]] = {}  # when it last got on, and how far
        self._spare: list[pycurl.Curl] = []
        self._due: float | None = None  # when libcurl wants to be called
        self._last_answer = self._last_watch = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, MOST_IN_FLIGHT)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
        threading.Thread(target=self._serve, name="feedline-store", daemon=True).start()

    def add(self, jobs: list[_Job]) -> None:
        self._waiting += jobs
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b"\0")

    def _serve(self) -> None:
        try:
            while not self.has_ended:
                self._turn()
        finally:
            with self._lock:
                self.has_ended = True
            # Only after an exception is anything left, and its callers must not wait for ever.
            for job in (*self._running.values(), *self._waiting):
                _end(job, passing("the thread that makes the requests failed"))
            for resource in (self._multi, self._selector, self._wake_writer, self._wake_reader):
                resource.close()

    def _turn(self) -> None:
        seconds = _WATCH_SECONDS if self._running else _IDLE_SECONDS
        ready = self._selector.select(seconds if self._due is None else min(seconds, self._due - time.monotonic()))
        if not ready and not self._running and self._due is None:
            with self._lock:
                self.has_ended = not self._waiting
        for key, events in ready:
            if key.fileobj is self._wake_reader:
                self._wake_reader.recv(4096)
            else:
                readable, writable = events & selectors.EVENT_READ, events & selectors.EVENT_WRITE
                self._multi.socket_action(key.fd, (readable and pycurl.CSELECT_IN) | (writable and pycurl.CSELECT_OUT))
        if self._due is not None and self._due <= time.monotonic():
            self._due = None
            self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        self._collect()
        if (now := time.monotonic()) - self._last_watch >= _WATCH_SECONDS:
            self._last_watch = now
            self._end_stalled(now)
        while self._waiting and len(self._running) < MOST_IN_FLIGHT:
            self._begin(self._waiting.popleft())

    def _begin(self, job: _Job) -> None:
        handle, transfer = self._spare.pop() if self._spare else self._new_handle(), job[0]
        self._running[handle], self._progress[handle] = job, (time.monotonic(), 0)
        handle.setopt(pycurl.URL, transfer.url)
        handle.setopt(pycurl.HTTPHEADER, transfer.headers)
        handle.setopt(pycurl.HEADERFUNCTION, transfer.head_lines.append)
        handle.setopt(pycurl.WRITEFUNCTION, transfer.write)
        self._multi.add_handle(handle)

    def _collect(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for handle in succeeded:
            self._last_answer = time.monotonic()
            self._release(handle, None)
        for handle, code, _ in failed:
            self._release(handle, _failure(code))

    def _end_stalled(self, now: float) -> None:
        """libcurl's own limit on speed is late by a whole period on a new connection."""
        failure, running = _failure(pycurl.E_OPERATION_TIMEDOUT), len(self._running)
        for handle, (since, had) in list(self._progress.items()):
            if (has := handle.getinfo(pycurl.SIZE_DOWNLOAD_T)) >= had + _LEAST_PROGRESS:
                self._progress[handle], self._last_answer = (now, has), now
            elif now - since > STALL_SECONDS:
                self._release(handle, failure)
        # Nothing answers, and each further round of requests would take as long to find that out.
        if len(self._running) < running and now - self._last_answer > STALL_SECONDS / 2:
            while self._waiting:
                _end(self._waiting.popleft(), failure)

    def _release(self, handle: pycurl.Curl, failure: OSError | None) -> None:
        self._multi.remove_handle(handle)
        handle.setopt(pycurl.WRITEFUNCTION, len)  # or a spare handle would keep a batch's memory
        self._spare.append(handle)
        del self._progress[handle]
        _end(self._running.pop(handle), failure)

    def _new_handle(self) -> pycurl.Curl:
        handle = pycurl.Curl()
        handle.setopt(pycurl.USERAGENT, "feedline")
        handle.setopt(pycurl.NOSIGNAL, 1)
        # HTTP/2 would put all requests on one connection, whose rate a store limits.
        handle.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        handle.setopt(pycurl.BUFFERSIZE, 1 << 17)
        handle.setopt(pycurl.CAINFO, os.fsencode(self._ca_file))
        handle.unsetopt(pycurl.CAPATH)  # with one, libcurl parses the file again for each connection
        return handle

    def _watch(self, what: int, descriptor: int, *_: object) -> None:
        try:
            if what == pycurl.POLL_REMOVE:
                self._selector.unregister(descriptor)
            else:
                self._selector.modify(descriptor, _EVENTS[what])
        except KeyError:
            if what in _EVENTS:
                self._selector.register(descriptor, _EVENTS[what])

    def _set_timer(self, milliseconds: int) -> None:
        self._due = None if milliseconds < 0 else time.monotonic() + milliseconds / 1000


def _end(job: _Job, failure: OSError | None) -> None:
    transfer, call = job
    transfer.finish(failure)
    call.left -= 1
    if not call.left:
        call.done.set()


def _failure(code: int) -> OSError:
    if code in _UNTRUSTED:
        advice = "Name its authority's file in SSL_CERT_FILE or, for S3, in AWS_CA_BUNDLE"
        return StoreError(errno.EPROTO, f"the server's certificate is not trusted. {advice}")
    return passing(_REASONS.get(code, f"the request failed with libcurl's error {code}"))

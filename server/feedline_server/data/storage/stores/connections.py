"""Runs many requests at once over kept connections, on one thread that ends when it has been idle for a while."""

import collections
import contextlib
import errno
import logging
import math
import os
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Sequence

import certifi
import pycurl

from feedline_server.data.storage import progress
from feedline_server.data.storage.retries import StoreError, passing
from feedline_server.data.storage.stores.exchange import Exchange
from feedline_server.data.storage.stores.outages import UnknownHostError
from feedline_server.data.storage.stores.pace import Pace
from feedline_server.data.storage.stores.proxies import proxy_for, proxy_refusal

log = logging.getLogger("feedline")

# A whole batch of the usual size, and a quarter of the descriptors that a process usually may have.
MOST_IN_FLIGHT = 256
# A request has stalled if in this time it has neither ended nor brought so many bytes.
STALL_SECONDS = 8
_LEAST_PROGRESS = 8000
_WATCH_SECONDS = 0.5
_IDLE_SECONDS = 30
# Requests do not queue for a server that serves none for longer. They fail, so that their callers learn why they wait.
_QUEUE_SECONDS = 2.0

# In our own words, since libcurl's name the endpoint and the proxy.
_REASONS = {
    pycurl.E_COULDNT_RESOLVE_HOST: "the server's name is not known",
    pycurl.E_COULDNT_RESOLVE_PROXY: "the proxy's name is not known",
    pycurl.E_COULDNT_CONNECT: "no connection to the server could be made",
    97: "the SOCKS proxy made no connection to the server",  # CURLE_PROXY
    pycurl.E_SSL_CONNECT_ERROR: "the TLS handshake failed",
    pycurl.E_OPERATION_TIMEDOUT: "the server did not answer in time",
    pycurl.E_PARTIAL_FILE: "the answer was cut short",
    **dict.fromkeys((pycurl.E_GOT_NOTHING, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR), "the connection was lost"),
}
_UNTRUSTED = (pycurl.E_SSL_CACERT, pycurl.E_SSL_CACERT_BADFILE)
_UNKNOWN_NAME = (pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_RESOLVE_PROXY)
_EVENTS = {
    pycurl.POLL_IN: selectors.EVENT_READ,
    pycurl.POLL_OUT: selectors.EVENT_WRITE,
    pycurl.POLL_INOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}


class _Call:
    def __init__(self, count: int) -> None:
        self.left = count
        self.done = threading.Event()

    def count_one(self) -> None:
        self.left -= 1
        if not self.left:
            self.done.set()


_Job = tuple[Exchange, _Call]


class _Server:
    def __init__(self, origin: str) -> None:
        self.origin, self.proxy = origin, proxy_for(origin)
        self.waiting = collections.deque[_Job]()
        self.pace = Pace()
        self.in_flight = 0
        self.last_served = -math.inf  # when it last sent something other than a refusal
        self.throttled = ""  # how it last said so

    def end_waiting(self, failure: OSError) -> None:
        while self.waiting:
            _end(self.waiting.popleft(), failure)


class Connections:
    """Many threads may call `run` at once. It does not outlive a fork. It adds the servers that answer to `reached`."""

    def __init__(self, reached: set[str], ca_file: str | None = None) -> None:
        self._reached = reached
        self._ca_file = ca_file or ssl.get_default_verify_paths().cafile or certifi.where()
        self._lock = threading.Lock()
        self._loop: _EventLoop | None = None

    def run(self, exchanges: Sequence[Exchange]) -> None:
        call = _Call(len(exchanges))
        with self._lock:
            if not self._loop or self._loop.has_ended:
                self._loop = _EventLoop(self._lock, self._reached, self._ca_file)
            self._loop.add([(exchange, call) for exchange in exchanges])
        call.done.wait()


class _EventLoop:
    """`add` and `has_ended` need the lock. All else belongs to the thread."""

    def __init__(self, lock: threading.Lock, reached: set[str], ca_file: str) -> None:
        self.has_ended = False
        self._lock, self._reached, self._ca_file = lock, reached, ca_file
        self._added = collections.deque[_Job]()
        self._servers: dict[str, _Server] = {}  # by origin
        self._wanted: dict[str, _Server] = {}  # those for which requests wait
        self._running: dict[pycurl.Curl, tuple[_Job, _Server, float]] = {}  # and when it began
        self._progress: dict[pycurl.Curl, tuple[float, int]] = {}  # when it last got on, and how far
        self._spare: list[pycurl.Curl] = []
        self._due: float | None = None  # when libcurl wants to be called
        self._last_watch = time.monotonic()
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
        self._added += jobs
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
            waiting = (job for server in self._wanted.values() for job in server.waiting)
            for job in (*(job for job, _, _ in self._running.values()), *waiting, *self._added):
                _end(job, passing("the thread that makes the requests failed"))
            for resource in (self._multi, self._selector, self._wake_writer, self._wake_reader):
                resource.close()

    def _turn(self) -> None:
        is_idle, now = not self._running and not self._wanted and self._due is None, time.monotonic()
        starts = [server.pace.next_start for server in self._wanted.values() if self._has_room(server)]
        wake = min(now + (_IDLE_SECONDS if is_idle else _WATCH_SECONDS), self._due or math.inf, *starts)
        ready = self._selector.select(max(0.0, wake - now))
        if not ready and is_idle:
            with self._lock:
                self.has_ended = not self._added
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
        while self._added:
            self._enqueue(self._added.popleft())
        self._begin_those_due()

    def _enqueue(self, job: _Job) -> None:
        origin = "/".join(job[0].url.split("/", 3)[:3])
        try:
            server = self._servers.get(origin) or self._servers.setdefault(origin, _Server(origin))
        except StoreError as error:
            return _end(job, error.with_traceback(None))
        except ValueError:
            return _end(job, StoreError(errno.EINVAL, "the server's address is not valid"))
        server.waiting.append(job)
        self._wanted[origin] = server

    def _begin_those_due(self) -> None:
        for server in list(self._wanted.values()):
            pace, now = server.pace, time.monotonic()
            if pace.closed_until - now > _QUEUE_SECONDS:
                server.end_waiting(passing(server.throttled))
            while server.waiting and self._has_room(server) and pace.next_start <= now:
                pace.begin(now)
                self._begin(server.waiting.popleft(), server, now)
            if not server.waiting:
                del self._wanted[server.origin]

    def _has_room(self, server: _Server) -> bool:
        """A server that has stalled may hold all places, so each of the others has a few beyond them."""
        return len(self._running) < MOST_IN_FLIGHT * (2 if server.in_flight < MOST_IN_FLIGHT // 8 else 1)

    def _begin(self, job: _Job, server: _Server, now: float) -> None:
        exchange = job[0]
        handle = self._spare.pop() if self._spare and exchange.method == "GET" else self._new_handle()
        self._running[handle], self._progress[handle] = (job, server, now), (now, 0)
        server.in_flight += 1
        handle.setopt(pycurl.URL, exchange.url)
        handle.setopt(pycurl.PROXY, server.proxy)
        handle.setopt(pycurl.HTTPHEADER, exchange.headers)
        handle.setopt(pycurl.HEADERFUNCTION, exchange.head_lines.append)
        handle.setopt(pycurl.WRITEFUNCTION, exchange.write)
        if exchange.method == "HEAD":
            handle.setopt(pycurl.NOBODY, 1)
        elif exchange.method != "GET":
            handle.setopt(pycurl.POSTFIELDS, exchange.content)
            handle.setopt(pycurl.CUSTOMREQUEST, exchange.method)
        self._multi.add_handle(handle)

    def _collect(self) -> None:
        _, succeeded, failed = self._multi.info_read()
        for handle in succeeded:
            self._release(handle, None)
        for handle, code, _ in failed:
            self._release(handle, self._failure(handle, code))

    def _end_stalled(self, now: float) -> None:
        """libcurl's own limit on speed is late by a whole period on a new connection."""
        failure, stalled = passing(_REASONS[pycurl.E_OPERATION_TIMEDOUT]), set()
        for handle, (since, had) in list(self._progress.items()):
            server = self._running[handle][1]
            if (has := handle.getinfo(pycurl.SIZE_DOWNLOAD_T)) >= had + _LEAST_PROGRESS:
                self._progress[handle], server.last_served = (now, has), now
                progress.advance()
            elif now - since > STALL_SECONDS:
                stalled.add(server)
                self._release(handle, failure)
        for server in stalled:
            # It answers nothing, and each further round of requests would take as long to find that out.
            if now - server.last_served > STALL_SECONDS / 2:
                server.end_waiting(failure)

    def _release(self, handle: pycurl.Curl, failure: OSError | None) -> None:
        self._multi.remove_handle(handle)
        handle.setopt(pycurl.WRITEFUNCTION, len)  # or a spare handle would keep a batch's memory
        del self._progress[handle]
        (exchange, call), server, began = self._running[handle]
        server.in_flight -= 1
        if exchange.method == "GET":
            self._spare.append(handle)
        exchange.finish(failure)
        if exchange.status:
            self._note_answer(exchange, server, began)
        del self._running[handle]
        call.count_one()

    def _note_answer(self, exchange: Exchange, server: _Server, began: float) -> None:
        now = time.monotonic()
        self._reached.add(server.origin)
        if not exchange.is_throttled:
            server.last_served = now
            if exchange.is_complete:
                progress.advance()
            return
        asked = exchange.retry_after
        server.throttled = f"the server answered HTTP {exchange.status}" + f", and to wait {asked:.0f} s" * (asked > 0)
        was_free = server.pace.rate(now) == math.inf
        if not server.pace.refuse(exchange.subject, began, now, asked):
            return
        if was_free:
            log.warning("a store is throttling, so requests are spaced out: %s", server.throttled)
        if now - server.last_served > _QUEUE_SECONDS:
            server.end_waiting(passing(server.throttled))

    def _failure(self, handle: pycurl.Curl, code: int) -> OSError:
        server = self._running[handle][1]
        if code in _UNTRUSTED:
            advice = "Name its authority's file in SSL_CERT_FILE or, for S3, in AWS_CA_BUNDLE"
            return StoreError(errno.EPROTO, f"the server's certificate is not trusted. {advice}")
        if server.proxy and (status := handle.getinfo(pycurl.HTTP_CONNECTCODE)) >= 300:
            is_lasting = status < 500 and status not in (408, 429)
            return proxy_refusal(status) if is_lasting else passing(f"the proxy answered HTTP {status}")
        if server.proxy and code == pycurl.E_COULDNT_CONNECT:
            return passing("no connection to the proxy could be made")
        reason = _REASONS.get(code, f"the request failed with libcurl's error {code}")
        is_unknown = code in _UNKNOWN_NAME and server.origin not in self._reached
        return UnknownHostError(errno.EAGAIN, reason) if is_unknown else passing(reason)

    def _new_handle(self) -> pycurl.Curl:
        handle = pycurl.Curl()
        handle.setopt(pycurl.USERAGENT, "feedline")
        handle.setopt(pycurl.NOSIGNAL, 1)
        # HTTP/2 would put all requests on one connection, whose rate a store limits.
        handle.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        handle.setopt(pycurl.BUFFERSIZE, 1 << 17)
        handle.setopt(pycurl.CAINFO, os.fsencode(self._ca_file))
        handle.setopt(pycurl.PROXY_CAINFO, os.fsencode(self._ca_file))
        handle.setopt(pycurl.NOPROXY, "")  # or libcurl would read the variable too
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


def _end(job: _Job, failure: OSError) -> None:
    exchange, call = job
    exchange.finish(failure)
    call.count_one()

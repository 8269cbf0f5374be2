"""Puts a worker together, and takes it down."""

import dataclasses
import functools
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline._core.deadline import Deadline
from feedline._service.rest import ControlPlane
from feedline.errors import ArgumentError
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.self_test import choose_gpu
from feedline_server.graph.hangs import stuck_threads
from feedline_server.native.collector import lasting_objects
from feedline_server.net.access import Access, hide_process
from feedline_server.net.addresses import WILDCARDS, bind, host_and_port
from feedline_server.ops import operators
from feedline_server.user_code.packages import Packages
from feedline_server.worker.heartbeat import Heartbeat
from feedline_server.worker.http_server import HttpServer
from feedline_server.worker.isolation.crash_check import CrashCheck
from feedline_server.worker.isolation.fork_server import ForkServer
from feedline_server.worker.listing.child import run_listings
from feedline_server.worker.listing.lister import Lister
from feedline_server.worker.listing.processes import ListingProcesses
from feedline_server.worker.metrics import worker_metrics
from feedline_server.worker.rpc.server import GrpcServer, check_listening
from feedline_server.worker.rpc.service import WorkerService
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.state import WorkerState
from feedline_server.worker.transport.tcp_server import TcpServer

log = logging.getLogger("feedline.worker")

_CONTROL_SECONDS = 60
# A draining worker does not wait for loaders that have paused for this long. They find another when they go on.
_QUIET_SECONDS = 2.0
# For the streams of a worker whose GPU is lost to tell their loaders so.
_LAST_MESSAGE_SECONDS = 0.5
# Each keeps a batch's memory, and takes what CPU time is spare.
_MOST_STUCK_THREADS = 8


class Worker:
    """Serves from the moment it is made until `stop`."""

    def __init__(
        self,
        control_url: str,
        data_roots: Sequence[str | Path],
        *,
        host: str,
        port: int,
        tcp_port: int,
        advertise: str | None,
        device_id: int,
        settings: WorkerSettings,
        access: Access,
    ) -> None:
        roots, control = Roots(data_roots), ControlPlane(control_url, _CONTROL_SECONDS, access.credentials())
        advertised, advertised_tcp_port = _parse_advertise(advertise)
        settings.check(access)
        if settings.allow_code:
            hide_process()
        check_listening(host, port, access)
        _check_other_ports(host, port, {"--tcp-port": tcp_port, "--metrics-port": settings.metrics_port})
        with lasting_objects():
            operators()  # before the forks, or each of their children would import them
        crash_check = CrashCheck(roots, packages := Packages(settings.allow_package), settings.threads, device_id)
        listing_forks = ForkServer(functools.partial(run_listings, roots))
        gpu, reason = choose_gpu(settings.device, device_id)
        self._state = WorkerState(control, roots, gpu, settings, crash_check.check)
        self._service = WorkerService(self._state)
        listener = bind(host, tcp_port, "--tcp-port")
        self._tcp = TcpServer(self._state.transports.tcp, listener, advertised_tcp_port, access)
        self._server = GrpcServer(self._service, host, port, access)
        name = socket.gethostname() if host in WILDCARDS else host
        self._identity = {
            "address": advertised or host_and_port(name, self._server.port),
            "tls_name": self._server.tls_name,
            "host": socket.gethostname(),
            "device": "gpu" if gpu else "cpu",
            "device_reason": reason,
            "gpu_uuid": gpu.driver.uuid if gpu else None,
            "threads": self._state.engine.threads,
            "allowed_packages": list(packages.allowed),
            "allows_code": settings.allow_code,
        }
        log.info("worker at %s computes on %s", self._identity["address"], reason)
        log.info("the tcp transport listens at %s", host_and_port(name, self._tcp.port))
        self._has_left, self._drain_seconds = False, settings.drain_seconds
        worker_id, processes = secrets.token_hex(6), ListingProcesses(listing_forks, self._state.memory)
        lister = Lister(control, worker_id, processes, crash_check, settings.allow_code)
        self._heartbeat = Heartbeat(control, worker_id, self._status, lister)
        self._http = None
        if settings.metrics_port is not None:
            metrics = worker_metrics(self._state, self._service)
            self._http = HttpServer(host, settings.metrics_port, access, metrics, self._why_unready)
            log.info("metrics and probes at %s", host_and_port(name, self._http.port))

    def drain(self, seconds: float) -> None:
        """Go on serving while loaders move to other workers, for at most that long."""
        deadline = Deadline(seconds)
        self._leave()
        if self._service.loaders:
            log.info("serving for up to %g s more, while loaders move to other workers", seconds)
        while deadline.left and not (self._service.is_quiet(_QUIET_SECONDS) or self._service.gpu_fault):
            time.sleep(0.05)

    def exit_if_broken(self) -> None:
        """Only a new process can get a new CUDA context, or be rid of threads that are stuck in native code."""
        if (stuck := stuck_threads()) >= _MOST_STUCK_THREADS:
            try:
                log.error("%d threads are stuck in decoders, so this worker exits. Start it again", stuck)
                self.drain(self._drain_seconds)
                self._state.transports.close()
            finally:
                os._exit(1)
        if fault := self._service.gpu_fault:
            try:
                log.error("the CUDA context is broken, so this worker exits: %s", fault)
                self._leave()
                time.sleep(_LAST_MESSAGE_SECONDS)
                self._state.transports.close()
            finally:
                os._exit(1)  # an orderly exit waits for threads, and those may hang in the driver

    def stop(self) -> None:
        self._leave()
        self._server.stop()
        self._tcp.stop()
        self._state.close()
        if self._http:
            self._http.stop()

    def _leave(self) -> None:
        if not self._has_left:
            self._service.leaving = self._has_left = True
            self._server.fail_health_checks()
            self._heartbeat.stop()

    def _why_unready(self) -> str | None:
        if self._service.leaving:
            return "the worker is stopping."
        return None if self._heartbeat.has_joined else "the worker has not joined its control plane yet."

    def _status(self) -> dict[str, Any]:
        trainers = [dataclasses.asdict(trainer) for trainer in self._service.trainers()]
        load = {"loaders": self._service.loaders, "usage": self._state.usage(), "trainers": trainers}
        return self._identity | load | {"versions": self._state.versions.in_use()}


def _parse_advertise(advertise: str | None) -> tuple[str | None, int | None]:
    if advertise is None:
        return None, None
    found = re.fullmatch(r"([^,]+:([0-9]{1,5}))(?:, *([0-9]{1,5}))?", advertise)
    if not found or not all(0 < int(port) < 1 << 16 for port in found.groups()[1:] if port):
        raise ArgumentError(f"--advertise must be HOST:PORT or HOST:PORT,TCP_PORT, not {advertise!r}.")
    return found[1], int(found[3]) if found[3] else None


def _check_other_ports(host: str, port: int, by_flag: dict[str, int | None]) -> None:
    """Raise what would stop the worker from listening there, before there is anything to take down."""
    flags = {port: "--port"}
    for flag, number in by_flag.items():
        if number:
            if flags.setdefault(number, flag) != flag:
                raise ArgumentError(f"{flags[number]} and {flag} are both {number}. Change one.")
            bind(host, number, flag).close()

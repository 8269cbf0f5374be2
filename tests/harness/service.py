"""Runs the service as real, separate processes."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import feedline
from tests import emulation
from tests.harness.forking import ForkedProcess, can_fork
from tests.harness.ports import free_port
from tests.harness.proxy import Proxy
from tests.support import ROOT

FEEDLINE = [sys.executable, "-m", "feedline_server"]
EMULATED = [sys.executable, "-m", "tests.emulation", *FEEDLINE]
# Other tests take the cores meanwhile. A test of a stall sets its own.
_TIMEOUT_SECONDS = 300
# How threads, finalizers, futures, asyncio and the JSON log report an exception that nothing caught.
_UNCAUGHT = re.compile(
    r"Exception in thread|Exception ignored|exception calling callback|exception was never retrieved"
    r'|"message": "uncaught'
)


def eventually(condition, seconds=60):
    """Wait for a state. The limit only stops a broken test from hanging."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(0.02 if waited < 0.5 else 0.1)  # a look often costs a request
    return result


def _has_stopped(thread):
    try:
        return "\nState:\tT" in (thread / "status").read_text()
    except OSError:  # it has ended
        return True


class Daemon:
    """A Python program is forked, unless `fresh` asks for a new interpreter.

    A test needs that to see what the program imports, or how its resident memory grows.
    """

    def __init__(self, *arguments, program=FEEDLINE, env=None, fresh=False):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | (env or {})
        command = [*program, *map(str, arguments)]
        if not fresh and can_fork(command, environment):
            self.process = ForkedProcess(command, environment, self._log)
        else:
            self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, cwd=ROOT, env=environment)

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def wait_for(self, pattern):
        def look():
            ended, match = self.process.poll() is not None, re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return eventually(look)

    def usage(self):
        process = psutil.Process(self.process.pid)
        with open(f"/proc/{process.pid}/maps") as maps:
            segments = sum("memfd:feedline" in line or "memfd:emulated" in line for line in maps)
        counts = {"threads": process.num_threads(), "descriptors": process.num_fds(), "segments": segments}
        return counts | {"megabytes": process.memory_info().rss >> 20}

    def freeze(self):
        """Returns once every thread has stopped. On a busy machine some run on for a while after the signal."""
        self.process.send_signal(signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        eventually(lambda: all(_has_stopped(thread) for thread in threads.iterdir()))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        uncaught = _UNCAUGHT.search(self.log)
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.kill()
            print(self.log)  # shown if the test failed
            self._log.close()
        assert not uncaught, f"a daemon had an exception in the background: {uncaught.string[uncaught.start() :]}"


class Service(contextlib.ExitStack):
    """A control plane, and workers as they are added."""

    def __init__(self, data_root, state_from=None, control_arguments=(), env=None, fresh=False, **credentials):
        """`env` and `fresh` are for every daemon, and `credentials` are the client's."""
        super().__init__()
        self._fresh = fresh
        self._control_arguments, self._env, self._credentials = control_arguments, env or {}, credentials
        self.data_root = data_root
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        if state_from:
            shutil.copy(state_from, self.folder)
        self.start_control()

    def start_control(self, port=0):
        arguments = ["--port", port or free_port(), "--state-dir", self.folder, *self._control_arguments]
        self.control = self.enter_context(Daemon("control", *arguments, env=self._env, fresh=self._fresh))
        self.url, self.port = self.control.wait_for(r"serving at (\S+:(\d+));").groups()
        self.client = feedline.connect(self.url, timeout=_TIMEOUT_SECONDS, **self._credentials)

    def add_worker(self, device="cpu", *arguments, env=None, program=FEEDLINE, fresh=False):
        options = ["--control", self.url, "--data-root", self.data_root, "--socket-dir", self.folder, *arguments]
        kind, env = "cpu" if device == "cpu" else "gpu", self._env | (env or {})
        env = {"EMULATED_GPU_UNCHECKED": "1"} | env  # the tests of the operators check the same kernels
        if device == "emulated":
            env |= emulation.environment(os.environ | env)
        worker = Daemon("worker", *options, "--device", kind, program=program, env=env, fresh=fresh or self._fresh)
        self.worker = self.enter_context(worker)
        self.address = self.worker.address = self.worker.wait_for(r"worker at (\S+)")[1]
        eventually(lambda: self.address in [worker["address"] for worker in self.client.workers()])
        return self.worker

    def add_worker_behind_proxy(self):
        """Returns the worker, whose `proxy` is the only way to it that loaders know."""
        port, tcp_port = free_port(), free_port()
        proxy = self.enter_context(contextlib.closing(Proxy(port, tcp_port)))
        advertised = f"127.0.0.1:{proxy.ports[port]},{proxy.ports[tcp_port]}"
        worker = self.add_worker("cpu", "--port", port, "--tcp-port", tcp_port, "--advertise", advertised)
        worker.tcp_port = tcp_port
        worker.proxy = proxy
        return worker

    def wait_until_idle(self):
        # The count of loaders is as old as the last heartbeat, so it can be 0 while a stream is still closing.
        process, port = psutil.Process(self.worker.process.pid), int(self.address.rpartition(":")[2])
        eventually(lambda: not any(c.raddr and c.laddr.port == port for c in process.net_connections("tcp")))
        eventually(lambda: not any(worker["loaders"] for worker in self.client.workers()))


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    return array.cpu().numpy() if hasattr(array, "cpu") else array.get()


def contents(batches):
    """Everything that the batches hold, copied as they come."""
    return [(batch.indices.tolist(), *(to_numpy(output).tobytes() for output in batch)) for batch in batches]


def indices(batches):
    return [index for batch in batches for index in batch.indices[batch.mask].tolist()]


def read_until(loader, want, condition):
    """Read the first epoch again and again, until its stats meet the condition."""

    def once_more():
        loader.set_epoch(0)
        assert contents(loader) == want
        return condition(loader.stats())

    eventually(once_more)


def from_two(stats):
    return sum(count > 0 for count in stats["workers"].values()) == 2


def feedline_says(*arguments, status=0, **variables):
    command = [*FEEDLINE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    # The log may tell of compiling, which is no JSON.
    return result.stdout if "--json" in arguments and not status else result.stdout + result.stderr

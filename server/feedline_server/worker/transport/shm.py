"""`shm`: a segment is a memfd, which the loader maps."""

import contextlib

import numpy as np

from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.fd_server import FdServer
from feedline_server.worker.transport.memfd import MemfdTransport


class ShmTransport(MemfdTransport):
    def __init__(self, gpu: Gpu | None, fd_server: FdServer) -> None:
        super().__init__(gpu)
        self._fd_server = fd_server

    def _publish(self, descriptor: int, memory: np.ndarray, cleanup: contextlib.ExitStack) -> bytes:
        return self._fd_server.publish(descriptor, cleanup)

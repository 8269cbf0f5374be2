"""The one module that reaches CuPy: allocate, copy, launch, stream, event.

Device memory is passed around as plain addresses. Tests run this module on a stand-in for CuPy.
"""

import collections
import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, cuda_device
from feedline.errors import DeviceError, FeedlineError
from feedline_server.engine.memory.arenas import Arena, Block, Workspace, host_array
from feedline_server.graph.kernel import Kernel
from feedline_server.native.compile_activity import compiling

# Without contraction, a*b + c rounds the same way in every variant of a kernel and on the CPU.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")


class _TimedStream(NamedTuple):
    """A CuPy stream, and the events around one batch's work on it."""

    stream: Any
    began: Any
    ended: Any


class _Mirror(NamedTuple):
    """Device memory that has room for a pinned block, and how many bytes it is to get."""

    address: int
    filled: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[object, ...]
    label: str


class Gpu:
    """Raises DeviceError, with the reason, unless this GPU can be used."""

    def __init__(self, ordinal: int) -> None:
        try:
            import cupy
        except ImportError as error:
            reason = "is not installed" if error.name == "cupy" else f"cannot be loaded ({error})"
            raise DeviceError(f"CuPy {reason}. Install Feedline's extra cuda12 or cuda13.") from None
        self._cupy = cupy
        self.ordinal = ordinal
        self._kernels: dict[Kernel, Any] = {}
        self._compiling: dict[Kernel, threading.Lock] = {}
        self._in_this_thread = threading.local()
        self._residents: dict[int, Block] = {}  # by the id of the host array
        self._uploading = threading.Lock()
        self._idle_streams = queue.SimpleQueue[_TimedStream]()
        self.driver = cuda_device(ordinal)
        properties = self._call(cupy.cuda.runtime.getDeviceProperties, ordinal)
        self.name: str = properties["name"].decode()
        self.memory: int = properties["totalGlobalMem"]

    def workspace(self) -> Workspace:
        return Workspace.of(self._pinned_block, self.block)

    def stream(self, workspace: Workspace | None = None) -> "GpuStream":
        """A stream for one batch. Without a workspace, all its memory is allocated anew."""
        try:
            timed = self._idle_streams.get_nowait()
        except queue.Empty:
            cuda = self._cupy.cuda
            # A blocking event lets a thread sleep. Waiting on the stream would spin on a core.
            timed = self._call(
                lambda: _TimedStream(cuda.Stream(non_blocking=True), cuda.Event(), cuda.Event(block=True))
            )
        return GpuStream(self, timed, workspace or self.workspace())

    def block(self, nbytes: int) -> Block:
        """Device memory. Getting and dropping it is slow."""
        runtime = self._cupy.cuda.runtime
        address = self._call(runtime.malloc, nbytes)
        return Block(address, nbytes, self.driver.own(address, nbytes, functools.partial(runtime.free, address)))

    def pinned(self, nbytes: int) -> np.ndarray:
        """Host bytes that the GPU can copy without help from the CPU. Getting and dropping them is slow."""
        block = self._pinned_block(max(nbytes, 1))
        return host_array(block, block.address, nbytes)

    def pin(self, memory: np.ndarray) -> Callable[[], None]:
        """Make existing memory pinned where the system allows it, and return the call that undoes this."""
        runtime, address = self._cupy.cuda.runtime, memory.ctypes.data
        try:
            self._call(runtime.hostRegister, address, memory.nbytes, 0)
        except DeviceError:
            return lambda: None  # copies still work, only slower
        return lambda: _release(self.driver, runtime.hostUnregister, address)

    def array(self, owner: object, address: int, nbytes: int) -> Any:
        """Device bytes as a CuPy array, which keeps `owner` alive for as long as any view of it lives."""
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 3}
        return self._call(self._cupy.asarray, SimpleNamespace(__cuda_array_interface__=interface, owner=owner))

    def _pinned_block(self, nbytes: int) -> Block:
        runtime = self._cupy.cuda.runtime
        block = Block(self._call(runtime.hostAlloc, nbytes, runtime.hostAllocPortable), nbytes)
        weakref.finalize(block, _release, self.driver, runtime.freeHost, block.address).atexit = False
        return block

    def _resident(self, array: np.ndarray) -> int:
        with self._uploading:
            if id(array) not in self._residents:
                # On a stream of its own and waited for, since any stream may read it next.
                block, stream = self.block(max(array.nbytes, 1)), self.stream()
                try:
                    stream.copy(block.address, array, array.nbytes)
                finally:
                    stream.wait()
                self._residents[id(array)] = block
                weakref.finalize(array, self._residents.pop, id(array)).atexit = False
            return self._residents[id(array)].address

    def _compiled(self, kernel: Kernel) -> Any:
        if (compiled := self._kernels.get(kernel)) is not None:
            return compiled
        # A lock for each kernel, so that only those who need this one wait for it.
        with self._compiling.setdefault(kernel, threading.Lock()):
            if kernel not in self._kernels:
                compiled = self._cupy.RawKernel(kernel.source(), kernel.name, options=COMPILE_OPTIONS)
                with compiling("GPU kernels"):
                    self._call(compiled.compile)
                self._kernels[kernel] = compiled
            return self._kernels[kernel]

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the thread's GPU. Calls inside are then spared doing so one by one."""
        if getattr(self._in_this_thread, "selected", False):
            yield
            return
        # On its own, leaving CuPy's block would switch a new thread to GPU 0 and create a context there.
        with self.driver.current(), self._cupy.cuda.Device(self.ordinal):
            self._in_this_thread.selected = True
            try:
                yield
            finally:
                self._in_this_thread.selected = False

    def _call(self, function: Callable[..., Any], *args: object) -> Any:
        try:
            if getattr(self._in_this_thread, "selected", False):
                return function(*args)
            with self.selected():
                return function(*args)
        except FeedlineError:
            raise
        except Exception as error:  # CuPy's errors share no base class
            raise DeviceError(f"GPU {self.ordinal}: {type(error).__name__}: {error}") from error


def _release(driver: CudaDevice, free: Callable[[int], None], address: int) -> None:
    # This fails only in a forked child or a broken context, where there is nothing left to free.
    with contextlib.suppress(Exception), driver.current():
        free(address)


class GpuStream:
    """One batch's work. It keeps every buffer that the work touches until `wait` has returned.

    From the first `upload` on, calls to CUDA are held back until `close`, so that one copy ahead of them takes all the
    tables. Those that follow a call of `after` are made by the thread that finishes the host's work.
    """

    def __init__(self, gpu: Gpu, timed: _TimedStream, workspace: Workspace) -> None:
        self._gpu = gpu
        self._runtime = gpu._cupy.cuda.runtime
        self._timed, self._stream = timed, timed.stream
        self._scratch, self._tables = Arena(workspace.scratch), Arena(workspace.tables)
        self._in_use: list[object] = [self._scratch, self._tables]
        self._is_closed = False
        self._mirrors: dict[Block, _Mirror] = {}  # of each pinned block of tables; a warm workspace needs only one
        self._held: collections.deque[Future[None] | _Call] = collections.deque()
        self.label = ""  # of the node whose work is being queued, for the errors of calls that are held back
        self._all_queued = threading.Event()
        self._errors: list[FeedlineError] = []  # of calls that were held back
        gpu._call(timed.began.record, timed.stream)

    def allocate(self, nbytes: int) -> int:
        return self._scratch.allocate(nbytes)

    def resident(self, array: np.ndarray) -> int:
        """The address of a copy of an array that never changes. It is made once, and lives as long as the array."""
        self._in_use.append(array)
        return self._gpu._resident(array)

    def upload(self, array: np.ndarray) -> int:
        """For small tables. The array is staged in pinned memory, so the call does not wait for the stream."""
        block, start = self._tables.place(array.nbytes)
        # Through a memoryview, which unlike NumPy keeps the GIL: getting it back takes longer than the copy.
        host_array(None, block.address + start, array.nbytes).data[:] = array.tobytes()
        address = self._mirrors[block].address if block in self._mirrors else self.allocate(block.nbytes)
        self._mirrors[block] = _Mirror(address, start + array.nbytes)
        return address + start

    def copy(self, target: int | np.ndarray, source: int | np.ndarray, nbytes: int) -> None:
        """Each side is a device address or a contiguous host array."""
        if not nbytes:
            return
        self._in_use += [target, source]
        to = target if isinstance(target, int) else target.ctypes.data
        start = source if isinstance(source, int) else source.ctypes.data
        self._queue(self._copy, to, start, nbytes)

    def clear(self, target: int, nbytes: int) -> None:
        self._queue(self._runtime.memsetAsync, target, 0, nbytes, self._stream.ptr)

    def launch(self, kernel: Kernel, grid: tuple[int, ...], threads: int, args: Sequence[int | np.generic]) -> None:
        def queue_kernel(compiled: Any) -> None:
            with self._stream:
                compiled(grid, (threads,), values)

        if all(grid):
            values = tuple([np.int64(arg) if isinstance(arg, int) else arg for arg in args])
            self._queue(queue_kernel, self._gpu._compiled(kernel))

    def after(self, host_work: Future[None]) -> None:
        if not host_work.done():
            self._held.append(host_work)

    def close(self) -> None:
        """Nothing more will be queued. Without this, the time until `wait` is called counts as the GPU's."""
        if not self._is_closed:
            self._is_closed = True
            for block, (address, filled) in self._mirrors.items():
                self._held.appendleft(_Call(self._copy, (address, block.address, filled), ""))
            self._queue_held()

    def wait(self) -> float:
        """Returns the seconds from the start of the work to its end, by the GPU's clock."""

        def milliseconds() -> float:
            self.close()
            self._all_queued.wait()
            self._timed.ended.synchronize()
            return self._gpu._cupy.cuda.get_elapsed_time(self._timed.began, self._timed.ended)

        elapsed = self._gpu._call(milliseconds)
        del self._scratch, self._tables
        self._in_use.clear()
        self._gpu._idle_streams.put(self._timed)
        if self._errors:
            raise self._errors.pop(0)
        return elapsed / 1000

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, self._stream.ptr)

    def _queue(self, function: Callable[..., Any], *args: object) -> None:
        if self._held or self._mirrors:
            self._held.append(_Call(function, args, self.label))
        else:
            self._gpu._call(function, *args)

    def _queue_held(self, _finished: object = None) -> None:
        while self._held:
            item = self._held.popleft()
            if isinstance(item, Future):
                if item.done():
                    continue
                return item.add_done_callback(self._queue_held)
            if not self._errors:  # or a kernel would read what was never written
                self._make(item)
        # Even after an error, so that `wait` waits for what was queued.
        self._make(_Call(self._timed.ended.record, (self._stream,), ""))
        self._all_queued.set()

    def _make(self, call: _Call) -> None:
        try:
            self._gpu._call(call.function, *call.args)
        except FeedlineError as error:
            self._errors.append(type(error)(f"{call.label}: {error}" if call.label else str(error)))

"""Loops that are written at run time, of which there is no end: one for each arithmetic expression that users bring.

Numba never frees machine code. So each of these has an execution engine of its own, and goes when it is dropped.
"""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from numba.core import compiler
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from feedline_server.native.compiling import Compiler
from feedline_server.native.primitives import LOOP

Case = TypeVar("Case", bound=Hashable)

# A loop is dropped only if it is idle and not among the latest, so no pipeline can have too many to keep them all.
KEPT_LOOPS = 32
IDLE_SECONDS = 60.0


class Loop:
    """`address` is valid for as long as this is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        flags = compiler.Flags()
        cpu_target.options.parse_as_flags(flags, {"error_model": "numpy"})
        flags.no_compile, flags.no_cpython_wrapper, flags.no_cfunc_wrapper = True, True, False
        with global_compiler_lock:
            self._library = JITCPUCodegen("loop").create_library("loop")
            contexts, types = (cpu_target.typing_context, cpu_target.target_context), (LOOP.args, LOOP.return_type)
            result = compiler.compile_extra(*contexts, function, *types, flags, {}, self._library, Compiler)
            self.address: int = self._library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
        self.used_at = time.monotonic()


class Loops(Generic[Case]):
    """`write` gives the Python function for a case, which takes a LOOP's arguments."""

    def __init__(self, write: Callable[[Case], Callable[..., Any]]) -> None:
        self._write = write
        self._loops: dict[Case, Loop] = {}
        self._compiling = threading.Lock()  # every thread of a batch asks at the same moment

    def __getitem__(self, case: Case) -> Loop:
        if not (loop := self._loops.get(case)):
            with self._compiling:
                if not (loop := self._loops.get(case)):
                    self._drop_idle()
                    loop = self._loops[case] = Loop(self._write(case))
        loop.used_at = time.monotonic()
        return loop

    def _drop_idle(self) -> None:
        idle_before = time.monotonic() - IDLE_SECONDS
        for case, loop in sorted(self._loops.items(), key=lambda item: -item[1].used_at)[KEPT_LOOPS:]:
            if loop.used_at < idle_before:
                del self._loops[case]

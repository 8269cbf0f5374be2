"""Loops that are written at run time, of which there is no end: one for each arithmetic expression that users bring.

Numba never frees machine code. So each of these has an execution engine of its own, and goes when it is dropped.
"""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from llvmlite import binding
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
        with global_compiler_lock:
            code, entry = _compiled(function)
            # Another engine than the compiler's, whose tables and modules take a megabyte.
            machine = binding.Target.from_default_triple().create_target_machine(jit=True)
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(entry)
        self.used_at = time.monotonic()


def _compiled(function: Callable[..., Any]) -> tuple[bytes, str]:
    """An object file, and the name of the loop in it."""
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, {"error_model": "numpy"})
    flags.no_compile, flags.no_cpython_wrapper, flags.no_cfunc_wrapper = True, True, False
    codegen = JITCPUCodegen("loop")
    library = codegen.create_library("loop")
    library.enable_object_caching()
    contexts, types = (cpu_target.typing_context, cpu_target.target_context), (LOOP.args, LOOP.return_type)
    result = compiler.compile_extra(*contexts, function, *types, flags, {}, library, Compiler)
    library._ensure_finalized()
    code = library._get_compiled_object()
    codegen._engine._ee.close()  # now, since cycles would keep it until a full collection
    return code, result.fndesc.llvm_cfunc_wrapper_name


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

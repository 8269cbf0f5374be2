"""Spares Numba the machine code that would never run, and other needless work with LLVM.

Numba makes a library for each function, also for each form of `np.empty` or `min`, and gives each its machine code. But
a native caller links a copy of the callee's bitcode, so only a library that Python or C calls ever runs.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding, ir
from llvmlite.binding import newpassmanagers
from numba.core.codegen import JITCodeLibrary

# How the names of symbols begin.
_ENTRIES, _ENVIRONMENT = ("_ZN7cpython", "cfunc."), "_ZN08NumbaEnv"

# llvmlite's pass managers inherit an empty `_dispose` ahead of the one that frees them, and so leak 60 KB each.
for _manager in (newpassmanagers.ModulePassManager, newpassmanagers.FunctionPassManager):
    if _manager._dispose is binding.ffi.ObjectRef._dispose:
        _manager._dispose = newpassmanagers.NewPassManager._dispose


@contextlib.contextmanager
def lean_libraries(codegen: Any) -> Iterator[None]:
    """Needs the compiler's lock. What a program compiles for itself, outside this block, stays as it is."""
    before, codegen._library_class = codegen._library_class, _Library
    try:
        yield
    finally:
        codegen._library_class = before


class _Library(JITCodeLibrary):
    _final_module: Any

    def _optimize_functions(self, module: Any) -> None:
        # From this release on, Numba builds a pipeline of passes for each function, even one that is only declared.
        if numba.version_info.short >= (0, 62):
            module.data_layout = self._codegen._data_layout
            module = SimpleNamespace(functions=[one for one in module.functions if not one.is_declaration])
        super()._optimize_functions(module)

    def _finalize_final_module(self) -> None:
        module = self._final_module
        environments = [one.name for one in module.global_variables if one.name.startswith(_ENVIRONMENT)]
        if environments and not any(one.name.startswith(_ENTRIES) for one in module.functions):
            self._finalized = True
            self._get_module_for_linking()  # which keeps the bitcode for its callers
            self._final_module = self._module_of(environments)
        super()._finalize_final_module()

    def _module_of(self, environments: list[str]) -> Any:
        """Numba still writes the address of the function's environment into its variable."""
        module = self._codegen._create_empty_module(self.name)
        for name in environments:
            variable = ir.GlobalVariable(module, ir.IntType(8).as_pointer(), name)
            variable.linkage, variable.initializer = "common", ir.Constant(variable.value_type, None)
        return binding.parse_assembly(str(module))

"""A Numba compiler under which an array outlives the addresses that are taken of it.

Numba frees an array after the last use of its name, which may be the very line that takes its address. Here the array
lasts until the function returns, or until the same expression takes the address of another.
"""

from typing import Any

from numba.core import ir, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NoPythonSupportedFeatureValidation


@register_pass(mutates_CFG=False, analysis_only=False)
class HoldAddressedArrays(FunctionPass):
    _name = "feedline_hold_addressed_arrays"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        blocks, holders = state.func_ir.blocks, []

        def copy_of(variable: Any) -> Any:
            copy = variable.scope.make_temp(variable.loc)
            state.typemap[copy.name] = state.typemap[variable.name]
            return copy

        def use(holder: Any) -> Any:
            return ir.Assign(holder, copy_of(holder), holder.loc)

        borrowed = _arguments(blocks)
        for block in blocks.values():
            body = []
            for statement in block.body:
                array = _addressed(statement, state.typemap)
                if array is not None and array.name not in borrowed:
                    holders.append(holder := copy_of(array))
                    body += [use(holder), ir.Assign(array, holder, array.loc)]
                body.append(statement)
            block.body = body
        blocks[min(blocks)].body[:0] = [ir.Assign(ir.Expr.null(each.loc), each, each.loc) for each in holders]
        for block in blocks.values():
            if isinstance(block.terminator, ir.Return):
                block.body[-1:-1] = map(use, holders)
        return bool(holders)


def _addressed(statement: Any, typemap: Any) -> Any:
    """The `array` of `array.ctypes`, or None."""
    value = statement.value if isinstance(statement, ir.Assign) else None
    if isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == "ctypes":
        return value.value if isinstance(typemap[value.value.name], types.Array) else None
    return None


def _arguments(blocks: Any) -> set[str]:
    """The variables that only ever hold an argument, which the caller keeps alive."""
    assignments = [each for block in blocks.values() for each in block.find_insts(ir.Assign)]
    others = {each.target.name for each in assignments if not isinstance(each.value, ir.Arg)}
    return {each.target.name for each in assignments} - others


class Compiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        # After every optimisation, and just before Numba decides where each variable ends.
        passes.add_pass_after(HoldAddressedArrays, NoPythonSupportedFeatureValidation)
        passes.finalize()
        return [passes]

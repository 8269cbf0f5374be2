"""Rewrites a function's syntax tree so that its conditions go through `branching`.

Branches stay in place, in the function's own frame, and keep their line numbers. So a condition on a Python value
behaves, and fails, as it was written.
"""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator

# The free variable through which rewritten code reaches `branching` and `callee`.
RUNTIME = "_feedline_conditionals"
_RESULT = "_feedline_result"
_OWN_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_LOOPS = ast.For, ast.While


def rewrite(function: ast.FunctionDef | ast.Lambda) -> ast.AST:
    return _Rewriter().visit(function)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(isinstance(item, ast.Yield | ast.YieldFrom) for item in _walk(node.body)):
            return node
        if any(map(_may_return, node.body)):
            node.body = [*_with_one_exit(node.body), *_parsed(f"return {_RESULT}", node)]
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branches = [*node.body, *node.orelse]
        places, leaves = _places(branches), _jump(branches)
        self.generic_visit(node)
        name = f"_feedline_if_{next(self._numbers)}"
        readers = ", ".join(f"{shown!r}: lambda: {place}" for place, shown in places.items())
        setters = "".join(
            f"\n if {shown!r} in {name}.values: {place} = {name}.values[{shown!r}]"
            f"\n if {shown!r} in {name}.unset: del {place}"
            for place, shown in places.items()
        )
        sides = "".join(
            f"\nif {name}.enters({side}): pass\nif {name}.left({side}):\n pass{setters}" for side in (True, False)
        )
        statements = _parsed(f"{name} = {RUNTIME}.If(None, {{{readers}}}, {leaves!r}){sides}", node.test)
        start, true, _, false, _ = statements
        assert isinstance(start, ast.Assign) and isinstance(start.value, ast.Call)
        assert isinstance(true, ast.If) and isinstance(false, ast.If)
        start.value.args[0], true.body, false.body = node.test, node.body, node.orelse or false.body
        return statements

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        stays = _needs_its_frame([node.body, node.orelse])
        self.generic_visit(node)
        return node if stays else _call("choose", node, node.test, _deferred(node.body), _deferred(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        stays = _needs_its_frame(node.values[1:])
        self.generic_visit(node)
        if stays:
            return node
        result, word = node.values[-1], "and" if isinstance(node.op, ast.And) else "or"
        for left in reversed(node.values[:-1]):
            result = _call("logical", node, ast.Constant(word), left, _deferred(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call("callee", node.func, node.func)
        return node


def _walk(nodes: Iterable[ast.AST], but: tuple[type, ...] = _OWN_SCOPES) -> Iterator[ast.AST]:
    """These nodes and all within them, without what is inside those of the types `but`."""
    for node in nodes:
        yield node
        if not isinstance(node, but):
            yield from _walk(ast.iter_child_nodes(node), but)


def _may_return(statement: ast.stmt) -> bool:
    """Whether it is an `if` that reaches a `return` through nothing but `if`s."""
    inner = [*statement.body, *statement.orelse] if isinstance(statement, ast.If) else []
    return any(isinstance(item, ast.Return) or _may_return(item) for item in inner)


def _with_one_exit(statements: list[ast.stmt]) -> list[ast.stmt]:
    """What follows an `if` that may return moves into its branches, and every path ends by setting the result."""
    for place, statement in enumerate(statements):
        if isinstance(statement, ast.Return):
            return [*statements[:place], _set_result(statement.value, statement)]
        if isinstance(statement, ast.If) and _may_return(statement):
            branched, rest = copy.copy(statement), statements[place + 1 :]
            branched.body = _with_one_exit(statement.body + copy.deepcopy(rest))
            branched.orelse = _with_one_exit((statement.orelse + rest) or _parsed("pass", statement))
            return [*statements[:place], branched]
    return [*statements, _set_result(None, statements[-1])]


def _set_result(value: ast.expr | None, where: ast.AST) -> ast.stmt:
    assignment = ast.Assign([ast.Name(_RESULT, ast.Store())], value or ast.Constant(None))
    return ast.fix_missing_locations(ast.copy_location(assignment, where))


def _jump(statements: list[ast.stmt]) -> str:
    if any(isinstance(item, ast.Return) for item in _walk(statements)):
        return "a 'return' inside a loop, 'with' or 'try'"
    jumps = [item for item in _walk(statements, (*_OWN_SCOPES, *_LOOPS)) if isinstance(item, ast.Break | ast.Continue)]
    return f"'{type(jumps[0]).__name__.lower()}'" if jumps else ""


def _places(statements: list[ast.stmt]) -> dict[str, str]:
    """The source of what they assign to, and how messages name each."""
    inside = _walk(statements, (*_OWN_SCOPES, *_COMPREHENSIONS))
    targets = [item for item in inside if isinstance(getattr(item, "ctx", None), ast.Store)]
    names = {item.id for item in targets if isinstance(item, ast.Name)}

    def is_fixed(target: ast.AST) -> bool:
        """Whether it means the same place before and after the branch, and reading it does nothing."""
        kinds = ast.Attribute, ast.Subscript, ast.Constant, ast.expr_context, ast.UnaryOp, ast.USub
        parts = ast.walk(target)
        return all(part.id not in names if isinstance(part, ast.Name) else isinstance(part, kinds) for part in parts)

    members = {
        ast.unparse(item) for item in targets if isinstance(item, ast.Attribute | ast.Subscript) and is_fixed(item)
    }
    return {place: "the result" if place == _RESULT else place for place in sorted(names | members)}


def _needs_its_frame(expressions: list[ast.expr]) -> bool:
    """Whether they would mean something else inside a lambda."""
    return any(
        isinstance(item, ast.NamedExpr)
        or (isinstance(item, ast.Name) and item.id in ("super", "locals", "vars", "eval"))
        for item in _walk(expressions)
    )


def _parsed(source: str, where: ast.AST) -> list[ast.stmt]:
    statements = ast.parse(source).body
    for item in _walk(statements, ()):
        ast.copy_location(item, where)
    return statements


def _deferred(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _call(function: str, where: ast.AST, *args: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Name(RUNTIME, ast.Load()), function, ast.Load()), list(args), [])
    return ast.fix_missing_locations(ast.copy_location(call, where))

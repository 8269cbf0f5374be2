"""Rules that keep the checkout easy to find one's way in."""

import ast
import collections

from tests.support import ROOT

MOST_MODULES = 18


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_test_module():
    """What tests share belongs in a helper module beside them, or in tests/harness."""
    paths = list((ROOT / "tests").rglob("*.py"))
    test_modules = {path.stem for path in paths if path.stem.startswith("test_")}
    imports = [(path.name, name) for path in paths for name in imported_names(path)]
    assert [(file, name) for file, name in imports if test_modules & set(name.split("."))] == []


def test_no_folder_holds_too_many_modules():
    paths = [path for top in ("client", "server", "tests") for path in (ROOT / top).rglob("*.py")]
    counts = collections.Counter(path.parent for path in paths if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}

"""Rules that keep the checkout easy to find one's way in."""

import collections
import graphlib

from tests.imports import imported_names
from tests.support import ROOT

MOST_MODULES = 18


def test_no_module_imports_a_test_module():
    """What tests share belongs in a helper module beside them, or in tests/harness."""
    paths = list((ROOT / "tests").rglob("*.py"))
    test_modules = {path.stem for path in paths if path.stem.startswith("test_")}
    imports = [(path.name, name) for path in paths for name in imported_names(path)]
    assert [(file, name) for file, name in imports if test_modules & set(name.split("."))] == []


def test_no_folder_holds_too_many_modules():
    paths = [path for top in ("client", "server", "tests") for path in (ROOT / top).rglob("*")]
    counts = collections.Counter(path.parent for path in paths if path.suffix in (".py", ".js"))
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_no_module_comes_back_to_itself_by_imports():
    """The import rules compare siblings, so they miss a circle through a package's own `__init__.py`."""
    paths = {
        ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): path
        for top in ("client", "server")
        for path in (ROOT / top).rglob("*.py")
    }
    imports = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_names(path)}
        for module, path in paths.items()
    }
    # The client's one way into the server, which it takes only when a pipeline runs in its process.
    imports["feedline._in_process"].remove("feedline_server.engine.local")
    graphlib.TopologicalSorter(imports).prepare()

"""A worker with other code or other files is never mixed in."""

import importlib
import shutil
import sys

import pytest

import feedline
from feedline._code.files import code_files
from feedline_server.user_code.packages import Packages
from tests.harness.numbered import numbered, values, write_arrays
from tests.harness.service import Service, eventually

PACKAGE = {
    "shop/__init__.py": "",
    "shop/scale.py": """if True:
        import importlib, json, pathlib
        importlib.import_module("shop." + "chosen")
        SETTINGS = json.loads((pathlib.Path(__file__).parent / "data" / "settings.json").read_text())
        def scale(x):
            if x[0] < 0:
                from . import rare
            import beside
            return x * beside.FACTOR
    """,
    "shop/chosen.py": "",
    "shop/rare.py": "import numpy",
    "shop/unused.py": "",
    "shop/kernel.cu": "",
    "shop/data/settings.json": "{}",
    "shop/data/notes.json": "{}",
}


def install(folder, factor):
    for name, text in (PACKAGE | {"beside.py": f"FACTOR = {factor}"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def add_worker(service, code):
    env = {"PYTHONPATH": str(code), "PYTHONDONTWRITEBYTECODE": "1"}
    return service.add_worker("cpu", "--allow-package", "shop", env=env)


@pytest.mark.slow
def test_a_version_covers_its_code(tmp_path, caplog, monkeypatch):
    write_arrays(tmp_path / "set", 200, base=1)
    pipeline, want = numbered("set", function="shop.scale:scale"), list(range(1, 201))
    with Service(tmp_path) as service:
        client, old = service.client, add_worker(service, install(tmp_path / "old", 1))
        first = client.register("scaled", pipeline)
        assert set(first["code"]) == {*PACKAGE, "beside.py"} - {"shop/unused.py", "shop/data/notes.json"}
        (tmp_path / "old/shop/unused.py").write_text("edited = True")
        assert client.register("scaled", pipeline) == first

        new = add_worker(service, install(tmp_path / "new", -1))
        for seed in range(4):  # which decides the worker that is tried first
            caplog.clear()
            with client.loader("scaled", seed=seed) as loader:
                eventually(lambda: f"{new.address} is left out" in caplog.text and "beside.py differs" in caplog.text)
                assert sorted(values(loader)) == want

        new.process.terminate()
        eventually(lambda: len(client.workers()) == 1)
        install(tmp_path / "old", -1)
        assert client.register("scaled", pipeline)["version"] != first["version"]
        with client.loader("scaled") as loader:  # each version's functions have processes of their own
            assert sorted(-value for value in values(loader)) == want
        with client.loader("scaled", version=first["version"]) as loader:
            assert sorted(values(loader)) == want

        add_worker(service, tmp_path / "old")
        old.kill()
        with client.loader("scaled") as loader:
            assert sorted(-value for value in values(loader)) == want

        monkeypatch.syspath_prepend(mine := install(tmp_path / "mine", -1))
        try:
            by_object = numbered("set", function=importlib.import_module("shop.scale").scale)
            client.register("scaled", by_object)
            (mine / "shop/scale.py").write_text("edited = True")
            with pytest.raises(feedline.StateError, match=r"the workers' shop/scale\.py differs"):
                client.register("scaled", by_object)
        finally:
            for module in [module for module in sys.modules if module.startswith("shop")]:
                del sys.modules[module]


def test_a_late_import_gets_the_versions_code(tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text("def factor():\n    import late\n    return late.FACTOR")
    (late := tmp_path / "late.py").write_text("FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    packages = Packages(["early"])
    try:
        with packages.importing(["early:factor"], code_files(["early"], ["early"])):
            factor = packages.find("early:factor", "")
        late.write_text("FACTOR = 2")
        assert factor() == 1
    finally:
        for module in ("early", "late"):
            sys.modules.pop(module, None)


def test_a_package_needs_no_init_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, 1))
    (tmp_path / "shop/__init__.py").unlink()
    files = code_files(["shop.rare"], ["shop"], [str(tmp_path / "shop/data/settings.json")])
    assert set(files) == {"shop/rare.py", "shop/kernel.cu", "shop/data/settings.json"}


def test_libraries_are_no_part_of_the_code_unless_they_are_allowed():
    assert code_files(["httpx._status_codes", "json"], []) == {}
    assert {"httpx/__init__.py", "httpx/_status_codes.py"} <= set(code_files(["httpx._status_codes"], ["httpx"]))


@pytest.fixture(scope="module")
def two_copies(tmp_path_factory):
    """Each data set is listed by the sound worker. Both lack file 7 of "holed"."""
    sound, odd = (tmp_path_factory.mktemp(name) for name in ("sound", "odd"))
    with Service(sound) as service:
        service.sound = service.add_worker()
        for name in ("copied", "other", "partial", "unmounted", "holed"):
            write_arrays(sound / name, 200)
            service.client.register(name, numbered(name))
            write_arrays(odd / name, 200, base=10_000 * (name == "other"))
        for file in [*sorted((odd / "partial").iterdir())[::10], sound / "holed/00007.npy", odd / "holed/00007.npy"]:
            file.unlink()
        shutil.rmtree(odd / "unmounted")
        service.data_root = odd
        service.odd = service.add_worker()
        yield service


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("name", ["other", "partial", "unmounted"])
def test_a_worker_with_other_files_is_left_out(two_copies, name, on_error, caplog):
    for seed in range(64):  # with one worker at a time, the seed decides which
        with two_copies.client.loader(name, on_error=on_error, seed=seed, workers=1 + seed % 2) as loader:
            began_there = loader.stats()["worker"] == two_copies.odd.address
            assert sorted(values(loader)) == list(range(200))
            assert loader.stats()["skipped"] == 0
        if began_there and seed % 2 == 0:
            break
    assert f"the worker at {two_copies.odd.address} has other files" in caplog.text
    assert f"the worker at {two_copies.sound.address} has other files" not in caplog.text


def test_the_worker_that_listed_a_data_set_lists_it_again(two_copies):
    first = two_copies.client.describe("partial")
    assert all(two_copies.client.register("partial", numbered("partial")) == first for _ in range(8))


def test_a_copy_with_other_times_is_used_and_a_file_that_all_lack_is_a_bad_sample(two_copies, caplog):
    with two_copies.client.loader("copied") as loader:
        eventually(lambda: sorted(values(loader)) == list(range(200)) and all(loader.stats()["workers"].values()))
        assert len(loader.stats()["workers"]) == 2
    with two_copies.client.loader("holed") as loader, pytest.raises(feedline.DataError, match=r"00007\.npy"):
        values(loader)
    with two_copies.client.loader("holed", on_error="skip") as loader:
        assert set(range(200)) - set(values(loader)) == {7}
    assert "has other files" not in caplog.text


def test_a_process_that_imported_a_file_before_it_changed_asks_for_a_restart(tmp_path, monkeypatch):
    """As a worker does with an operator's code, which runs in no pool."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    packages = Packages(["stall"])

    def load(factor):
        (tmp_path / "stall.py").write_text(f"def scale(x): return x * {factor}")
        importlib.invalidate_caches()
        with packages.importing(["stall:scale"], code_files(["stall"], ["stall"])):
            return packages.find("stall:scale", "x")

    try:
        assert load(2)(3) == 6
        with pytest.raises(feedline.StateError, match=r"imported stall\.py before that was changed\. Restart"):
            load(-2)
    finally:
        del sys.modules["stall"]

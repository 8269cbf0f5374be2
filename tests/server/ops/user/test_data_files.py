"""A data file that user code reads cannot change under a version."""

import json
import subprocess
import sys
import time

import pytest

import feedline
from feedline._core.error_codes import OtherCodeError
from feedline_server.user_code.packages import Packages
from tests.harness.numbered import numbered, values, write_arrays
from tests.harness.service import Service
from tests.support import ROOT

CODE = """
import functools, importlib, os, pathlib
import numpy as np

FOLDER = pathlib.Path(__file__).parent.parent
AT_IMPORT = (FOLDER / "at_import.txt").read_text()

def each_time(name):
    with open(FOLDER / name) as file:
        return file.read()

once = functools.cache(each_time)

def through_numpy(name):
    return np.loadtxt(FOLDER / name)

def own_temporary(text):
    (FOLDER / "temporary").write_text(text)
    return each_time("temporary")

def by_a_library():
    return importlib.import_module("reading_library").read_own_settings()

def scale(x):
    return x * int(each_time("factor.txt"))
"""
LIBRARY = """
import pathlib

def read_own_settings():
    return pathlib.Path(__file__).with_name("settings.txt").read_text()
"""


@pytest.fixture
def folder(tmp_path):
    texts = {"reading/__init__.py": CODE, "site-packages/reading_library.py": LIBRARY}
    numbers = ["at_import.txt", "factor.txt", "other.txt", "reading/table.txt", "site-packages/settings.txt"]
    for name, text in (texts | dict.fromkeys(numbers, "1")).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def call(folder, monkeypatch):
    """Calls a function of the package as a worker does."""
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(folder / "site-packages")
    packages = Packages(["reading"])
    with packages.importing(["reading:scale"], {}):
        packages.find("reading:scale", "")
    time.sleep(0.02)  # a file's times lag the clock by up to a tick

    def run(name, *arguments):
        with packages.package_of("reading").data_files.calling():
            return getattr(sys.modules["reading"], name)(*arguments)

    yield run
    for module in ("reading", "reading_library"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("function", ["each_time", "through_numpy"])
@pytest.mark.parametrize("name", ["factor.txt", "reading/table.txt"])
def test_a_file_that_changes_between_calls_is_refused_for_good(folder, call, function, name):
    call(function, name)
    (folder / name).write_text("1")
    assert int(call(function, name)) == 1
    (folder / name).write_text("22")
    with pytest.raises(OtherCodeError, match=f"{name}, which has changed"):
        call(function, name)
    with pytest.raises(OtherCodeError):
        call("once", "other.txt")


def test_a_file_that_is_gone_is_no_fault_of_the_sample(folder, call):
    call("each_time", "factor.txt")
    (folder / "factor.txt").unlink()
    with pytest.raises(OtherCodeError, match=r"factor\.txt"):
        call("each_time", "factor.txt")


def test_other_files_may_change(folder, call):
    for text in ("1", "22", "333"):
        assert call("once", "factor.txt") == "1"
        assert call("own_temporary", text) == call("by_a_library") == text
        assert call("each_time", "/proc/self/stat")
        for name in ("at_import.txt", "factor.txt", "site-packages/settings.txt"):
            (folder / name).write_text(str(len(text) + 1) * (len(text) + 1))


def test_a_version_covers_the_files_outside_that_its_code_names(folder):
    script = f"""if True:
        import json, sys, time
        from feedline_server.user_code.data_files import watch_code
        sys.path += [{str(folder)!r}, {str(folder / "site-packages")!r}]
        files_of = watch_code(["reading"])
        time.sleep(0.02)
        import reading
        reading.through_numpy("factor.txt"), reading.each_time("reading/table.txt")
        reading.own_temporary("1"), reading.by_a_library(), reading.each_time("/proc/self/stat")
        print(json.dumps(files_of(["reading"])))
    """
    files = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT))
    assert set(files) == {"reading/__init__.py", "reading/table.txt", f"{folder}/at_import.txt", f"{folder}/factor.txt"}


@pytest.mark.slow
def test_on_a_service(folder):
    def add_worker():
        return service.add_worker("cpu", "--allow-package", "reading", env={"PYTHONPATH": str(folder)})

    write_arrays(folder / "set", 40, base=1)
    pipeline = numbered("set", function="reading:scale")
    with Service(folder) as service:
        client, worker = service.client, add_worker()
        first = client.register("scaled", pipeline)["version"]
        with client.loader("scaled") as loader:
            assert sorted(values(loader)) == list(range(1, 41))
        (folder / "factor.txt").write_text("2")
        with pytest.raises(feedline.StateError, match=r"factor\.txt, which has changed"):
            values(client.loader("scaled", seed=1, on_error="skip", timeout=5))
        worker.process.terminate()
        worker.process.wait()
        add_worker()
        with pytest.raises(feedline.StateError, match=r"factor\.txt differs"):
            client.loader("scaled")
        assert client.register("scaled", pipeline)["version"] != first
        with client.loader("scaled") as loader:
            assert sorted(values(loader)) == list(range(2, 82, 2))

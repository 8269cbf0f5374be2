"""By default, what crosses the wire is data: nothing in it is unpickled, run, or written into a kernel."""

import functools
import io
import json
import os
import pickle
import sys
from unittest import mock

import httpx
import numpy as np
import pytest

import feedline
from feedline import fn, math
from feedline_server.data.listing.listing import ListingBuilder
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.engine.device import GpuStream
from feedline_server.ops.elementwise import on_cpu
from feedline_server.user_code.packages import Packages
from tests import extensions
from tests.emulation import emulated_gpu
from tests.support import noise, outputs_of


class MakesAFolder:
    """When it is unpickled."""

    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def snapshot_with(**columns):
    builder = ListingBuilder(lambda count: None)
    for name in ("a.jpg", "b.jpg"):
        builder.add(name, 0, 1)
    arrays, buffer = dict(np.load(io.BytesIO(dump_snapshot([builder.finish()])))), io.BytesIO()
    np.savez(buffer, **arrays | {f"0.{name}": column for name, column in columns.items()})
    return buffer.getvalue()


def test_a_pickle_is_not_unpickled(service, tmp_path):
    trap = MakesAFolder(tmp_path / "ran")
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        with pytest.raises(feedline.ArgumentError):
            service.client.register("pickled", pickle.dumps(trap, protocol))
        with pytest.raises(feedline.ArgumentError):
            feedline.Pipeline.deserialize(pickle.dumps(trap, protocol))
    url = f"{service.url}/internal/v1/versions/{service.client.describe('train')['version']}/snapshot"
    for snapshot in (pickle.dumps(trap), snapshot_with(names=np.array([trap]))):
        assert "is damaged" in httpx.put(url, content=snapshot, trust_env=False, timeout=60).json()["detail"]
    assert not (tmp_path / "ran").exists()


def test_a_python_function_is_not_sent(client):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.external_source(lambda: [np.zeros(1)]))
    with pytest.raises(feedline.ArgumentError, match="external_source"):
        client.register("calls-back", pipeline)


def calling(function, op="python_function", **kwargs):
    """A pipeline's JSON form, which nothing has checked."""
    args = {"function" if op == "python_function" else "operator": function, "kwargs": json.dumps(kwargs)}
    node = {"op": op, "inputs": [1] * (op != "python_function"), "args": args, "outputs": ["y"]}
    return json.dumps({"batch_size": 1, "nodes": [node], "outputs": ["y"]})


@pytest.mark.parametrize("op", ["python_function", "custom_operator"])
def test_a_worker_runs_no_package_by_default(client, tmp_path, op):
    with pytest.raises(feedline.ArgumentError, match=r"--allow-package os; the worker on \S+ allows none"):
        client.register("by-path", calling("os:mkdir", op, path=str(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("function", [lambda: 1, functools.partial(extensions.scaled, 1), "__main__:main"])
def test_by_default_a_service_takes_no_code(client, function):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.python_function(function=function))
    assert len(pipeline.serialize()) < 600
    with pytest.raises(feedline.ArgumentError, match="--allow-code"):
        client.register("unnamed", pipeline)


def test_loading_a_pipeline_does_not_trust_its_code(tmp_path):
    with pytest.raises(feedline.ArgumentError, match="set FEEDLINE_ALLOW_PACKAGE=os"):
        feedline.Pipeline.deserialize(calling("os:mkdir", path=str(tmp_path / "ran"))).run()
    assert not (tmp_path / "ran").exists()
    own = feedline.Pipeline(1)
    own.set_outputs(fn.python_function(4, function=extensions.scaled))
    assert list(feedline.Pipeline.deserialize(own.serialize()).run()[0]) == [8]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("shop_floor:f", "is not in an allowed package"),
        ("shop:f", "is not in an allowed package"),
        ("shop.tools_too:f", "is not in an allowed package"),
        ("shop.tools.__main__:f", "exists only in the program"),
        ("shop.tools:mkdir", "defined in posix, which is not in an allowed package"),
        ("shop.tools:wrapped", "defined in posix"),
        ("shop.tools:bound", "defined in functools"),
        ("shop.tools:File", "is a class, and no feedline.custom.Operator"),
        ("shop.tools:os", "defined in no module"),
        ("shop.tools:__getattr__", "a name of Python's own"),
        ("shop.tools:shop_floor", "has no 'shop_floor' in shop.tools"),
        ("shop.tools.os:mkdir", "has no module 'shop.tools.os'"),
        ("shop.tools.broken:f", r"importing shop.tools.broken raised ModuleNotFoundError at broken.py:1: .*'absent'"),
    ],
)
def test_an_allowed_package_exposes_only_its_own_code(tmp_path, monkeypatch, path, words):
    tools = (
        "import functools, io, os\nfrom os import mkdir\nbound = functools.partial(mkdir)\n"
        "wrapped = functools.wraps(mkdir)(lambda path: mkdir(path))\n"
        "def __getattr__(name): return __import__(name)\ndef f(): pass\nclass File(io.FileIO): pass"
    )
    (tmp_path / "shop/tools").mkdir(parents=True)
    (tmp_path / "shop/tools/__init__.py").write_text(tools)
    (tmp_path / "shop/tools/broken.py").write_text("import absent")
    for name in ("shop_floor.py", "shop/tools_too.py", "shop/tools/__main__.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        packages = Packages(["shop.tools"])
        with pytest.raises(feedline.ArgumentError, match=words):
            packages.find(path, "y")
        assert packages.find("shop.tools:f", "y").__name__ == "f"
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "columns",
    [
        {"name_ends": np.array([5])},
        {"name_ends": np.array([5, 11])},
        {"name_ends": np.array([11, 10])},
        {"name_ends": np.array([-1, 10])},
        {"name_ends": np.array([5.0, 10.0])},
        {"labels": np.zeros((2, 1), np.int32)},
        {"sizes": np.array([1, -1])},
        {"sizes": np.array(2)},
    ],
    ids=str,
)
def test_a_snapshot_cannot_send_the_native_reader_out_of_bounds(columns):
    assert load_snapshot(snapshot_with())[0].name(1) == "b.jpg"
    with pytest.raises(feedline.StateError, match="is damaged"):
        load_snapshot(snapshot_with(**columns))


def compute_with(device, text, layout, number):
    """Each kind of kernel, with these in every place where a pipeline's author may write freely."""
    x = fn.external_source(lambda: noise([(12, 12, 3)]), layout="HWC", name=f"{text}0")
    image = fn.crop_mirror_normalize(fn.resize(x, size=[8, 8], name=f"{text}1"), mean=[number], name=f"{text}2")
    y = fn.reshape(x, layout=layout, name=f"{text}3")
    results = (
        image,
        math.clamp(y * number + fn.constant(fdata=number, name=f"{text}4"), -number, number),
        fn.reductions.sum(y, axis_names=layout[0], name=f"{text}5"),
        fn.cat(y, y, axis_name=layout[1], name=f"{text}6"),
        fn.pad(y, fill_value=number, shape=[16], axis_names=layout[0], name=f"{text}7"),
        fn.lookup_table(y, default_value=number, name=f"{text}8"),
        fn.filter(x, np.full((3, 3), number, np.float32), name=f"{text}9"),
    )
    names = [f"{text}{place}" for place in range(len(results))]
    results = results[1:2] if device == "cpu" else results  # nothing else writes code there
    outputs_of(device, results, 1, prefetch_queue_depth=1, output_names=names[: len(results)])


AUTHORS = [("plain", "ABC", 2.5), ('"); __import__("os") /*\n#include <x>\n{0}', '#"\\', 31337.25)]


def test_gpu_source_does_not_depend_on_what_an_author_writes():
    sources = []
    for author in AUTHORS:
        with emulated_gpu(), mock.patch.object(GpuStream, "launch") as launch:
            compute_with("emulated", *author)
        sources.append({call.args[0].source() for call in launch.call_args_list})
    assert sources[0] == sources[1] and len(sources[0]) >= 7


def test_cpu_source_does_not_depend_on_what_an_author_writes(monkeypatch):
    sources = []
    for author in AUTHORS:
        with mock.patch.object(on_cpu, "exec", create=True, wraps=exec) as run:
            monkeypatch.setattr(on_cpu, "_loops", on_cpu.Loops(on_cpu._write_loop))
            compute_with("cpu", *author)
        sources.append({call.args[0] for call in run.call_args_list})
    assert sources[0] == sources[1] and sources[0]

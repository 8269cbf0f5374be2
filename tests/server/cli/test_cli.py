import json
import re
import signal
import socket

import psutil
import pytest

from tests.harness.processes import has_ended
from tests.harness.rest import GRAPH
from tests.harness.service import Daemon, eventually, feedline_says


@pytest.mark.parametrize(
    "command", ["demo", "serve", "control", "worker", "register", "list", "bench", "doctor", "prune"]
)
def test_every_flag_has_help_and_a_variable(command):
    text = " ".join(feedline_says(command, "--help").partition("Options:")[2].split())
    flags = set(re.findall(r"--([a-z-]+)", text)) - {"help"}
    assert flags and {f"FEEDLINE_{flag.upper().replace('-', '_')}" for flag in flags} == set(
        re.findall(r"FEEDLINE_\w+", text)
    )


def test_the_demo(data_root):
    assert re.search(r"4 photographs.*\(64, 3, 224, 224\).*\d images/s", feedline_says("demo", "--seconds", 0), re.S)
    assert "53 samples in 4 classes" in feedline_says("demo", data_root / "train", FEEDLINE_SECONDS="0")


@pytest.mark.slow
def test_the_demo_on_an_empty_folder(tmp_path):
    assert f"{tmp_path} has no samples" in feedline_says("demo", tmp_path, status=1)


def test_register_and_list(service, tmp_path):
    (tmp_path / "graph.json").write_text(json.dumps(GRAPH))
    (tmp_path / "graph.py").write_text("from tests.support import recipe\ndef broken():\n    return 1 / 0\n")

    def register(source, status=0):
        return feedline_says("register", "typed", tmp_path / source, status=status, FEEDLINE_CONTROL=service.url)

    assert "images: float16 [3, 224, 224] CHW" in register("graph.json")
    assert "images: float16 [3, 64, 64] CHW" in register("graph.py:recipe")
    assert "Did you mean 'recipe'" in register("graph.py:recipie", status=1)
    assert "graph.py, line 3: ZeroDivisionError" in register("graph.py:broken", status=1)
    assert "cannot read" in register("missing.json", status=1)
    assert re.search(
        rf"typed +\w+ +ready +53.*{service.address}", feedline_says("list", "--control", service.url), re.S
    )


TRITON_MODEL = """
import feedline as dali
from feedline.plugin.triton import autoserialize

@autoserialize
@dali.pipeline_def(batch_size=4, num_threads=1, device_id=0)
def pipe():
    return dali.fn.external_source(name="INPUT_0") + 1
"""


def test_register_finds_the_pipeline_that_is_marked_for_triton(service, tmp_path):
    def register(*arguments, status=0):
        return feedline_says("register", *arguments, status=status, FEEDLINE_CONTROL=service.url)

    (model := tmp_path / "adding/1/dali.py").parent.mkdir(parents=True)
    model.write_text(TRITON_MODEL)
    assert re.match(r"adding is ready .*takes INPUT_0", register(model))
    model.write_text(TRITON_MODEL.replace("@autoserialize", ""))
    assert "mark just one with @autoserialize" in register("named", model, status=1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_serve_takes_its_workers_with_it(data_root, tmp_path_factory, stop):
    folder = tmp_path_factory.mktemp("serve")
    variables = {"FEEDLINE_PORT": "0", "FEEDLINE_DATA_ROOT": str(data_root), "FEEDLINE_SOCKET_DIR": str(folder)}
    with Daemon("serve", "--state-dir", folder, "--workers", 2, env=variables | {"CUDA_VISIBLE_DEVICES": ""}) as serve:
        serve.wait_for("serving at")
        assert serve.log.count("computes on the CPU, because no GPU can be used") == 2
        workers = psutil.Process(serve.process.pid).children()
        assert len(workers) == len(list(folder.glob("*.sock"))) == 2
        serve.process.send_signal(stop)
        assert serve.process.wait() == (-stop if stop == signal.SIGKILL else 0)
        eventually(lambda: all(map(has_ended, workers)))
        assert not list(folder.glob("*.sock")) and "Traceback" not in serve.log


@pytest.mark.slow
def test_ctrl_c_ends_the_demo_quietly():
    with Daemon("demo", "--seconds", 1000) as demo:
        demo.wait_for("Batch")
        (worker,) = psutil.Process(demo.process.pid).children()
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait() == 130
        assert "Traceback" not in demo.log and not worker.is_running()


@pytest.mark.slow
def test_what_stops_a_daemon_from_starting(data_root, tmp_path):
    serve = ["serve", "--state-dir", tmp_path, "--data-root"]
    assert "is not a folder" in feedline_says(*serve, tmp_path / "missing", "--port", 0, status=1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in feedline_says(*serve, data_root, "--port", taken.getsockname()[1], status=1)
    no_gpu = feedline_says(*serve, data_root, "--port", 0, "--device", "gpu", status=1, CUDA_VISIBLE_DEVICES="")
    assert "a GPU was asked for, but none can be used" in no_gpu

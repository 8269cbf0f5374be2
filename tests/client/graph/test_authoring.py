import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def, types
from tests.support import ROOT, recipe


def images():
    return fn.decoders.image(fn.readers.file(file_root="train")[0])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: fn.resize(images(), sise=3), "unknown argument 'sise'. Did you mean 'size'?"),
        (lambda: fn.resize(images(), size="big"), "each item of 'size' must be a finite number, not 'big'"),
        (lambda: fn.resize(images(), size=float("nan")), "finite number, not nan"),
        (lambda: fn.resize(images(), size=3, mode="fit"), "one of 'default', 'stretch'"),
        (lambda: fn.resize(images(), size=3, interp_type=types.UINT16), "one of 'nn', 'linear'"),
        (lambda: fn.resize(images(), size=3, antialias=fn.random.coin_flip()), "cannot differ between samples"),
        (lambda: fn.resize(images(), images(), size=3), "takes 1 input (images), but got 2"),
        (lambda: fn.resize(images(), size=3, device="tpu"), "'device' must be one of"),
        (lambda: fn.crop(images(), crop_pos_x=2), "from 0 to 1, not 2"),
        (lambda: fn.cast(images()), "'dtype' is required"),
        (lambda: fn.decoders.image(tuple(fn.readers.file(file_root="."))), "Unpack them"),
        (lambda: fn.decoders.imag(), "Did you mean 'decoders.image'?"),
        (lambda: fn.external_source([1], cycle="yes"), "'cycle' must be"),
        (lambda: fn.external_source(lambda: 1, cycle=True), "can start again"),
    ],
)
def test_a_mistake_is_refused_on_the_line_that_makes_it(write, message):
    with pytest.raises(feedline.ArgumentError) as caught:
        write()
    assert f"test_authoring.py:{write.__code__.co_firstlineno}" in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "'batch_size' is required"),
        ({"batch_size": 1, "sead": 1}, "Did you mean 'seed'"),
        ({"batch_size": 1, "prefetch_queue_depth": {"cpu_size": 2}}, "gpu_size' is required"),
        ({"batch_size": 1, "output_names": ["a", "b"]}, "2 names for 1 outputs"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        pipeline_def(**settings)(images)()


def test_a_node_is_not_a_condition():
    with pytest.raises(feedline.ArgumentError, match="cannot be a condition"):
        bool(fn.random.coin_flip())


def test_settings_in_the_call_win_and_reach_a_function_that_names_them():
    @pipeline_def(batch_size=2, seed=1, exec_dynamic=True)
    def graph(size, seed=None):
        return fn.resize(images(), size=size, resize_x=seed or 0)

    document = graph(5, batch_size=3, seed=9).to_dict()
    assert (document["batch_size"], document["seed"]) == (3, 9)
    assert document["nodes"][-1]["args"] == {"size": [5.0], "resize_x": 9.0}


def test_values_have_one_spelling_and_defaults_are_left_out():
    def args(**given):
        pipeline = pipeline_def(lambda: fn.crop_mirror_normalize(images(), **given), batch_size=1)()
        return pipeline.to_dict()["nodes"][-1]["args"]

    assert (
        args(dtype=types.FLOAT16, mean=(1, 2, 3), std=1, mirror=True, output_layout=types.NCHW)
        == args(dtype=np.float16, mean=np.arange(1, 4), mirror=np.int64(1))
        == {"dtype": "float16", "mean": [1.0, 2.0, 3.0], "mirror": 1}
    )


def test_the_json_form_does_not_depend_on_the_rank_or_on_earlier_graphs():
    assert recipe(device_id=0, num_threads=2).serialize() == recipe(device_id=3).serialize()


def test_serialize_and_deserialize(tmp_path):
    data = recipe().serialize(filename=tmp_path / "pipeline.json")
    assert feedline.Pipeline.deserialize(data).to_dict() == json.loads(data)
    assert feedline.Pipeline.deserialize(filename=tmp_path / "pipeline.json", batch_size=3).batch_size == 3


def test_operators_have_real_signatures():
    assert inspect.signature(fn.crop_mirror_normalize).parameters["dtype"].default is types.FLOAT
    assert "mirror: Unless 0" in fn.crop_mirror_normalize.__doc__


def test_generated_files_are_up_to_date():
    subprocess.run([sys.executable, ROOT / "tools/generate_operators.py", "--check"], check=True)


def test_the_client_loads_no_server_or_framework():
    script = "import sys, feedline; feedline.fn.random.normal(); feedline.connect(); print(*sys.modules)"
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    }
    assert "feedline" in loaded
    assert not loaded & {"feedline_server", "cupy", "cuda", "fastapi", "numba", "PIL", "torch", "sqlalchemy"}

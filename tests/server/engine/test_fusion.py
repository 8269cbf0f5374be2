import functools
from unittest import mock

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline_server.engine import local
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program
from feedline_server.engine.device import GpuStream
from tests.emulation import emulated_gpu
from tests.support import MEAN, STD, apply, assert_same, noise, recipe, run_on


def coin():
    return fn.random.coin_flip()


def place():
    return fn.random.uniform(range=[0, 1])


STEPS = {
    "flip": lambda x: fn.flip(x, horizontal=coin(), vertical=coin()),
    "crop": lambda x: fn.crop(x, crop=[25, 27], crop_pos_x=place(), out_of_bounds_policy="trim_to_shape"),
    "pad": lambda x: fn.crop(x, crop=[36, 33], crop_pos_y=place(), out_of_bounds_policy="pad", fill_values=9),
    "resize": lambda x: fn.resize(x, resize_shorter=fn.random.uniform(range=[20, 50])),
    "cubic": lambda x: fn.resize(x, size=[31, 40], interp_type=types.INTERP_CUBIC, dtype=types.FLOAT),
    "rrc": lambda x: fn.random_resized_crop(x, size=[30, 34]),
    "cmn": lambda x: fn.crop_mirror_normalize(x, mirror=coin(), mean=MEAN, std=STD, scale=40, dtype=types.FLOAT16),
    "tint": lambda x: fn.crop(x, crop=[60, 45], out_of_bounds_policy="pad", fill_values=[-3, 7.5, 300]),
    "padding_cmn": lambda x: fn.crop_mirror_normalize(x, crop=[40, 40], out_of_bounds_policy="pad", mean=MEAN),
    "widening_cmn": lambda x: fn.crop_mirror_normalize(x, pad_output=True, mean=5),
    "varying_cmn": lambda x: fn.crop_mirror_normalize(x, mean=place()),
    "casting_crop": lambda x: fn.crop(x, crop=[50, 40], dtype=types.FLOAT),
    "cast": lambda x: fn.cast(x, dtype=types.INT16),
}
# Each chain, and the number of kernels that it should take.
CHAINS = {
    "crop resize flip cmn cast": 1,
    "flip crop flip rrc crop cmn flip crop": 1,
    "flip cubic pad flip crop cast": 1,
    "pad crop flip": 1,
    "resize cast flip": 1,
    "pad resize cmn": 2,
    "resize cubic": 2,
    "pad cmn": 1,
    "resize tint crop flip cmn cast": 1,
    "cubic tint cmn": 1,
    "pad pad cmn": 2,
    "pad padding_cmn": 2,
    "pad widening_cmn": 2,
    "pad varying_cmn": 2,
    "tint casting_crop": 2,
    "cast flip cast": 2,
}


def graph_of(chain):
    return lambda x: functools.reduce(lambda node, step: STEPS[step](node), chain.split(), x)


@pytest.mark.parametrize("chain", CHAINS)
def test_fusion_changes_no_byte(device, chain, monkeypatch):
    images = noise([(40, 60, 3), (70, 21, 3), (13, 13, 3)] * 2)
    fused = apply(device, graph_of(chain), images)
    monkeypatch.setattr(local, "Program", functools.partial(Program, fuse=False))
    assert_same(fused, apply(device, graph_of(chain), images))


@pytest.mark.parametrize("chain", CHAINS)
def test_how_many_kernels_a_chain_takes(chain):
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(graph_of(chain)(fn.decoders.image(fn.readers.file(file_root=".")[0])))
    program = Program(CheckedGraph(pipeline.to_dict()), on_gpu=True)
    assert len(set(program.operators) - program.in_host_stage) == 1 + CHAINS[chain]  # with the decoder


def test_a_value_with_several_readers_is_computed_for_all(device):
    images = noise([(6, 6, 3), (8, 7, 3)])
    source = fn.external_source(lambda: images, layout="HWC")
    flipped = fn.flip(source if device == "cpu" else source.gpu())
    pipeline = feedline.Pipeline(2, seed=0)
    pipeline.set_outputs(flipped, fn.flip(flipped), flipped, source)
    mirrored = [image[:, ::-1] for image in images]
    for got, want in zip(run_on(device, pipeline), [mirrored, images, mirrored, images], strict=True):
        assert_same(list(got), want)


def test_the_recipe_is_one_launch_after_the_decoder(data_root):
    with emulated_gpu() as cupy, mock.patch.object(GpuStream, "launch") as launch:
        pipeline = recipe(data_root / "train")
        pipeline.build()
        engine = pipeline._run._engine
        batch = engine._prepare({}, engine._cursor.take)
        target = cupy.empty(batch.nbytes, np.uint8)
        engine._engine.start(batch, target.data.ptr)
    kernels = [call.args[0] for call in launch.call_args_list]
    assert [kernel.name for kernel in kernels if "decoders" not in kernel.file.parts] == ["map_images"]


def test_cpu_and_gpu_agree_on_the_recipe(device, data_root, monkeypatch):
    def first_batch(device):
        if device == "cpu":
            monkeypatch.setattr(local, "choose_gpu", lambda *_: (None, "the CPU"))
        return run_on(device, recipe(data_root / "train", num_threads=1 if device == "cpu" else 3))

    (images, labels), (cpu_images, cpu_labels) = first_batch(device), first_batch("cpu")
    assert_same(list(labels), list(cpu_labels))
    assert_same(list(images), list(cpu_images), atol=0 if device == "cpu" else 1.2 / min(STD))
    assert (images.as_array() != cpu_images.as_array()).mean() < 0.005

"""What scripts that were written for DALI import and pass."""

import concurrent.futures

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline._graph.catalogue import catalogue
from feedline._graph.dali.names import dali_operators
from feedline.pipeline import Pipeline, pipeline_def
from tests.support import ROOT


def node_of(result):
    return pipeline_def(lambda: result, batch_size=1)().to_dict()["nodes"][-1]


def test_a_deprecated_name_is_the_present_function():
    from feedline.fn import file_reader
    from feedline.fn.experimental import decoders

    assert (file_reader, fn.coin_flip, fn.uniform) == (fn.readers.file, fn.random.coin_flip, fn.random.uniform)
    assert fn.image_decoder is fn.experimental.decoders.image is decoders.image is fn.decoders.image


@pytest.mark.parametrize(
    "name", ["dump_image", "optical_flow", "experimental.inputs.video", "experimental.readers.fits"]
)
def test_an_operator_that_only_dali_has_is_refused_as_such(name):
    with pytest.raises(feedline.ArgumentError, match=rf"unknown operator 'fn.{name}'. DALI has it"):
        eval(f"fn.{name}")


def test_deprecated_arguments():
    x = fn.external_source(name="x")
    old = fn.crop_mirror_normalize(x, output_dtype=types.FLOAT16, image_type=types.RGB, seed=3)
    assert node_of(old)["args"] == {"dtype": "float16"}
    assert node_of(fn.decoders.image_random_crop(x, memory_stats=True, seed=3))["args"] == {"seed": 3}
    with pytest.raises(feedline.ArgumentError, match="'output_dtype' is an older name for 'dtype'"):
        fn.crop_mirror_normalize(x, output_dtype=types.FLOAT16, dtype=types.UINT8)
    with pytest.raises(feedline.ArgumentError, match="unknown argument 'image_type'"):
        fn.decoders.image(x, image_type=types.GRAY)


@pytest.mark.parametrize("text", [str, np.str_, " {}\n".format])
def test_numbers_may_come_as_text_as_from_a_list_file_or_the_environment(text):
    def nodes(spell):
        _, labels = fn.readers.file(files=["1", "2"], labels=[spell(-3), 4], shard_id=spell(1), num_shards=spell(2))
        return node_of(labels)["args"], node_of(fn.random.uniform(range=(spell(1e-5), spell(2))))["args"]

    assert nodes(text) == nodes(lambda number: number)
    assert nodes(text)[0]["files"] == ["1", "2"]
    for label in ("cat", "1.5"):
        with pytest.raises(feedline.ArgumentError, match=f"'labels' must be an integer .*, not .*'{label}'"):
            fn.readers.file(files=["a", "b"], labels=[text(1), label])


def test_a_window_in_seconds_times_a_rate_loses_its_fraction():
    sound = fn.external_source(name="x")
    result = fn.spectrogram(sound, nfft=1024, window_length=0.025 * 22050, window_step=np.float32(0.01) * 22050)
    assert node_of(result)["args"] == {"nfft": 1024, "window_length": 551, "window_step": 220}
    with pytest.raises(feedline.ArgumentError, match=r"'window_length' must be an integer .*, not 0\.025"):
        fn.spectrogram(sound, window_length=0.025)


def test_the_current_pipeline_is_this_threads_innermost():
    @pipeline_def(batch_size=5)
    def graph(fail=False):
        with concurrent.futures.ThreadPoolExecutor() as other:
            assert other.submit(Pipeline.current).result() is None
        return Pipeline.current().max_batch_size // (not fail)

    with Pipeline(1) as outer:
        assert graph().to_dict()["nodes"][0]["args"]["idata"] == [5]
        with pytest.raises(ZeroDivisionError):
            graph(fail=True)
        assert Pipeline.current() is outer
    assert Pipeline.current() is None


@pipeline_def(batch_size=2, enable_checkpointing=True, seed=0)
def two_outputs():
    return fn.external_source(name="x", layout="W"), fn.random.uniform(range=[3, 4])


def test_outputs_that_are_as_declared_are_unchanged():
    samples = [np.ones(2, np.float32), np.ones(3, np.float32)]
    declared = two_outputs(output_dtype=types.FLOAT, output_ndim=[1, 0], output_layout=["W", None])
    for got, want in zip(declared.run(x=samples), two_outputs().run(x=samples), strict=True):
        assert ([a.tolist() for a in got], got.layout()) == ([a.tolist() for a in want], want.layout())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"output_dtype": [types.INT32, None]},
            "output 0 has the dtype 'float32', but 'output_dtype' declares 'int32'",
        ),
        ({"output_ndim": 1}, "output 1 has the ndim '0'"),
        ({"output_layout": ["C", None]}, "output 0 has the layout 'W'"),
        ({"output_ndim": [1]}, "output_ndim has 1 items for 2 outputs"),
        ({"output_dtype": "real"}, "'output_dtype' must be one of"),
    ],
)
def test_settings_that_are_refused(settings, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        two_outputs(**settings).run(x=np.ones((2, 3), np.float32))


def test_a_function_keeps_a_parameter_that_is_named_like_a_declaration():
    @pipeline_def(batch_size=1)
    def graph(output_dtype):
        return fn.zeros(dtype=output_dtype), 1

    assert [output.dtype for output in graph(output_dtype=types.FLOAT16).run()] == [types.FLOAT16, types.INT32]


def test_to_dali_type():
    assert list(map(types.to_dali_type, [np.float32, np.dtype("u2"), "bool"])) == [
        types.FLOAT,
        types.UINT16,
        types.BOOL,
    ]
    with pytest.raises(feedline.ArgumentError, match="must be one of"):
        types.to_dali_type(np.complex64)


def test_the_page_has_a_row_for_each_of_dalis_operators():
    lines = (ROOT / "docs/reference/dali-operators.md").read_text().splitlines()
    rows = {line.split("`")[1].removeprefix("fn."): line for line in lines if line.startswith("| `fn.")}
    assert rows.keys() == dali_operators().keys()
    assert all(("[yes]" in rows[name]) == (name in catalogue()) for name in ("resize", "dump_image", "readers.coco"))
    assert "[yes]" in rows["image_decoder"] and "`preprocessed_annotations`" in rows["readers.coco"]

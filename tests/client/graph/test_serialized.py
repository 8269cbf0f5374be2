"""DALI's serialized pipelines, as it recorded them and with changes. None of this needs DALI."""

import contextlib
import json

import numpy as np
import pytest

import feedline
from feedline._graph.dali import wire
from feedline.plugin._feed import gpu_hints
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.client.graph.serialized import ENTRIES, FOLDER, arrays, assert_as_recorded, each, stored


def load(data, **settings):
    return feedline.Pipeline.deserialize(data, **settings)


def op_named(message, schema):
    return next(op for op in message.op if op.name == schema.encode())


def give(op, name, value):
    kind, field = {str: (b"string", "strings"), int: (b"int64", "ints"), bool: (b"bool", "bools")}[type(value)]
    values = [value.encode() if isinstance(value, str) else value]
    op.args.add(name=name.encode(), type=kind, is_vector=False, **{field: values})


@pytest.mark.slow
@each(ENTRIES)
def test_recorded_pipeline(entry, device, monkeypatch):
    monkeypatch.chdir(FOLDER)
    message = wire.parse(stored(entry["file"]))
    if device != "cpu":
        for output in message.pipe_outputs:
            output.device = b"gpu"
    pipeline = load(message.SerializeToString())
    assert pipeline.batch_size == entry["batch_size"]
    for iteration in entry["iterations"]:
        for name, given in iteration["inputs"].items():
            pipeline.feed_input(name, arrays(given["samples"]), given["layout"])
        for got, want in zip(pipeline.run(), iteration["outputs"], strict=True):
            assert (got.layout(), len(got)) == (want["layout"], len(want["shapes"]))
            assert_as_recorded(list(got), want)
    assert (pipeline._run._engine._engine.gpu is not None) == (device != "cpu")


@each(ENTRIES)
def test_the_translation_is_json_that_the_server_takes(entry):
    document = load(None, filename=FOLDER / entry["file"]).to_dict()
    written = CheckedGraph(json.loads(json.dumps(document, allow_nan=False))).document.to_json()
    assert written == document


def test_the_usual_training_pipeline_keeps_its_numbers_names_and_hints():
    pipeline = load(stored("resnet50_train.pb"), batch_size=64)
    nodes = {node["op"]: node for node in pipeline.to_dict()["nodes"]}
    assert pipeline.batch_size == 64
    assert nodes["readers.file"]["name"] == "Reader" and "name" not in nodes["resize"]
    assert nodes["crop_mirror_normalize"]["args"] == {
        "mirror": {"ref": nodes["random.coin_flip"]["outputs"][0]},
        "mean": [123.675, 116.28, 103.53],
        "std": [58.395, 57.12, 57.375],
        "crop": [224, 224],
    }
    assert [nodes[op].get("device") for op in ("readers.file", "decoders.image_random_crop", "resize")] == [
        None,
        "mixed",
        "gpu",
    ]
    assert gpu_hints(pipeline) == [True, True]  # the labels too, by their final .gpu()
    assert gpu_hints(load(stored("read_decode.pb"))) == [False, False]


def test_all_that_is_lacking_is_in_one_message():
    message = wire.parse(stored("resnet50_train.pb"))
    op_named(message, "random__CoinFlip").name = b"OpticalFlow"
    op_named(message, "Resize").name = b"resize"  # a plugin's operator is not Feedline's of that name
    decoder, last = op_named(message, "decoders__ImageRandomCrop"), op_named(message, "CropMirrorNormalize")
    give(decoder, "sharpen", True)
    give(decoder, "denoise", 2)
    give(last, "out_of_bounds_policy", "mirror")
    last.input.add(name=last.input[-1].name, device=b"cpu", is_argument_input=True, arg_name=b"pad_output")
    with pytest.raises(feedline.ArgumentError) as caught:
        load(message.SerializeToString())
    listed = [line.strip() for line in str(caught.value).splitlines()[1:-1]]
    assert sorted((line.partition(" (")[0], line.partition("): ")[2][:35]) for line in listed) == [
        ("'resize'", "the operator is missing."),
        ("fn.crop_mirror_normalize", "'out_of_bounds_policy' must be one "),
        ("fn.crop_mirror_normalize", "'pad_output' cannot differ between "),
        ("fn.decoders.image_random_crop", "the argument 'denoise' is missing."),
        ("fn.decoders.image_random_crop", "the argument 'sharpen' is missing."),
        ("fn.optical_flow", "the operator is missing."),
    ]


def test_deprecated_schemas_and_arguments_give_the_same_graph():
    message = wire.parse(stored("resnet50_train.pb"))
    for present, old in [("readers__File", b"FileReader"), ("random__CoinFlip", b"CoinFlip")]:
        op_named(message, present).name = old
    decoder = op_named(message, "decoders__ImageRandomCrop")
    decoder.name = b"ImageDecoderRandomCrop"
    give(decoder, "memory_stats", True)
    give(op_named(message, "Resize"), "seed", 3)
    assert load(message.SerializeToString()).to_dict() == load(stored("resnet50_train.pb")).to_dict()


def test_seeds_and_queue_depths_are_kept():
    message = wire.parse(stored("resnet50_train.pb"))
    message.seed, message.prefetch_queue_depth_cpu, message.prefetch_queue_depth_gpu = 2**40, 5, 3
    give(op_named(message, "random__CoinFlip"), "seed", 0)
    document = load(message.SerializeToString()).to_dict()
    assert (document["seed"], document["prefetch_queue_depth"]) == (2**40, {"cpu_size": 5, "gpu_size": 3})
    assert [node["args"] for node in document["nodes"] if node["op"] == "random.coin_flip"] == [{"seed": 0}]


@pytest.mark.parametrize(
    ("key", "right", "wrong", "found"),
    [("dtype", 9, 0, "float32"), ("ndim", 2, 0, "2"), ("layout", b"HW", b"WH", "HW")],
)
def test_what_was_declared_of_an_output_is_checked(key, right, wrong, found):
    message = wire.parse(stored("constants.pb"))
    setattr(message.pipe_outputs[1], key, right)
    CheckedGraph(load(message.SerializeToString()).to_dict())
    setattr(message.pipe_outputs[1], key, wrong)
    with pytest.raises(feedline.ArgumentError, match=f"output 1 has the {key} '{found}', but 'output_{key}' declares"):
        load(message.SerializeToString()).build()


def test_a_truncated_file_is_refused_unless_it_ends_as_an_older_dalis_does():
    data = stored("read_decode.pb")
    older = len(data) - 10  # without five settings of the executor
    assert load(data[:older]).to_dict() == load(data).to_dict()
    for length in set(range(1, len(data))) - {older}:
        with pytest.raises(feedline.ArgumentError, match="cut short or damaged"):
            load(data[:length])


def test_random_bytes_are_refused_as_neither_form():
    random = np.random.default_rng(0)
    for first in set(range(256)) - set(b'{"'):
        with pytest.raises(feedline.ArgumentError, match=r"DALI|not valid JSON: Extra data"):
            load(bytes([first]) + random.bytes(200))


@pytest.mark.slow
@each(ENTRIES)
def test_a_changed_byte_gives_a_graph_or_one_of_feedlines_errors(entry):
    random, data = np.random.default_rng(0), stored(entry["file"])
    for place in random.integers(len(data), size=300):
        changed = bytearray(data)
        changed[place] = random.choice([random.integers(256), random.integers(12), changed[place] ^ 1])
        with contextlib.suppress(feedline.FeedlineError):
            CheckedGraph(json.loads(load(bytes(changed)).serialize()))

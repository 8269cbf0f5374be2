"""`op([images, masks])` treats all its inputs alike."""

import json

import numpy as np
import pytest

import feedline
from feedline import ArgumentError, fn, pipeline_def, types
from feedline._graph.catalogue import catalogue
from feedline._graph.dali import wire
from tests.client.graph.serialized import stored
from tests.support import assert_same, compute, noise

IMAGES = noise([(30, 40, 3)] * 6)
MASK = np.int32([[0, 1, 0, 2, 0, 3], [0, 0, 0, 0, 0, 0], [4, 0, 5, 0, 6, 0]])
BOXES = np.float32([[0.1, 0.1, 0.6, 0.7], [0.3, 0.4, 0.9, 0.9]])
# For each operator that draws and takes an input: one sample of it, and the arguments.
DRAWING = {
    "batch_permutation": (MASK, {}),
    "decoders.image_random_crop": (np.frombuffer(b"P6 40 30 255\n" + IMAGES[0].tobytes(), np.uint8), {}),
    "jitter": (IMAGES[0], {}),
    "noise.gaussian": (IMAGES[0], {}),
    "noise.salt_and_pepper": (IMAGES[0], {}),
    "noise.shot": (IMAGES[0], {}),
    "random.beta": (MASK, {}),
    "random.choice": (np.arange(100), {}),
    "random.coin_flip": (MASK, {}),
    "random.normal": (MASK, {}),
    "random.uniform": (MASK, {}),
    "random_bbox_crop": (BOXES, {"scaling": [0.3, 0.9], "allow_no_crop": False}),
    "random_crop_generator": (np.int64([30, 40]), {}),
    "random_resized_crop": (IMAGES[0], {"size": [8, 8]}),
    "roi_random_crop": (IMAGES[0], {"crop_shape": [9, 9, 3], "roi_start": [12, 12, 0], "roi_shape": [2, 2, 3]}),
    "segmentation.random_mask_pixel": (MASK, {}),
    "segmentation.random_object_bbox": (MASK, {}),
    "ssd_random_crop": (IMAGES[0], {"num_attempts": 20}),
}
FURTHER_INPUTS = {"ssd_random_crop": (BOXES, np.int32([1, 2]))}


def operator(package, name):
    group, _, last = name.rpartition(".")
    return getattr(getattr(package.fn, group) if group else package.fn, last)


def pair_and_another(package, name, /, **options):
    """The first output of a call on two equal inputs, and that of a second call."""
    sample, args = DRAWING[name]
    nodes = [package.types.Constant(sample, layout="HWC" if sample.ndim == 3 else None) for _ in range(3)]
    call, more = operator(package, name), [package.types.Constant(each) for each in FURTHER_INPUTS.get(name, ())]
    pair, other = call(nodes[:2], *more, **args, **options), call(nodes[2], *more, **args)
    return (*pair[0], other[0]) if isinstance(other, list) else (*pair, other)


def lists(pipeline):
    return [[sample.tolist() for sample in output] for output in pipeline.run()]


def test_every_operator_that_draws_is_covered():
    # Only the functions of `fn` take lists of inputs.
    in_fn = [schema for schema in catalogue().values() if not schema.syntax]
    drawing = {schema.name for schema in in_fn if any(arg.name == "draw_group" for arg in schema.args)}
    user_code = {"python_function", "dl_tensor_python_function", "custom_operator", "readers.dataset"}
    assert drawing - DRAWING.keys() == user_code


@pytest.mark.parametrize("name", DRAWING)
def test_one_call_makes_one_draw(name):
    first, second, other = lists(pipeline_def(pair_and_another)(feedline, name, batch_size=8, seed=1))
    assert first == second != other


@pytest.mark.dali
@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"name": "both"}])
@pytest.mark.parametrize("name", sorted(DRAWING.keys() - {"batch_permutation"}))
def test_so_does_one_that_dali_serialized(name, options):
    from nvidia import dali

    theirs = dali.pipeline_def(lambda: pair_and_another(dali, name, **options))
    data = theirs(batch_size=8, num_threads=1, device_id=None, seed=1).serialize()
    first, second, other = lists(feedline.Pipeline.deserialize(data))
    assert first == second != other


def test_dalis_form_ties_operators_by_their_logical_id():
    def groups(message):
        nodes = feedline.Pipeline.deserialize(message.SerializeToString()).to_dict()["nodes"]
        return [node.get("args", {}).get("draw_group") for node in nodes if node["op"] == "random.coin_flip"]

    message = wire.parse(stored("resnet50_train.pb"))
    second = message.op.add()
    second.CopyFrom(next(op for op in message.op if op.name == b"random__CoinFlip"))
    second.inst_name, second.output[0].name = b"__second", b"second"
    first, again = groups(message)
    assert first and first == again
    second.logical_id = 1000
    assert groups(message) == [None, None]


def test_the_draw_follows_the_pipelines_seed_unless_it_has_its_own():
    def crops(seed, /, **options):
        pipeline = pipeline_def(lambda: pair_and_another(feedline, "random_resized_crop", **options)[:2])
        first, second = lists(feedline.Pipeline.deserialize(pipeline(batch_size=4, seed=seed).serialize()))
        assert first == second
        return first

    assert crops(1) == crops(1, name="crop") != crops(2)
    assert crops(1, seed=5) == crops(2, seed=5) != crops(1)


def test_two_calls_draw_apart_and_a_list_draws_as_its_first_input_would(device):
    def crop(images):
        return fn.random_resized_crop(images, size=[8, 8])

    a, b, c, d = compute(device, lambda x: (*crop([x, x]), *crop([x, x])), IMAGES, layout="HWC")
    for got, want in zip((a, c), compute(device, lambda x: (crop(x), crop(x)), IMAGES, layout="HWC"), strict=True):
        assert_same(got, want)
    assert_same(a + c, b + d)
    assert not np.array_equal(a, c)


def test_a_group_ties_calls_with_other_arguments():
    def graph(x):
        return tuple(fn.random.uniform(range=[0, top], draw_group="level") for top in (1, 2))

    unit, doubled = compute("cpu", graph, IMAGES)
    np.testing.assert_allclose(np.array(unit) * 2, doubled)


def test_single_inputs_and_arguments_go_to_all():
    a, b = [np.int32([1, 2])], [np.int32([3, 4])]
    joined = compute("cpu", lambda x, y: tuple(fn.cat([x, y], [9, 8], [y, x], x)), a, b)
    assert [samples[0].tolist() for samples in joined] == [[1, 2, 9, 8, 3, 4, 1, 2], [3, 4, 9, 8, 1, 2, 1, 2]]
    flipped = compute("cpu", lambda x: tuple(fn.flip([x, x], horizontal=fn.random.coin_flip())), IMAGES, layout="HWC")
    assert_same(*flipped)


def test_what_a_call_returns():
    boxes = types.Constant(BOXES)
    assert isinstance(fn.copy([boxes]), feedline.DataNode) and len(fn.copy([boxes, types.Constant(3)])) == 2
    assert [len(output) for output in fn.random_bbox_crop([boxes, boxes])] == [2, 2, 2]
    assert [type(output) for output in fn.random_bbox_crop([boxes])] == [feedline.DataNode] * 3


def test_only_the_first_node_has_the_name():
    nodes = pipeline_def(lambda: fn.copy([types.Constant(MASK)] * 2, name="both"), batch_size=1)().to_dict()["nodes"]
    assert [node.get("name") for node in nodes] == [None, "both", None] and "draw_group" not in json.dumps(nodes)


def test_inside_a_branch():
    @pipeline_def(batch_size=16, seed=1, enable_conditionals=True)
    def graph():
        image = types.Constant(IMAGES[0], layout="HWC")
        pair, chosen = [image, fn.copy(image)], fn.random.coin_flip()
        if chosen:
            pair = fn.random_resized_crop(pair, size=[8, 8])
        return *pair, chosen

    images, masks, chosen = lists(graph())
    assert images == masks and [len(image) for image in images] == [8 if one else 30 for one in chosen]
    assert len(set(map(str, images))) == sum(chosen) + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fn.cat([x, x], [x]), r"fn.cat \(test_input_sets.py:\d+\): its lists of inputs have the lengths"),
        (lambda x: fn.copy((x, x)), "a flat list of nodes"),
        (lambda x: fn.copy([x, 3]), "a flat list of nodes"),
        (lambda x: feedline.math.abs([x, x]), "a flat list of nodes"),
        (lambda x: fn.python_function([x, x], function=abs), "a flat list of nodes"),
    ],
)
def test_what_dali_refuses(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(types.Constant(MASK))

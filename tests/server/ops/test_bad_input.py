"""What the graph shows is refused when it is checked, and the rest names the sample."""

import random
import warnings

import numpy as np
import pytest

import feedline
from feedline import fn, math, types
from feedline._graph.catalogue import catalogue
from feedline._graph.nodes import add_node
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.support import outputs_of, source

BOX = np.ones((3, 3), np.float32)


def given(shape, dtype="float32", layout=""):
    return fn.zeros(shape=shape, dtype=dtype, layout=layout)


def image(dtype="uint8"):
    """Of a size that only the data shows."""
    return fn.cast(fn.decoders.image(fn.readers.file(file_root=".")[0]), dtype=dtype)


REFUSED_GRAPHS = [
    (lambda: types.Constant([[1, 2], [3, 4]]), "only numbers, not [1, 2]. For more than one axis, pass an array"),
    (lambda: types.Constant([2**40]), "1099511627776 does not fit int32. Use types.Constant with a wider dtype"),
    (lambda: types.Constant(np.ones(2, complex)), "cannot be of type complex128. Use one of uint8, uint16"),
    (lambda: types.Constant([1.0], dtype=types.FLOAT64), "'dtype' must be one of 'uint8',"),
    (lambda: fn.constant(idata=[1], fdata=[1.0]), "'idata' and 'fdata' exclude each other"),
    (lambda: fn.constant(data="uint16:AQID"), "'data' is not the base64 of uint16 values"),
    (lambda: image() * types.Constant(300).uint8(), "300 does not fit uint8"),
    (lambda: image() + "1", "'right' must be the result of an operator, a number or an array, not '1'"),
    (lambda: image() * [1, 2], "the shapes [?, ?, 3] and [2] do not broadcast"),
    (lambda: image() + given([3], layout="W"), "the layouts 'HWC' and 'W'"),
    (lambda: image("float16") * 2, "an operand is float16, and must be bool, uint8, int8,"),
    (lambda: math.sqrt(image() > 0), "every operand is bool"),
    (lambda: fn.cat((image(), image())), "Unpack them"),
    (lambda: fn.cat(image(), image("int8")), "input 0 is uint8 and input 1 is int8"),
    (lambda: fn.cat(image(), image(), image()[:, :, :1]), "inputs 0 and 2 have the shapes [?, ?, 3] and [?, ?, 1]"),
    (lambda: fn.stack(image(), axis=4), "'axis' gives the axis 4, but it must be from -4 to 3"),
    (lambda: fn.reductions.sum(image("float16")), "the input is float16, and must be uint8, int8, uint16, int16,"),
    (lambda: fn.reductions.sum(image(), dtype=types.INT16), "'dtype' must be uint64, uint8 or float32, not int16"),
    (lambda: fn.reductions.max(image(), axes=[0, -3]), "'axes' gives an axis twice: [0, -3]"),
    (lambda: fn.reductions.max(image(), axis_names="D"), "names the axis 'D', but the input's layout is 'HWC'"),
    (lambda: fn.reductions.variance(image(), [1, 2], axes=[0, 1]), "the shape [2], but needs one value or [3]"),
    (lambda: fn.normalize(image(), mean=[1, 2], axis_names="HW"), "'mean' has the shape [2], but for a sample of"),
    (lambda: fn.filter(image("int32"), BOX), "is int32, and must be uint8, int8, uint16, int16, float16 or float32"),
    (lambda: fn.filter(image(), BOX, border="refect"), "unknown border 'refect'. Did you mean 'reflect'?"),
    (lambda: fn.filter(image(), BOX, anchor=[0, 3]), "the anchor [0, 3] lies outside a filter of shape [3, 3]"),
    (lambda: fn.filter(image(), fn.per_frame(BOX[None])), "for each frame, but the input's layout, 'HWC', has no F"),
    (lambda: fn.filter(image(), BOX, [1, 2, 3]), "the fill value has 1 axes, and needs 0"),
    (lambda: image()[:, :, 3], "the index 3 is outside axis 2, whose extent is 3"),
    (lambda: image()[..., 0], "'...' cannot be an index"),
    (lambda: image()[fn.random.uniform()], "an index must be an integer scalar, not float32"),
    (lambda: fn.slice(image(), start=[2], shape=[2], axes=[2]), "from [0, 0, 2] to [?, ?, 4] leaves a sample"),
    (lambda: fn.reshape(given([4, 5]), shape=[3, -1]), "has 20 elements, which do not fit the shape [3, -1]"),
    (lambda: fn.reshape(image(), fn.cast(image()[0, :, 0], dtype="int32")), "a length that the graph shows"),
    (lambda: fn.reinterpret(given([], "int32"), dtype=types.UINT8), "has 4 elements as uint8"),
    (lambda: fn.squeeze(given([2, 3]), axes=[1]), "the axes [1] of the shape [2, 3] must have the extent 1"),
    (lambda: fn.erase(image(), anchor=[1, 2, 3], shape=[1, 2, 3]), "Each needs 2 for each box"),
    (lambda: fn.erase(image(), fill_value=[1, 2]), "'fill_value' has 2 values for 3 channels"),
    (lambda: fn.full([1, 2], shape=[2, 3]), "of shape [2] does not broadcast to the shape [2, 3]"),
    (lambda: fn.ones(shape=[1] * 17), "17 axes, and the limit is 16"),
    (lambda: types.Constant(0, shape=[1 << 20] * 3), "one sample would take 4,294,967,296 GiB"),
]


@pytest.mark.parametrize(("graph", "message"), REFUSED_GRAPHS, ids=[message for _, message in REFUSED_GRAPHS])
def test_refused_without_any_data(graph, message):
    with pytest.raises((feedline.ArgumentError, feedline.LimitError)) as refusal:
        pipeline = feedline.Pipeline(1, seed=0)
        pipeline.set_outputs(graph())
        CheckedGraph(pipeline.to_dict())
    assert message in str(refusal.value)
    assert f"(test_bad_input.py:{graph.__code__.co_firstlineno}): " in str(refusal.value)


# Of these three samples, the last is the odd one.
REFUSED_SAMPLES = [
    (lambda x: (x * 2 + np.ones((4, 3), "f4")) * 3, "math.add", "the shapes [2, 3] and [4, 3] do not broadcast"),
    (lambda x: fn.stack(x, np.ones((4, 3), "f4")), "fn.stack", "the shapes [2, 3] and [4, 3], which must be equal"),
    (lambda x: x[3], "subscript", "the index 3 is outside axis 0, whose extent is 2"),
    (lambda x: fn.reshape(x, shape=[4, -1]), "fn.reshape", "has 6 elements, which do not fit the shape [4, -1]"),
    (lambda x: fn.slice(x, start=0, shape=3), "fn.slice", "from [0, 0] to [3, 3] leaves a sample of shape [2, 3]"),
    (lambda x: fn.filter(x, BOX, mode="valid"), "fn.filter", "the filter, [3, 3], must fit into [2, 3]"),
    (lambda x: fn.normalize(x, axes=[1], batch=True), "fn.normalize", "samples may differ only along the reduced"),
]


@pytest.mark.parametrize(("graph", "node", "message"), REFUSED_SAMPLES, ids=[node for _, node, _ in REFUSED_SAMPLES])
def test_refused_by_sample(graph, node, message):
    samples = [np.ones((rows, 3), np.float32) for rows in (4, 4, 2)]
    with pytest.raises(feedline.DataError) as refusal:
        outputs_of("cpu", graph(source(samples)), 3)
    where = f"test_bad_input.py:{graph.__code__.co_firstlineno}"
    assert str(refusal.value).startswith(f"{node} ({where}), sample 2 of the batch: ")
    assert message in str(refusal.value)


def odd_input(pick, rank=None, dtype=None):
    """Scalars, empty and ragged samples, and constants, with values that may serve as arguments."""
    rank = pick.choice([0, 1, 1, 2, 2, 3, 3, 4]) if rank is None else rank
    layout = pick.choice(
        ["", ["", pick.choice("CF"), pick.choice(["HW", "F*"]), pick.choice(["HWC", "FHW"]), "FCHW"][rank]]
    )
    dtype, shapes = dtype or pick.choice(["uint8", "int32", "float32", "float32"]), []
    for _ in range(3):
        shapes.append(shapes[0] if shapes and pick.random() < 0.8 else pick.choices([0, 1, 1, 2, 2, 3, 3], k=rank))
    samples = [np.array(pick.choices([-1, 0, 1, 1, 2, 3], k=int(np.prod(s)))).astype(dtype).reshape(s) for s in shapes]
    return types.Constant(samples[0], layout=layout, device="cpu") if pick.random() < 0.3 else source(samples, layout)


def odd_argument(pick, arg):
    if arg.per_sample and pick.random() < 0.4:
        return odd_input(pick, pick.choice([None, int(arg.many)]))
    numbers = [-2, -1, 0, 0, 1, 1, 2, 2, 3] + [0.5, -0.3, 1e30] * (arg.kind == "float") + [2**62, -(2**63)]
    texts = ["", "H", "C", "HW", "WH", "HWC", "valid", "wrap", "pad", "$1", "0", "::-1, $1:", "1:, -1"]
    values = arg.choices or {"bool": [True, False], "str": texts, "dtype": ["uint8", "int32", "float32"]}.get(
        arg.kind, numbers
    )
    return pick.choices(values, k=pick.choice([0, 1, 1, 2, 2, 3])) if arg.many else pick.choice(values)


def odd_call(pick, op):
    schema = catalogue()[op]
    arguments = [arg for arg in schema.args if not arg.ignored]
    inputs = [odd_input(pick) for item in schema.inputs if not item.optional or pick.random() < 0.3]
    chosen = pick.sample(arguments, min(pick.choice([0, 1, 1, 2, 2, 3, 4]), len(arguments)))
    fixed = {}
    # By chance alone, too few calls of these would get past the checks.
    if op in ("cat", "stack"):
        inputs += [pick.choice([inputs[0], odd_input(pick)])]
    elif op == "filter":
        ranks = pick.choice([(2, 2), (3, 2), (3, 3), (4, 2), (4, 3)])
        inputs[:] = [odd_input(pick, rank, "float32") for rank in (*ranks, pick.randrange(2))][: len(inputs)]
        chosen = chosen[:1]
    elif op == "slice" and len(inputs) == 1:
        names = pick.choice(["start", "rel_start"]), pick.choice(["end", "shape", "rel_shape"])
        chosen = [arg for arg in arguments if arg.name in (*names, "out_of_bounds_policy")]
        fixed = {"axes": pick.choice([[], [0], [-1], [0, 1]])}
    return add_node(op, inputs, fixed | {arg.name: odd_argument(pick, arg) for arg in chosen})


ON_TENSORS = [
    *(
        "cat",
        "stack",
        "filter",
        "normalize",
        "slice",
        "subscript",
        "pad",
        "erase",
        "transpose",
        "reshape",
        "reinterpret",
    ),
    *("squeeze", "expand_dims", "per_frame", "one_hot", "lookup_table", "full", "full_like", "ones", "zeros_like"),
    *("constant", "shapes", "math.mul", "reductions.sum", "reductions.min", "reductions.rms", "reductions.variance"),
    "sequence_rearrange",
]


@pytest.mark.slow
@pytest.mark.parametrize("op", ON_TENSORS)
def test_odd_calls_work_or_are_refused_but_never_crash(op):
    """The native loops work on bare addresses, so whatever passes the checks must be safe."""
    pick, worked = random.Random(op), 0
    for _ in range(120):
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                pipeline = feedline.Pipeline(3, num_threads=1, prefetch_queue_depth=1, seed=0)
                pipeline.set_outputs(odd_call(pick, op))
                (output,) = pipeline.run()
        except feedline.FeedlineError:
            continue
        program = pipeline._run._engine._program
        spec, worked = program.specs[program.outputs[0]], worked + 1
        assert len(output.layout()) in (0, spec.ndim)
        for shape in output.shape():
            assert all(shown in (None, extent) for shown, extent in zip(spec.shape, shape, strict=True))
    assert worked

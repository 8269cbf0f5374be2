"""What the installed DALI serializes must give the graph that the same Python gives in Feedline."""

import functools
import importlib
import json

import numpy as np
import pytest

import feedline
from feedline._core.schema import ENUMS, Ref
from feedline._graph.catalogue import catalogue
from feedline._graph.dali.names import current_name, dali_operators
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.graph.document import parse_document
from feedline_server.ops.constant import Constant
from tests.support import DATA, assert_same

pytestmark = [pytest.mark.dali, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def dali():
    import nvidia.dali.math

    return nvidia.dali


def defined(package, graph, **settings):
    settings = {"batch_size": 2, "num_threads": 1, "device_id": None, "seed": 0} | settings
    return package.pipeline_def(lambda: graph(package), **settings)()


def uploaded(dali, graph, **settings):
    return feedline.Pipeline.deserialize(defined(dali, graph, **settings).serialize())


def trees(pipeline):
    """Each output as nested operators, without what the two ways may spell differently."""
    document = parse_document(json.loads(pipeline.serialize()), catalogue())
    producers = {value: (node, place) for node in document.nodes for place, value in enumerate(node.outputs)}

    def argument(value):
        if isinstance(value, Ref):
            node = producers[value.name][0]  # DALI makes a node of any array
            return argument(Constant(node)._filled().tolist()) if node.op == "constant" else tree(value.name)
        items = value if isinstance(value, list) else [value]
        return [np.float32(item) if type(item) is float else item for item in items]

    def tree(value):
        node, place = producers[value]
        if node.op == "constant":
            held = Constant(node)
            return held.numbers.dtype, held._shape, held.layout, held._filled().tobytes()
        ignored = {arg.name for arg in catalogue()[node.op].args if arg.ignored}
        args = {key: argument(item) for key, item in node.args.items() if key not in ignored}
        return current_name(node.op), node.name, place, list(map(tree, node.inputs)), args

    return list(map(tree, document.outputs))


def evaluate(expression, package):
    fn = package.fn
    scope = {"fn": fn, "types": package.types, "math": package.math, "np": np, "newaxis": package.newaxis}
    scope |= {f"x{number}": fn.external_source(name=f"x{number}") for number in range(20) if f"x{number}" in expression}
    results = eval(expression, scope)
    return tuple(results) if isinstance(results, list) else results


def test_the_table_has_every_operator_and_argument_of_dali(dali):
    for name, item in dali_operators().items():
        function = functools.reduce(getattr, name.split("."), dali.fn)
        assert getattr(function, "_schema_name", item.schema) == item.schema
        if name not in ("external_source", "readers.tfrecord") and "python_function" not in name:
            schema = dali.backend.GetSchema(item.schema)
            if item.stands_for:
                assert schema.DeprecatedInFavorOf() == dali_operators()[item.stands_for].schema
            else:
                names = [name for name in schema.GetArgumentNames() if not schema.IsDeprecatedArg(name)]
                assert set(names) <= set(item.arguments)
                assert set(filter(schema.IsTensorArgument, names)) == set(item.per_sample)


@pytest.mark.parametrize("family", sorted(path.stem for path in (DATA / "conformance").glob("*.json")))
def test_the_recorded_expressions(dali, family):
    cases = json.loads((DATA / "conformance" / f"{family}.json").read_text())
    for expression in {case["expr"] for case in cases if not case.get("error")}:
        graph = functools.partial(evaluate, expression)
        try:
            ported = defined(feedline, graph)
        except AttributeError:
            with pytest.raises(feedline.ArgumentError, match="the operator is missing"):
                uploaded(dali, graph)
        else:
            assert trees(uploaded(dali, graph)) == trees(ported), expression


@pytest.mark.parametrize(
    "expression",
    [
        "x0[:, :], x0[newaxis, 0, None, ::-1], x0[x1:x2:x3, x1, -1], x0[newaxis('F')]",
        "x0.shape(), x0.shape(dtype=types.INT32), fn.shapes(x0, type=types.FLOAT)",
        "x0 * types.ScalarConstant(0.5, types.FLOAT64), x0 + types.Constant(2**31 + 5, dtype=types.UINT32), x0 ^ True",
        "x0 * float('inf'), types.Constant([np.nan, -np.inf, 3.4028234e38, 1e-45]), types.Constant([])",
        "types.Constant(np.array([2**40]), dtype=types.INT64), 3, np.arange(3000, dtype=np.float32) / 7",
        "fn.crop(x0, crop=[2, 2], output_dtype=types.FLOAT, image_type=types.RGB, seed=3)",
        "fn.resize(x0, size=3, interp_type=types.Constant([types.INTERP_CUBIC], shape=[]))",
        "fn.coin_flip(seed=4), fn.uniform(range=[0.1, 0.7]), fn.normal_distribution(shape=x0, stddev=x1)",
        "fn.image_decoder(x0, output_type=types.GRAY, split_stages=True), fn.experimental.decoders.image(x0)",
        "fn.file_reader(files=['a', 'é'], labels=[3, 4], initial_fill=7, shuffle_after_epoch=True, seed=2)",
        "fn.readers.webdataset(paths='a.tar', ext=['jpg', 'cls'], dtypes=[types.UINT8, types.INT32])",
        "fn.coco_reader(file_root='a', annotations_file='b', polygon_masks=True, save_img_ids=True, ratio=True)",
        "fn.readers.numpy(file_root='a', roi_start=x0, roi_axes=[0], shard_id=1, num_shards=2)",
        "fn.external_source(name='a', ndim=3, dtype=types.UINT8, layout='HWC', no_copy=True, repeat_last=True)",
    ],
)
def test_what_dali_writes_in_a_form_of_its_own(dali, expression):
    graph = functools.partial(evaluate, expression)
    assert trees(uploaded(dali, graph)) == trees(defined(feedline, graph))


def some_value(arg):
    """One that is not the default, if there is another."""
    if choices := arg.choices or list(ENUMS.get(arg.kind, ())):
        choice = next((item for item in choices if item != arg.default), arg.default)
        return f"types.{ENUMS[arg.kind][choice].name}" if arg.kind in ENUMS else repr(choice)
    least = 0 if arg.minimum is None else arg.minimum
    number = least + (1 if arg.kind == "int" else 0.3) if arg.maximum is None else arg.maximum
    return repr({"bool": not arg.default, "str": "AB"}.get(arg.kind, number))


# These take Python objects, or have tests of their own above.
NOT_BY_NAME = ("constant", "external_source", "python_function", "readers.tfrecord")
SHARED = [name for name in dali_operators() if current_name(name) in set(catalogue()) - set(NOT_BY_NAME)]


@pytest.mark.parametrize("name", SHARED)
def test_every_argument_of_every_operator(dali, name):
    ours, theirs = catalogue()[current_name(name)], dali_operators()[current_name(name)]
    schema = dali.backend.GetSchema(theirs.schema)
    inputs = ["x0"] * max(schema.MinNumInput(), sum(not item.optional for item in ours.inputs))
    required = {arg.name: some_value(arg) for arg in ours.args if arg.required}
    if "filenames" in theirs.arguments:  # without files, DALI's video readers have fewer outputs
        required["filenames"] = "['a']"
    given = [(arg.name, some_value(arg)) for arg in ours.args if arg.name in theirs.arguments]
    given += [(arg.name, "x1") for arg in ours.args if arg.per_sample and arg.name in theirs.per_sample]
    compared = 0
    for key, value in given:
        arguments = [*inputs, *(f"{k}={v}" for k, v in (required | {key: value}).items())]
        graph = functools.partial(evaluate, f"fn.{name}({', '.join(arguments)})")
        try:
            data = defined(dali, graph).serialize()
        except (RuntimeError, ValueError):  # DALI checks some values at once
            continue
        try:
            pipeline = feedline.Pipeline.deserialize(data)
        except feedline.ArgumentError as error:
            assert f"the argument '{key}' is missing. Refused" in str(error)
        else:
            resamples = ours.name == "audio_resample" or (ours.name, key) == ("decoders.audio", "sample_rate")
            ported = f"fn.{name}({', '.join(arguments + ['antialias=False'] * resamples)})"
            assert trees(pipeline) == trees(defined(feedline, functools.partial(evaluate, ported))), ported
            compared += 1
    assert compared > len(given) / 2 or "cpu" not in schema.GetSupportedBackends()


def test_features_of_a_tfrecord(dali):
    def graph(package):
        kinds = package.tfrecord
        features = {
            "text": kinds.FixedLenFeature((), kinds.string, ""),
            "label": kinds.FixedLenFeature([1], kinds.int64, -7),
            "boxes": kinds.VarLenFeature(kinds.float32, 0.0),
        }
        found = package.fn.tfrecord_reader(path="records", index_path="index", features=features)
        return found["boxes"], found["label"], found["text"]

    assert trees(uploaded(dali, graph)) == trees(defined(feedline, graph))


def test_a_refusal_lists_each_thing_once_with_the_lines_that_use_it(dali):
    def graph(package):
        x = package.fn.external_source(name="x")
        x = package.fn.dump_image(x)
        x = package.fn.dump_image(x)
        return package.fn.decoders.inflate(x, shape=[1]), *package.fn.readers.coco(
            file_root="a", annotations_file="b", masks=True
        )

    with pytest.raises(feedline.ArgumentError) as caught:
        uploaded(dali, graph)
    at = [f"test_serialized_by_dali.py:{graph.__code__.co_firstlineno + line}" for line in (2, 3, 4)]
    assert str(caught.value).splitlines()[1:-1] == [
        f"  fn.dump_image ({at[0]}, {at[1]}): the operator is missing.",
        f"  fn.decoders.inflate ({at[2]}): the operator is missing.",
        f"  fn.readers.coco ({at[2]}): the argument 'masks' is missing.",
    ]


def test_an_error_in_the_data_cites_the_users_line(dali):
    def graph(package):
        return package.fn.external_source(name="x")[5]

    line = graph.__code__.co_firstlineno + 1
    with pytest.raises(feedline.DataError, match=rf"subscript \(test_serialized_by_dali.py:{line}\), sample 1"):
        uploaded(dali, graph).run(x=[np.zeros(6), np.zeros(2)])


def test_nested_conditions_with_numbers_and_draws_in_their_branches(dali):
    @dali.pipeline_def(batch_size=6, num_threads=1, device_id=None, enable_conditionals=True, seed=0)
    def graph():
        x = dali.fn.external_source(name="x")
        if x[0] > 1 and not x[0] == 4:  # noqa: SIM201
            x = x * 2 + dali.fn.random.coin_flip(probability=1)
            if x[0] < 6 or x[0] > 10:
                x = dali.fn.cat(x, dali.types.Constant([7]))
        else:
            x = x[:1] - dali.fn.ones(shape=[1])
        return x

    ours, theirs = feedline.Pipeline.deserialize(graph().serialize()), graph(prefetch_queue_depth=1)
    for firsts in (range(6), [0] * 6, [3] * 6):
        samples = [np.arange(first, first + 1 + row, dtype=np.int32) for row, first in enumerate(firsts)]
        assert_same(list(ours.run(x=samples)[0]), [np.array(sample) for sample in theirs.run(x=samples)[0]])


def test_a_permutation_in_a_branch_stays_in_it(dali):
    @dali.pipeline_def(batch_size=6, num_threads=1, device_id=None, enable_conditionals=True, seed=0)
    def graph():
        x = dali.fn.external_source(name="x")
        if x > 0:
            x = dali.fn.permute_batch(x, indices=dali.fn.batch_permutation(no_fixed_points=True))
        return x

    (got,) = feedline.Pipeline.deserialize(graph().serialize()).run(x=np.array([-1, 2, -3, -4, 5, -6]))
    assert got.as_array().tolist() == [-1, 5, -3, -4, 2, -6]


@pytest.mark.parametrize(
    ("module", "function", "arguments"),
    [
        ("rand_augment", "rand_augment", {"n": 2, "m": 9}),
        ("trivial_augment", "trivial_augment_wide", {}),
        ("auto_augment", "auto_augment_image_net", {}),
    ],
)
def test_dalis_own_automatic_augmentations_load(dali, module, function, arguments):
    augment = getattr(importlib.import_module(f"nvidia.dali.auto_aug.{module}"), function)

    @dali.pipeline_def(batch_size=4, num_threads=1, device_id=None, enable_conditionals=True)
    def graph():
        files, _ = dali.fn.readers.file(file_root="images")
        return augment(dali.fn.decoders.image(files, device="mixed"), **arguments)

    (output,) = CheckedGraph(feedline.Pipeline.deserialize(graph().serialize()).to_dict()).describe_outputs()
    assert (output["dtype"], output["layout"]) == ("uint8", "HWC")

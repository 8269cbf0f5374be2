import copy
import random

import pytest

import feedline
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.ops import operators
from tests.harness.rest import GRAPH, changed


def normalizing(**args):
    return changed(4, args=args)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (GRAPH | {"batchsize": 1}, "unknown key 'batchsize'. Did you mean 'batch_size'?"),
        (GRAPH | {"format": 3}, "format 3; this release reads up to 2"),
        (GRAPH | {"nodes": []}, "'nodes' must be a list of one or more"),
        (GRAPH | {"outputs": ["image"]}, "'outputs': no node produces 'image'. Did you mean 'images'?"),
        (changed(1, outputs=["jpegs"]), "'jpegs' is already an output of fn.readers.file (nodes[0])"),
        (changed(0, outputs=["jpegs"]), "one name for each of ['contents', 'label']"),
        (changed(0, args={}), "nothing says what to read"),
        (changed(0, args={"files": ["a"], "labels": [1, 2]}), "'labels' has 2 items and 'files' has 1"),
        (changed(0, args={"file_root": ".", "shard_id": 1}), "must be below 'num_shards'"),
        (changed(1, inputs=["labels"]), "fn.decoders.image_random_crop (nodes[1]): needs the bytes of files"),
        (changed(1, args={"random_area": [0.9, 0.1]}), "a lower and an upper end"),
        (changed(2, inputs=["jpegs"], name="shrink"), "fn.resize 'shrink' (nodes[2]): needs images"),
        (changed(2, inputs=["small"]), "cycle: fn.resize (nodes[2]) -> fn.resize (nodes[2])"),
        (changed(2, args={"size": 3, "resize_x": 3}), "'size' and 'resize_x' exclude each other"),
        (changed(3, op="random.uniform", args={"range": [2, 1]}), "a lower, then a higher end"),
        (changed(3, args={"shape": [2]}), "'mirror' takes one number for each sample, not the shape [2]"),
        (normalizing(mirror={"node": "flip"}), 'a constant or {"ref": "NAME"}'),
        (normalizing(crop=[300, 300]), "a 300x300 window does not fit a 224x224 image"),
        (normalizing(mean=[1, 2]), "'mean' has 2 values for 3 channels"),
        (normalizing(std=[1, 0, 1]), "'std' holds a 0"),
        (normalizing(output_layout="NCHW"), "not an order of the input's axes 'HWC'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_graph_is_refused_with_its_node_and_cause(graph, message):
    with pytest.raises(feedline.ArgumentError) as caught:
        CheckedGraph(graph)
    assert message in str(caught.value)


def test_nodes_may_come_in_any_order():
    backwards = CheckedGraph(GRAPH | {"nodes": GRAPH["nodes"][::-1]})
    assert backwards.describe_outputs() == CheckedGraph(GRAPH).describe_outputs()


@pytest.mark.parametrize(
    ("args", "shape"),
    [
        ({"resize_shorter": 256}, [3, None, None]),
        ({"resize_x": 100}, [3, None, 100]),
        ({"size": {"ref": "flip"}}, [3, None, None]),
        ({"size": [10, 20], "mode": "not_larger"}, [3, None, None]),
    ],
)
def test_extents_that_depend_on_the_data_are_unknown(args, shape):
    assert CheckedGraph(changed(2, args=args)).describe_outputs()[0]["shape"] == shape


@pytest.mark.filterwarnings("error")
def test_any_value_in_any_place_is_accepted_or_refused_but_never_crashes():
    pick, refused = random.Random(0), 0
    values = [
        None,
        True,
        -1,
        0,
        1,
        2.5,
        1e-300,
        3e38,
        1e300,
        2**63,
        10**400,
        "",
        "small",
        "gray",
        "pad",
        "not_larger",
        {},
    ]
    values += [[], [0], [3e38] * 2, [1, 2, 3, 4], [[1]], [None], ["a"], {"ref": 1}]
    values += [{"ref": name} for name in ("flip", "jpegs", "labels", "crops")]
    for _ in range(6000):
        graph = copy.deepcopy(GRAPH)
        node = pick.choice(graph["nodes"])
        if pick.random() < 0.3:
            node |= {"op": pick.choice(list(operators())), "args": {}}
        names = [arg.name for arg in operators()[node["op"]].schema.args if not arg.ignored] or ["preserve"]
        args = node.setdefault("args", {})
        for _ in range(pick.randint(1, 2)):
            top, own = (
                (graph, [*GRAPH, "output_names", "prefetch_queue_depth"]),
                (node, [*node, "name", "device", "source"]),
            )
            target, keys = pick.choice([top, own, *[(args, names)] * 6])
            target[pick.choice(keys)] = pick.choice(values)
        try:
            checked = CheckedGraph(graph)
        except feedline.FeedlineError:
            refused += 1
        else:
            checked.describe_outputs()
            assert CheckedGraph(checked.document.to_json()).document.fingerprint() == checked.document.fingerprint()
    assert 3000 < refused < 5800

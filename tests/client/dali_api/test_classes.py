"""`feedline.ops`"""

import pickle

import numpy as np
import pytest

import feedline
from feedline import fn, ops, pipeline_def, types
from feedline._graph.catalogue import catalogue
from feedline._graph.dali.names import current_name
from feedline._porting.classes import class_paths
from tests.support import outputs_of


def nodes_of(*results):
    nodes = pipeline_def(lambda: results, batch_size=1)().to_dict()["nodes"]
    return [{key: value for key, value in node.items() if key != "source"} for node in nodes]


def test_classes_under_older_names_make_the_graph_that_functions_do():
    read = ops.FileReader(file_root="train", random_shuffle=True)
    decode = ops.ImageDecoder(device="mixed", output_type=types.RGB)
    normalize = ops.CropMirrorNormalize(device="gpu", output_dtype=types.FLOAT16, crop=(8, 8), mirror=None)
    files, labels = read(name="Reader")
    by_class = nodes_of(normalize(decode(files), mirror=ops.CoinFlip(probability=0.3)()), labels)

    files, labels = fn.readers.file(file_root="train", random_shuffle=True, name="Reader")
    images = fn.decoders.image(files, device="mixed")
    mirror = fn.random.coin_flip(probability=0.3)
    assert by_class == nodes_of(fn.crop_mirror_normalize(images, dtype="float16", crop=(8, 8), mirror=mirror), labels)


def test_every_function_has_a_class():
    assert {current_name(name) for name, op in catalogue().items() if not op.syntax} <= set(class_paths().values())
    assert {"File", "TFRecord", "Table"} <= set(dir(ops.readers))
    assert ops.readers.Table.__doc__ == fn.readers.table.__doc__


def test_an_instance_draws_anew_in_each_call_unless_it_has_a_seed():
    free, seeded = ops.random.Uniform(), ops.random.Uniform(seed=3)
    a, b, c, d = (output.as_array().tolist() for output in outputs_of("cpu", (free(), free(), seeded(), seeded()), 4))
    assert a != b and c == d


def test_a_call_leaves_nothing_behind_for_the_next():
    flip, x = ops.Flip(), fn.external_source(name="x")
    assert nodes_of(flip(flip(x, vertical=1, name="first")))[-1].keys() == {"op", "inputs", "outputs"}


def test_a_list_of_inputs_shares_its_draws():
    inputs = [fn.external_source(name=name) for name in "ab"]
    first, second = nodes_of(*ops.RandomResizedCrop(size=[4, 4])(inputs))[2:]
    assert first["args"]["draw_group"] == second["args"]["draw_group"]


def test_subclasses_positional_arguments_and_compose():
    class Doubled(ops.PythonFunction):
        def __init__(self):
            super().__init__(lambda a, b: 2 * (a + b), 1)

        def __call__(self, *inputs):
            return super().__call__(*inputs) + 1

    source = ops.ExternalSource(lambda: (np.array([1, 2]), np.array([10, 20])), 2)
    (output,) = outputs_of("cpu", ops.Compose([source, Doubled(), ops.Cast(dtype=types.UINT8)])(), 2)
    assert (output.dtype, output.as_array().tolist()) == (types.UINT8, [23, 45])


def test_a_parallel_source_gives_single_samples_by_default():
    assert not ops.ExternalSource(lambda info: info, parallel=True)()._call.feed[0].batch
    assert ops.ExternalSource(lambda info: info)()._call.feed[0].batch


def test_an_instance_can_be_pickled():
    assert type(pickle.loads(pickle.dumps(ops.decoders.Image(device="mixed")))) is ops.decoders.Image


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda: ops.Resize(sise=3), r"ops.Resize \(test_classes.py:\d+\): unknown argument 'sise'. Did you mean"),
        (lambda: ops.Resize("gpu"), "takes no argument by position"),
        (lambda: ops.Uniform(seed=1)(seed=2), "'seed' is given twice"),
        (lambda: ops.readers.Fiel, "unknown operator 'ops.readers.Fiel'. Did you mean 'readers.File'"),
        (lambda: type("Own", (ops.OpticalFlow,), {})(), r"ops.OpticalFlow \(.*DALI has it, but Feedline does not"),
        (lambda: ops.Compose([]), "one or more operators"),
    ],
)
def test_refusals(code, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        code()

"""The results of `Pipeline.run`."""

import ctypes
import importlib
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import feedline
from feedline import fn, pipeline_def, types
from feedline._arrays import dlpack
from feedline.tensors import TensorCPU, TensorGPU, TensorListCPU, TensorListGPU
from tests.support import outputs_of, run_on, source

DATA = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


@pytest.fixture
def batch(device):
    return outputs_of(device, source(DATA, "HW"), 2)[0]


def test_a_result_has_dalis_classes_and_methods(device, batch):
    classes = (TensorListCPU, TensorCPU) if device == "cpu" else (TensorListGPU, TensorGPU)
    sample, whole = batch[-1], batch.as_tensor()
    assert (type(batch), type(sample), type(whole)) == (*classes, classes[1])
    assert (sample.shape(), sample.ndim(), sample.layout(), sample.dtype) == ([3, 4], 2, "HW", types.INT16)
    assert (whole.shape(), whole.layout(), batch.ndim()) == ([2, 3, 4], "NHW", 2)
    assert (type(sample.as_cpu()), sample.as_cpu().layout()) == (TensorCPU, "HW")
    assert sample.data_ptr() == batch.data_ptr() + DATA[0].nbytes
    assert np.array(batch.as_reshaped_tensor([4, 6])).tolist() == DATA.reshape(4, 6).tolist()


def test_a_sample_still_acts_as_a_numpy_array(batch):
    first, second = batch
    assert (first.shape, first.ndim, len(first), first[1, 2], first.max()) == ((3, 4), 2, 3, 6, 11)
    assert type(first + second) is np.ndarray and (1 + second - first == 13).all()
    assert Image.fromarray(second).size == (4, 3)
    assert isinstance(batch.at(0), np.ndarray) and type(batch.as_array()) is np.ndarray
    np.testing.assert_array_equal(np.stack([first, pickle.loads(pickle.dumps(second))]), DATA, strict=True)


def test_copy_to_external_fills_memory_where_the_result_lies(device, batch):
    arrays = np if device == "cpu" else importlib.import_module("cupy")
    for result, want in ((batch, DATA), (batch[1], DATA[1]), (batch.as_tensor(), DATA)):
        target = arrays.empty(want.size, want.dtype)
        result.copy_to_external(ctypes.c_void_p(target.ctypes.data if device == "cpu" else target.data.ptr))
        assert (target if device == "cpu" else target.get()).tolist() == want.ravel().tolist()
    if device != "cpu":  # a program that passes a stream means the GPU's memory
        TensorCPU(-DATA).copy_to_external(target.data.ptr, cuda_stream=arrays.cuda.Stream())
        assert target.get().tolist() == (-DATA).ravel().tolist()


def test_dlpack_describes_a_result_where_it_lies(device, batch):
    sample = batch[1]
    assert sample.__dlpack_device__() == (1 if device == "cpu" else 2, 0)
    capsule = sample.__dlpack__()
    assert dlpack._TensorHead.from_address(dlpack._capsule_pointer(capsule, b"dltensor")).data == sample.data_ptr()


def test_dlpack_shares_memory_both_ways():
    tensor = torch.arange(6).reshape(2, 3)
    batch = TensorListCPU(tensor.__dlpack__(), "W")
    assert (batch.shape(), torch.from_dlpack(batch[1]).data_ptr()) == ([(3,), (3,)], tensor[1].data_ptr())
    assert TensorListCPU.from_dlpack_list(list(tensor)).as_array().tolist() == tensor.tolist()


def test_a_batch_that_a_program_makes_can_be_fed_with_its_layout(device):
    batch = TensorListCPU([TensorCPU(DATA[0], "HW"), TensorCPU(DATA[1, :1], "HW")])
    pipeline = pipeline_def(lambda: fn.external_source(name="x"), batch_size=2)()
    (output,) = pipeline.run(x=batch if device == "cpu" else batch._as_gpu())
    assert (output.layout(), [sample.tolist() for sample in output]) == ("HW", [DATA[0].tolist(), DATA[1, :1].tolist()])


def test_source_info_names_each_samples_file_and_a_hint_keeps_labels_on_the_gpu(device, tmp_path):
    (tmp_path / "a").mkdir()
    for letter in "uvwxyz":
        (tmp_path / "a" / f"{letter}.jpg").write_text(letter)

    @pipeline_def(batch_size=4, seed=1)
    def graph():
        files, labels = fn.readers.file(file_root=tmp_path, random_shuffle=True)
        moved = fn.permute_batch(files, indices=[1, 0, 3, 2])
        return files + 0, moved, labels if device == "cpu" else labels.gpu()

    pipeline = graph()
    for files, moved, labels in [run_on(device, pipeline) for _ in range(3)]:
        assert [sample.source_info() for sample in files] == [f"a/{chr(sample[0])}.jpg" for sample in files]
        assert moved[0].source_info() == ""
        assert isinstance(labels, TensorListGPU) == (device != "cpu") and labels.as_array().tolist() == [[0]] * 4


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda: TensorCPU(DATA, "HW"), "one letter for each of 3 axes"),
        (lambda: TensorCPU(np.array(["a"])), "holds numbers"),
        (lambda: TensorListCPU([DATA, DATA[0]]), "one type and number of axes"),
        (lambda: TensorListCPU(DATA).as_reshaped_tensor([5]), "has 24 elements"),
        (lambda: TensorListCPU(DATA).reinterpret(types.FLOAT), "another size"),
        (lambda: TensorListCPU(DATA).copy_to_external(ctypes.c_void_p()), "needs an address"),
    ],
)
def test_refusals(code, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        code()

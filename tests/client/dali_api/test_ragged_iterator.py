import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def
from feedline.plugin.pytorch import DALIRaggedIterator, LastBatchPolicy

TAGS = [DALIRaggedIterator.SPARSE_LIST_TAG, DALIRaggedIterator.SPARSE_COO_TAG, DALIRaggedIterator.DENSE_TAG]


@pytest.mark.parametrize("is_served", [False, True])
def test_lists_and_sparse_tensors_hold_each_sample(service, data_root, is_served):
    files = sorted(data_root.glob("train/*/*.jpg"))[:5]

    @pipeline_def(batch_size=3, num_threads=1)
    def pipeline():
        contents, numbers = fn.readers.file(files=list(map(str, files)), labels=list(range(5)), name="R")
        return contents, contents, numbers

    options = {"last_batch_policy": LastBatchPolicy.PARTIAL} | ({"service": service.client} if is_served else {})
    steps = [step for (step,) in DALIRaggedIterator(pipeline(), list("abc"), -1, "R", TAGS, **options)]
    assert [step["c"].flatten().tolist() for step in steps] == [[0, 1, 2], [3, 4]]
    for step in steps:
        wanted = [files[number].read_bytes() for number in step["c"]]
        assert [sample.numpy().tobytes() for sample in step["a"]] == wanted
        padded = [each.ljust(max(map(len, wanted)), b"\0") for each in wanted]
        assert [row.tobytes() for row in step["b"].to_dense().numpy()] == padded


def test_samples_of_two_axes_and_wrong_tags():
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.external_source([[np.array([[1, 2]]), np.array([[3], [4]])]]))
    with pytest.raises(feedline.ArgumentError, match="'output_types' must have one of"):
        DALIRaggedIterator(pipeline, ["a"], output_types=["sparse"])
    ((step,),) = DALIRaggedIterator(pipeline, ["a"], output_types=TAGS[1:2])
    assert step["a"].to_dense().tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]

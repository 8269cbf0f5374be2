"""A source that ends, under DALI's TensorFlow dataset."""

import numpy as np
import pytest

import feedline
from feedline import fn

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("served", [False, True])
def test_a_dataset_with_inputs_ends_with_its_source(tf, request, served):
    from feedline.plugin.tf.experimental import DALIDatasetWithInputs

    def source(info):
        if info.idx_in_epoch >= 7:
            raise StopIteration
        return np.int32(info.idx_in_epoch)

    pipeline = feedline.Pipeline(3)
    pipeline.set_outputs(fn.external_source(source, batch=False))
    service = request.getfixturevalue("allowing").client if served else None
    dataset = DALIDatasetWithInputs(pipeline, tf.int32, service=service)
    assert [batch.tolist() for (batch,) in dataset.take(9).as_numpy_iterator()] == [[0, 1, 2], [3, 4, 5]]

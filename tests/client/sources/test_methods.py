"""Code that DALI's programs wrap in their own classes, on a service."""

import numpy as np
import pytest
from feedline.plugin.numba.fn import numba_function

from feedline import fn, pipeline_def, types
from feedline.plugin.pytorch import DALIGenericIterator


@pytest.mark.slow
def test_a_function_may_be_a_method_of_the_iterator_that_reads_it(allowing):
    class Scaled(DALIGenericIterator):
        def __init__(self, **options):
            self.factor = 3
            self.pipes = [self.graph(start, batch_size=2, seed=1) for start in (0, 10)]
            for pipe in self.pipes:
                pipe.build()
            super().__init__(self.pipes, ["n"], size=8, **options)

        @pipeline_def
        def graph(self, start):
            numbers = fn.external_source(lambda info: np.int64(start + info.idx_in_epoch), batch=False)
            return fn.python_function(numbers, function=self.scale)

        def scale(self, number):
            return number * self.factor

    with Scaled(service=allowing.client) as iterator:
        steps = [[batch["n"].tolist() for batch in step] for step in iterator]
    assert steps == [[[0, 3], [30, 33]], [[6, 9], [36, 39]]]


@pytest.mark.slow
def test_a_worker_compiles_a_function_for_numba(allowing):
    def square(out, row):
        out[:] = row * row

    @pipeline_def(batch_size=2)
    def squares():
        rows = fn.external_source(lambda info: np.arange(2, dtype=np.int32) + info.idx_in_epoch, batch=False)
        return numba_function(rows, run_fn=square, in_types=types.INT32, ins_ndim=1, out_types=types.FLOAT, outs_ndim=1)

    with DALIGenericIterator(squares(), ["n"], service=allowing.client) as iterator:
        assert next(iterator)[0]["n"].tolist() == [[0, 1], [1, 4]]

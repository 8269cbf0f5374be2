import threading
import time

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline_server.engine.fair_share import FairPool
from tests.harness.leftovers import ending_pipelines


class Slow:
    def __init__(self):
        self.begun, self.ended = threading.Event(), False

    def __call__(self):
        self.begun.set()
        time.sleep(0.2)
        self.ended = True


@pytest.mark.parametrize("dropped", [False, True])
def test_a_batch_that_was_being_prefetched_is_waited_for(dropped):
    slow = Slow()

    def batches():
        yield [np.zeros(1)]
        slow()

    with ending_pipelines():
        pipeline = feedline.Pipeline(1)
        pipeline.set_outputs(fn.external_source(batches()))
        pipeline.run()
        slow.begun.wait()
        if dropped:
            del pipeline
    assert slow.ended


def test_kernels_that_outlive_their_engine_are_waited_for():
    with ending_pipelines():
        FairPool(1, "kernels").queue().submit(slow := Slow())
    assert slow.ended

"""Only what Python or C calls gets machine code, and a program's own Numba is left as it was."""

import gc

import numpy as np
import pytest
from numba import njit
from numba.core.codegen import JITCodeLibrary

from feedline_server.native.compiling import Compiler, jit


def test_an_inner_function_has_no_machine_code_and_any_caller_can_still_link_it():
    @jit()
    def doubled(count):
        if count < 0:
            raise ValueError("negative")
        return np.full(count, 2, np.int16)

    thresholds = gc.get_threshold()
    ours, theirs = njit(pipeline_class=Compiler)(lambda count: doubled(count)), njit(lambda count: doubled(count))
    assert ours(3).tolist() == theirs(3).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="negative"):
        ours(-1)
    (inner,), (own,) = doubled.overloads.values(), theirs.overloads.values()
    assert not list(inner.library.get_defined_functions())
    assert type(own.library) is JITCodeLibrary and gc.get_threshold() == thresholds

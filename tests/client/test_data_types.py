"""A tensor's dtype is NumPy's and a batch's is DALI's. Either compares with both."""

import copy
import pickle

import numpy as np
import pytest

from feedline import fn, types
from tests.support import outputs_of

MEMBERS = [member for member in types.DALIDataType if member is not types.NO_TYPE]


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_every_spelling_of_a_type_is_equal_and_no_other_is(member):
    numpy_type = types.to_numpy_type(member)
    (batch,) = outputs_of("cpu", fn.external_source(lambda: np.zeros((1, 2), numpy_type)), 1)
    others = [other for other in types.DALIDataType if other is not member]
    for dtype in (batch.dtype, batch[0].dtype, batch.as_tensor().dtype, batch.as_array().dtype):
        for same in (member, numpy_type, np.dtype(numpy_type)):
            assert (dtype == same, same == dtype, dtype != same, same != dtype) == (True, True, False, False)
        assert all(dtype != other and other != dtype for other in others) and dtype not in others
        assert dtype in MEMBERS and dtype in set(MEMBERS) and dtype not in set(others)
        assert {each: each.name for each in MEMBERS}[dtype] == {np.dtype(numpy_type): member.name}[dtype]
        assert types.to_numpy_type(dtype) is numpy_type and types.to_dali_type(dtype) is member


def test_a_member_is_still_its_number():
    assert (types.INT32 == 6, types.INT32 != 6, types.INT32 != 7, types.INT32 == "int32") == (True, False, True, False)
    assert types.DALIDataType(6) is pickle.loads(pickle.dumps(types.INT32)) is copy.deepcopy(types.INT32) is types.INT32
    assert np.array([types.UINT8, types.FLOAT]).tolist() == [0, 9] and np.int32(6) == types.INT32
    assert {types.NO_TYPE: 1}[types.NO_TYPE] and np.float64 != types.NO_TYPE


@pytest.mark.parametrize(
    "value",
    [types.FLOAT, types.RGB, types.INTERP_NN, types.Constant(3), types.SampleInfo(1, 2, 3, 4), types.BatchInfo(1, 2)],
)
def test_pickles_name_the_public_module(value):
    assert b"feedline.types" in pickle.dumps(value)
    assert pickle.loads(pickle.dumps(value)) == value

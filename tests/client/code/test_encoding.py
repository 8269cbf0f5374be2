"""A batch comes back with its structure and types, and reading it runs no code."""

import collections
import dataclasses
import datetime
import enum
import json
import pathlib
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import feedline
from feedline._code.decoding import decode
from feedline._code.encoding import Stacked, encode

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Own:
    def __init__(self, value):
        self.value = value


def message(value):
    return np.frombuffer(bytearray(b"".join(map(bytes, encode(value)))), np.uint8)


def round_trip(value, **options):
    return decode(message(value), lambda module, name: Own if name == "Own" else None, **options)


def assert_same(found, want):
    assert type(found) is type(want)
    if isinstance(want, torch.Tensor):
        assert (found.dtype, found.shape) == (want.dtype, want.shape) and torch.equal(found, want)
    elif isinstance(want, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(found, want)
    elif isinstance(want, dict | collections.UserDict):
        assert_same(list(found.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(found, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, Own | Frozen | types.SimpleNamespace):
        assert_same(found.value, want.value)
    else:
        assert found == want or (found != found and want != want)


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)).map(np.transpose),
)


def containers(items):
    keyed = st.dictionaries(st.one_of(st.text(), st.integers(), st.tuples(st.integers())), items, max_size=3)
    return st.one_of(
        st.lists(items, max_size=3),
        st.tuples(items),
        keyed,
        keyed.map(collections.OrderedDict),
        keyed.map(collections.UserDict),
        st.builds(Pair, items, items),
        st.builds(Own, items),
        st.builds(Frozen, items),
    )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_nested_values_come_back(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1),
        torch.arange(6)[::5][1:],
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.zeros(0, 3, dtype=torch.bool),
        torch.tensor([1 + 2j]).conj().resolve_conj(),
        torch.Size([2, 3]),
        torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)]),
        np.float64(2),
        np.array(["a", "bc"]),
        np.array([[None, "x"]], object),
        np.zeros(2, [("a", "<i2"), ("b", "<f4", (2,))]),
        {1, "a"},
        Colour.RED,
        pathlib.Path("a/b"),
        datetime.datetime(2020, 1, 2, 3),
        types.SimpleNamespace(value=[1]),
        Image.new("RGB", (3, 2), (1, 2, 3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_data_sets_give_comes_back(value):
    assert_same(round_trip(value), value)


def test_stacking_while_writing_equals_stacking():
    samples = [torch.rand(3, 5).T for _ in range(4)]
    assert_same(round_trip(Stacked(samples)), torch.stack(samples))


def test_only_large_arrays_keep_the_message():
    memory = message([np.zeros(8, np.uint8), np.zeros(9, np.uint8)])
    assert [np.shares_memory(array, memory) for array in decode(memory, copy_up_to=8)] == [False, True]


@pytest.mark.parametrize("value", [len, iter([]), torch.ones(2).to_sparse(), np.random.default_rng(0)])
def test_what_is_not_data_is_refused(value):
    with pytest.raises(feedline.DataError, match=r"it holds a|it holds <"):
        encode([value])


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(feedline.DataError, match="holds itself"):
        encode(loop)


@pytest.mark.parametrize(
    "node",
    [
        {"object": [["tempfile", "TemporaryDirectory"], None, []]},
        {"object": [["os", "system"], ["true"], []]},
        {"enum": [["this", "s"], "A"]},
        {"array": ["O", [1], 0, 8]},
    ],
    ids=str,
)
def test_a_message_cannot_name_code(node):
    text = json.dumps(node).encode()
    with pytest.raises(feedline.DataError):
        decode(np.frombuffer(len(text).to_bytes(8, "little") + text + bytes(128), np.uint8), lambda *_: None)

"""The argument `filters`, and which values it keeps."""

import datetime
import json
import math
import operator
import random

import numpy as np
import pytest

from feedline._core.filters import spell_filters
from feedline.errors import ArgumentError, DataError
from feedline_server.data.listing.filters import Filters, Values

OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def kept(filters, values):
    if not isinstance(values, Values):
        values = Values.of(values) if isinstance(values, list) else Values(values, np.zeros(len(values), bool))
    through_json = json.loads(json.dumps(spell_filters(filters), allow_nan=False))
    return Filters(spell_filters(through_json)).keep(lambda name: values, lambda row: f"row {row}").tolist()


@pytest.mark.parametrize(
    "written",
    [
        ("a", "in", [1, 2]),
        [("a", "IN", {2, 1})],
        [[["a", "in", (2, 1, 1)]]],
        (("a", "in", np.array([1, 2])),),
        [(np.str_("a"), "in", range(1, 3))],
        [("a", "in", [np.int8(1), np.array(2)])],
    ],
)
def test_each_way_to_write_a_filter_has_one_spelling(written):
    assert json.dumps(spell_filters(written)) == '[[["a", "in", [1, 2]]]]'


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("score > 5", "must be a list of conditions"),
        (["score > 5"], "a column, an operator and a value"),
        ([], "empty list"),
        ([[("a", ">", 1)], []], "empty list"),
        ([("a", ">", 1), [("b", ">", 1)]], "must be a list of conditions"),
        ([("a", "=>", 1)], "the operator must be one of"),
        ([("a", "in", "en")], r"take a list, such as \['en'\]"),
        ([("a", "==", ["en"])], "Use 'in' for several"),
        ([("a", "!=", None)], r"'not in' with \[None\]"),
        ([("a", "!=", math.nan)], r"'not in' with \[nan\]"),
        ([("a", "in", [1, True])], "both a number and true or false"),
        ([("a", ">", 1), ("a", "<", "5")], "both a number and text"),
        ([("a", ">", datetime.date(2024, 1, 1))], "Write a date as"),
    ],
)
def test_a_malformed_filter_is_refused(written, message):
    with pytest.raises(ArgumentError, match=message):
        spell_filters(written)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float64", "object"])
def test_numbers_compare_as_exactly_as_in_python(dtype):
    edges = [0, 1, -1, 127, 128, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63)]
    fits = (
        edges
        if dtype in ("float64", "object")
        else [n for n in edges if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max]
    )
    column = np.array(fits, dtype)
    for literal in [*edges, *map(float, edges), 0.5, -0.5, math.inf, -math.inf]:
        for name, compare in OPERATORS.items():
            assert kept(("a", name, literal), column) == [compare(n, literal) for n in column.tolist()], (name, literal)
        assert kept(("a", "in", [literal, 1]), column) == [n in (literal, 1) for n in column.tolist()], literal


def test_a_fraction_is_rounded_to_the_columns_type():
    for name, literal in [*((name, 0.28) for name in OPERATORS), ("in", [0.28]), ("<", 1e300), (">", 1e-300)]:
        numbers = [0.0, 0.27, 0.28, 0.29]
        assert kept(("a", name, literal), np.float32(numbers)) == kept(("a", name, literal), numbers), name


def test_missing_values_and_alternatives_are_pyarrows():
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rng = random.Random(0)
    choices = {"i": [1, 2, 2**60 + 1], "f": [0.5, 1.5, math.nan], "s": ["a", "B", "é"], "b": [True, False]}
    rows = {name: [rng.choice([*some, None]) for _ in range(60)] for name, some in choices.items()}
    table = pa.table(rows | {"row": range(60)})

    def condition():
        name, how = rng.choice(list(choices)), rng.choice([*OPERATORS, "in", "not in"])
        if how in OPERATORS:
            return name, how, rng.choice(choices[name][:2])
        return name, how, rng.sample([*choices[name], None], 2)

    for _ in range(200):
        filters = [[condition() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 2))]
        expected = table.filter(pq.filters_to_expression(filters))["row"].to_pylist()
        for values_of in (lambda name: Values.of(rows[name]), lambda name: Values.from_arrow(table[name])):
            assert np.flatnonzero(Filters(spell_filters(filters)).keep(values_of, str)).tolist() == expected, filters


def test_dates_are_compared_with_text():
    dates = np.array(["2023-12-31T23:59", "2024-01-01T00:00", "2024-01-01T10:00"], "M8[us]")
    assert kept(("a", ">=", "2024-01-01"), dates) == [False, True, True]
    assert kept(("a", "in", ["2024-01-01 10:00"]), dates) == [False, False, True]
    with pytest.raises(DataError, match="is on dates"):
        kept(("a", ">", "yesterday"), dates)


def test_nan_among_text_is_a_missing_value():
    assert kept(("a", "!=", "en"), ["en", math.nan, "de"]) == [False, False, True]
    assert kept(("a", "not in", [None]), ["en", math.nan, None]) == [True, False, False]


@pytest.mark.parametrize(
    ("values", "literal", "message"),
    [
        ([None, 1, "2"], 1, "row 2: 'a' is '2', .* with a number. Compare it with text"),
        ([1, True], 1, "row 1: 'a' is True"),
        (np.array([False]), 0, "row 0: 'a' is False, .* Compare it with true or false"),
        (np.array([1]), True, "row 0: 'a' is 1, .* Compare it with a number"),
        ([["en"]], "en", r"row 0: 'a' is \['en'\]"),
    ],
)
def test_unlike_types_are_refused_with_the_row(values, literal, message):
    with pytest.raises(DataError, match=message):
        kept(("a", "==", literal), values)


def test_an_empty_result_names_the_condition_that_never_held():
    filters = Filters(spell_filters([("a", "!=", "de"), ("a", "==", "EN")]))
    passed = filters.keep(lambda name: Values.of(["en", "de"]), str)
    with pytest.raises(DataError, match=r"none of the 2 samples. None has \('a', '==', 'EN'\)\. Loosen"):
        filters.require_some(passed.sum(), 2)

"""Checks, as a learner meets them: wrong answers first."""

import pickle
from fractions import Fraction

import numpy as np
import pytest

from tickcap import teach
from tickcap.wire.records import RECORD


@pytest.mark.parametrize("answer", [1234, 1240.0, np.int64(1234), np.float32(1230), Fraction(1234)])
def test_a_number_within_tolerance_is_right(answer):
    assert teach.number(1234)(answer)


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (..., "Replace the dots"),
        ("1234", "one number in TB"),
        (float("nan"), "one number"),
        (np.arange(3), "one number"),
        (617, "both lines"),
        (1234 * 8, "bits and bytes"),
        (1.234, "two units"),
        (2000, "too high"),
        (-5, "too low"),
    ],
)
def test_a_wrong_number_gets_advice_and_not_the_answer(answer, advice, capsys):
    assert not teach.number(1234, "TB", mistakes={617: "Count both lines."})(answer)
    said = capsys.readouterr().out
    assert advice in said
    assert "1234" not in said.replace(repr(answer), "")


@pytest.mark.parametrize(
    "expected, rel", [(-40, 0.1), (0, 0.02), (796, 0), (1 / 3, 0), (2e-9 / 3, 0.01)]
)
def test_a_key_prints_an_answer_that_its_check_accepts(expected, rel, capsys):
    check = teach.number(expected, "µs", rel)
    teach.checks.key(check)
    assert check(float(capsys.readouterr().out.split()[1].replace(",", "")))
    assert not check(expected + 5) and not check(expected - 5)


def test_a_function_is_shown_its_smallest_failing_case_and_not_the_result():
    check = teach.function(lambda xs: sorted(set(xs)), [([9, 8, 9, 8],), ([70, 5, 70],), ([1],)])

    def unique(numbers):
        return sorted(numbers)

    assert str(check(unique)).splitlines() == [
        "Not yet. The smallest failing case is",
        "    numbers = [70, 5, 70]",
        "Your function returns",
        "    [5, 70, 70]",
        "That has too many items.",
    ]
    assert "IndexError" in str(check(lambda xs: xs[5]))
    assert "returns nothing" in str(check(lambda xs: xs.clear()))
    assert "TypeError" in str(check(lambda: 0))
    assert check(np.unique) and check(lambda xs: (x for x in sorted(set(xs))))


@pytest.mark.parametrize(
    "got, words",
    [
        ({"a": [1, 3]}, "`result['a'][1]` is too high."),
        ({"a": [1, "2"]}, "is text, where a number is wanted"),
        ({"a": [1, 2], "b": 0}, "should not have the key 'b'"),
        ({}, "lacks a key"),
        ([1, 2], "is a list, where a dict is wanted"),
    ],
)
def test_a_wrong_result_is_told_where_it_goes_wrong(got, words):
    assert words in str(teach.function(lambda: {"a": np.array([1, 2])}, [()])(lambda: got))


def test_a_long_array_of_records_is_cut_to_the_rows_that_fail_and_shown_as_a_table():
    events = np.zeros(5000, RECORD)
    events["kind"], events["qty"], events["kind"][1] = ord("A"), 100, ord("E")
    check = teach.function(lambda e: e["qty"][e["kind"] == ord("A")].sum(), [(events,)])
    check = pickle.loads(pickle.dumps(check))  # it holds no function
    shown = str(check(lambda events: events["qty"].sum())).splitlines()
    assert [line.strip() for line in shown[1:5]] == [
        "events = 2 records",
        "qty kind",
        "100    A",
        "100    E",
    ]


def test_generated_cases_refuse_an_answer_that_knows_only_the_written_ones():
    def make():
        return teach.function(max, [([1, 2],)], lambda rng: (rng.integers(9, size=3).tolist(),))

    check = pickle.loads(pickle.dumps(make()))
    assert check(max) and not check(lambda xs: 2) and not check(lambda xs: xs[-1])
    assert check == make()


def test_an_error_inside_a_library_is_shown_at_the_learners_line():
    def middle(xs):
        return np.percentile(xs, 500)

    assert "at `return np.percentile(xs, 500)`" in str(teach.function(max, [([1],)])(middle))

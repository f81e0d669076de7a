"""Checks, as a learner meets them: wrong answers first."""

import itertools
import pickle
import sys
import time
from contextlib import suppress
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


def test_a_share_is_not_accepted_above_the_whole():
    check = teach.number(99.5, "percent", rel=0.05)
    assert check(100) and check(96) and "too high" in str(check(102))
    assert teach.number(101, "percent")(102)


def test_a_function_is_shown_its_smallest_failing_case():
    check = teach.function(lambda xs: sorted(set(xs)), [([9, 8, 9, 8],), ([70, 5, 70],), ([1],)])

    def unique(numbers):
        print("got", len(numbers))
        return sorted(numbers)

    assert str(check(unique)).splitlines() == [
        "Not yet. The smallest failing case is",
        "numbers = [70, 5, 70]",
        "    yours:    [5, 70, 70]",
        "    expected: [5, 70]",
        "    printed:  got 3",
    ]
    assert "IndexError" in str(check(lambda xs: xs[5]))
    assert "nothing" in str(check(lambda xs: xs.clear()))
    assert "TypeError" in str(check(lambda: 0))
    assert "SystemExit" in str(check(lambda xs: sys.exit()))
    assert check(np.unique) and check(lambda xs: (x for x in sorted(set(xs))))


@pytest.mark.parametrize(
    "change, words",
    [
        ({"a": [1, 3]}, "result['a'][1] is 3, and should be 2"),
        ({"a": [1, "2"]}, "result['a'][1] is '2', and should be 2"),
        ({"a": [1]}, "result['a'][1] should be 2"),
        ({"b": 0}, "result['b'] should not be there"),
    ],
)
def test_a_long_result_is_told_where_it_goes_wrong(change, words):
    due = dict.fromkeys(range(99), 0) | {"a": np.array([1, 2])}
    assert f"where:    {words}" in str(teach.function(lambda: due, [()])(lambda: due | change))


def test_records_are_shown_as_a_table_and_an_author_may_describe_a_case():
    events = np.zeros(2, RECORD)
    events["kind"], events["qty"] = [ord("A"), ord("E")], 100
    shown = str(teach.function(len, [(events,)])(lambda events: 0)).splitlines()
    rows = ["events = 2 records", "qty kind", "100    A", "100    E"]
    assert [line.strip() for line in shown[1:5]] == rows
    described = teach.function(len, [(events,)], show=lambda events: "an add and its execution")
    assert "case is\nan add and its execution\n" in str(described(lambda events: 0))


def spins(_):
    while True:
        pass


def chatters(_):
    while True:
        with suppress(Exception):
            print("round again")
            print("and again", file=sys.stderr)


def branches(depth):
    return depth > 99 or branches(depth + 1) + branches(depth + 1)


def naps(_):
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize("attempt", [spins, chatters, branches, naps, itertools.count])
def test_endless_code_is_stopped_and_what_it_printed_is_cut_short(attempt, capsys, monkeypatch):
    monkeypatch.setattr(teach.checks, "MAX_LINES", 50_000)
    monkeypatch.setattr(teach.checks, "MAX_SECONDS", 0.3)
    debugger = sys.gettrace()
    assert "still running" in str(teach.function(abs, [(1,), (2,)])(attempt))
    said = capsys.readouterr()
    assert len(said.out) < 3000 and not said.err and sys.gettrace() is debugger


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

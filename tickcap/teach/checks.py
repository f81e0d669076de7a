"""Checks of a learner's answers.

A check of a number says what is wrong with an answer, and never gives the right one. A check of a
function shows the smallest case that fails, with the result that was due: it has hundreds more.
`...` stands for "not tried yet". A check is made of data alone, so that the book's site can take it
to the reader's browser.
"""

import inspect
import io
import itertools
import math
import numbers
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tickcap.teach.words import spell

GENERATED = 200  # cases: enough to meet a fault that shows once in thirty, 999 times in 1,000
# One call of a learner's code is taken to be endless after this many lines, which is about a second
# and twenty times what any model solution needs. The seconds are for a loop whose lines are slow.
MAX_LINES, MAX_SECONDS = 2_000_000, 10
MAX_PRINTED = 400  # characters of the failing call's printing: a few lines of debugging
WIDTH = 70  # characters. In a longer result, the place where it goes wrong is pointed out
# Factors by which an answer is often out, and what was probably confused.
SLIPS = {8: "bits and bytes", 60: "seconds and minutes", 100: "a fraction and a percentage"}
SLIPS |= {1000**power: "two units" for power in (1, 2, 3)}


class Verdict:
    """Prints itself once, and is true if the answer was right, so that a solution can assert it."""

    def __init__(self, fault: str | None) -> None:
        self.fault = fault
        print(self)

    def __str__(self) -> str:
        return self.fault or "Right."

    def __bool__(self) -> bool:
        return self.fault is None

    def _ipython_display_(self) -> None:
        """Already printed."""


@dataclass(repr=False)
class NumberCheck:
    expected: float
    unit: str
    rel: float
    mistakes: dict[float, str]

    def bands(self) -> list[tuple[float, float, str | None]]:
        """(low, high, advice). The first that holds an answer marks it, and None means right."""
        likely: list[tuple[float, str | None]] = [(self.expected, None)]
        likely += [(float(wrong), f"Not yet. {advice}") for wrong, advice in self.mistakes.items()]
        for factor, pair in SLIPS.items():
            advice = f"Not yet. Have you mixed up {pair}?"
            likely += [(self.expected * factor, advice), (self.expected / factor, advice)]
        near = [(sorted([x * (1 - self.rel), x / (1 - self.rel)]), words) for x, words in likely]
        if self.unit in ("percent", "per cent", "%") and self.expected <= 100:  # a share of a whole
            near[0][0][1] = min(near[0][0][1], 100)
        return [
            *((low, high, words) for (low, high), words in near),
            (-math.inf, self.expected, "Not yet: too low."),
            (self.expected, math.inf, "Not yet: too high."),
        ]

    def __call__(self, answer: Any) -> Verdict:
        in_unit = f" in {self.unit}" if self.unit else ""
        if answer is ...:
            return Verdict(f"Replace the dots with your answer{in_unit}.")
        if isinstance(answer, numbers.Real):
            for low, high, advice in self.bands():
                if low <= float(answer) <= high:
                    return Verdict(advice)
        return Verdict(f"Give one number{in_unit}, not {spell(answer)}.")


def number(
    expected: float, unit: str = "", rel: float = 0.02, mistakes: dict[float, str] | None = None
) -> NumberCheck:
    """A check of a number, to within `rel`. `mistakes` maps likely wrong answers to advice."""
    if not 0 <= rel < 1:
        raise ValueError(f"rel must be at least 0 and under 1, not {rel}")
    return NumberCheck(float(expected), unit, float(rel), mistakes or {})


def key(check: object) -> None:
    """Print the answer that a check of a number wants, for a teacher's key."""
    if isinstance(check, NumberCheck):
        value = float(f"{check.expected:.5g}") if check.rel >= 1e-4 else check.expected
        within = f", to within {100 * check.rel:g}%" if check.rel else ""
        print(f"Answer: {value:,}".removesuffix(".0") + f" {check.unit}".rstrip() + within)


class Case(NamedTuple):
    arguments: tuple
    result: Any  # or the class of the exception that is due
    shown: str  # the arguments in the author's words, if there are any


@dataclass(repr=False)
class FunctionCheck:
    cases: list[Case]  # smallest first

    def __call__(self, attempt: Any) -> Verdict:
        def fault(case: Case) -> Any:
            call = partial(attempt, *deepcopy(case.arguments))
            return compare(attempt, call, case.result, partial(_given, attempt, case))

        return verdict(attempt, (found.words for found in map(fault, self.cases) if found))


def function(
    reference: Callable[..., Any],
    cases: Iterable[tuple],
    generate: Callable[[np.random.Generator], tuple] | None = None,
    show: Callable[..., str] = lambda *_: "",
) -> FunctionCheck:
    """A check that a function agrees with `reference` on each tuple of arguments.

    `generate(rng)` makes one more tuple, and is called 200 times with a seeded generator. Keep its
    cases small: all are solved here and now, and travel with the check to the reader's browser.
    `show(*arguments)` describes a failing case whose own values would be hard to read.
    """

    rng = np.random.default_rng(0)
    cases = [*cases, *(generate(rng) for _ in range(GENERATED) if generate)]
    made = (Case(deepcopy(each), _plain(reference(*deepcopy(each))), show(*each)) for each in cases)
    return FunctionCheck(sorted(made, key=lambda case: len(case.shown or spell(case.arguments))))


def _given(attempt: Callable[..., Any], case: Case) -> str:
    """A case's arguments, under the names that the learner gave them."""
    names = [f"argument {n}" for n in range(1, len(case.arguments) + 1)]
    with suppress(ValueError, TypeError):
        bound = inspect.signature(attempt).bind(*case.arguments).arguments
        names = list(bound) if len(bound) == len(names) else names
    each = (f"{name} = {spell(x)}" for name, x in zip(names, case.arguments, strict=True))
    return "The smallest failing case is\n" + (case.shown or "\n".join(each))


class Fault(NamedTuple):
    got: Any  # what the learner's code returned or raised
    words: str


class Endless(BaseException):
    """Ends a whole check. Not an Exception, so that the learner's own `except` lets it through."""


def verdict(attempt: Any, faults: Iterator[str]) -> Verdict:
    """The first of some faults, which are looked for only now."""
    if not callable(attempt):
        return Verdict("Pass the function or class itself, without calling it.")
    try:
        fault = next(faults, None)
    except Endless as endless:
        fault = str(endless)
    return Verdict(fault and f"Not yet. {fault}")


class _Printed(io.StringIO):
    def write(self, text: str) -> int:
        return super().write(text[: MAX_PRINTED - self.tell()])


def compare(attempt: Any, call: Callable[[], Any], due: Any, asked: Callable[[], str]) -> Any:
    """None if a call of the learner's code gives what is due, or else its `Fault`.

    Its printing is kept back. Lines are counted as a debugger would count them, since a browser's
    Python has neither signals nor threads with which to stop a loop. That cannot stop one long call
    of C, nor a loop that catches everything with a bare `except:`.
    """
    lines, deadline, printed = itertools.count(), time.monotonic() + MAX_SECONDS, _Printed()

    def trace(*_: Any) -> Any:
        if next(lines) > MAX_LINES or time.monotonic() > deadline:
            raise Endless
        return trace

    debugger = sys.gettrace()
    with redirect_stdout(printed), redirect_stderr(printed):
        try:
            sys.settrace(trace)
            got = _plain(call())
        except (Exception, SystemExit, Endless) as error:
            got = error
        finally:
            sys.settrace(debugger)
    if isinstance(got, due) if isinstance(due, type) else same(got, due):
        return None
    rows = {"yours:   ": _outcome(got, attempt), "expected:": _outcome(due, attempt)}
    if len(max(rows.values(), key=len)) > WIDTH:
        rows["where:   "] = _where(got, due)
    rows["printed: "] = printed.getvalue().strip().replace("\n", "\n" + " " * 14)
    words = asked() + "".join(f"\n    {name} {text}" for name, text in rows.items() if text)
    if isinstance(got, Endless):
        raise Endless(words)
    return Fault(got, words)


def _outcome(value: Any, attempt: Any) -> str:
    """A result; or an error, with the last line of the learner's own code on the way to it."""
    if isinstance(value, type):
        return f"raises {value.__name__}"
    if not isinstance(value, BaseException):
        return "nothing (None)" if value is None else spell(value)
    module, frames = getattr(attempt, "__module__", None), traceback.walk_tb(value.__traceback__)
    theirs = [(frame, at) for frame, at in frames if frame.f_globals.get("__name__") == module]
    line = theirs and traceback.StackSummary.extract(iter(theirs))[-1].line
    did = f"raises {type(value).__name__}: {value}"
    if isinstance(value, Endless):
        did = "still running (an endless loop, or far too slow)"
    return did + (f", at `{line}`" if line else "")


def _where(got: Any, due: Any, place: str = "result") -> str:
    """The first part of a long result that is wrong."""
    if isinstance(got, list | tuple) and isinstance(due, list | tuple):
        got, due = dict(enumerate(got)), dict(enumerate(due))
    if not (isinstance(got, dict) and isinstance(due, dict)):
        return "" if place == "result" else f"{place} is {spell(got)}, and should be {spell(due)}"
    key = next(k for k in due | got if k not in got or k not in due or not same(got[k], due[k]))
    place += f"[{spell(key)}]"
    if key in got and key in due:
        return _where(got[key], due[key], place)
    return f"{place} " + (f"should be {spell(due[key])}" if key in due else "should not be there")


def _plain(value: Any) -> Any:
    """Arrays, generators and the like as lists, and NumPy's numbers as Python's, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | set | frozenset):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value


def same(got: Any, want: Any) -> bool:
    """Whether two plain results are equal, but for the kind of sequence and floats' rounding."""
    if isinstance(got, dict) and isinstance(want, dict):
        return got.keys() == want.keys() and all(same(got[key], want[key]) for key in want)
    if isinstance(got, list | tuple) and isinstance(want, list | tuple):
        return len(got) == len(want) and all(map(same, got, want))
    if isinstance(got, numbers.Real) and isinstance(want, float):
        near = math.isclose(got, want, rel_tol=1e-6, abs_tol=1e-9)  # 0 is seldom computed exactly
        return near or (math.isnan(got) and math.isnan(want))
    return (got == want) is True

"""Checks of a learner's answers.

A check prints what is wrong with an answer, never the right one. `...` stands for "not tried yet".
It is made of data alone, so that the book's site can take it to the reader's browser.
"""

import copy
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tickcap.teach.words import FEW, spell

GENERATED = 200  # cases: enough to meet a fault that shows once in thirty, 999 times in 1,000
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
    result: Any
    shorter: tuple["Case", ...] = ()  # the starts of a long case, to show in its place


@dataclass(repr=False)
class FunctionCheck:
    cases: list[Case]  # smallest first

    def __call__(self, attempt: Any) -> Verdict:
        if not callable(attempt):
            return Verdict("Pass the function itself, without calling it.")
        for case in self.cases:
            if fault := _fault(attempt, case):
                shorter = (_fault(attempt, start) for start in case.shorter)
                return Verdict(next(filter(None, shorter), fault))
        return Verdict(None)


def function(
    reference: Callable[..., Any],
    cases: Iterable[tuple],
    generate: Callable[[np.random.Generator], tuple] | None = None,
) -> FunctionCheck:
    """A check that a function agrees with `reference` on each tuple of arguments.

    `generate(rng)` makes one more tuple, and is called 200 times with a seeded generator. Keep its
    cases small: all are solved here and now, and travel with the check to the reader's browser.
    """

    def solved(arguments: tuple) -> Case:
        return Case(copy.deepcopy(arguments), _plain(reference(*copy.deepcopy(arguments))))

    def starts(arguments: tuple) -> Iterator[Case]:
        lengths = [len(x) if isinstance(x, list | np.ndarray) else 0 for x in arguments]
        longest = max(lengths, default=0)
        for size in [*range(1, FEW + 1), 2 * FEW, 8 * FEW] if longest > 2 * FEW else []:
            cut = (x[:size] if n == longest else x for x, n in zip(arguments, lengths, strict=True))
            with suppress(Exception), np.errstate(all="raise"):  # too short to have an answer
                yield solved(tuple(cut))

    rng = np.random.default_rng(0)
    made = [solved(each)._replace(shorter=(*starts(each),)) for each in cases]
    made += [solved(generate(rng)) for _ in range(GENERATED)] if generate else []
    return FunctionCheck(sorted(made, key=lambda case: len(spell(case.arguments))))


def _fault(attempt: Callable[..., Any], case: Case) -> str | None:
    try:
        got = _plain(attempt(*copy.deepcopy(case.arguments)))
        if same(got, case.result):
            return None
        did = "returns nothing."
        if got is not None and got is not ...:
            did = f"returns\n    {spell(got)}\n{_difference(got, case.result)}"
    except Exception as error:
        did = raised(error, attempt)
    names = [f"argument {n}" for n in range(1, len(case.arguments) + 1)]
    with suppress(ValueError, TypeError):
        bound = inspect.signature(attempt).bind(*case.arguments).arguments
        names = list(bound) if len(bound) == len(names) else names
    given = "".join(f"    {n} = {spell(x)}\n" for n, x in zip(names, case.arguments, strict=True))
    return f"Not yet. The smallest failing case is\n{given}Your function {did}"


def raised(error: Exception, attempt: Any) -> str:
    """An error, with the last line of the learner's own code on the way to it."""
    module, frames = getattr(attempt, "__module__", None), traceback.walk_tb(error.__traceback__)
    theirs = [(frame, at) for frame, at in frames if frame.f_globals.get("__name__") == module]
    line = theirs and traceback.StackSummary.extract(iter(theirs))[-1].line
    return f"raises {type(error).__name__}: {error}" + (f", at `{line}`" if line else "")


def _difference(got: Any, want: Any, place: str = "") -> str:
    """Where a result first goes wrong, and how, without the value that belongs there."""
    it = f"`result{place}`" if place else "That"
    if isinstance(got, dict) and isinstance(want, dict):
        for key in got:
            if key not in want:
                return f"{it} should not have the key {spell(key)}."
            if not same(got[key], want[key]):
                return _difference(got[key], want[key], f"{place}[{spell(key)}]")
        return f"{it} lacks a key."
    if isinstance(got, list | tuple) and isinstance(want, list | tuple):
        if len(got) != len(want):
            return f"{it} has too {'many' if len(got) > len(want) else 'few'} items."
        at = [*map(same, got, want)].index(False)
        return _difference(got[at], want[at], f"{place}[{at}]")
    if _kind(got) != _kind(want):
        return f"{it} is {_kind(got)}, where {_kind(want)} is wanted."
    if _kind(got) == "a number" and got == got:
        return f"{it} is too {'high' if got > want else 'low'}."
    return f"{it} is not right."


def _kind(value: Any) -> str:
    kinds: dict[Any, str] = {bool: "True or False", numbers.Real: "a number", str: "text"}
    kinds |= {bytes | bytearray: "bytes", list: "a list", tuple: "a tuple", type(None): "None"}
    found = (words for kind, words in kinds.items() if isinstance(value, kind))
    return next(found, f"a {type(value).__name__}")


def _plain(value: Any) -> Any:
    """Arrays and generators as lists, and NumPy's numbers as Python's, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value


def same(got: Any, want: Any) -> bool:
    """Whether two plain results are equal, but for the kind of sequence and floats' rounding."""
    if isinstance(got, dict) and isinstance(want, dict):
        return got.keys() == want.keys() and all(same(got[key], want[key]) for key in want)
    if isinstance(got, list | tuple) and isinstance(want, list | tuple):
        return len(got) == len(want) and all(map(same, got, want))
    if isinstance(got, numbers.Real) and isinstance(want, float):
        return math.isclose(got, want, rel_tol=1e-6) or (math.isnan(got) and math.isnan(want))
    return (got == want) is True

"""The numbers that a parameter may take, and the one sentence that refuses any other."""

from numbers import Real
from typing import Any, NamedTuple

from tickcap.errors import TickcapError


class Range(NamedTuple):
    """From `low` to `high`, both included. `advice` follows a refusal."""

    low: float
    high: float
    kind: type = float  # int, for whole numbers only
    advice: str = ""

    def check(self, name: str, value: Any) -> Any:
        """The value as one of Python's own numbers, since NumPy's integers can wrap."""
        low, high, kind, advice = self
        is_number = isinstance(value, Real)
        if is_number and low <= value <= high and not (kind is int and value % 1):
            return kind(value)
        noun = "whole number" if kind is int else "number"
        problem = f"{name} must be a {noun} from {low:,} to {high:,}, not {value!r}"
        raise TickcapError(f"{problem}; {advice}" if advice else problem)


def within(ranges: dict[str, Range], values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values that have a range, each checked against it."""
    return {name: ranges[name].check(name, values[name]) for name in ranges if name in values}

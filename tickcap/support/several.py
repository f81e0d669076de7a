"""Arguments that may be one thing or several."""

from collections.abc import Iterable
from typing import Any


def listed(given: Any) -> list[Any]:
    """One thing or several, as a list. Text is one thing, and not many letters."""
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return list(given) if several else [given]

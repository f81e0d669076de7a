"""The options that every table takes."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickcap.errors import TickcapError
from tickcap.storage.read import Window
from tickcap.support.several import listed
from tickcap.wire import dates
from tickcap.wire.dates import When


def _instrument(name: object) -> str | int:
    """A symbol or a locate. A table's own `#7` is locate 7."""
    if isinstance(name, str):
        return int(name[1:]) if re.fullmatch("#[0-9]+", name) else name
    if isinstance(name, int | np.integer):
        return int(name)
    raise TickcapError(f"a symbol is text and a locate is a whole number, unlike {name!r}")


@dataclass
class Query:
    stream: str | None = None
    symbol: Any = None  # one or several, and then a list
    start: When = None
    end: When = None
    date: Any = None  # a date or its text, and then its text
    dollars: bool = False
    storage_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.date = None if self.date is None else dates.given(self.date)
        self.symbol = None if self.symbol is None else list(map(_instrument, listed(self.symbol)))

    def window(self, date: str, dated: bool) -> Window:
        """`start` and `end` on a date, which is a stand-in unless the source is `dated`."""
        bounds = dates.bounds(self.start, self.end, date)
        for when in (self.start, self.end):
            if not dated and when is not None and not dates.of_day(when):
                raise TickcapError(f"{when} has a date, and the source has none: give date=")
        return bounds

"""What a table is asked for, and what is known of each stream's day while it is read."""

import datetime
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tickcap.arbiter import Messages
from tickcap.errors import TickcapError
from tickcap.feed.decoder import Decoder
from tickcap.wire import dates
from tickcap.wire.dates import ANY_DATE, FOREVER, When

Date = datetime.date | str | None
NEVER_WHOLE = -1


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
    date: Any = None  # a `Date`, and then its text
    storage_options: dict[str, Any] | None = None
    dollars: bool = False

    def __post_init__(self) -> None:
        self.date = None if self.date is None else dates.given(self.date)
        if isinstance(self.symbol, Iterable) and not isinstance(self.symbol, str | bytes):
            self.symbol = list(map(_instrument, self.symbol))
        elif self.symbol is not None:
            self.symbol = [_instrument(self.symbol)]

    def window(self, date: str | None) -> tuple[int, int]:
        """`start` and `end`, in nanoseconds since a date's midnight."""
        bounds = dates.bounds(self.start, self.end, date or ANY_DATE)
        for when in (self.start, self.end):
            if not date and when is not None and not dates.of_day(when):
                raise TickcapError(f"{when} has a date, and the source has none: give date=")
        midnight_ns = dates.midnight_ns(date or ANY_DATE)
        return bounds[0] - midnight_ns, bounds[1] - midnight_ns


class Run(NamedTuple):
    """Some of a day's rows, in the order sent."""

    day: "StreamDay"
    rows: np.ndarray
    whole: bool  # nothing before them is missing
    messages: Messages | None = None  # from a capture: a batch that includes them


@dataclass(eq=False)
class StreamDay:
    """One stream on one date. Its times count from midnight in New York."""

    decoder: Decoder
    date: str | None
    stream: str = ""
    symbols: dict[int, str] = field(default_factory=dict)  # by locate
    opened: bool = False  # we have the message that opens the day
    whole_until_ns: int = FOREVER  # nothing is missing up to this time
    epoch_ends_ns: dict[int, int] = field(default_factory=dict)  # the last time in each numbering
    unknown_orders: int = 0
    _last_seq: int = 0
    _last_ns: int = NEVER_WHOLE

    @property
    def whole(self) -> bool:
        return self.whole_until_ns == FOREVER

    @property
    def keys(self) -> tuple[str, ...]:
        """The fields that tell one instrument from another."""
        return (self.decoder.partition, *self.decoder.series)

    def follow(self, rows: np.ndarray, seq: np.ndarray, epoch: int, wired: bool) -> Iterator[Run]:
        """Cut the next rows by their numbers. Only on the wire does number 1 begin a day."""
        gap = None
        if not self.epoch_ends_ns:
            self.opened = self.decoder.opens(rows[0])
            gap = 0 if seq[0] > 1 or not (wired or self.opened) else None
        elif epoch in self.epoch_ends_ns and seq[0] != self._last_seq + 1:
            gap = 0
        if self.whole and gap is None:
            odd = np.flatnonzero(seq[1:] - seq[:-1] != 1) + 1
            gaps = odd[seq[odd] > 1]  # back to 1 is a restart, and all 0 is no numbering
            gap = int(gaps[0]) if len(gaps) else None
        self._last_seq, self.epoch_ends_ns[epoch] = int(seq[-1]), int(rows["ts"][-1])
        return self.cut(rows, gap)

    def cut(self, rows: np.ndarray, gap: int | None, until_ns: int | None = None) -> Iterator[Run]:
        """The next rows, with a gap before row `gap` and, if we know, only after `until_ns`."""
        count = len(rows) if gap is None else gap  # of the rows that are whole
        if not self.whole:
            count = 0
        if count:
            self._last_ns = int(rows["ts"][count - 1])
            yield Run(self, rows[:count], True)
        if gap is not None and self.whole:
            self.whole_until_ns = max(self._last_ns, until_ns or NEVER_WHOLE)
        if count < len(rows) or not count:
            yield Run(self, rows[count:], self.whole)

    def pick(self, rows: Any, wanted: list[Any], unnamed: bool = False) -> np.ndarray:
        """Which rows are of some instruments or, with `unnamed`, may yet turn out to be."""
        if self.decoder.parse:
            mask = np.zeros(len(rows["ts"]), bool)
            for symbol in map(str, wanted):
                key = zip(self.keys, self.decoder.parse(symbol) or [symbol.encode()], strict=False)
                mask |= np.all([rows[name] == value for name, value in key], axis=0)
            return mask
        locates, symbols, names = np.full(1 << 16, unnamed), self.symbols.copy(), set(wanted)
        locates[list(symbols)] = [symbol in names for symbol in symbols.values()]
        locates[[i for i in names if not isinstance(i, str) and 0 <= i < 1 << 16]] = True
        return locates.take(rows["locate"])

    def name(self, rows: Any) -> tuple[np.ndarray, list[str]]:
        """Each row's place in a list of symbols. A locate that nothing names is `#7`."""
        if self.decoder.spell:
            keys = np.zeros(len(rows["ts"]), self.decoder.row)
            for name in self.keys:
                keys[name] = rows[name]
            return self.decoder.spell(keys)
        locates = range(1, int(rows["locate"].max(initial=0)) + 1)
        return rows["locate"], ["", *(self.symbols.get(i, f"#{i}") for i in locates)]

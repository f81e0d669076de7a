"""Which day a capture is of, and the one reading of the times that people type.

ITCH counts from midnight in New York, and never says which. A time without a zone is New York's.
"""

import re
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from tickcap.errors import TickcapError

When = str | date | time | np.datetime64 | int | None
ZONE = "America/New_York"
SECOND_NS, HOUR_NS, DAY_NS = 10**9, 3600 * 10**9, 86_400 * 10**9
ANY_DATE = "2000-01-03"  # on which to read a time of day that has no date
FOREVER = 2**63 - 1  # the last instant that an int64 can hold
EARLIEST_NS = 365 * DAY_NS  # an instant before 1971 is a clock never set, or another unit
YEARS = range(1971, 2262)  # 64 bits of nanoseconds end in 2262
_NAMES = {
    r"(?<!\d)(\d{8})\.[A-Z]+_ITCH": "%m%d%Y",  # 12302019.NASDAQ_ITCH50
    r"\bS(\d{6})-v50": "%m%d%y",  # S123019-v50.txt
    r"(?<!\d)(20\d{6})(?!\d)": "%Y%m%d",  # no month is 20, so this cannot be the first
    r"(?<!\d)(20\d\d-\d\d-\d\d)(?!\d)": "%Y-%m-%d",
}


@cache
def midnight_ns(day: str) -> int:
    midnight = datetime.combine(date.fromisoformat(day), time(), ZoneInfo(ZONE))
    return int(midnight.timestamp()) * 10**9


def given(day: date | str) -> str:
    """A date that a user gave, checked and written YYYY-MM-DD."""
    with suppress(ValueError):
        if (parsed := datetime.fromisoformat(str(day)).date()).year in YEARS:
            return parsed.isoformat()
    raise TickcapError(f"{day!r} is not a date from 1971 to 2261, written YYYY-MM-DD")


def received(recv_ns: int) -> str:
    """The date in New York at an instant."""
    return datetime.fromtimestamp(recv_ns // 10**9, ZoneInfo(ZONE)).date().isoformat()


def clock_text(ns: int | None) -> str:
    """An instant as the time of day in New York, to the microsecond."""
    if not ns:
        return ""
    return f"{datetime.fromtimestamp(ns // 10**9, ZoneInfo(ZONE)):%H:%M:%S}.{ns // 1000 % 10**6:06}"


def named(name: str) -> set[str]:
    """Every date that a file's name spells."""
    days = set()
    for pattern, layout in _NAMES.items():
        for digits in re.findall(pattern, name, re.IGNORECASE):
            with suppress(ValueError):
                days.add(datetime.strptime(digits, layout).date().isoformat())
    return days


def of_day(when: When) -> bool:
    """Whether this is a time of day, such as "09:31", which needs a date to be an instant."""
    return bool(re.match(r"\s*\d\d?:", str(when)))


def instant_ns(when: When, day: str, default: int) -> int:
    """Nanoseconds since the epoch, held between 0 and `FOREVER`. A time of day is on `day`."""
    if when is None:
        return default
    try:
        return min(max(_parse(when, day), 0), FOREVER)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise TickcapError(f"cannot use {when!r} as a time: {error}") from None


def _parse(when: Any, day: str) -> int:
    import pandas as pd

    text = str(when).strip()
    # A number is nanoseconds, but eight digits are a date such as 20260928.
    if isinstance(when, Real) or (re.fullmatch(r"[\d.]+", text) and len(text) != 8):
        if when != 0 and float(text) < EARLIEST_NS:
            raise ValueError('a number is nanoseconds since 1970. Try "2026-09-28 09:31"')
        return int(Decimal(text))
    if re.fullmatch(r"24(:00)+", text):  # the next midnight, though a day may have 23 or 25 hours
        return midnight_ns(received(midnight_ns(day) + DAY_NS * 3 // 2))
    stamp = pd.Timestamp(f"{day} {text}" if of_day(when) else when)
    if stamp is pd.NaT or (stamp.year < 1970 and f"{stamp.year:04}-" not in text):
        raise ValueError("it has no year")
    if stamp.year not in YEARS:
        return 0 if stamp.year < YEARS[0] else FOREVER
    naive = stamp.tz is None and not isinstance(when, np.datetime64)
    return int((stamp.tz_localize(ZoneInfo(ZONE)) if naive else stamp).as_unit("ns").value)


def bounds(start: When, end: When, day: str) -> tuple[int, int]:
    """From `start` up to, and not including, `end`, as they apply to one trading day."""
    start_ns, end_ns = instant_ns(start, day, 0), instant_ns(end, day, FOREVER)
    # An instant on another day says nothing against a time of day on this one.
    if of_day(start) == of_day(end) or received(start_ns) == received(end_ns):
        _in_order(start, end, start_ns <= end_ns)
    return start_ns, end_ns


def bounds_over(start: When, end: When, first_ns: int, last_ns: int) -> tuple[int, int]:
    """The same for a capture from `first_ns` to `last_ns`, which may run past midnight.

    A time of day is the one inside the capture, or else the nearest on one of its days.
    """

    def resolve(when: When, default: int) -> int:
        # Four days are enough to find a time of day twice, if the capture has it twice.
        days = {received(min(first_ns + n * DAY_NS, last_ns)) for n in range(4)}
        found = {instant_ns(when, day, default) for day in days}
        if sum(first_ns <= ns <= last_ns for ns in found) > 1:
            span = f"{received(first_ns)} to {received(last_ns)}"
            raise TickcapError(f"{when} comes more than once from {span}: give the date too")
        return min(found, key=lambda ns: max(first_ns - ns, ns - last_ns))

    start_ns, end_ns = resolve(start, 0), resolve(end, FOREVER)
    _in_order(start, end, start_ns <= end_ns)
    return start_ns, end_ns


def _in_order(start: When, end: When, holds: bool) -> None:
    if not holds:
        raise TickcapError(f"the start, {start}, is after the end, {end}")

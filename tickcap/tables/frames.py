"""From each day's batches of plain columns to one pandas frame, typed as `tc.load`'s are."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tickcap.errors import TickcapError
from tickcap.storage import parquet
from tickcap.storage.pieces import legible
from tickcap.tables.days import Query, StreamDay
from tickcap.wire import dates

Columns = dict[str, np.ndarray]
Interval = str | int | timedelta | np.timedelta64
STAMP = ("seq", "ts", "recv", "degraded")
STATE = pd.CategoricalDtype(["live", "degraded"])
_NAT = np.iinfo(np.int64).min
_LETTERS = parquet.text(["", *map(chr, range(1, 256))])


def length_ns(interval: Interval | None) -> int:
    """0 for no interval."""
    if interval is None:
        return 0
    length = 0
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(interval, str):
            length = pd.Timedelta(interval).value
        elif re.search("[a-zA-Z:]", interval):  # a bare "60" may be meant as seconds
            length = pd.Timedelta(re.sub(r"(?<=[\d ])d$", "D", interval)).value
    if length >= 1:
        return int(length)
    raise TickcapError(f'an interval is at least 1 ns, with a unit as in "1min": not {interval!r}')


def take(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def last_in_each(codes: np.ndarray, ts: np.ndarray, every_ns: int) -> np.ndarray:
    """Which rows are their instrument's last in an interval."""
    slots = pd.DataFrame({"code": codes, "slot": ts // every_ns})
    return ~slots.duplicated(keep="last").to_numpy()


def nullable(values: np.ndarray, missing: np.ndarray) -> Any:
    return pd.arrays.IntegerArray(values.astype(np.int64, copy=False), missing)


class Prices(NamedTuple):
    """A column in 1/10,000 dollar, which a table may be asked to give in dollars."""

    values: np.ndarray
    missing: np.ndarray

    def column(self, dollars: bool) -> Any:
        if dollars:
            return np.where(self.missing, np.nan, self.values / 10_000)
        return self.values if self.values.dtype == float else nullable(*self)


def letters(codes: np.ndarray) -> Any:
    return _LETTERS.take(codes).to_pandas().array


def text(codes: np.ndarray, words: list[str]) -> Any:
    """The empty word is missing."""
    choices = pa.array([word or None for word in words], pa.large_string())
    return choices.take(codes).to_pandas().array


class Collector:
    """Gathers each day's columns: `seq`, `ts`, `recv`, `degraded`, its instrument's, and more.

    It keeps only a query's window, so that a short one needs little memory.
    """

    def __init__(self, query: Query) -> None:
        self.query = query
        self.parts: dict[StreamDay, dict[str, list[np.ndarray]]] = {}

    def add(self, day: StreamDay, rows: np.ndarray, names: Any, **more: np.ndarray) -> None:
        columns = {name: rows[name].copy() for name in names} | more
        parts = self.parts.setdefault(day, defaultdict(list))
        for name, values in _in_window(day, columns, self.query).items():
            parts[name].append(values)

    def days(self) -> dict[StreamDay, Columns]:
        """Joins the batches, and lets them go."""
        return {
            day: {name: np.concatenate(parts.pop(name)) for name in list(parts)}
            for day, parts in self.parts.items()
        }


def table(
    days: Mapping[StreamDay, Columns],
    query: Query,
    values: Callable[[StreamDay, Columns], dict[str, Any]],
    every_ns: int = 0,
) -> pd.DataFrame:
    """The rows asked for, in order of time. `values` makes the columns that are a table's own.

    With `every_ns`, only an instrument's last row in each interval.
    """
    frames, clocks = [], []
    for day, columns in days.items():
        columns = select(day, columns, query)
        codes, symbols = day.name(columns)
        if every_ns:
            last = last_in_each(codes, columns["ts"], every_ns)
            columns, codes = take(columns, last), codes[last]
        degraded = np.logical_or(columns["degraded"], columns["ts"] > day.whole_until_ns)
        state = pd.Categorical.from_codes(degraded.view(np.int8), dtype=STATE, validate=False)
        every = _head(day, columns, text(codes, symbols)) | values(day, columns) | {"state": state}
        every |= {n: c.column(query.dollars) for n, c in every.items() if isinstance(c, Prices)}
        frames.append(pd.DataFrame(every, copy=False))
        clocks.append(columns["ts"])
    frame = frames[0]
    if len(frames) > 1:  # each stream keeps the order sent, even where its clock steps back
        since = (dates.midnight_ns(day.date or dates.ANY_DATE) for day in days)
        clock = [np.maximum.accumulate(ts) + ns for ts, ns in zip(clocks, since, strict=True)]
        order = np.argsort(np.concatenate(clock), kind="stable")
        frame = pd.concat(frames).take(order).reset_index(drop=True)
    frame.attrs["unknown_orders"] = sum(day.unknown_orders for day in days)
    return frame


def select(day: StreamDay, columns: Columns, query: Query) -> Columns:
    if query.symbol is not None:
        columns = take(columns, day.pick(columns, query.symbol))
    return _in_window(day, columns, query)


def _in_window(day: StreamDay, columns: Columns, query: Query) -> Columns:
    if query.start is None and query.end is None:
        return columns
    start_ns, end_ns = query.window(day.date)
    return take(columns, (start_ns <= columns["ts"]) & (columns["ts"] < end_ns))


def _head(day: StreamDay, columns: Columns, symbol: Any) -> dict[str, Any]:
    """The columns that say which instrument, which message and when."""
    head = {"symbol": symbol}
    if day.decoder.directory:
        head["locate"] = columns["locate"]
    else:
        roots, codes = np.unique(columns["root"], return_inverse=True)
        head["root"] = text(codes, [root.decode() for root in roots])
        expiry = columns["expiry"].astype(np.int64)
        head["expiry"] = np.where(expiry < 0, _NAT, expiry).view("M8[D]").astype("M8[ms]")
        head["right"] = letters(columns["right"])
        head["strike"] = Prices(columns["strike"], columns["strike"] < 0)
        head["stream"] = text(np.zeros(len(codes), np.int8), [legible(day.stream)])
    if "seq" in columns:
        head["seq"] = columns["seq"]
    ts, recv = columns["ts"], columns["recv"]
    head["ts"] = _instants(ts + dates.midnight_ns(day.date)) if day.date else ts.view("m8[ns]")
    recv[recv == 0] = _NAT
    return head | {"recv": _instants(recv)}


def _instants(ns: np.ndarray) -> Any:
    return pd.DatetimeIndex(ns, dtype="datetime64[ns, UTC]", copy=False).array

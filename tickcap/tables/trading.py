"""The tables of trades and of bars, for stocks and for options."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tickcap import itch
from tickcap.live.orderbook import BREAK, LEVEL, TRADE
from tickcap.tables import conditions, frames
from tickcap.tables.books import replay
from tickcap.tables.days import Day, Run
from tickcap.tables.frames import STATE, Collector, Columns, Interval, Prices, letters
from tickcap.tables.options import BEST, CODES, numbers
from tickcap.tables.query import Query
from tickcap.tables.sources import Ticks, runs


def trades(source: Ticks, stream: str | None = None, **options: Any) -> pd.DataFrame:
    """The trades of stocks or of options, less those that were later broken or cancelled.

    The execution of an order that we never saw has its shares but no price. The arguments are
    those of `top_of_book`.
    """
    found = Collector(Query(stream, **options))
    for run in _standing(source, found.query):
        more = ("match",) if run.day.decoder is itch.DECODER else (*CODES, *BEST)
        found.add(run, run.rows, ("price", "qty", *more))

    def values(day: Day, rows: Columns) -> dict[str, Any]:
        if day.decoder is itch.DECODER:
            price = Prices(rows["price"], rows["price"] == 0)
            return {"price": price, "qty": rows["qty"], "match": rows["match"]}
        return {name: letters(rows[name]) for name in CODES} | numbers(
            rows, ("price", "qty", *BEST)
        )

    return found.frame(values)


def bars(
    source: Ticks,
    interval: Interval = "1min",
    stream: str | None = None,
    *,
    interval_ns: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A bar for each instrument and interval with a trade. Its `ts` is the interval's start.

    `unpriced` is the part of `volume` that its prices leave out, and `recv` is when its last trade
    came. Give the length, at most a day, as `interval`, such as "5s", or in nanoseconds as
    `interval_ns`. The other arguments are those of `top_of_book`.
    """
    every_ns = frames.length_ns((interval or 0) if interval_ns is None else interval_ns)
    found = Collector(Query(stream, **options))
    for run in _standing(source, found.query):
        rows, start_ns = run.rows, run.rows["ts"] - run.rows["ts"] % every_ns
        last_ns = np.minimum(start_ns + every_ns, run.window[1]) - 1
        types = (
            rows["type"] if run.day.decoder is not itch.DECODER else np.zeros(len(rows), np.uint8)
        )
        edges = {"start": start_ns + run.midnight_ns, "last": last_ns + run.midnight_ns}
        found.add(run, rows, ("price", "qty"), rights=conditions.BY_TYPE[types], **edges)

    def values(day: Day, rows: Columns) -> dict[str, Any]:
        price, qty, rights = rows["price"], rows["qty"].astype(np.int64), rows["rights"]
        priced = (price > 0) & (qty > 0)
        return {name: rights[name] * priced for name in ("open", "high_low", "close")} | {
            "ts": frames.times(rows["start"], day.dated),
            "price": price,
            "qty": qty * (rights["volume"] > 0),
            "doubt": rows["last"] > day.whole_until_ns,  # a trade may be among what was lost
        }

    return _bars(found.frame(values), found.query.dollars)


def _standing(source: Ticks, query: Query) -> Iterator[Run]:
    """The runs, each with only its trades that still stand at the end of their day."""
    days = defaultdict[Day, list[Run]](list)
    for run, book in replay(runs(source, query, to_end=True)):
        if run.day.decoder is itch.DECODER:
            rows = book.apply(run.rows)
            rows = rows[rows["kind"] != LEVEL]
        else:
            rows = run.rows[run.rows["kind"] == ord("a")]
        days[run.day].append(run._replace(rows=rows, messages=None))
    for day, parts in days.items():
        rows = np.concatenate([run.rows for run in parts])
        if day.decoder is itch.DECODER:
            broken = np.isin(rows["match"], rows["match"][rows["kind"] == BREAK])
            stands = (rows["kind"] == TRADE) & ~broken
        else:
            stands = conditions.standing(rows)
        ends = np.cumsum([len(run.rows) for run in parts])
        for run, keep in zip(parts, np.split(stands, ends[:-1]), strict=True):
            yield run._replace(rows=run.rows[keep])


def _bars(trades: pd.DataFrame, dollars: bool) -> pd.DataFrame:
    """From trades whose `ts` is their bar's. A series has one bar, whichever channels it is on."""
    bar = trades.groupby(["ts", "symbol"], dropna=False).ngroup()

    def prices(right: str) -> Any:
        """Each bar's prices, of the trades with its strongest right to set one."""
        strongest = trades[right].groupby(bar).transform("max")
        return trades["price"].where((trades[right] == strongest) & (strongest > 0)).groupby(bar)

    def as_column(column: pd.Series) -> Any:
        return Prices(column.fillna(0).to_numpy(np.int64), column.isna().to_numpy()).column(dollars)

    qty, extremes = trades["qty"], prices("high_low")
    priced = qty * (trades["high_low"] > 0)
    volume, paid = qty.groupby(bar).sum(), priced.groupby(bar).sum()
    vwap = ((trades["price"] * priced.astype(float)).groupby(bar).sum() / paid).to_numpy()
    degraded = (trades["doubt"] | (trades["state"] == "degraded")).groupby(bar).any()
    head = trades.loc[:, :"ts"].drop(columns="seq")
    frame = (
        head.groupby(bar)
        .last()
        .assign(
            recv=trades["recv"].groupby(bar).max(),
            open=as_column(prices("open").first()),
            high=as_column(extremes.max()),
            low=as_column(extremes.min()),
            close=as_column(prices("close").last()),
            volume=volume,
            unpriced=volume - paid,
            trades=qty.groupby(bar).size(),
            vwap=Prices(vwap, np.isnan(vwap)).column(dollars),
            state=pd.Categorical.from_codes(degraded.astype(np.int8), dtype=STATE),
        )
    )
    frame.attrs = trades.attrs
    return frame.sort_values(["ts", "locate" if "locate" in frame else "symbol"], ignore_index=True)

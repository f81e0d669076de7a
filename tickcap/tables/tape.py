"""The tables of trades, for stocks and for options: the tape, and bars."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tickcap import itch, opra
from tickcap.errors import TickcapError
from tickcap.live.orderbook import BREAK, LEVEL, TRADE
from tickcap.storage.place import Json
from tickcap.storage.read import Symbols
from tickcap.tables import frames
from tickcap.tables.books import replay
from tickcap.tables.days import Date, Query, StreamDay
from tickcap.tables.frames import STAMP, Collector, Columns, Interval, Prices, letters
from tickcap.tables.options import BEST, numbers
from tickcap.tables.sources import Ticks, runs
from tickcap.wire.dates import When

_PRINT = ("locate", *STAMP, "kind", "price", "qty", "match")


def trades(
    source: Ticks,
    stream: str | None = None,
    *,
    symbol: Symbols = None,
    start: When = None,
    end: When = None,
    date: Date = None,
    dollars: bool = False,
    storage_options: Json | None = None,
) -> pd.DataFrame:
    """The tape of stocks or of options, less the trades that were later broken or cancelled.

    The execution of an order that we never saw has its shares but no price. The arguments are
    those of `top_of_book`.
    """
    query = Query(stream, symbol, start, end, date, storage_options, dollars)

    def values(day: StreamDay, tape: Columns) -> dict[str, Any]:
        if day.decoder is itch.DECODER:
            price = Prices(tape["price"], ~tape["priced"])
            return {"price": price, "qty": tape["qty"], "match": tape["match"]}
        codes = {name: letters(tape[name]) for name in ("participant", "type")}
        return codes | numbers(tape, ("price", "qty", *BEST))

    return frames.table(_tapes(source, query), query, values)


def bars(
    source: Ticks,
    interval: Interval = "1min",
    stream: str | None = None,
    *,
    symbol: Symbols = None,
    start: When = None,
    end: When = None,
    date: Date = None,
    dollars: bool = False,
    storage_options: Json | None = None,
    interval_ns: int | None = None,
) -> pd.DataFrame:
    """A bar for each instrument and interval with a trade. Its `ts` is the interval's start.

    `unpriced` is the part of `volume` that its prices leave out, and `recv` is when its last trade
    came. Give the length as `interval`, such as "5s", or in nanoseconds as `interval_ns`.
    """
    every_ns = frames.length_ns((interval or 0) if interval_ns is None else interval_ns)
    query = Query(stream, symbol, start, end, date, storage_options, dollars)
    days = {}
    for day, tape in _tapes(source, query).items():
        days[day] = bar = _bars(day, frames.select(day, tape, query), every_ns)
        last_ns = np.minimum(bar["ts"] + (every_ns - 1), query.window(day.date)[1] - 1)
        bar["degraded"] |= last_ns > day.whole_until_ns  # a trade may be among what was lost

    def values(_: StreamDay, bar: Columns) -> dict[str, Any]:
        blank = bar["unpriced"] == bar["volume"]
        prices = {
            name: Prices(bar[name], blank.copy()) for name in ("open", "high", "low", "close")
        }
        counts = {name: bar[name] for name in ("volume", "unpriced", "trades")}
        return prices | counts | {"vwap": Prices(bar["vwap"], blank)}

    return frames.table(days, Query(dollars=dollars), values)


def _tapes(source: Ticks, query: Query) -> dict[StreamDay, Columns]:
    """Each day's trades that stand, and whether each is `priced`."""
    found, options = Collector(Query()), dict[StreamDay, list[np.ndarray]]()
    whole_day = replace(query, end=None)  # a trade may be broken after the window
    for run, book in replay(runs(source, whole_day)):
        if run.day.decoder is itch.DECODER:
            changes = book.apply(run.rows)
            found.add(run.day, changes[changes["kind"] != LEVEL], _PRINT)
        else:
            rows = run.rows[run.rows["kind"] == ord("a")]
            rows["degraded"] = not run.whole
            options.setdefault(run.day, []).append(rows)
    days = {}
    for day, tape in found.days().items():
        broken = np.isin(tape["match"], tape["match"][tape["kind"] == BREAK])
        tape["priced"] = tape["price"] > 0
        days[day] = frames.take(tape, (tape["kind"] == TRADE) & ~broken)
    if days and options:
        raise TickcapError("the source has both stocks and options: choose with stream=")
    for day, parts in options.items():
        rows = np.concatenate(parts)
        rows = rows[opra.standing(rows)]
        days[day] = {name: rows[name].copy() for name in opra.RECORD.names or ()}
        days[day] |= {"degraded": rows["degraded"] > 0, "priced": opra.sets_price(rows)}
    return days


def _bars(day: StreamDay, tape: Columns, every_ns: int) -> Columns:
    """Sort the trades by interval and instrument, then reduce each stretch from its `first` row."""
    codes, starts = day.name(tape)[0], tape["ts"] - tape["ts"] % every_ns
    order = np.lexsort((codes, starts))
    tape, codes, starts = frames.take(tape, order), codes[order], starts[order]
    new = np.ones(len(order), bool)
    new[1:] = (codes[1:] != codes[:-1]) | (starts[1:] != starts[:-1])
    first = np.flatnonzero(new)
    price, qty, priced = tape["price"], tape["qty"].astype(np.int64), tape["priced"]
    row = np.arange(len(order))
    volume, paid = np.add.reduceat(qty, first), np.add.reduceat(qty * priced, first)
    value = np.add.reduceat(price * (qty * priced).astype(float), first)
    return {name: tape[name][first] for name in day.keys} | {
        "ts": starts[first],
        "recv": np.maximum.reduceat(tape["recv"], first),
        "degraded": np.logical_or.reduceat(tape["degraded"], first),
        "open": price[np.minimum.reduceat(np.where(priced, row, len(row) - 1), first)],
        "high": np.maximum.reduceat(price * priced, first),
        "low": np.minimum.reduceat(np.where(priced, price, price.max(initial=0)), first),
        "close": price[np.maximum.reduceat(row * priced, first)],
        "volume": volume,
        "unpriced": volume - paid,
        "trades": np.diff(first, append=len(order)).astype(np.int64),
        "vwap": np.divide(value, paid, out=np.full(len(first), np.nan), where=paid > 0),
    }

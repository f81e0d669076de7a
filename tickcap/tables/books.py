"""The tables that replay an order book: its top, and its depth."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tickcap import itch
from tickcap.errors import TickcapError
from tickcap.live.orderbook import TOP, OrderBook
from tickcap.storage.place import Json
from tickcap.storage.read import Symbols
from tickcap.support.threads import ahead
from tickcap.tables import frames
from tickcap.tables.days import NEVER_WHOLE, Date, Query, Run, StreamDay
from tickcap.tables.frames import STAMP, Collector, Columns, Interval, Prices
from tickcap.tables.sources import Ticks, runs
from tickcap.wire.dates import When

MAX_LEVELS = 100


def replay(found: Iterator[Run]) -> Iterator[tuple[Run, OrderBook]]:
    """Each run, with the book of its day, to which the caller applies it."""
    books: dict[StreamDay, OrderBook] = defaultdict(lambda: OrderBook(repair=True))
    doubted = set()
    for run in found:
        book = books[run.day]
        if not run.whole:
            book.degrade()
        yield run, book
        if run.whole and book.degraded:
            doubted.add(run.day)
    for day, book in books.items():
        day.unknown_orders = book.unknown
        if day in doubted:  # an unknown order and no gap: a late start, or a file numbered anew
            day.whole_until_ns = book.first_unknown_ns - 1 if day.opened else NEVER_WHOLE


def top_of_book(
    source: Ticks,
    stream: str | None = None,
    *,
    symbol: Symbols = None,
    start: When = None,
    end: When = None,
    interval: Interval | None = None,
    date: Date = None,
    dollars: bool = False,
    storage_options: Json | None = None,
) -> pd.DataFrame:
    """The best bid and ask of each stock, a row for every message that changed them.

    `source` is captures, a feed, records, a frame from `tc.load` or a store's folder. `symbol`,
    `start` and `end` are as in `tc.load`, and a window's book is built from the day's start.
    With an `interval`, such as "1s", a stock keeps only its last row in each. Prices are
    integers in 1/10,000 dollar or, with `dollars`, floats in dollars.
    """
    query = Query(stream, symbol, start, end, date, storage_options, dollars)
    every_ns, found = frames.length_ns(interval), Collector(query)
    played = ((run.day, book.tops(run.rows)) for run, book in replay(_of_orders(source, query)))
    for day, tops in ahead(played, 2):  # the book is the slowest stage, so it gets a thread
        found.add(day, tops, TOP.names)

    def values(_: StreamDay, top: Columns) -> dict[str, Any]:
        return {
            "bid": Prices(top["bid"], top["bid_qty"] == 0),
            "bid_qty": top["bid_qty"],
            "ask": Prices(top["ask"], top["ask_qty"] == 0),
            "ask_qty": top["ask_qty"],
        }

    return frames.table(found.days(), query, values, every_ns)


def depth(
    source: Ticks,
    levels: int = 10,
    stream: str | None = None,
    *,
    symbol: Symbols = None,
    start: When = None,
    end: When = None,
    interval: Interval | None = None,
    date: Date = None,
    dollars: bool = False,
    storage_options: Json | None = None,
) -> pd.DataFrame:
    """Each stock's best `levels` prices a side, a row for every message that changed them.

    The best level is `bid_1`, `bid_qty_1`, `bid_orders_1` and the same for `ask`. The other
    arguments are those of `top_of_book`.
    """
    if not isinstance(levels, int | np.integer) or not 1 <= levels <= MAX_LEVELS:
        raise TickcapError(f"levels is a number from 1 to {MAX_LEVELS}, not {levels!r}")
    query = Query(stream, symbol, start, end, date, storage_options, dollars)
    every_ns, found = frames.length_ns(interval), Collector(query)
    for run, book in replay(_of_orders(source, query)):
        tops, best = book.depths(run.rows, int(levels))
        keep = np.flatnonzero(tops["ts"] < query.window(run.day.date)[1])
        if every_ns:  # a row is large, so keep few
            keep = keep[frames.last_in_each(tops["locate"][keep], tops["ts"][keep], every_ns)]
        found.add(run.day, tops[keep], ("locate", *STAMP), levels=best[keep])

    def values(_: StreamDay, rows: Columns) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for level in range(levels):
            for side, name in enumerate(("bid", "ask")):
                price, qty, orders = rows["levels"][:, side, level].T
                columns[f"{name}_{level + 1}"] = Prices(price, qty == 0)
                columns[f"{name}_qty_{level + 1}"] = qty
                columns[f"{name}_orders_{level + 1}"] = orders
        return columns

    return frames.table(found.days(), query, values, every_ns)


def _of_orders(source: Ticks, query: Query) -> Iterator[Run]:
    for run in runs(source, query):
        if run.day.decoder is not itch.DECODER:
            raise TickcapError(f"{run.day.decoder.name} has no orders: try tc.quotes")
        yield run

"""The table of option quotes. Their decoder has already followed the best bid and offer."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from tickcap import opra
from tickcap.errors import TickcapError
from tickcap.storage.place import Json
from tickcap.storage.read import Symbols
from tickcap.tables import frames
from tickcap.tables.days import Date, Query, StreamDay
from tickcap.tables.frames import STAMP, Collector, Columns, Interval, Prices, letters, nullable
from tickcap.tables.sources import Ticks, runs
from tickcap.wire.dates import FOREVER, When

QUOTE = ("bid", "bid_qty", "ask", "ask_qty")
BEST = tuple(f"best_{name}" for name in QUOTE)
_CODES, _HOLDERS = ("participant", "type"), ("best_bid_by", "best_ask_by")


def numbers(columns: Columns, names: Iterable[str]) -> dict[str, Any]:
    kinds = {name: nullable if name.endswith("qty") else Prices for name in names}
    return {name: kinds[name](columns[name], columns[name] == opra.MISSING) for name in kinds}


def quotes(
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
    """OPRA's quotes, each with the national best bid and offer that it left.

    `symbol` is a root, such as "SPY", an OSI symbol, or several. A row is `degraded` while a side
    of the best is unknown. The other arguments are those of `top_of_book`.
    """
    query = Query(stream, symbol, start, end, date, storage_options, dollars)
    every_ns, found = frames.length_ns(interval), Collector(query)
    for day, rows, *_ in runs(source, query):
        if day.decoder is not opra.DECODER:
            raise TickcapError(f"{day.decoder.name} has orders, not quotes: try tc.top_of_book")
        rows = rows[np.isin(rows["kind"], list(b"qk"))]
        found.add(day, rows, (*day.keys, *STAMP, *_CODES, *QUOTE, *BEST, *_HOLDERS))
    days = found.days()
    for day in days:  # a quote that states the best afresh makes good any gap
        day.whole_until_ns = FOREVER

    def values(_: StreamDay, rows: Columns) -> dict[str, Any]:
        codes = {name: letters(rows[name]) for name in _CODES}
        holders = {name: letters(rows[name]) for name in _HOLDERS}
        return codes | numbers(rows, QUOTE + BEST) | holders

    return frames.table(days, query, values, every_ns)

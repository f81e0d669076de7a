"""Read a store by symbol and time, opening as little of it as will do.

The folder's name rules out other dates, the log rules out other partitions and files of other
times, and each file's statistics rule out its row groups of other times and series.
"""

import datetime
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tickcap import opra
from tickcap.arbiter import Messages
from tickcap.errors import TickcapError
from tickcap.feed.decoder import Decoder
from tickcap.storage import parquet
from tickcap.storage.log import DayLog, Store
from tickcap.storage.pieces import Epoch, directory, epochs
from tickcap.storage.place import Json
from tickcap.storage.spans import Chains, Span
from tickcap.support.several import listed
from tickcap.wire import dates
from tickcap.wire.dates import FOREVER, When

if TYPE_CHECKING:
    import pandas as pd

Symbols = str | int | Iterable[str | int] | None
Window = tuple[int, int]  # from one time up to, and not including, another
ALWAYS, NEVER = (0, FOREVER), (0, 0)
_DEGRADED = ["seq", "ts", "symbol", "degraded"]  # enough to see whether a best is unknown
_LATEST_TS = 2**48  # TotalView's times have 48 bits, so they may run three days past their date


class Stretch(NamedTuple):
    """Rows of one stream, date and numbering in the order sent: what every table is made from."""

    chain: Hashable  # the same for stretches that continue one another: see `spans`
    stream: str
    date: str
    decoder: Decoder
    rows: np.ndarray
    # The row before which each gap falls, and the time of the message before it. That is 0 if it
    # is not known, or is the time of the row before.
    gaps: list[tuple[int, int]]
    symbols: Mapping[int, str] = {}
    messages: Messages | None = None  # from a capture: the rows' raw bytes
    dated: bool = True  # or the source has no date, and `date` only stands in for one
    # A table shows only these times and numbers. The other rows are there to build its books.
    window: Window = ALWAYS
    numbers: Window = (0, 2**64)


class _Part(NamedTuple):
    """One numbering of a stored stream on one date."""

    log: DayLog
    epoch: Epoch
    span: Span
    earlier: Span | None  # what it continues
    symbols: dict[Any, str]
    window: Window  # that was asked for on its date


def _names(given: Any) -> list[Any]:
    """Bytes, as in a record, are a name too."""
    return [name.decode("latin-1") if isinstance(name, bytes) else name for name in listed(given)]


class _Selection:
    """Some instruments between two times."""

    def __init__(self, store: Store, symbol: Symbols, start: When, end: When) -> None:
        self.store, self.decoder, self.start, self.end = store, store.decoder, start, end
        self.wanted = set(_names(symbol))
        self.series: dict[int | str, dict[str, Any]] = {}  # by partition: full symbol, as typed
        for name in self.wanted:
            if self.decoder.parse and isinstance(name, str) and (key := self.decoder.parse(name)):
                root = parquet.label(key[0])  # which the store pads to six letters
                self.series.setdefault(root, {})[f"{root:6}{name[-15:]}"] = name
        self.read = Counter(files=0, rows=0)

    def chains(
        self, date: datetime.date | str | None, stream: str | None = None, to_end: bool = False
    ) -> list[list[_Part]]:
        """What the logs have of the dates asked for, as parts that continue one another.

        A chain may begin on the date before and, with `to_end`, finish on the date after.
        """
        stored = self.store.dates()
        days = [day for day in stored if date is None or day == dates.given(date)]
        if not days:
            raise TickcapError(f"{self.store.root} holds no events{f' of {date}' if date else ''}")
        log = cache(lambda day: DayLog(self.store, day).published())
        pieces = cache(lambda day: log(day).pieces())
        windows, near = dict[str, Window](), set[str]()
        for day in days:
            start_ns, end_ns = dates.bounds(self.start, self.end, day)
            if start_ns - _LATEST_TS < dates.midnight_ns(day) < end_ns:
                windows[day], at = (start_ns, end_ns), stored.index(day)
                late = at > 0 and not all(epoch.opens for epoch in epochs(pieces(day)))
                near.update(stored[at - late : at + 1 + to_end])

        found, chains, seen = defaultdict[int, list[_Part]](list), Chains(), set[Any]()
        for day in sorted(near):
            spans = [(self._span(day, epoch), epoch) for epoch in epochs(pieces(day))]
            named = directory(pieces(day))
            for span, epoch in sorted(spans, key=lambda pair: pair[0].first_ns):
                if stream in (None, span.stream):
                    chain, earlier = chains.add(span)
                    symbols = found[chain][-1].symbols | named if earlier else named
                    window = windows.get(day, NEVER)
                    found[chain].append(_Part(log(day), epoch, span, earlier, symbols, window))
                    for key in {file.key for piece in epoch.pieces for file in piece.files}:
                        seen |= {None, key, symbols.get(key), *self.series.get(key, {}).values()}
        if seen and (absent := self.wanted - seen):
            raise TickcapError(f"{self.store.root} has no instrument {min(map(repr, absent))}")
        return list(found.values())

    def _span(self, day: str, epoch: Epoch) -> Span:
        pieces = epoch.pieces
        times = min(piece.first_ns for piece in pieces), max(piece.last_ns for piece in pieces)
        renames = bool(self.decoder.directory) and pieces[0].wired
        lines = renames, {address for piece in pieces for address in piece.addresses}
        numbers = epoch.number, epoch.first, epoch.last
        return Span(epoch.stream, day, *numbers, *times, epoch.opens, *lines)

    def tables(
        self, part: _Part, window: Window, columns: list[str] | None, market: bool = False
    ) -> Iterator[tuple[int | str, pa.Table]]:
        """The row groups that match, each with its partition.

        With `market` they include the messages of no instrument.
        """
        start_ns, end_ns = window
        for piece, file in ((p, file) for p in part.epoch.pieces for file in p.files):
            names = {None, file.key, part.symbols.get(file.key)}
            whole = bool(names & self.wanted) or (market and not file.key)
            series = [] if whole else list(self.series.get(file.key, ()))
            if not (whole or series) or file.last_ns < start_ns or end_ns <= file.first_ns:
                continue
            self.read["files"] += 1
            where: parquet.Where = {"ts": [(start_ns, end_ns - 1)]}
            where["symbol"] = [(name, name) for name in series]
            for table in part.log.read(file, where, columns):
                self.read["rows"] += len(table)
                ts = table["ts"].cast(pa.int64()).to_numpy()
                keep = (start_ns <= ts) & (ts < end_ns)
                if piece.whole:  # the rest of the file is of another epoch
                    seq = table["seq"].to_numpy()
                    keep &= (piece.first <= seq) & (seq <= piece.last)
                if series:
                    keep &= pc.is_in(table["symbol"], parquet.text(series)).to_numpy()
                yield file.key, table if keep.all() else table.filter(keep)

    def replay(
        self, number: int, chain: list[_Part], end_ns: int, sparse_ns: int = 0
    ) -> Iterator[Stretch]:
        """A chain's rows from its start until `end_ns`, with those of no instrument.

        Before `sparse_ns` a row group gives only each series' last quote with each indicator. That
        is enough to know the best, and keeps a short window late in the day small in memory.
        """
        decoder, follower = self.decoder, opra.Follower()
        for part, later in zip_longest(chain, chain[1:]):
            keys, tables = [], []
            for key, table in self.tables(part, (0, end_ns), None, market=True):
                if key and sparse_ns and pc.max(table["ts"]).value < sparse_ns:
                    letters = table.select(["symbol", "kind", "indicator"]).to_pandas()
                    table = table.filter(~letters.duplicated(keep="last").to_numpy())
                keys.append(key.encode("latin-1") if isinstance(key, str) else key)
                tables.append(table)
            span, rows = part.span, np.empty(0, decoder.row)
            if tables:
                midnight_ns = dates.midnight_ns(span.date)
                rows = parquet.from_arrow(pa.concat_tables(tables), midnight_ns, decoder)
                rows[decoder.partition] = np.repeat(keys, [len(table) for table in tables])
                rows = rows.take(np.argsort(rows["seq"], kind="stable"))
            seq, earlier_ns = rows["seq"].copy(), part.earlier.last_ns if part.earlier else 0
            gaps = [(0, earlier_ns)] if span.lacks_start(part.earlier) else []
            # A gap at midnight may have been filled under the other date: `lacks_start` knows.
            least = span.first if span.shares_numbers(part.earlier) else 0
            most = span.last if later and later.span.shares_numbers(span) else 2**64
            for gap in (gap for gap in part.epoch.gaps if least <= gap[0] <= most):
                before_ns = earlier_ns if gap[0] < span.first else part.epoch.around(gap)[0]
                gaps.append((int(np.searchsorted(seq, np.uint64(gap[0]))), before_ns or 0))
            if self.in_several_runs(chain):
                if not span.shares_numbers(part.earlier):
                    follower.renumber(rows, span.first)
                follower.follow(rows, [row for row, _ in gaps], span.last)
            stretch = Stretch(number, span.stream, span.date, decoder, rows, gaps, part.symbols)
            yield stretch._replace(window=part.window)

    def in_several_runs(self, chain: list[_Part]) -> bool:
        """Whether these are options that came in parts, none of which knew the others' quotes."""
        return self.decoder is opra.DECODER and sum(len(part.epoch.pieces) for part in chain) > 1

    def loaded(
        self, chain: list[_Part], columns: list[str]
    ) -> Iterator[tuple[_Part, int | str, pa.Table]]:
        """What `load` returns of a chain. Only a best that is unknown needs a replay."""
        flags = (t for part in chain for _, t in self.tables(part, part.window, _DEGRADED))
        doubted = self.in_several_runs(chain) and set(columns) & set(self.decoder.inferred)
        stale = doubted and any(pc.max(table["degraded"]).as_py() for table in flags)
        start_ns = min((part.window[0] for part in chain if part.window != NEVER), default=0)
        replayed = self.replay(0, chain, max(part.window[1] for part in chain), start_ns)
        for part in chain:
            if stale:
                rows, midnight_ns = next(replayed).rows, dates.midnight_ns(part.span.date)
                fresh = parquet.to_arrow(rows, part.span.stream, midnight_ns, self.decoder)
            for key, table in self.tables(part, part.window, columns):
                if stale:
                    at = np.searchsorted(fresh["seq"].to_numpy(), table["seq"].to_numpy())
                    table = fresh.select(table.column_names).take(at).cast(table.schema)
                yield part, key, table


def stretches(
    store: Store | str | Path,
    symbol: Symbols = None,
    start: When = None,
    end: When = None,
    date: datetime.date | str | None = None,
    stream: str | None = None,
    to_end: bool = False,
) -> Iterator[Stretch]:
    """What a table needs to show some instruments in a window: their rows from the day's start.

    With `to_end`, also the rest of the day, in which a trade may be cancelled.
    """
    selection = _Selection(store if isinstance(store, Store) else Store(store), symbol, start, end)
    for number, chain in enumerate(selection.chains(date, stream, to_end)):
        ends = [part.window[1] for part in chain if part.span.last_ns >= part.window[0]]
        end_ns = max(ends, default=0)
        yield from selection.replay(number, chain, FOREVER if to_end and end_ns else end_ns)


def load(
    folder: str | Path,
    symbol: Symbols = None,
    start: When = None,
    end: When = None,
    date: datetime.date | str | None = None,
    columns: list[str] | None = None,
    storage_options: Json | None = None,
) -> "pd.DataFrame":
    """The stored events from `start` up to, and not including, `end`, in the order they were sent.

    `symbol` is a symbol or a locate, an option's root or OSI symbol, or several. A time without a
    zone is New York's, and a time of day, such as "09:31", applies to every date. `attrs["read"]`
    counts the files and rows opened, and `attrs["mid_stream"]` has the streams that begin late.
    """
    store = Store(folder, storage_options)
    selection, decoder = _Selection(store, symbol, start, end), store.decoder
    blank = parquet.to_arrow(np.empty(0, decoder.row), decoder=decoder, format=store.format).schema
    types = {f.name: getattr(f.type, "value_type", f.type) for f in blank}
    usual = list(dict.fromkeys(["date", "symbol", *types]))
    columns = usual if columns is None else list(dict.fromkeys(_names(columns))) or usual
    if unknown := set(columns) - {*usual, "epoch"}:
        raise TickcapError(f"there is no column {min(unknown)!r}, only {', '.join(usual)}, epoch")
    # These are the same throughout a file, so they come from the log.
    labels = {"date": pa.string(), "stream": pa.string(), "epoch": pa.int32()}
    labels[decoder.partition] = types[decoder.partition]
    if decoder.directory:
        labels["symbol"] = pa.string()
    needed = {"seq", "ts", *columns, *(["symbol"] if selection.series else [])} - set(labels)
    schema = pa.schema(f.with_type(types[f.name]) for f in blank if f.name in needed)

    tables, facts, chains = [], [], selection.chains(date)
    parts = [part for chain in chains for part in chain if part.window != NEVER]
    parts.sort(key=lambda part: part.span.date)
    rank = {part.span[:3]: n for n, part in enumerate(parts)}  # by stream, date and epoch
    for part, key, table in (each for c in chains for each in selection.loaded(c, schema.names)):
        span = part.span
        tables.append(table)
        fact = {"rank": rank[span[:3]], "symbol": part.symbols.get(key), decoder.partition: key}
        facts.append(fact | {"date": span.date, "stream": span.stream, "epoch": span.epoch})
    origin = np.repeat(np.arange(len(tables)), [len(table) for table in tables] or 0)
    events = pa.concat_tables(tables or [schema.empty_table()])
    ranks = np.array([fact["rank"] for fact in facts])[origin]
    order = np.lexsort((events["seq"].to_numpy(), ranks))
    events = events.take(order)
    for name in labels.keys() & columns:
        values = pa.array([fact[name] for fact in facts], labels[name])
        events = events.append_column(name, values.take(origin[order]))

    frame, place = _frame(events.select(columns), store), store.fs.unstrip_protocol(store.root)
    late = [part.span for part in parts[::-1] if part.span.lacks_start(part.earlier)]
    frame.attrs = {"read": dict(selection.read), "store": place}
    frame.attrs["mid_stream"] = {f"{span.date} {span.stream}": span.first for span in late}
    frame.attrs["end_ns"] = {part.span.date: part.window[1] for part in parts}
    return frame


def _frame(events: pa.Table, store: Store) -> "pd.DataFrame":
    """In pandas, with prices and sizes as signed integers, even where some are missing."""
    import pandas as pd

    frame = events.to_pandas(date_as_object=False)
    for name in frame:
        if name in store.decoder.missing and events[name].type == pa.int64():
            frame[name] = events[name].to_pandas(types_mapper=lambda _: pd.Int64Dtype())
        elif name in parquet.FORMAT_1 and store.format == 1 and not (frame[name] >= 2**63).any():
            frame[name] = frame[name].astype(np.int64)
    return frame

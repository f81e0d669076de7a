"""A feed on its way into a store: read whole, spilled, and cut into pieces by date and epoch."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tickcap import decoders
from tickcap.arbiter import Messages
from tickcap.errors import TickcapError
from tickcap.feed import Feed
from tickcap.feed.decoder import Naming
from tickcap.feed.routes import Routing, Stream
from tickcap.feed.spans import LEFT_OUT
from tickcap.health import StreamReport
from tickcap.storage import keeping, parquet
from tickcap.storage.log import Store
from tickcap.storage.pieces import Piece, legible
from tickcap.storage.spill import Heap, Spill
from tickcap.support.threads import ahead
from tickcap.wire import dates
from tickcap.wire.copies import RESET
from tickcap.wire.dates import DAY_NS, HOUR_NS
from tickcap.wire.packets import NO_TIME
from tickcap.wire.totalview import LENGTHS

_LISTS = ("gaps", "gap_times_ns")  # of a report: each piece has its own


class Incoming:
    """A piece that is not yet stored, and its rows."""

    def __init__(self, date: str, stream: str, epoch: int, heap: Heap) -> None:
        self.date, self.stream, self.epoch = date, stream, epoch
        self.heap, self.midnight_ns = heap, dates.midnight_ns(date)
        self.naming, self.piece = Naming(heap.decoder), Piece(legible(stream))

    def note(self, messages: Messages, rows: np.ndarray) -> None:
        piece, decoder, seq, ts = self.piece, self.heap.decoder, messages.seq, rows["ts"].copy()
        if not piece.ranges:
            starts = seq[0] <= 1 and (messages.framing is not None or decoder.opens(rows[0]))
            piece.opens = bool(starts or seq[0] == messages.first)
        breaks = np.flatnonzero(np.diff(seq) != 1)
        ends = np.stack([np.r_[0, breaks + 1], np.r_[breaks, -1]], 1)  # of each range, as rows
        ranges, times = seq[ends].tolist(), (ts[ends] + self.midnight_ns).tolist()
        if piece.ranges and piece.ranges[-1][1] + 1 == ranges[0][0]:
            ranges[0][0], times[0][0] = piece.ranges.pop()[0], piece.times.pop()[0]
        piece.ranges += ranges
        piece.times += times
        piece.first_ns = min(piece.first_ns, int(ts.min()) + self.midnight_ns)
        piece.last_ns = max(piece.last_ns, int(ts.max()) + self.midnight_ns)
        piece.symbols += self.naming.news(messages, rows).items()


def take_in(feed: Feed, store: Store, spill: Spill, date: str | None) -> list[Incoming]:
    """Read a feed into the spill. `date` is the one that the user gave, if any."""
    streams: dict[str, list[Incoming]] = {}
    calendars: dict[str, Calendar] = {}
    for decoder, batch, batch_rows in ahead(decoders.batches(feed), 2):
        if not len(batch_rows):
            continue
        if streams and decoder is not store.decoder:
            both = f"{store.decoder.name} and {decoder.name}"
            raise TickcapError(f"a store holds one feed, and this is {both}: choose with --only")
        store.expect(decoder)
        stream = streams.setdefault(batch.stream, [])
        if not (first := stream[0].date if stream else first_day(feed, batch, batch_rows, date)):
            cause = "has no receive times, nor one date in its name"
            raise TickcapError(f"{batch.stream} {cause}: give --date")
        calendar = calendars.setdefault(batch.stream, Calendar(first))
        for day, messages, rows in calendar.split(batch, batch_rows):
            new = next((n for n in stream if (n.date, n.epoch) == (day, messages.epoch)), None)
            if new is None:
                stream.append(new := Incoming(day, batch.stream, batch.epoch, Heap(spill, decoder)))
            new.note(messages, rows)  # the log has every number, so a dropped quote is no gap
            if len(kept := keeping.best(rows) if store.keep == "best" else rows):
                spill.add(new.heap, kept)
    if not streams:  # heartbeats alone may show a loss, if we can tell which feed's they are
        names = {each.framing.name for each in feed.report.streams.values() if each.framing}
        if not (found := [d for d in decoders.DECODERS if d.name in names]) and not store.begun:
            raise TickcapError(f"{feed.captures[0].name} has no message to store")
        store.expect(found[0] if found else store.decoder)
    spill.finish()
    for routed in feed.routing.streams:
        if routed.name in feed.report.streams:
            stream = streams.setdefault(routed.name, [])
            stream += _from_headers(stream[:], feed.routing, routed, Heap(spill, store.decoder))
    for name, stream in streams.items():
        _describe(stream, feed.report.streams[name])
    return [new for stream in streams.values() for new in stream]


def _from_headers(
    found: list[Incoming], routing: Routing, stream: Stream, empty: Heap
) -> Iterator[Incoming]:
    """Mark the pieces that open with a reset. Yields one for each epoch of heartbeats alone."""
    spans, epochs = routing.spans[stream.rows], routing.epoch[stream.rows]
    for new in found:
        resets = spans["first"][(epochs == new.epoch) & (spans["role"] & RESET > 0)]
        new.piece.restarts = new.piece.first in resets.tolist()
    for epoch in set(epochs.tolist()) - {LEFT_OUT, *(new.epoch for new in found)}:
        beats = np.sort(spans[epochs == epoch], order="next")
        time_ns = int(beats[-1]["last_ns" if beats[-1]["last_ns"] != NO_TIME else "last_recv"])
        if time_ns != NO_TIME and not beats["copies"].any():
            new = Incoming(dates.received(time_ns), stream.name, epoch, empty)
            new.piece.gaps = [[int(beats[0]["first"]), int(beats[-1]["next"]) - 1]]
            new.piece.first_ns = new.piece.last_ns = time_ns
            yield new


def _describe(stream: list[Incoming], report: StreamReport) -> None:
    """Give one stream's pieces what its report knows."""
    summary = {key: value for key, value in report.to_dict().items() if key not in _LISTS}
    addresses = report.addresses or sorted({f.address for _, f in report.resent.sources} - {""})
    for new in stream:
        new.piece.session = legible(report.session if report.framing else report.name)
        new.piece.addresses, new.piece.report = addresses, summary
    for gap in report.holes:
        if pieces := [new.piece for new in stream if new.epoch == gap.epoch and new.piece.ranges]:
            earlier = [piece for piece in pieces if piece.first < gap.first]
            (earlier or pieces[:1])[-1].gaps.append([gap.first, gap.last])
            pieces[0].opens |= gap.first <= 1


def _sent(messages: Messages) -> bool:
    return len(messages.sent) > 0 and bool(messages.sent.min() >= dates.EARLIEST_NS)


def first_day(feed: Feed, messages: Messages, rows: np.ndarray, date: str | None) -> str | None:
    """A stream's date: by the exchange's clock, or else the receiver's, the user's or the name."""
    clock = messages.sent if _sent(messages) else messages.recv
    if len(timed := np.flatnonzero(clock >= dates.EARLIEST_NS)):
        at_ns, ts = int(clock[timed[0]]), int(rows["ts"][timed[0]])
        day = dates.received(at_ns - ts + HOUR_NS)  # it may have crossed midnight on its way
        if abs(at_ns - ts - dates.midnight_ns(day)) > HOUR_NS:
            day = dates.received(at_ns)
        if date not in (None, day):
            raise TickcapError(
                f"stream {messages.stream} was received on {day} in New York, and not on {date}:"
                " leave out --date"
            )
        return day
    names = [capture.name for capture in feed.captures]
    names = [messages.stream] if messages.stream in names else names
    spelt = {date} if date else {day for name in names for day in dates.named(name)}
    return dates.given(spelt.pop()) if len(spelt) == 1 else None


class Calendar:
    """Gives one stream's rows their dates, batch by batch, starting on `day`."""

    def __init__(self, day: str) -> None:
        self.day, self.last_ts = day, 0

    def split(
        self, messages: Messages, rows: np.ndarray
    ) -> Iterator[tuple[str, Messages, np.ndarray]]:
        """A batch as one part for each date."""
        if _sent(messages):
            # The send time less `ts` is about midnight in New York. 17:00 UTC is on that date.
            noons = (messages.sent - rows["ts"]) // DAY_NS * DAY_NS + 17 * HOUR_NS
            edges = pairwise(parquet.edges(noons))
            parts = [(dates.received(int(noons[first])), slice(first, end)) for first, end in edges]
        else:
            parts = list(self.by_clock(rows))
        for day, part in parts:
            if not _sent(messages):
                _refuse_another_day(messages.stream, day, rows[part])
            yield day, messages.take(part), rows[part]

    def by_clock(self, rows: np.ndarray) -> Iterator[tuple[str, slice]]:
        """TotalView names no date. Its clock has passed midnight where it falls by half a day,
        unless the receive time says that it has not."""
        ts, first = rows["ts"].copy(), 0
        if len(ts) and max(self.last_ts, ts.max()) - ts.min() > DAY_NS // 2:
            timed = np.flatnonzero((LENGTHS[rows["kind"]] > 0) & (ts < DAY_NS))  # the rest is noise
            ts = np.r_[self.last_ts, ts[timed]]
            for row in timed[np.diff(ts) < -DAY_NS // 2].tolist():
                if not 0 < rows["recv"][row] < dates.midnight_ns(self.day) + 22 * HOUR_NS:
                    if first < row:
                        yield self.day, slice(first, row)
                    self.day, first = str(np.datetime64(self.day) + 1), row
        if len(rows):
            self.last_ts = int(ts[-1])
            yield self.day, slice(first, None)


def _refuse_another_day(stream: str, day: str, rows: np.ndarray) -> None:
    """Receive times may show a later date that the exchange's times of day do not."""
    midnight_ns = dates.midnight_ns(day)
    if rows["recv"].max() >= midnight_ns + 23 * HOUR_NS:
        later = rows[np.argmax(rows["recv"] - rows["ts"])]
        then = dates.received(int(later["recv"]))
        if then > day and later["recv"] - later["ts"] > midnight_ns + 22 * HOUR_NS:
            raise TickcapError(
                f"stream {stream} runs from {day} into {then}:"
                " store each day apart, with --start and --end"
            )

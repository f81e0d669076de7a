"""How the captures of a day fit together.

A *piece* is what one run brought of one stream, between two restarts. Captures come in any order
and may overlap, so the log stores pieces as they were seen. Which of them share a numbering, an
*epoch*, is asked of `feed.streams` about all of them, each time that the log is read.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tickcap.arbiter import WILD_JUMP
from tickcap.errors import TickcapError
from tickcap.feed import streams
from tickcap.feed.spans import LANDMARK, LEFT_OUT, SPAN, grouped, rows_by
from tickcap.wire.copies import RESET
from tickcap.wire.dates import FOREVER
from tickcap.wire.headers import HIGHEST
from tickcap.wire.packets import NO_TIME, Flow

Ranges = list[list[int]]  # of sequence numbers, inclusive
BLOCK = 33  # messages, at most, in one of OPRA's


def union(ranges: Iterable[list[int]], reach: int = 1) -> Ranges:
    merged: Ranges = []
    for first, last in sorted(map(list, ranges)):
        if merged and first <= merged[-1][1] + reach:
            merged[-1][1] = max(merged[-1][1], last)
        else:
            merged.append([first, last])
    return merged


def holes(ranges: Ranges) -> Ranges:
    """The numbers that no range covers."""
    edges = [[-1, -1], *union(ranges), [2**64, 2**64]]
    return [[a[1] + 1, b[0] - 1] for a, b in pairwise(edges) if a[1] + 1 < b[0]]


def legible(name: str) -> str:
    """A file's name need not be UTF-8, but Parquet's text must be."""
    return name.encode(errors="backslashreplace").decode()


class File(NamedTuple):
    key: int | str  # its partition: a locate or a root
    name: str
    rows: int
    bytes: int
    first_ns: int  # the least and the greatest `ts`, since the epoch
    last_ns: int


@dataclass(eq=False)
class Piece:
    name: str  # the stream's
    session: str = ""
    addresses: list[str] = field(default_factory=list)
    restarts: bool = False  # the capture shows the restart, or the announced jump, that begins it
    opens: bool = False  # nothing of its numbering came before the capture began
    first_ns: int = FOREVER  # the least and the greatest `ts`, since the epoch
    last_ns: int = 0
    ranges: Ranges = field(default_factory=list)  # the numbers that it has, new or not
    times: Ranges = field(default_factory=list)  # the `ts` at the two ends of each range
    gaps: Ranges = field(default_factory=list)
    symbols: list[tuple[int, str]] = field(default_factory=list)
    files: list[File] = field(default_factory=list)  # the rows that were new
    report: dict[str, Any] = field(default_factory=dict)
    whole: "Piece | None" = None  # if this is only a part of one

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Piece":
        piece = cls(**entry)
        piece.files = [File(*file) for file in entry["files"]]
        if "session" not in entry:  # the first release knew one numbering for each name
            piece.name = piece.session = legible(piece.name)
            piece.addresses = [name for name in piece.report["lines"] if re.search(r":\d+$", name)]
            piece.first_ns = min(file.first_ns for file in piece.files)
            piece.last_ns = max(file.last_ns for file in piece.files)
            piece.opens = piece.ranges[0][0] <= 1 and (piece.wired or piece.files[0].key == 0)
        return piece

    def entry(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[:-1]}

    @property
    def wired(self) -> bool:
        return bool(self.report["framing"] != "BinaryFILE")

    def resent(self, others: list["Piece"]) -> bool:
        """Whether it is of retransmissions: marked so, or by unicast where others are multicast."""
        answers = self._unicast and any(other.addresses and not other._unicast for other in others)
        return self.wired and (not self.report["lines"] or answers)

    @cached_property
    def _unicast(self) -> bool:
        return {Flow(address).unicast for address in self.addresses} == {True}

    def spans(self) -> np.ndarray:
        """Its ranges as spans. Heartbeats alone make one with no message and no time."""
        ranges = self.ranges if self.times else [[self.first, self.last]]  # as in format 1
        spans = np.zeros(len(ranges), SPAN)
        spans["first"], spans["last"] = np.array(ranges, object).clip(max=HIGHEST).T
        times = np.array(self.times or [[self.first_ns, self.last_ns]]).T
        spans["first_ns"], spans["last_ns"] = spans["first_recv"], spans["last_recv"] = times
        spans["next"], spans["role"][0] = spans["last"] + 1, RESET * self.restarts
        spans["packets"] = spans["copies"] = spans["timed"] = spans["next"] - spans["first"]
        if not self.ranges:
            spans["first"], spans["first_ns"], spans["last_ns"] = spans["next"], NO_TIME, NO_TIME
        elif self.report["framing"] == "OPRA" and (self.report["recovered"] or self.resent([])):
            # A resent block has the time of its first message, which is too early for the rest.
            spans["last"] = np.maximum(spans["first"], spans["last"] - BLOCK)
        return spans

    @property
    def first(self) -> int:
        return (self.ranges or self.gaps)[0][0]

    @property
    def last(self) -> int:
        return (self.ranges or self.gaps)[-1][1]

    def part(self, low: int, high: int) -> "Piece":
        """What it has between two numbers. A line that lost a restart brings two epochs as one."""
        if low <= self.first and self.last <= high:
            return self
        kept = [n for n, (first, last) in enumerate(self.ranges) if low <= last and first <= high]
        ranges = [[max(self.ranges[n][0], low), self.ranges[n][1]] for n in kept]
        times = [self.times[n] for n in kept]
        head, tail = low <= self.first, self.last <= high  # whether it keeps the gaps at its ends
        ends = [g for g in self.gaps if (head and g[1] < self.first) or (tail and g[0] > self.last)]
        part = replace(self, ranges=ranges, times=times, gaps=ends, whole=self)
        part.opens &= head
        part.first_ns, part.last_ns = np.min(times or 0).item(), np.max(times or 0).item()
        return part


@dataclass
class Epoch:
    """One numbering of one stream."""

    stream: str
    number: int  # from 0, in order of time
    began: int | None  # the number at which it did, if a restart or a jump shows that
    pieces: list[Piece]
    missed: Ranges  # what the captures knew that they lacked

    @property
    def first(self) -> int:
        return min(piece.first for piece in self.pieces)

    @property
    def last(self) -> int:
        return max(piece.last for piece in self.pieces)

    @property
    def opens(self) -> bool:
        return self.began is not None or any(piece.opens for piece in self.pieces)

    @cached_property
    def gaps(self) -> Ranges:
        """What some capture missed, or fell between two, and no capture has brought."""
        stored = [span for piece in self.pieces for span in piece.ranges]
        start = [] if self.began is None else [[self.began, self.began]]
        return holes(stored + holes(union(stored + self.missed + start, reach=WILD_JUMP)))

    @cached_property
    def _times(self) -> dict[int, int]:
        timed = [piece for piece in self.pieces if piece.times]
        numbers = (number for piece in timed for span in piece.ranges for number in span)
        times = (ns for piece in timed for span in piece.times for ns in span)
        return dict(zip(numbers, times, strict=True))

    def around(self, gap: list[int]) -> tuple[int | None, int | None]:
        """The `ts` of the messages on either side of a gap, where the log has them."""
        return self._times.get(gap[0] - 1), self._times.get(gap[1] + 1)


def joined(pieces: list[Piece]) -> list[list[Piece]]:
    """Each stream's pieces. A later capture may have shown that two of the names are one stream."""
    names = {piece.name: piece.name for piece in pieces}
    for piece in pieces:
        same = {names[name] for name in piece.report.get("joins", ()) if name in names}
        names |= {old: names[piece.name] for old in names if names[old] in same} if same else {}
    for piece in pieces:
        piece.name = names[piece.name]
    return grouped(sorted(pieces, key=lambda p: (p.first_ns, p.name)), lambda p: p.name)


def numberings(pieces: list[Piece]) -> list[Epoch]:
    """One stream's epochs."""
    tracks = [piece.spans() for piece in pieces]
    owner = np.repeat(np.arange(len(pieces)), list(map(len, tracks)))
    spans = np.concatenate(tracks)
    labels, found = streams.epochs(spans, owner, np.empty(0, LANDMARK))
    epochs = [Epoch(pieces[0].name, n, each.first, [], []) for n, each in enumerate(found)]
    for rows in rows_by(owner << 32 | labels + 1).values():
        if (label := labels[rows[0]]) != LEFT_OUT:
            part = pieces[owner[rows[0]]]
            if part.times:
                first, last = rows[[0, -1]] - np.searchsorted(owner, owner[rows[0]])
                part = part.part(part.ranges[first][0], part.ranges[last][1])
            epochs[label].pieces += [part] * bool(part.ranges)
            epochs[label].missed += part.gaps
    return [epoch for epoch in epochs if epoch.pieces]


def epochs(pieces: list[Piece]) -> list[Epoch]:
    """Each stream's epochs in turn, and the streams in the order in which they began.

    As from captures, retransmissions show only from the lowest number that a line had.
    """
    found, lined = [], any(not piece.resent(pieces) for piece in pieces)
    for epoch in (epoch for stream in joined(pieces) for epoch in numberings(stream)):
        lines = [piece for piece in epoch.pieces if not piece.resent(pieces)]
        if lined and epoch.began is None:
            lowest = min([2**64, *(first for p in lines for first, _ in p.ranges + p.gaps)])
            epoch.pieces = [p for piece in epoch.pieces if (p := piece.part(lowest, 2**64)).ranges]
            epoch.missed = [[max(a, lowest), b] for a, b in epoch.missed if b >= lowest]
        found += [epoch] * bool(epoch.pieces)
    return found


def directory(pieces: list[Piece]) -> dict[Any, str]:
    """The symbol of each locate that the pieces name."""
    return dict(pair for piece in pieces for pair in piece.symbols)


def shared_numbers(ours: Piece, theirs: Piece) -> list[int] | None:
    """The longest run of numbers that both have, and at the same time."""
    both = holes(holes(ours.ranges) + holes(theirs.ranges))  # what neither lacks
    if not both or max(ours.first_ns, theirs.first_ns) > min(ours.last_ns, theirs.last_ns):
        return None
    return max(both, key=lambda span: span[1] - span[0])


def check_locates(date: str, new: Piece, old: Piece) -> None:
    """Refuse a piece of an order feed if it may be of another feed than `old`, or repeat it."""

    def refuse(cause: str) -> None:
        raise TickcapError(f"stream {new.name} cannot share {date} with stream {old.name}: {cause}")

    ours, theirs = directory([new]), directory([old])
    locates = {symbol: locate for locate, symbol in theirs.items()}
    for locate, symbol in ours.items():
        if theirs.get(locate, symbol) != symbol:
            refuse(f"locate {locate} is {symbol} in one and {theirs[locate]} in the other")
        if locate not in theirs and symbol in locates:
            refuse(f"{symbol} is locate {locate} in one and {locates[symbol]} in the other")
    if new.name == old.name:
        return
    files: dict[int | str, list[File]] = {}
    for file in old.files:
        files.setdefault(file.key, []).append(file)
    for locate, *_, first_ns, last_ns in new.files:
        if locate not in files or (locate == 0 and new.wired and old.wired):
            continue  # each channel has its own system events
        if any(file.first_ns <= last_ns and first_ns <= file.last_ns for file in files[locate]):
            refuse(f"they overlap in time on locate {locate}, so are two feeds, or one feed twice")
        if locate and not (locate in ours and locate in theirs):
            refuse(f"both use locate {locate}, and one of them never says which stock it is")

"""How the captures of a day fit together.

A *piece* is what one run brought of one stream, between two restarts. Captures come in any order
and may overlap, so the log stores pieces as they were seen. Which of them share a numbering, an
*epoch*, is worked out from all of them: within an epoch, a later message has a higher number.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from tickcap.errors import TickcapError
from tickcap.wire.dates import FOREVER

Ranges = list[list[int]]  # of sequence numbers, inclusive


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
    run: int = -1  # which commit has it

    @classmethod
    def of(cls, entry: dict[str, Any], run: int) -> "Piece":
        piece = cls(**entry, run=run)
        piece.files = [File(*file) for file in entry["files"]]
        if "session" not in entry:  # the first release knew one numbering for each name
            piece.name = piece.session = legible(piece.name)
            piece.addresses = [name for name in piece.report["lines"] if re.search(r":\d+$", name)]
            piece.first_ns = min(file.first_ns for file in piece.files)
            piece.last_ns = max(file.last_ns for file in piece.files)
            piece.opens = piece.ranges[0][0] <= 1 and (piece.wired or piece.files[0].key == 0)
        return piece

    def entry(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "run"}

    @property
    def wired(self) -> bool:
        return bool(self.report["framing"] != "BinaryFILE")

    def overlap_ns(self, other: "Piece") -> int:
        """For how long the two ran at once. It is negative if one ended before the other began."""
        return min(self.last_ns, other.last_ns) - max(self.first_ns, other.first_ns)

    def distance(self, other: "Piece") -> int:
        """How far apart their numbers lie. It is not positive if they interleave."""
        ours, theirs = self.ranges, other.ranges
        return max(ours[0][0] - theirs[-1][1], theirs[0][0] - ours[-1][1])

    def beside(self, other: "Piece") -> bool:
        """Whether the two ran at once with numbers that lie apart, as no one channel can."""
        shorter_ns = min(piece.last_ns - piece.first_ns for piece in (self, other))
        return self.distance(other) > 0 and 2 * self.overlap_ns(other) > shorter_ns


@dataclass
class Epoch:
    """One numbering of one stream."""

    stream: str
    number: int  # from 0, in order of time
    pieces: list[Piece]

    @property
    def first(self) -> int:
        return min(piece.ranges[0][0] for piece in self.pieces)

    @property
    def last(self) -> int:
        return max(piece.ranges[-1][1] for piece in self.pieces)

    @property
    def opens(self) -> bool:
        return any(piece.opens for piece in self.pieces)

    def takes(self, piece: Piece) -> bool:
        """Whether a piece that starts no earlier than ours is of this numbering."""
        if any(ours.run == piece.run for ours in self.pieces):
            return False
        for ours in self.pieces:
            if piece.overlap_ns(ours) >= 0 or not (piece.times or ours.times):  # as in format 1
                return True
        return not piece.restarts and piece.ranges[0][0] > self.last

    @cached_property
    def gaps(self) -> Ranges:
        """What some capture missed, or fell between two, and no capture has brought."""
        stored = [span for piece in self.pieces for span in piece.ranges]
        missed = [span for piece in self.pieces for span in piece.gaps]
        sent = union(stored + missed, reach=2**32)  # further is a wild number
        return holes(stored + holes(sent))

    @cached_property
    def _times(self) -> dict[int, int]:
        timed = [piece for piece in self.pieces if piece.times]
        numbers = (number for piece in timed for span in piece.ranges for number in span)
        times = (ns for piece in timed for span in piece.times for ns in span)
        return dict(zip(numbers, times, strict=True))

    def around(self, gap: list[int]) -> tuple[int | None, int | None]:
        """The `ts` of the messages on either side of a gap, where the log has them."""
        return self._times.get(gap[0] - 1), self._times.get(gap[1] + 1)


def epochs(pieces: list[Piece]) -> list[Epoch]:
    """Each stream's epochs in turn, and the streams in the order in which they began."""
    streams: dict[str, list[Epoch]] = {}
    for piece in sorted(pieces, key=lambda piece: (piece.first_ns, piece.name)):
        found = streams.setdefault(piece.name, [])
        if found and found[-1].takes(piece):
            found[-1].pieces.append(piece)
        else:
            found.append(Epoch(piece.name, len(found), [piece]))
    return [epoch for found in streams.values() for epoch in found]


def directory(pieces: list[Piece]) -> dict[Any, str]:
    """The symbol of each locate that the pieces name."""
    return dict(pair for piece in pieces for pair in piece.symbols)


def shared_numbers(ours: Piece, theirs: Piece) -> list[int] | None:
    """The longest run of numbers that both have, and at the same time."""
    both = holes(holes(ours.ranges) + holes(theirs.ranges))  # what neither lacks
    if not both or ours.overlap_ns(theirs) < 0:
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

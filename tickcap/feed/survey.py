"""Looking over the captures before they are merged, at their packets' headers alone.

A survey boils each source of each file down to two small tables. A *span* is a run of packets that
are plainly of one numbering: it ends wherever numbers and times stop rising together. A *landmark*
is a message by whose digest two sources can be compared. Landmarks have round numbers, such as
4,096, so that two lines choose the same ones wherever their files begin.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tickcap.errors import DamageError
from tickcap.feed.sorting import CORRUPT, MAX_SOURCES, Sorter, Sources
from tickcap.feed.spans import JITTER_NS, LANDMARK, SPAN
from tickcap.support.jit import index, inline, kernel, scratch
from tickcap.support.threads import in_parallel
from tickcap.wire import absurd
from tickcap.wire.capture import Capture
from tickcap.wire.copies import CONTROL, IDLE, RESET, Copies, split
from tickcap.wire.dates import SECOND_NS
from tickcap.wire.framing import Framing
from tickcap.wire.headers import Headers, digest
from tickcap.wire.packets import NEVER, NO_TIME, Flow, Packets

LOW = 4096  # a fall to a number below this, or below half of the last, may be a restart
JUMP = 1024  # so may a jump of one part in this many, if the restart itself was lost
OPENING = 2  # packets of each span give landmarks, whatever their numbers
PER_DOUBLING = 8  # landmarks, at least, as a file's packets or a numbering's numbers double
TICK_NS = SECOND_NS / 2  # and one for each file in about this long, to follow its clock by
SYSTEM_EVENT = ord("S"), 12  # TotalView's type and length. Every channel sends these alike
# Of each source: the row of its open span, plus 1; the times between which that must lie; its
# latest time; and its last landmark's number and receive time.
_FIELDS = "span", "since_ns", "until_ns", "latest_ns", "mark", "mark_recv"
_FOLLOWED = np.dtype([(name, "i8") for name in _FIELDS])
_COUNTS = np.dtype([(name, "i8") for name in ("spans", "marks", "packets", "sources")])


class Doubts(NamedTuple):
    """What one survey left open, for another to look into."""

    numbers: np.ndarray = np.empty(0, np.int64)  # sorted: make these landmarks, in every source
    times_ns: np.ndarray = np.empty(0, np.int64)  # sorted: end every span at these


class _Tally(NamedTuple):
    followed: np.ndarray  # a row of _FOLLOWED for each source
    spans: np.ndarray
    marks: np.ndarray  # rows of a header's row, a number and a span
    counts: np.ndarray  # one row of _COUNTS


@inline
def _continues(span: Any, state: Any, first: int, time_ns: int) -> bool:
    """Whether a packet is plainly of a span's numbering."""
    timed = time_ns != NO_TIME  # a span without a time has NO_TIME, so this starts a new one
    if first < span["next"]:  # a copy, or one that was overtaken
        near = first >= LOW and 2 * first > span["next"]
        return bool(
            near and (not timed or state["since_ns"] <= time_ns <= span["last_ns"] < NO_TIME)
        )
    earliest_ns = span["first_ns"] - JITTER_NS - span["step_back_ns"]
    near = first - span["next"] <= first // JUMP
    return bool(near and (not timed or earliest_ns <= time_ns < state["until_ns"]))


@inline
def _open(span: Any, state: Any, doubts: Doubts, first: int, time_ns: int, role: int) -> None:
    span["first"] = span["last"] = span["next"] = first
    span["first_ns"] = span["last_ns"] = time_ns
    span["first_recv"] = span["last_recv"] = NO_TIME
    span["packets"] = span["timed"] = span["copies"] = span["step_back_ns"] = span["longest_ns"] = 0
    # A straggler's span must not run on into the newer packets around it.
    state["until_ns"] = state["latest_ns"] if time_ns < state["latest_ns"] else NEVER
    cut = _after(doubts.times_ns, time_ns)
    state["since_ns"] = time_ns if role & RESET else doubts.times_ns[cut - 1] if cut else 0
    if cut < len(doubts.times_ns):
        state["until_ns"] = min(state["until_ns"], doubts.times_ns[cut])


@inline
def _after(ordered: np.ndarray, value: int) -> int:
    """How many are no more than a value."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] <= value else (low, middle)
    return low


@inline
def _extend(span: Any, first: int, count: int, time_ns: int, recv: int, at: int) -> None:
    if first < span["first"] and count and (time_ns != NO_TIME) == (span["first_ns"] != NO_TIME):
        span["first"], span["first_ns"] = first, time_ns
    if first >= span["next"]:
        if time_ns != NO_TIME:
            span["step_back_ns"] = max(span["step_back_ns"], span["last_ns"] - time_ns)
            span["last"], span["last_ns"] = first - (count == 0), time_ns
        span["next"], span["last_at"] = first + count, at
    if recv != NO_TIME:
        span["last_recv"] = recv
        span["first_recv"] = recv if span["first_recv"] == NO_TIME else span["first_recv"]
        span["longest_ns"] = max(span["longest_ns"], recv - time_ns)
    span["timed"] += count * (time_ns != NO_TIME)
    span["packets"], span["copies"] = span["packets"] + 1, span["copies"] + count


@inline
def _is_landmark(state: Any, first: int, last: int, recv: int, counts: Any) -> bool:
    """The highest bit that changes in a packet says how round its roundest number is.

    About one number in `rarity` is as round, so asking for more of it thins the landmarks out.
    """
    rarity, numbers = max(first - 1, 0) ^ last, abs(last - state["mark"]) + 1
    due = float(rarity) * abs(recv - state["mark_recv"]) >= numbers * TICK_NS * counts["sources"]
    return bool(rarity * PER_DOUBLING >= min(counts["packets"], first) or due)


@inline
def _mark(tally: _Tally, row: int, number: int, span: int) -> None:
    mark = tally.marks[tally.counts[0]["marks"]]
    mark[0], mark[1], mark[2] = row, number, span
    tally.counts[0]["marks"] += 1


@kernel
def _follow(h: Headers, p: tuple, doubts: Doubts, tally: _Tally) -> None:
    """Extend each source's spans over a batch, and list its landmarks."""
    (offset, start, recv), counts = p, tally.counts[0]
    for k in range(len(h.row)):
        state, role, row = tally.followed[index(max(h.sender[k], 0))], h.role[k], index(h.row[k])
        if h.sender[k] < 0 or (state["span"] and role & IDLE):
            continue
        first, count, time_ns = h.first[k], h.count[k], h.time_ns[k]
        span = tally.spans[index(max(state["span"] - 1, 0))]
        broken = not state["span"] or role & RESET or span["role"] & IDLE
        if broken or not _continues(span, state, first, time_ns):
            span = tally.spans[counts["spans"]]
            _open(span, state, doubts, first, time_ns, role)
            span["source"], span["at"] = h.sender[k], offset + start[row]
            span["role"], span["empty"] = role, not count
            counts["sources"] += not state["span"]
            state["span"] = counts["spans"] = counts["spans"] + 1
        _extend(span, first, count, time_ns, recv[row], offset + start[row])
        state["latest_ns"] = max(state["latest_ns"], time_ns * (time_ns != NO_TIME))
        counts["packets"], number = counts["packets"] + 1, first + count - 1
        if not count or role & CONTROL:
            continue
        if len(doubts.numbers):
            for n in range(_after(doubts.numbers, first - 1), _after(doubts.numbers, number)):
                _mark(tally, k, doubts.numbers[n], state["span"] - 1)
        if span["packets"] <= OPENING or _is_landmark(state, first, number, recv[row], counts):
            while number & (number - 1) >= max(first, 1):  # clear low bits, to reach the roundest
                number &= number - 1
            state["mark"], state["mark_recv"] = number, recv[row]
            _mark(tally, k, number, state["span"] - 1)


@kernel
def _digests(c: Copies, digests: np.ndarray) -> None:
    """Of each message and its number; or 0, for one that is no evidence."""
    for row in range(len(digests)):
        at, size = c.start[row], c.size[row]
        common = size <= 0 or (size == SYSTEM_EVENT[1] and c.data[at] == SYSTEM_EVENT[0])
        digests[row] = 0 if common else digest(c.data, at, at + size, c.seq[row])


def _landmarks(framing: Framing, packets: Packets, h: Headers, chosen: np.ndarray) -> np.ndarray:
    k, number, span = chosen.T
    marks, done = np.zeros(len(k), LANDMARK), 0
    marks["source"], marks["span"], marks["number"] = h.sender[k], span, number
    marks["recv"], marks["time_ns"] = packets.recv[h.row[k]], h.time_ns[k]
    marks["at"] = packets.offset + packets.start[h.row[k]]
    for part in split(framing, packets, h.row[k]):
        ours, done = np.arange(done, done + len(part.rows)), done + len(part.rows)
        rows = part.edges[:-1] + (number - h.first[k])[ours]
        sound = rows < part.edges[1:]
        _digests(part.copies.take(rows[sound]), digests := scratch(sound.sum()))
        marks["digest"][ours[sound]] = digests
    return marks[marks["digest"] != 0]


class Notes:
    """What a survey found in one file, besides its spans and landmarks."""

    def __init__(self, sources: Sources) -> None:
        self.sorter = Sorter(sources)
        self.skipped, self.corrupt = self.sorter.skipped, Counter[Flow]()
        self.corrupt_at: list[int] = []
        self.cut = Counter[int]()  # packets cut short, by port
        self.untimed = 0  # packets whose receive time is absurd
        self.clean = True  # whether every UDP packet is a sound one of a feed

    def read(self, capture: Capture) -> Iterator[tuple[Framing, Packets, Headers]]:
        with suppress(DamageError):  # the pass that follows reports it, in its place
            for packets in absurd.batches(capture):
                wrong, sound = self.sorter.corrupt(packets), 0
                self.untimed += int(np.count_nonzero(packets.recv == NO_TIME))
                self.skipped.update({**packets.skipped, CORRUPT: int(np.count_nonzero(wrong))})
                self.cut.update(packets.cut)
                self.corrupt.update(packets.flows[n] for n in packets.flow[wrong].tolist())
                self.corrupt_at += (packets.offset + packets.start[wrong]).tolist()
                for framing, found in self.sorter.sort(packets, wrong):
                    sound += int(np.count_nonzero(found.sender >= 0))
                    yield framing, packets, found
                self.clean &= sound == len(packets.start)
        del self.sorter  # its tables are large, and there may be thousands of files


class Survey:
    """All the files' spans, file by file, and their landmarks."""

    def __init__(self, captures: Mapping[int, Capture], known: Sources, doubts: Doubts) -> None:
        self.captures, self.known, self.doubts = captures, known, doubts
        self.notes = {number: Notes(known) for number in captures}
        spans, marks, before = [np.empty(0, SPAN)], [np.empty(0, LANDMARK)], 0
        for found, marked in in_parallel(self._file, captures):
            marked["span"] += before
            spans.append(found)
            marks.append(marked)
            before += len(found)
        self.spans, self.marks = np.concatenate(spans), np.concatenate(marks)
        self.sources = list(known.numbers)

    def again(self, **more: np.ndarray) -> "Survey":
        return Survey(self.captures, self.known, self.doubts._replace(**more))

    def _file(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        followed, counts = np.zeros(MAX_SOURCES, _FOLLOWED), np.zeros(1, _COUNTS)
        spans, marks = np.empty(0, SPAN), [np.empty(0, LANDMARK)]
        for framing, packets, h in self.notes[number].read(self.captures[number]):
            if len(spans) < (used := counts[0]["spans"]) + len(h.row):
                spans, old = np.empty(2 * (used + len(h.row)), SPAN), spans
                spans[:used] = old[:used]
            room = len(h.row) + (h.count[h.sender >= 0].sum() if len(self.doubts.numbers) else 0)
            tally, counts["marks"] = _Tally(followed, spans, scratch(room, 3), counts), 0
            _follow(h, (packets.offset, packets.start, packets.recv), self.doubts, tally)
            marks.append(_landmarks(framing, packets, h, tally.marks[: counts[0]["marks"]]))
        spans, marked = spans[: counts[0]["spans"]].copy(), np.concatenate(marks)
        spans["file"] = marked["file"] = number
        return spans, marked


def sightings(digests: np.ndarray, owners: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows in pairs: the same landmark, as two owners first saw it."""
    rows = np.lexsort((owners, digests))
    rows = rows[(np.diff(digests[rows], prepend=0) != 0) | (np.diff(owners[rows], prepend=-1) != 0)]
    for apart in range(1, len(rows)):
        if not (same := digests[rows[apart:]] == digests[rows[:-apart]]).any():
            return
        yield rows[:-apart][same], rows[apart:][same]

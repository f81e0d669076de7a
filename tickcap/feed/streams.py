"""Which stream a message is of, and which numbering: for captures and for the store alike.

The exchange has said both, and we believe it.

**Which stream.** The evidence, best first, is the user's pairs; the venue's plan of addresses; one
address carrying on; and the same message under the same number. A session's name is not enough,
since channels may share one. A retransmission with no evidence is another channel's.

**Which numbering.** Within one numbering, the exchange's own time never falls as the number rises.
So we take a stream's spans in order of that time, and a lower number is a restart. A copy has the
time of its original, however late it came, and so falls into place by itself. Receive times decide
only for a feed that tells no time. The stretch between two restarts or announced jumps is an
*epoch*, and numbers compare only within one.

Neither answer depends on the order of the files, or on where they were cut.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tickcap.arbiter import NEARBY, WILD_JUMP
from tickcap.feed.sorting import matches
from tickcap.wire.copies import CONTROL, IDLE, RESET
from tickcap.wire.dates import SECOND_NS
from tickcap.wire.framing import Framing
from tickcap.wire.packets import NO_TIME, Flow

T = TypeVar("T")
Known = TypeVar("Known", bound="Track")
PATH_NS = 200_000_000  # no route on Earth takes longer, one way
JITTER_NS = 100_000  # a venue's threads, or its two lines, may stamp one moment this far apart
REORDERING = 32  # numbers. A packet is seldom overtaken by more
RESENT_LAG_NS = 10**6  # no retransmission comes sooner after its original
SMALL = 10  # a gap group has under one in this many of its channel's messages
RETRANSMISSION, LEFT_OUT = -1, -1  # in place of a line; in place of an epoch

# A run of packets from one source that are plainly of one numbering.
SPAN = np.dtype(
    [
        *((name, "i8") for name in ("at", "last_at")),  # its first and highest packets, in the file
        *((name, "i8") for name in ("first", "last")),  # their numbers...
        *((name, "i8") for name in ("first_ns", "last_ns")),  # ...and exchange times, or NO_TIME
        *((name, "i8") for name in ("first_recv", "last_recv")),
        ("next", "i8"),  # the number that should follow
        ("longest_ns", "i8"),  # from the exchange's time to a packet's receive time
        ("step_back_ns", "i8"),  # the most that the exchange's time fell as the number rose
        *((name, "i8") for name in ("packets", "copies", "timed")),  # `timed` copies have a time
        ("file", "i4"),
        ("source", "i2"),
        ("role", "i1"),  # of its first packet...
        ("empty", "?"),  # ...and whether that is a heartbeat
    ]
)
# A message by whose digest two sources can be compared.
LANDMARK = np.dtype(
    [("file", "i4"), ("source", "i4"), ("span", "i4")]
    + [(name, "i8") for name in ("at", "number", "digest", "recv", "time_ns")]
)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def rows_by(keys: np.ndarray) -> dict[int, np.ndarray]:
    """The rows that have each key, in order."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return {int(keys[rows[0]]): rows for rows in groups if len(rows)}


@dataclass(eq=False)
class Track:
    """Spans that are known to be of one channel: of an address, a `.rec` file or a stored run."""

    framing: Framing | None
    session: bytes
    addresses: Sequence[str]
    spans: np.ndarray
    resent: bool  # whether it is a retransmission. `streams` finds those that nothing marks
    marks: np.ndarray

    def __post_init__(self) -> None:
        self.lowest, self.next = int(self.spans["first"].min()), int(self.spans["next"].max())
        self.copies, self.timed = int(self.spans["copies"].sum()), self.spans["timed"].any()
        clock = "ns" if self.timed else "recv"
        self.first_ns = int(self.spans[f"first_{clock}"].min())
        self.last_ns = int((self.spans[f"last_{clock}"] % NO_TIME).max())
        self.unicast = {Flow(address).unicast for address in self.addresses} == {True}

    def same(self, other: "Track") -> bool | None:
        """Whether two tracks have the same messages under the same numbers; None if nothing shows.

        After a restart a number has another message, so a difference counts only while both ran.
        """
        start_ns, end_ns = max(self.first_ns, other.first_ns), min(self.last_ns, other.last_ns)
        common, numbers = {*self.marks["digest"].tolist()} & {*other.marks["digest"].tolist()}, []
        for track in (self, other):
            marks = track.marks[["number", "digest", "time_ns" if track.timed else "recv"]].tolist()
            numbers.append({n for n, d, t in marks if start_ns <= t <= end_ns and d not in common})
        differences = len(numbers[0] & numbers[1])
        return len(common) > differences if common or differences > 1 else None


def streams(
    tracks: Sequence[Known], alike: Iterable[Sequence[Known]], pairs: Sequence[str] = ()
) -> list[list[Known]]:
    """Gather tracks into streams. `alike` pairs those that may have a message in common."""
    named = {track: channel(track, pairs) for track in tracks}
    stream_of: dict[Track, list[Track]] = {track: [track] for track in tracks}

    def link(a: Track, b: Track) -> None:
        small, large = sorted((stream_of[a], stream_of[b]), key=len)
        if small is not large and (a.framing, a.session) == (b.framing, b.session):
            large += small
            stream_of.update(dict.fromkeys(small, large))

    for a, b in alike:
        told_apart = named[a] and named[b] and named[a][0] == named[b][0]
        if not told_apart and stream_of[a] is not stream_of[b] and a.same(b):
            link(a, b)
    for kin in grouped(tracks, lambda track: (track.framing, track.session)):
        first: dict[Any, Track] = {}
        for track in kin:
            link(track, first.setdefault(named[track] or track, track))
            for other in {first.setdefault(address, track) for address in track.addresses}:
                if stream_of[other] is not stream_of[track] and track.same(other) is not False:
                    link(track, other)
        if len(stream_of[kin[0]]) < len(kin):
            for both in _successors([track for track in kin if not track.addresses]):
                link(*both)
        most = max(
            (track.copies for track in kin if track.addresses and not track.unicast), default=0
        )
        answers = [t for t in kin if not (t.resent or named[t]) and _is_answer(t, most)]
        lines = grouped((t for t in kin if t not in answers), lambda t: id(stream_of[t]))
        for answer in answers:
            if {*stream_of[answer]} <= {*answers} and (host := _host(answer, lines)):
                link(answer, host)
            asked = answer.unicast and answer.framing and answer.framing.requests
            others = [track.copies for track in stream_of[answer] if not track.unicast]
            answer.resent = bool(asked) or _is_answer(answer, max(others, default=0))
    return grouped(tracks, lambda track: id(stream_of[track]))


def channel(track: Track, pairs: Sequence[str]) -> Any:
    """Who says which channel a track is, and what they say; or None."""
    for address in track.addresses:
        if pair := next((pair for pair in pairs if matches(Flow(address), pair)), None):
            return "the user", pair
        if track.framing and (number := track.framing.channel(address)):
            return "the venue", number
    return None


def _distance(a: Track, b: Track) -> int:
    return max(a.lowest - b.next, b.lowest - a.next, 0)


def _successors(tracks: Sequence[Track]) -> Iterator[tuple[Track, Track]]:
    """`.rec` files have no address. Each carries on from the nearest that may be its channel."""

    def rivals(a: Track, b: Track) -> bool:
        concurrent, same = max(a.first_ns, b.first_ns) < min(a.last_ns, b.last_ns), a.same(b)
        return same is False or (concurrent and not same and _distance(a, b) > NEARBY)

    latest: list[Track] = []  # of each channel
    for track in sorted(tracks, key=lambda track: track.first_ns):
        if fitting := [other for other in latest if not rivals(track, other)]:
            latest.remove(before := min(fitting, key=lambda other: _distance(track, other)))
            yield track, before
        latest.append(track)


def _is_answer(track: Track, most: int) -> bool:
    """Unmarked retransmissions are unicast beside multicast, or a session's scattered few."""
    scattered = track.session.strip(b"\0 ") and 2 * track.copies < track.next - track.lowest
    share = 2 if track.unicast else SMALL if scattered and track.addresses else 0
    return 0 < share * track.copies <= most


def _host(answer: Track, lines: Sequence[Sequence[Track]]) -> Track | None:
    """Answers are to our own requests, so they are of the stream that lacks them at that time."""

    def misfit(stream: Sequence[Track]) -> tuple[int, int]:
        spans, asked = np.concatenate([track.spans for track in stream]), answer.spans
        times, numbers = _points(spans, np.concatenate([track.marks for track in stream]))[:2]
        after = np.searchsorted(times, asked["first_ns"])
        low, high = (
            np.r_[-1, numbers][after],
            np.r_[numbers, NO_TIME][after],
        )
        below, above = asked["first"] <= low, asked["first"] >= high
        unfit = np.where(low <= high, below | above, below & above)  # the second across a restart
        at_holes = np.isin(asked["first"], spans["next"]) | np.isin(asked["next"], spans["first"])
        return unfit.sum() * answer.timed, -at_holes.sum()

    near = [stream for stream in lines if any(_distance(answer, t) <= NEARBY for t in stream)]
    best = min(near, key=misfit, default=None)
    unfit, at_holes = misfit(best) if best else (len(answer.spans), 0)
    # What comes by multicast may be any firm's, or a thin channel: it must fit the holes exactly.
    fits = (
        2 * unfit <= len(answer.spans) if answer.unicast else -at_holes - unfit == len(answer.spans)
    )
    return best[0] if best and fits else None


def _points(spans: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The time, number and span of each packet that we know of, in order of time."""
    every = np.arange(len(spans))
    ends = [(spans[f"{end}_ns"], spans[end], every) for end in ("first", "last")]
    table = np.concatenate([*ends, (marks["time_ns"], marks["number"], marks["span"])], axis=1)
    return np.asarray(table[:, np.argsort(table[0], kind="stable")[: (table[0] != NO_TIME).sum()]])


class Epoch(NamedTuple):
    began_ns: int  # by the exchange's time, if it tells one
    first: int | None  # the number at which it began, if we know
    restart: bool  # or else it is the first, or began with a jump


def _far_below(number: Any, other: Any) -> Any:
    """Further than reordering reaches, or any step in a venue's clock."""
    return 2 * number + REORDERING < other


def is_timed(spans: np.ndarray) -> bool:
    """Whether a stream tells the exchange's time. One that stands still tells nothing."""
    times = np.r_[spans["first_ns"], spans["last_ns"]]
    times = times[times != NO_TIME]
    return bool(len(times) and np.ptp(times) and 2 * spans["timed"].sum() >= spans["copies"].sum())


def epochs(
    spans: np.ndarray, lines: np.ndarray, marks: np.ndarray, paths_ns: np.ndarray | None = None
) -> tuple[np.ndarray, list[Epoch]]:
    """Each span's epoch, and the epochs of one stream.

    The spans come line by line, each line's in the order of its files, and `lines` has each one's.
    `paths_ns` is how far its line lags. It is left out if there are no receive times to go by.
    """
    timed, spans = paths_ns is None or is_timed(spans), spans.copy()
    for end in () if timed else ("first", "last"):
        spans[f"{end}_ns"] = spans[f"{end}_recv"] - paths_ns * (spans[f"{end}_recv"] != NO_TIME)
        spans["last"] = spans["next"] - 1
    # A capture may open with a heartbeat of the numbering before, which tells no time.
    dated = (lines != RETRANSMISSION) & (spans["first_ns"] != NO_TIME)
    opening = spans[np.argmin(np.where(dated, spans["first_ns"], NO_TIME))]
    last = spans["first_recv"] < spans["first_recv"].min(where=dated, initial=NO_TIME) * dated.any()
    last &= (spans["first_ns"] == NO_TIME) & _far_below(opening["first"], spans["first"])
    spans["first_ns"][last] = spans["last_ns"][last] = opening["first_ns"] - 1
    # A retransmission may bear the time at which it was sent again, so it starts no epoch.
    votes = (lines != RETRANSMISSION) | (lines == RETRANSMISSION).all()
    votes &= (spans["role"] & IDLE == 0) & (spans["first_ns"] != NO_TIME)
    rows = np.flatnonzero(votes)
    votes[rows] = ~_corrupt(spans[rows], lines[rows], timed)
    labels, found = np.zeros(len(spans), int), [Epoch(int(spans["first_ns"].min()), None, False)]
    if timed and votes.any():
        labels[votes] = _by_exchange_time(spans[votes], found)
    for row, label in () if timed else _by_arrival(spans, lines, marks, votes, found):
        labels[row] = label
    if votes.any() and not votes.all():
        labels[~votes] = _placed(spans, lines, marks[: len(marks) * timed], labels, votes, found)
    return labels, found


def _corrupt(spans: np.ndarray, lines: np.ndarray, timed: bool) -> np.ndarray:
    """Lone packets whose number is wrong: it is wild, or the line carries on around it."""
    before, lone, after = spans[:-2], spans[1:-1], spans[2:]
    skipped, fell = after["first"] - before["next"], lone["first"] < before["next"]
    around = (skipped == lone["copies"]) & (lone["first"] != before["next"]) | (skipped == 0) & fell
    around &= (before["last_ns"] <= lone["first_ns"]) & (lone["first_ns"] <= after["first_ns"])
    around &= (lines[:-2] == lines[2:]) & (
        lone["role"] & RESET == 0 if timed else lone["first"] > 1
    )
    wrong = spans["first"] - spans["first"].min(initial=2**62) > WILD_JUMP
    wrong[1:-1] |= around
    return np.asarray(wrong & (spans["packets"] == 1))


def _by_exchange_time(spans: np.ndarray, found: list[Epoch]) -> np.ndarray:
    """Take the spans by their first times, and add an epoch wherever the number falls."""
    slack_ns, labels = JITTER_NS + 2 * int(spans["step_back_ns"].max()), np.zeros(len(spans), int)
    order = np.lexsort((-spans["first"], spans["role"] & RESET == 0, spans["first_ns"]))
    # This epoch's packets as (time, number, next number): those still to come, and those just past.
    coming, recent = list[tuple[int, ...]](), deque[tuple[int, ...]]()
    top = settled = expected = -1  # the highest number so far; the same before the slack; the next
    table = spans[["first", "last", "next", "first_ns", "last_ns", "role", "empty"]]
    for row in order.tolist():
        first, last, following, now_ns, last_ns, role, empty = table[row].item()
        while coming and coming[0][0] < now_ns:
            recent.append(packet := heapq.heappop(coming))
            top, expected = max(top, packet[1]), max(expected, packet[2])
        while recent and recent[0][0] < now_ns - slack_ns:
            settled = max(settled, recent.popleft()[1])
        repeats = bool(role & CONTROL or empty or not first)  # it may come again under its number
        surely = _far_below(first, top) or first <= 1 < top != following
        restart = (
            surely or first + repeats <= settled or bool(role & RESET and first + 1 < expected)
        )
        if restart or (role & RESET and first > expected >= 0):
            found.append(Epoch(now_ns, min(first, 1) if restart else first, restart))
            coming, recent, top, settled, expected = [], deque(), -1, -1, -1
        labels[row] = len(found) - 1
        heapq.heappush(coming, (now_ns, first - empty, first))
        heapq.heappush(coming, (last_ns, last, following))
    return labels


def _by_arrival(
    spans: np.ndarray, lines: np.ndarray, marks: np.ndarray, votes: np.ndarray, found: list[Epoch]
) -> Iterator[tuple[int, int]]:
    """The same for a feed with no time, in which a late copy looks like a restart.

    A span is of the epoch whose messages it repeats. It starts a new one if it has other messages
    under the same numbers, or lies far below. Otherwise it is of the one that it continues.
    """
    marked, lowest = rows_by(marks["span"]), 2**62  # the second is the latest epoch's
    carried: dict[tuple[int, int], int] = {}  # each landmark's digest, by epoch and number
    reached: dict[tuple[int, int], int] = {}  # the next number, by epoch and line
    for row in sorted(np.flatnonzero(votes).tolist(), key=lambda row: spans["first_ns"][row]):
        first, following, now_ns, role = spans[["first", "next", "first_ns", "role"]][row].item()
        held = marks[["number", "digest"]][marked.get(row, slice(0))].tolist()
        epoch, line, age_ns = len(found) - 1, lines[row], now_ns - found[-1].began_ns
        agrees, agreed = (  # how many more of its landmarks are the same than not
            sum(1 if carried[e, n] == digest else -1 for n, digest in held if (e, n) in carried)
            for e in (epoch, epoch - 1)
        )
        ours, old = reached.get((epoch, line), 0), reached.get((epoch - 1, line), 0)
        ahead = first - ours > REORDERING >= abs(first - old)
        continues = old and (ahead or (not ours and age_ns < PATH_NS and abs(first - old) < first))
        straggles = agrees <= 0 and not role & RESET and (agreed > 0 if agreed else continues)
        fell = first < ours if ours else age_ns > PATH_NS or first <= 1 <= old
        below = first < lowest < 2**62 and (_far_below(first, lowest) or age_ns > SECOND_NS)
        below = bool(held) and ((below and found[-1].first is None) or _far_below(first, ours))
        restart = not straggles and ((agrees < 0 and fell) or (not agrees and below))
        if restart or (role & RESET and ours and not 0 <= ours - first <= 1):
            restart = restart or first < ours
            found.append(Epoch(now_ns, min(first, 1) if restart else first, restart))
            epoch, lowest = epoch + 1, first
        epoch, lowest = (epoch - 1, lowest) if straggles else (epoch, min(lowest, first))
        reached[epoch, line] = max(reached.get((epoch, line), 0), following)
        carried |= {(epoch, n): digest for n, digest in held if (epoch, n) not in carried}
        yield row, epoch


def _placed(
    spans: np.ndarray, lines: np.ndarray, marks: np.ndarray, labels: np.ndarray, votes: np.ndarray,
    found: list[Epoch],
) -> np.ndarray:  # fmt: skip
    """The epochs of retransmissions and bare heartbeats: by their times, if the numbers allow."""
    others, resent = spans[~votes], lines[~votes] == RETRANSMISSION
    # A heartbeat with no time was sent about as long before it came as the packets around it.
    around = np.flatnonzero(votes)[
        (np.cumsum(votes)[~votes] + [[-1], [0]]).clip(0, votes.sum() - 1)
    ]
    delays_ns = [(spans[f"{end}_recv"] - spans[f"{end}_ns"]) for end in ("last", "first")]
    before_ns, after_ns = delays_ns[0][around[0]], delays_ns[1][around[1]]
    delay_ns = np.where(
        lines[around[0]] == lines[around[1]], np.minimum(before_ns, after_ns), before_ns
    )
    guess_ns = others["first_recv"] - np.where(
        lines[around[0]] == lines[~votes], delay_ns, after_ns
    )
    now_ns = np.where(others["first_ns"] == NO_TIME, guess_ns, others["first_ns"])
    began_ns, first = np.array([epoch.began_ns for epoch in found]), others["first"]
    epoch = np.searchsorted(began_ns[1:], now_ns, "right")
    points = _points(spans, marks)
    times, numbers, rows = points[:, votes[points[2]]]

    def nearest(time_ns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number and the epoch of the first packet from some time on; or of none."""
        after = np.searchsorted(times, time_ns)
        return np.r_[numbers, 0][after], np.r_[labels[rows], -2][after]

    # Past an epoch's last packet, a low number is one that the next epoch lost at its start.
    (coming, of), passed = nearest(now_ns), numbers[np.searchsorted(times, now_ns) - 1]
    early = (of == epoch + 1) & (first <= coming) & (first < passed)
    # A number that its epoch had not yet reached is left over from the one before.
    coming, of = nearest(np.minimum(now_ns, NO_TIME - RESENT_LAG_NS) + RESENT_LAG_NS)
    coming = np.where(of == epoch, coming, passed + REORDERING)
    old = numbers[np.searchsorted(times, began_ns[epoch]) - 1]
    reach = np.where(others["last_ns"] < times[0], others["next"], first - 1)
    nearer = (epoch > 0) & (abs(first - old) < first - coming)
    stale = np.where(resent & (others["timed"] > 0), (of == epoch) & (reach > coming), nearer)
    stale &= (of == epoch) | (now_ns - began_ns[epoch] < PATH_NS)
    epoch += early.astype(int) - stale
    # A heartbeat that announces the very packet behind it is of that packet's epoch.
    follower = np.minimum(np.flatnonzero(~votes) + 1, len(spans) - 1)
    announces = votes[follower] & (spans["first"][follower] == first) & ~resent
    epoch = np.where(announces, labels[follower], epoch)
    # A heartbeat far below all that was carried is of a numbering that the capture lacks.
    lacking = (epoch == 0) & (others["copies"] == 0) & (now_ns > times[0])
    return np.where(lacking & _far_below(first, numbers[0]), LEFT_OUT, epoch)

"""Reading the recorders' files in step, oldest batch first, and cutting each batch by route."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tickcap.feed.clocks import PLACE_BITS
from tickcap.feed.routes import Routing
from tickcap.feed.sorting import Sorter
from tickcap.feed.spans import PATH_NS, RETRANSMISSION, rows_by
from tickcap.wire.capture import Capture
from tickcap.wire.copies import MALFORMED, Copies, split
from tickcap.wire.framing import Framing
from tickcap.wire.packets import NO_TIME, Packets

SMALLEST_CHUNK = 1 << 16  # bytes. Below it, the Python around each kernel is most of the work
BATCHES_IN_HORIZON = 8  # of every reading, so that batches in flight are a small part of its bytes
# Each route in a batch costs a fixed time, so a batch grows by one chunk for every so many routes,
ROUTES_PER_CHUNK = 16
MOST_CHUNKS = 4  # up to this many, so that a batch still fits the horizon


class Route(NamedTuple):
    stream: int
    epoch: int
    line: int
    clock: int
    wanted: int  # whether this reading of the file takes it


class Part(NamedTuple):
    """The copies of some packets that take one route."""

    route: Route
    copies: Copies
    recv: np.ndarray  # of each packet
    edges: np.ndarray  # between the packets' copies
    fresh: np.ndarray | None  # which packets the file before did not have too, if it had any


class Batch(NamedTuple):
    file: int
    offset: int  # of the copies' data in the file
    parts: list[Part]
    malformed: list[tuple[Framing, int]]  # where each such packet starts
    first_ns: int


class _Reading:
    """One reading of a file. `rows` are its spans, of which this takes those that are `wanted`."""

    def __init__(self, routing: Routing, file: int, rows: np.ndarray, wanted: np.ndarray) -> None:
        self.routing, self.file, self.notes = routing, file, routing.survey.notes[file]
        self.sorter, self.main = Sorter(routing.survey.known), all(wanted[:1])
        source, at = routing.spans["source"][rows].astype(np.int64), routing.spans["at"][rows]
        columns = routing.stream, routing.epoch, routing.line, routing.clock
        table = np.array([*(column[rows] for column in columns), wanted, source, at])
        table = table[:, np.lexsort((at, source))]
        table = table[:, np.diff(table[:-1], prepend=-2).any(axis=0)]  # where the route changes
        self.routes = [Route(*route) for route in table[:-2].T.tolist()]
        # A source's first route also takes what the survey passed over before it.
        self.keys = table[-2] << PLACE_BITS | table[-1] * (np.diff(table[-2], prepend=-1) == 0)
        self.wrong = [routing.clocks[route.clock] for route in self.routes]
        wanders = any(len(clock.ahead_ns) > 1 for clock in self.wrong)
        self.plain = self.notes.clean and len(self.routes) == 1 and not wanders

    def _sorted(self, packets: Packets) -> Iterator[tuple[Framing, np.ndarray, Any, np.ndarray]]:
        """Each framing's packets in order of route, where each route's begin, and their times."""
        if self.plain:  # then there is nothing to sort
            framing = self.routing.streams[self.routes[0].stream].framing
            yield framing, packets.every_row, [0, len(packets.start)], packets.recv
            return
        at = packets.offset + packets.start
        for framing, h in self.sorter.sort(packets, np.isin(at, self.notes.corrupt_at)):
            # A flow that was recognised only after the survey had passed this file has no route.
            h.sender[~np.isin(h.sender, self.keys >> PLACE_BITS, kind="table")] = MALFORMED
            order = np.argsort(h.sender, kind="stable")
            keys = h.sender[order].astype(np.int64) << PLACE_BITS | at[rows := h.row[order]]
            edges = [*np.searchsorted(keys, self.keys).tolist(), len(rows)]
            yield framing, rows, edges, h.time_ns[order]

    def batch(self, packets: Packets) -> Batch:
        parts, malformed, file, raw = [], [], self.routing.files.get(self.file), packets.recv
        for framing, rows, edges, time_ns in self._sorted(packets):
            taken = [n for n, r in enumerate(self.routes) if r.wanted and edges[n] < edges[n + 1]]
            for n in taken:
                if file and self.wrong[n].ahead_ns.any():
                    some, times = rows[edges[n] : edges[n + 1]], time_ns[edges[n] : edges[n + 1]]
                    place = file.rank << PLACE_BITS | packets.offset + packets.start[some]
                    packets = packets._replace(recv=raw.copy()) if packets.recv is raw else packets
                    packets.recv[some] = self.wrong[n].corrected(place, raw[some], times)
            recv = packets.recv if self.plain else packets.recv[rows]
            until_ns, done = file.repeated_until_ns if file else -1, 0
            for found in split(framing, packets, rows):
                malformed += [(framing, packets.start[row]) for row in found.malformed if self.main]
                for n in taken:
                    first, end = max(edges[n], done), min(edges[n + 1], done + len(found.rows))
                    if first < end:
                        bounds = found.edges[first - done : end - done + 1]
                        copies = found.copies.take(slice(bounds[0], bounds[-1]))
                        fresh = raw[rows[first:end]] > until_ns if until_ns >= 0 else None
                        parts.append(Part(self.routes[n], copies, recv[first:end], bounds, fresh))
                done += len(found.rows)
        first_ns = min((int(part.recv.min()) for part in parts), default=NO_TIME)
        return Batch(self.file, packets.offset, parts, malformed, first_ns)


def in_step(
    routing: Routing, scan: Callable[[Capture], Iterator[Packets]], horizon_bytes: int
) -> Iterator[tuple[int, Batch]]:
    """Every batch, and a time before which no batch still to come starts.

    A recorder's files are read one after another. They are read twice over, side by side, for a
    line that lies far from the others in them, and for retransmissions that came late.
    """
    spans, captures, recorder = routing.spans, routing.survey.captures, routing.recorder
    behind_ns = np.array([stream.behind_ns for stream in routing.streams], np.int64)[routing.stream]
    delay_ns = spans["longest_ns"] - behind_ns
    least_ns = np.array([clock.ahead_ns.min() for clock in routing.clocks], np.int64)
    delay_ns -= least_ns[routing.clock]
    late = (routing.line == RETRANSMISSION) & (delay_ns > PATH_NS) & (spans["timed"] > 0)
    most_ns = np.array([abs(clock.ahead_ns).max() for clock in routing.clocks], np.int64)
    ahead_ns = most_ns[routing.clock]
    far = abs(ahead_ns - ahead_ns[np.unique(recorder, return_index=True)[1]][recorder]) > PATH_NS
    # One key for each reading: its recorder, then 0 as a rule, 1 if late, or 2 plus a far clock.
    reading = recorder << 32 | np.where(late, 1, far * (2 + routing.clock))
    of_file, readings = rows_by(spans["file"]), rows_by(reading)
    share = max(horizon_bytes // BATCHES_IN_HORIZON // max(len(readings), 2), SMALLEST_CHUNK)

    def read(key: int, files: Iterable[int]) -> Iterator[Batch]:
        for file in files:
            rows, capture = of_file.get(file, np.empty(0, np.int64)), captures[file]
            ours = _Reading(routing, file, rows, reading[rows] == key)
            chunks = min(1 + len(ours.routes) // ROUTES_PER_CHUNK, MOST_CHUNKS)
            size = min(capture.chunk_bytes, share) * chunks
            yield from map(ours.batch, scan(replace(capture, chunk_bytes=size, checksums=False)))

    # Each entry is when a reading is due, a tie-break, how early it is read, and its next batch.
    # Files with nothing of the feed come first: they may hold something to refuse.
    queue: list[Any] = [(0, -1, 0, read(-1, sorted(captures.keys() - of_file.keys())), None)]
    for key, rows in readings.items():
        early_ns = int(delay_ns[rows].max()) if late[rows[0]] else 0
        files = sorted(set(spans["file"][rows].tolist()), key=lambda n: routing.files[n].rank)
        first_ns = int(spans["first_recv"][rows].min()) % NO_TIME
        heapq.heappush(queue, (first_ns - early_ns, key, early_ns, read(key, files), None))
    while queue:
        now_ns, key, early_ns, batches, due = heapq.heappop(queue)
        if due:
            yield now_ns, due
        if due := next(batches, None):
            due_ns = now_ns if due.first_ns == NO_TIME else due.first_ns - early_ns
            heapq.heappush(queue, (due_ns, key, early_ns, batches, due))

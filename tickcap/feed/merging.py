"""One stream's copies into its arbiters, one for each epoch, and its messages out again."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tickcap.arbiter import Arbiter, ConflictError, Messages
from tickcap.feed.routes import Routing, Stream
from tickcap.feed.spans import LEFT_OUT, RETRANSMISSION
from tickcap.health import RESENT
from tickcap.wire.copies import ANNOUNCED, CONTROL, IDLE, Copies
from tickcap.wire.packets import NO_TIME


class Merger:
    def __init__(self, stream: Stream, routing: Routing) -> None:
        self.stream, spans, epoch = stream, routing.spans[stream.rows], routing.epoch[stream.rows]
        # When each epoch's first packet came, and the lowest number that a line had in it.
        self.began_ns, self.lowest = np.full((2, len(stream.epochs) + 1), NO_TIME)
        own = (routing.line[stream.rows] != RETRANSMISSION) & (spans["role"] & IDLE == 0)
        np.minimum.at(self.began_ns, epoch, spans["first_recv"])
        np.minimum.at(self.lowest, epoch[own], spans["first"][own])
        self.began_ns[-1] = NO_TIME  # that place was for what is of no epoch
        self.arbiters: dict[int, Arbiter] = {}  # of the epochs that are open
        self.closed: list[tuple[int, int, list[tuple[int, int]]]] = []  # first, next and gaps
        self.suspect = 0

    @property
    def held_bytes(self) -> int:
        return sum(arbiter.held_bytes for arbiter in self.arbiters.values())

    def _arbiter(self, epoch: int) -> Arbiter:
        if epoch not in self.arbiters:
            name, framing, *_ = self.stream
            self.arbiters[epoch] = Arbiter(name, framing, self.stream.epochs[epoch].first, epoch)
        return self.arbiters[epoch]

    def asked_for(self, resent: Copies, epoch: int) -> Copies:
        """A retransmission of what came before the capture began is another firm's business."""
        known = self.stream.epochs[epoch].first is not None or self.lowest[epoch] == NO_TIME
        wanted = (resent.seq >= (0 if known else int(self.lowest[epoch]))) & (epoch != LEFT_OUT)
        return resent.take(wanted & (resent.size != ANNOUNCED))

    def add(self, copies: Copies, epoch: int, line: int) -> Iterator[tuple[Copies, Any]]:
        """File some copies. Yields, alone, each that conflicts or has come too late to be used."""
        column = RESENT if line == RETRANSMISSION else line
        while epoch >= len(self.closed):
            try:
                passed = self._arbiter(epoch).add(copies, column)
            except ConflictError as conflict:
                if not (len(copies.role) and copies.role[conflict.row] & CONTROL):
                    yield copies.take(slice(conflict.row, conflict.row + 1)), conflict
                copies = copies.take(np.arange(len(copies.seq)) != conflict.row)
                continue
            if not len(passed):
                return
            copies = copies.take(passed)
            break
        if (news := self._news(copies, epoch)).any():
            yield copies.take(np.flatnonzero(news)[:1]), None

    def _news(self, late: Copies, epoch: int) -> np.ndarray:
        """Which of some copies, whose numbers have passed, are no mere duplicates."""
        arbiter = self.arbiters.get(epoch)
        first, following, gaps = _extent(arbiter) if arbiter else self.closed[epoch]
        lacking = [(0, first - 1), *gaps, (following, 2**64 - 2)]
        edges = np.array([(low, high + 1) for low, high in lacking], np.uint64).ravel()
        return (np.searchsorted(edges, late.seq, "right") % 2 == 1) & (late.size != ANNOUNCED)

    def release(self, before_ns: int | None = None) -> Iterator[Messages]:
        """What first came before a time; by default, everything."""
        for epoch in range(len(self.closed), len(self.stream.epochs)):
            if before_ns is not None and self.began_ns[epoch + 1] >= before_ns:
                yield self._arbiter(epoch).release(before_ns)
                return
            yield (arbiter := self._arbiter(epoch)).finish()
            self.closed.append(_extent(self.arbiters.pop(epoch)))
            self.suspect += arbiter.suspect


def _extent(arbiter: Arbiter) -> tuple[int, int, list[tuple[int, int]]]:
    return arbiter.first or 0, arbiter.next or 0, arbiter.gaps

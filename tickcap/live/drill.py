"""A simulation in virtual time: an exchange's recovery services, its lines, and one handler.

`Drill` runs it. Everything that happens is a function in one queue, ordered by time. Nothing
sleeps, and all chance comes from a seed, so it gives the same result on every run. Clients join in
by listening to the handler's updates and putting their own functions in the queue.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from random import Random
from typing import Any

from tickcap import itch
from tickcap.live.intake import Handler
from tickcap.live.level2 import Level2, batch
from tickcap.live.properties import FeedProperties, each_copy
from tickcap.live.protocol import Levels, Update
from tickcap.live.recovery import Request, Snapshot
from tickcap.sim.network import MAX_PAYLOAD
from tickcap.sim.session import Session
from tickcap.wire.capture import Capture
from tickcap.wire.files import rec
from tickcap.wire.framing import mold

MS = 10**6
_ORIGIN_NS = 2**60  # makes virtual times plausible as a capture's
Timed = Sequence[tuple[int, bytes]]
SERVED = FeedProperties(retransmit_window=1000, snapshot_number="next")


def timed(capture: Capture, start_ns: int = 0) -> Timed:
    """A capture's packets, each with its time counted from `start_ns`."""
    return [
        (time_ns - start_ns, packets.payload(row))
        for packets in capture
        for row, time_ns in enumerate(packets.recv.tolist())
    ]


@dataclass
class _Log:
    """All that one counter numbered in one session, and its books as far as anyone has asked."""

    seq: list[int] = field(default_factory=list)
    time_ns: list[int] = field(default_factory=list)
    messages: list[bytes] = field(default_factory=list)
    level2: Level2 = field(default_factory=Level2)
    applied: int = 0

    def books(self, sent: int) -> Level2:
        if sent < self.applied:
            self.level2, self.applied = Level2(), 0
        if sent > self.applied:
            rows, self.applied = slice(self.applied, sent), sent
            self.level2.apply(batch(self.seq[rows], self.messages[rows]), wanted=())
        return self.level2


class Exchange:
    """The retransmission and snapshot services of an exchange that sends these packets."""

    def __init__(self, sent: Timed, properties: FeedProperties = SERVED) -> None:
        self.properties = properties
        self.logs: dict[tuple[bytes, int | None], _Log] = defaultdict(_Log)
        capture = Capture.of("sent.rec", rec([(_ORIGIN_NS + t, data) for t, data in sent]))
        for session, seq, sent_ns, message in each_copy(capture):
            if message:
                log = self.logs[session, properties.counter(message)]
                log.seq.append(seq)
                log.time_ns.append(sent_ns - _ORIGIN_NS)
                log.messages.append(message)

    def answer(self, request: Request, now_ns: int) -> bytes | Snapshot | None:
        """One packet of old messages, or a snapshot, or silence if it has neither to give."""
        log = self.logs.get((request.session, request.counter)) or _Log()
        sent = bisect_right(log.time_ns, now_ns)
        if request.count:
            at = bisect_left(log.seq, request.first)
            kept = sent - self.properties.retransmit_window <= at < sent
            if not (kept and self.properties.consecutive):
                return None
            wanted = log.messages[at : min(at + request.count, sent)]
            # A packet's header takes 20 bytes, and each message's length 2.
            fit = sum(size <= MAX_PAYLOAD - 20 for size in accumulate(len(m) + 2 for m in wanted))
            return mold(request.session, log.seq[at], wanted[:fit])
        if not (sent and self.properties.snapshot_number):
            return None
        level2, ts = log.books(sent), int.from_bytes(log.messages[sent - 1][5:11])
        messages = [message for message in log.messages[:sent] if message[:1] in (b"R", b"H", b"h")]
        fields = ["ref", "side", "qty", "price", "locate"]
        for values in level2.book.orders()[fields].tolist():
            order = dict(zip(fields, values, strict=True))
            messages.append(itch.encode("A", ts=ts, stock=level2.symbols[order["locate"]], **order))
        number = log.seq[sent - 1] + (self.properties.snapshot_number == "next")
        return Snapshot(request.session, request.counter, number, messages, level2.book.checksum)

    def levels(self, symbol: str) -> Levels:
        """A symbol's book after everything in the last session has been sent."""
        last = max(self.logs, key=lambda key: self.logs[key].time_ns[-1])[0]
        every = [log.books(len(log.seq)) for key, log in self.logs.items() if key[0] == last]
        return next((books.levels(symbol) for books in every if symbol in books.locates), ([], []))


@dataclass(frozen=True)
class Services:
    """How well the exchange answers."""

    travel_ns: int = MS // 2  # for a request, and again for its answer
    snapshot_ns: int = 50 * MS  # to send one snapshot; they are sent one at a time
    loss: float = 0  # the chance that an answer is lost
    slow: float = 0  # that it takes up to a hundred times as long to travel
    corrupt: float = 0  # that a snapshot arrives without its last message


class Drill:
    """Plays `lines` to a handler, whose requests go to the exchange that `sent` the packets.

    The socket holds `socket_packets` for a stalled handler, and drops the rest.
    """

    def __init__(
        self,
        sent: Timed,
        lines: Sequence[Timed],
        handler: Handler | None = None,
        properties: FeedProperties | None = None,  # the exchange's, if the handler has them wrong
        services: Services | None = None,
        seed: int = 0,
        socket_packets: int = 256,
    ) -> None:
        self.handler = handler or Handler(properties or SERVED)
        self.exchange = Exchange(sent, properties or self.handler.properties)
        self.services, self.socket_packets = services or Services(), socket_packets
        self.listeners: list[Callable[[list[Update], int], object]] = []
        self.now_ns, self.dropped, self._rng, self._order = 0, 0, Random(seed), count()
        self._queue: list[tuple[int, int, Callable[[], object]]] = []
        self._socket: list[tuple[bytes, int]] = []
        self._stalled_ns = self._serving_ns = 0  # until when
        for line, packets in enumerate(lines):
            for time_ns, packet in packets:
                self.at(time_ns, partial(self._arrive, packet, line))
        self.end_ns = max([sent[-1][0], *(time_ns for time_ns, _, _ in self._queue)])

    @classmethod
    def of(cls, session: Session, handler: Handler | None = None, **options: Any) -> "Drill":
        """Play a simulated session. Time counts from its first packet."""
        start_ns = int(session.packets["time"][0])
        sent, *lines = (timed(capture, start_ns) for capture in [session.sent, *session.lines])
        return cls(sent, lines, handler, **options)

    def at(self, time_ns: int, action: Callable[[], object]) -> None:
        """Call `action` at a time. Actions at the same time keep their order."""
        heapq.heappush(self._queue, (max(time_ns, self.now_ns), next(self._order), action))

    def stall(self, until_ns: int) -> None:
        """Keep the handler from reading its socket."""
        self._stalled_ns = max(self._stalled_ns, until_ns)
        self.at(until_ns, self._read)

    def run(self, until_ns: int | None = None) -> "Drill":
        """Run to a time or, by default, until the packets end and the handler has had 3 s more."""
        until_ns = self.end_ns + 3000 * MS if until_ns is None else until_ns
        while True:
            due_ns = self.handler.deadline_ns
            due_ns = until_ns + 1 if due_ns is None else max(due_ns, self._stalled_ns, self.now_ns)
            if self._queue and self._queue[0][0] <= min(due_ns, until_ns):
                self.now_ns, _, action = heapq.heappop(self._queue)
                action()
            elif due_ns <= until_ns:
                self.now_ns = due_ns
                self._pass_on(self.handler.poll(due_ns))
            else:
                self.now_ns = max(self.now_ns, until_ns)
                return self

    def _arrive(self, packet: bytes, line: int) -> None:
        if len(self._socket) < self.socket_packets:
            self._socket.append((packet, line))
        else:
            self.dropped += 1
        self._read()

    def _read(self) -> None:
        while self._socket and self.now_ns >= self._stalled_ns:
            packet, line = self._socket.pop(0)
            self._pass_on(self.handler.receive(packet, self.now_ns, line))

    def _pass_on(self, updates: list[Update]) -> None:
        while self.handler.requests:
            request = self.handler.requests.pop(0)
            start_ns = self.now_ns + self.services.travel_ns
            if not request.count:
                start_ns = max(start_ns, self._serving_ns)
                self._serving_ns = start_ns + self.services.snapshot_ns
            self.at(start_ns, partial(self._serve, request))
        for listener in self.listeners if updates else ():
            listener(updates, self.now_ns)

    def _serve(self, request: Request) -> None:
        answer, services = self.exchange.answer(request, self.now_ns), self.services
        lost, slow, corrupt, stretch = (self._rng.random() for _ in range(4))
        delay_ns = int(services.travel_ns * (1 + 99 * stretch * (slow < services.slow)))
        if isinstance(answer, Snapshot):
            delay_ns += services.snapshot_ns
            if corrupt < services.corrupt and answer.messages[-1][:1] == b"A":
                answer.messages.pop()
        if answer and lost >= services.loss:
            self.at(self.now_ns + delay_ns, partial(self._hear, answer))

    def _hear(self, answer: bytes | Snapshot) -> None:
        if self.now_ns < self._stalled_ns:
            self.at(self._stalled_ns, partial(self._hear, answer))
        else:
            self._pass_on(self.handler.answer(answer, self.now_ns))

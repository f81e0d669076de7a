"""Sorting a batch of packets by *source*, and setting aside what is no feed's.

A flow is a feed if at least half of its packets are sound under some framing. A wrong checksum
makes a packet corrupt, but only on a flow whose checksums mostly verify: a capture on the sending
host sees them before the network card has filled them in.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from threading import Lock
from typing import NamedTuple

import numpy as np

from tickcap.errors import TickcapError
from tickcap.support.jit import kernel
from tickcap.support.keys import Keys
from tickcap.wire.copies import MALFORMED, RESENT, Walk, byte_sum, load, split, walk
from tickcap.wire.framing import FRAMINGS, MOLD, Field, Framing
from tickcap.wire.headers import BARE, Headers, Senders, headers
from tickcap.wire.packets import Flow, Packets

UNKNOWN, CORRUPT, REQUEST = "UDP of no known feed", "corrupt packet", "retransmission request"
UNSELECTED = "not selected"
SAMPLE = 64  # packets of each flow, on average, by which flows are recognised
MAX_SOURCES = 1 << 15  # so that their numbers sort as 16 bits. OPRA has 400
FEW = 3  # with fewer checksums than this, a flow's own say nothing about the flow


class Source(NamedTuple):
    """One session on one flow, in whichever file."""

    flow: Flow
    framing: Framing
    session: bytes
    resent: bool  # whether its packets are marked as retransmissions


def matches(flow: Flow, patterns: str) -> bool:
    """Whether a comma-separated list has the flow's "address:port", its address or its port."""
    host, _, port = flow.address.rpartition(":")
    names = {flow.address, host, host.strip("[]"), port, f":{port}"}
    return any(pattern.strip() in names for pattern in patterns.split(","))


class Sources:
    """What holds for all the files: each flow's framing, and a number for each source."""

    def __init__(self, framing: Framing | None, only: Sequence[str]) -> None:
        self.choices, self.only = [framing] if framing else FRAMINGS, ",".join(only)
        self.framings: dict[Flow, Framing] = {Flow(): framing or MOLD}
        self.numbers: dict[Source, int] = {}
        self.lock = Lock()  # files are surveyed on several threads

    def number(self, source: Source) -> int:
        with self.lock:
            if self.numbers.setdefault(source, len(self.numbers)) >= MAX_SOURCES:
                raise TickcapError(f"more than {MAX_SOURCES:,} sessions: choose some with --only")
            return self.numbers[source]

    def recognise(self, packets: Packets, rows: np.ndarray) -> None:
        """Give each flow of these packets the framing under which most of them are sound."""
        flow, flows = packets.flow[rows], len(packets.flows)
        rows = rows[np.random.default_rng(0).random(len(rows)) * np.bincount(flow)[flow] < SAMPLE]
        tried, malformed = np.bincount(packets.flow[rows], minlength=flows), []
        for framing in self.choices:
            bad = np.concatenate([part.malformed for part in split(framing, packets, rows)])
            if framing.requests:  # a flow of nothing else is still the feed's
                unicast = np.array([flow.unicast for flow in packets.flows])[packets.flow[bad]]
                bad = bad[~unicast | (packets.size[bad] != framing.header)]
            malformed.append(np.bincount(packets.flow[bad], minlength=flows))
        for n in np.flatnonzero((tried > 0) & (2 * np.min(malformed, axis=0) <= tried)).tolist():
            best = min(range(len(malformed)), key=lambda choice: malformed[choice][n])
            self.framings.setdefault(packets.flows[n], self.choices[best])


class Sorter:
    """One reading of one file."""

    def __init__(self, sources: Sources) -> None:
        self.sources, self.skipped = sources, Counter[str]()
        self.senders: dict[Framing, tuple[Senders, np.ndarray]] = {}  # and each one's source
        self.verdicts: dict[Framing | None, dict[int, bool]] = {}  # do a flow's checksums verify?

    def corrupt(self, packets: Packets) -> np.ndarray:
        """Which packets have a wrong checksum: UDP's or, where that says nothing, the feed's."""
        wrong = trusted = np.zeros(len(packets.start), bool)
        if packets.checked is not None:
            trusted = self._trusted(None, packets, packets.checked)
            wrong = trusted & (packets.checked < 0)
        for row in np.flatnonzero(wrong):  # a request of our own is seen before it is checksummed
            request = packets.size[row] == MOLD.header and packets.flows[packets.flow[row]].unicast
            wrong[row] = not request
        for framing, rows in self._by_framing(packets, wrong, Counter()):
            if framing.checksum[1] and len(rows := rows[~trusted[rows]]):
                checked = np.zeros(len(wrong), np.int8)
                _check(walk(framing), framing.checksum, *packets[:3], rows, checked)
                wrong = wrong | self._trusted(framing, packets, checked) & (checked < 0)
        return wrong

    def _trusted(self, kind: Framing | None, packets: Packets, checked: np.ndarray) -> np.ndarray:
        """Which packets are of a flow whose checksums verify, as its first ones showed.

        A flipped bit in an address makes a flow of its own, so the file speaks for a small one.
        """
        verdicts, flows = self.verdicts.setdefault(kind, {}), len(packets.flows)
        if len(verdicts) < flows and checked.any():
            counts, sums = (np.bincount(packets.flow, n, flows) for n in (abs(checked), checked))
            for flow in np.flatnonzero(counts).tolist():
                verdicts.setdefault(flow, (sums[flow] if counts[flow] >= FEW else sums.sum()) >= 0)
        return np.take([verdicts.get(flow, False) for flow in range(flows or 1)], packets.flow)

    def _by_framing(
        self, packets: Packets, corrupt: np.ndarray, skipped: Counter[str]
    ) -> Iterator[tuple[Framing, np.ndarray]]:
        known, only, flows = self.sources.framings, self.sources.only, packets.flows
        chosen = [not only or matches(flow, only) for flow in flows]
        new = np.array([ok and flow not in known for ok, flow in zip(chosen, flows, strict=True)])
        if new.any() and len(rows := np.flatnonzero(~corrupt & new[packets.flow])):
            self.sources.recognise(packets, rows)
        kinds = [
            known.get(f, UNKNOWN) if ok else UNSELECTED for ok, f in zip(chosen, flows, strict=True)
        ]
        for kind in dict.fromkeys(kinds):
            ours = np.array([each is kind for each in kinds])
            rows = packets.every_row
            if corrupt.any() or not ours.all():
                rows = np.flatnonzero(~corrupt & ours[packets.flow])
            if isinstance(kind, str):
                skipped[kind] += len(rows)
            elif len(rows):
                yield kind, rows

    def sort(self, packets: Packets, corrupt: np.ndarray) -> Iterator[tuple[Framing, Headers]]:
        """The other packets' headers. Each `sender` is a source's number, or MALFORMED."""
        for framing, rows in self._by_framing(packets, corrupt, self.skipped):
            if framing not in self.senders:
                senders = Senders(Keys.empty(MAX_SOURCES, 3), np.zeros(MAX_SOURCES, np.int64))
                self.senders[framing] = senders, np.full(MAX_SOURCES + 2, MALFORMED, np.int16)
            senders, numbers = self.senders[framing]
            found, used = headers(framing, packets, rows, senders), senders.keys.used[0]
            for new in np.flatnonzero((senders.first_row[:used] > 0) & (numbers[:used] < 0)):
                (flow, _, role), (at, size) = senders.keys.known[new], framing.session
                session = packets.payload(senders.first_row[new] - 1)[at : at + size]
                source = Source(packets.flows[flow - 1], framing, session, bool(role & RESENT))
                numbers[new] = self.sources.number(source)
            if framing.requests and found.sender.min() == BARE:
                unicast = np.array([flow.unicast for flow in packets.flows])[packets.flow[rows]]
                asks = unicast & (found.sender == BARE)
                self.skipped[REQUEST] += int(asks.sum())
                found = Headers(*(column[~asks] for column in found))
            yield framing, found._replace(sender=numbers.take(found.sender))


@kernel
def _check(
    w: Walk, field: Field, data: np.ndarray, start: np.ndarray, size: np.ndarray,
    rows: np.ndarray, checked: np.ndarray,
) -> None:  # fmt: skip
    """As `Packets.checked`, for a checksum of the framing's own."""
    for row in rows:
        if size[row] >= w.shortest:
            packet = data[start[row] : start[row] + size[row]]
            total = byte_sum(packet, field) % (1 << 8 * field[1])
            checked[row] = 1 if total == load(w, packet, 0, field) else -1

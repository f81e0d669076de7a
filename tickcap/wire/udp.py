"""From captured frames to UDP payloads: link header, tags, IP and UDP, in that order.

A payload ends where the UDP header says, since switches append trailers to frames. A frame that
does not hold one whole datagram gives no payload, and is counted under its reason. A frame that a
switch mirrored over ERSPAN is opened, and the one inside it read.
"""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

import numpy as np

from tickcap.errors import TickcapError
from tickcap.support.jit import index, inline, load_be, load_le, prefetch, scratch
from tickcap.support.keys import Keys, has_number, number_of, untouched
from tickcap.wire.packets import ANY_PORT, Chunks, Flow, Packets

REASONS = ("unknown link type", "not IP", "not UDP", "IP fragment", "cut short", "malformed")
UNKNOWN_LINK, NOT_IP, NOT_UDP, FRAGMENT, CUT_SHORT, MALFORMED = range(-6, 0)  # index REASONS
ETHERNET, COOKED, COOKED_2 = 1, 113, 276  # link types. Linux "cooks" a capture of every interface
IPV4, IPV6, ARISTA = 0x0800, 0x86DD, 0xD28B  # EtherTypes
UDP, GRE = 17, 47  # IP protocols
FRAGMENT_BITS = 0x3FFF  # of IPv4's flags and offset: any is set in a fragment, and none otherwise
ERSPAN_2, ERSPAN_3 = 0x88BE, 0x22EB  # the first is also type I, which has no sequence number
MAX_FLOWS = 1 << 16  # far more than any feed has; it sizes the table of them
_COUNTS = np.dtype([("rows", "i8"), ("latest", "i8")])  # packets so far, and the last one's flow


class Frame(NamedTuple):
    """Where a captured frame lies in its chunk, and what its record says of it."""

    start: int
    end: int
    link: int
    interface: int
    recv: int
    head: int  # where its whole record begins...
    tail: int  # ...and ends


class State(NamedTuple):
    """What `dissect` fills in."""

    table: np.ndarray  # a column for each packet: its start, size, time, head and tail
    flow: np.ndarray
    checked: np.ndarray  # as in `Packets`
    keys: Keys  # of each flow: addresses, port, VLAN and interface
    counts: np.ndarray  # one row of _COUNTS
    skipped: np.ndarray  # by reason
    cut: np.ndarray  # by port
    checksums: bool  # whether to verify them


@inline
def _link(data: np.ndarray, at: int, end: int, link: int) -> tuple[int, int, int]:
    """Where the IP header starts (or a negative reason), its EtherType, and the VLAN."""
    if link == ETHERNET:
        type_at, at = at + 12, at + 14
    elif link == COOKED:
        type_at, at = at + 14, at + 16
    elif link == COOKED_2:
        type_at, at = at, at + 20
    elif link in (12, 14, 101, 228, 229):  # raw IP
        type_at = -1
    elif link in (0, 108):  # BSD loopback
        type_at, at = -1, at + 4
    else:
        return UNKNOWN_LINK, 0, 0
    if at >= end:
        return CUT_SHORT, 0, 0
    if type_at < 0:
        version = data[at] >> 4
        return at, IPV4 if version == 4 else IPV6 if version == 6 else 0, 0
    ethertype, vlan = load_be(data, type_at, 2), 0
    while ethertype in (0x8100, 0x88A8, 0x9100, ARISTA):  # tags: three kinds of VLAN, and a time
        if at + 4 > end:
            return CUT_SHORT, 0, 0
        if ethertype == ARISTA:  # a switch's timestamp, whose seconds take four bytes or two
            at += 12 if data[at + 3] >> 4 == 1 else 10
        else:  # a VLAN's number has 12 bits, and the innermost two are kept
            vlan, at = (vlan & 0xFFF) << 12 | load_be(data, at, 2) & 0xFFF, at + 2
        if at + 2 > end:
            return CUT_SHORT, 0, 0
        ethertype, at = load_be(data, at, 2), at + 2
    return at, ethertype, vlan


@inline
def _mirrored(data: np.ndarray, ip: int, end: int) -> int:
    """Where the Ethernet frame inside an IPv4 packet of ERSPAN starts; 0 if it is another."""
    at = ip + 4 * (data[ip] & 15)  # GRE's header, after IP's, which counts its own 32-bit words
    if at + 4 > end or load_be(data, ip + 6, 2) & FRAGMENT_BITS:
        return 0
    flags, kind = load_be(data, at, 2), load_be(data, at + 2, 2)
    at += 4 + 4 * ((flags >> 15) + (flags >> 13 & 1) + (flags >> 12 & 1))  # checksum, key, number
    if kind == ERSPAN_2:
        return at + 8 * (flags >> 12 & 1)
    # Type III names the kind of frame (0 is Ethernet), and its last bit adds a further header.
    if kind == ERSPAN_3 and at + 12 <= end and not load_be(data, at + 10, 2) & 0x7C00:
        return at + 12 + 8 * (data[at + 11] & 1)
    return 0


@inline
def _ip(data: np.ndarray, at: int, end: int, ethertype: int) -> tuple[int, int]:
    """Where the UDP header starts (or a negative reason), and where the IP packet ends."""
    if ethertype != IPV4 and ethertype != IPV6:
        return NOT_IP, 0
    if at + (20 if ethertype == IPV4 else 40) > end:
        return CUT_SHORT, 0
    first = load_be(data, at, 1)
    if ethertype == IPV4:
        if not 0x45 <= first <= 0x4F:  # version 4, and a header of 5 to 15 words
            return MALFORMED, 0
        protocol, stop = load_be(data, at + 9, 1), at + load_be(data, at + 2, 2)
        if protocol == UDP and load_be(data, at + 6, 2) & FRAGMENT_BITS:
            return FRAGMENT, 0
        at += 4 * (first & 15)
    else:
        if first >> 4 != 6:
            return MALFORMED, 0
        protocol, stop, at = load_be(data, at + 6, 1), at + 40 + load_be(data, at + 4, 2), at + 40
        while protocol in (0, 43, 44, 51, 60):  # hop by hop, routing, fragment, AH, destination
            if at + 8 > end:
                return CUT_SHORT, 0
            if protocol == 44 and load_be(data, at + 2, 2) & 0xFFF9:  # an offset, or more to come
                return FRAGMENT, 0
            unit = 0 if protocol == 44 else 4 if protocol == 51 else 8
            protocol, at = load_be(data, at, 1), at + 8 + unit * load_be(data, at + 1, 1)
    if protocol != UDP:
        return NOT_UDP, 0
    if at + 8 > stop:
        return MALFORMED, 0
    return (CUT_SHORT if stop > end else at), stop


@inline
def _port(data: np.ndarray, ip: int, end: int, ethertype: int) -> int:
    """The port of a packet that was cut short. All of a multicast flow may be, and so go unseen."""
    at = ip + 4 * (data[ip] & 15) if ethertype == IPV4 and 0 <= ip < end else end
    # A multicast address begins with the four bits 1110, which make 14.
    return ANY_PORT if at + 4 > end or data[ip + 16] >> 4 == 14 else load_be(data, at + 2, 2)


@inline
def word_sum(data: np.ndarray, at: int, end: int) -> int:
    """The sum of some 16-bit words modulo 65,535, of which an Internet checksum is made.

    In that arithmetic 65,536 is 1, so wider words can be added whole, and 256 swaps two bytes.
    """
    total = 0
    while at + 8 <= end:
        word = load_le(data, at, 8)
        total, at = total + (word & 0xFFFFFFFF) + (word >> 32 & 0xFFFFFFFF), at + 8
    word = load_le(data, at, max(end - at, 0))
    return 256 * (total + (word & 0xFFFFFFFF) + (word >> 32))


@inline
def dissect(data: np.ndarray, frame: Frame, state: State) -> None:
    """Give a frame a row for its payload, or count why it has none."""
    start, end, interface, counts = frame.start, frame.end, frame.interface, state.counts[0]
    # Ask early for two cache lines of a later frame. It saves about a tenth, from pcap to records.
    prefetch(data, start + 2048)
    prefetch(data, start + 2048 + 64)
    ip, ethertype, vlan = _link(data, start, end, frame.link)
    if ethertype == IPV4 and ip + 20 <= end and data[index(ip + 9)] == GRE:
        inner = _mirrored(data, ip, end)
        if inner:
            ip, ethertype, vlan = _link(data, inner, end, ETHERNET)
    at, stop = _ip(data, ip, end, ethertype) if ip >= 0 else (ip, 0)
    length = load_be(data, at + 4, 2) if at >= 0 else 0
    if not 8 <= length <= stop - at:
        state.skipped[at if at < 0 else MALFORMED] += 1
        if at == CUT_SHORT:
            state.cut[_port(data, ip, end, ethertype)] += 1
        return

    if frame.link == COOKED_2:  # one capture of every interface, which names each frame's own
        interface = interface << 32 | load_be(data, start + 4, 4)
    # The halves of the source address, then of the destination. IPv4's fill only the low ones.
    a, b, c, d = 0, load_be(data, ip + 12, 4), 0, load_be(data, ip + 16, 4)
    if ethertype == IPV6:
        a, b = load_be(data, ip + 8, 8), load_be(data, ip + 16, 8)
        c, d = load_be(data, ip + 24, 8), load_be(data, ip + 32, 8)
    key = (a, b, c, d, ethertype << 40 | vlan << 16 | load_be(data, at + 2, 2), interface)
    # Most packets are of the same flow as the last, which spares a search of the table.
    if not has_number(state.keys, key, counts["latest"]):
        counts["latest"] = max(number_of(state.keys, key), 0)  # a file that fills it is refused

    row, table = index(counts["rows"]), state.table
    table[0, row], table[1, row], table[2, row] = at + 8, length - 8, frame.recv
    table[3, row], table[4, row], state.flow[row] = frame.head, frame.tail, counts["latest"]
    state.checked[row] = 0  # a checksum of zero means that the sender made none
    if state.checksums and load_be(data, at + 6, 2):  # it covers addresses, protocol and length too
        addresses = word_sum(data, ip + 8, ip + 40) if ethertype == IPV6 else b + d
        total = addresses + UDP + length + word_sum(data, at, at + length)
        state.checked[row] = -1 if total % 0xFFFF else 1
    counts["rows"] += 1


def _flow(key: np.ndarray) -> Flow:
    """The flow that a key made by `dissect` stands for."""
    a, b, c, d, rest, interface = key.view(np.uint64).tolist()
    port, vlan = rest & 0xFFFF, rest >> 16 & 0xFFFFFF
    if rest >> 40 == IPV4:
        return Flow(f"{IPv4Address(d)}:{port}", str(IPv4Address(b)), vlan, interface)
    source, target = IPv6Address(a << 64 | b), IPv6Address(c << 64 | d)
    return Flow(f"[{target}]:{port}", str(source), vlan, interface)


class Dissector:
    """Turns one file's frames into packets, numbering its flows as they first appear.

    For each chunk: `begin`, `dissect` each frame with the state that it gives, and take `packets`.
    """

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks
        self.flows: tuple[Flow, ...] = ()
        self.keys = Keys.empty(MAX_FLOWS + 1, 6)

    def begin(self, data: np.ndarray) -> State:
        room = len(data) // 40 + 1  # no record of a datagram is shorter
        return State(
            table=scratch(5, room),
            flow=scratch(room, dtype=np.int32),
            checked=scratch(room, dtype=np.int8),
            keys=self.keys,
            counts=np.zeros(1, _COUNTS),
            skipped=np.zeros(len(REASONS), np.int64),
            cut=untouched(ANY_PORT + 1, np.int32),
            checksums=self.chunks.checksums,
        )

    def packets(
        self, data: np.ndarray, state: State, preambles: Sequence[tuple[int, bytes]]
    ) -> Packets:
        rows, known = int(state.counts[0]["rows"]), int(self.keys.used[0])
        if known > MAX_FLOWS:
            raise TickcapError(
                f"{self.chunks.name} has more than {MAX_FLOWS:,} UDP flows: "
                "filter it down to the feed, with tcpdump or tshark"
            )
        self.flows += tuple(map(_flow, self.keys.known[len(self.flows) : known]))
        start, size, recv, head, tail = state.table[:, :rows]
        ports = np.flatnonzero(state.cut).tolist() if state.skipped[CUT_SHORT] else []
        return Packets(
            *(data, start, size, recv, state.flow[:rows], self.chunks.offset, self.flows),
            skipped={why: n for why, n in zip(REASONS, state.skipped.tolist(), strict=True) if n},
            framed=(head, tail),
            checked=state.checked[:rows],
            preambles=preambles,
            cut={port: int(state.cut[port]) for port in ports},
        )

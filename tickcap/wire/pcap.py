"""pcap and pcapng files, as batches of UDP payloads.

A kernel walks the records of a chunk, and hands each frame with its time and link type to `udp`,
which narrows it to a payload. Headers are rare, so plain Python reads them.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from tickcap.support.jit import index, inline, kernel, load_be, load_le
from tickcap.wire.dates import SECOND_NS
from tickcap.wire.packets import Chunks, Packets
from tickcap.wire.udp import Dissector, Frame, State, dissect

LAST_SECOND = 2**63 // SECOND_NS  # in the year 2262
# Limits far beyond any real capture's, past which a length or a count is taken for damage.
MAX_FRAME, MAX_BLOCK, MAX_INTERFACES = 1 << 18, 1 << 24, 4096
FILE_HEADER, RECORD_HEADER = 24, 16  # bytes, in pcap
SECTION, DESCRIPTION, OLD_PACKET, SIMPLE_PACKET, PACKET = 0x0A0D0D0A, 1, 2, 3, 6  # pcapng blocks
END_OF_OPTIONS, RESOLUTION, TIME_OFFSET = 0, 9, 14  # options in an interface's description
LINK, SNAP, PER_SECOND, OFFSET_S = range(4)  # what `_interface` takes from one

# Why a walk stopped: at the end of the chunk, at a header, or at damage.
MORE, HEADER, BAD_LENGTH, BAD_INTERFACE = range(4)
_DAMAGE = {
    BAD_LENGTH: "a record's length is impossible",
    BAD_INTERFACE: "a packet names an interface that the file has not described",
}


@inline
def _load(data: np.ndarray, at: int, size: int, big: bool) -> int:
    return load_be(data, at, size) if big else load_le(data, at, size)


@kernel
def _walk_pcap(
    data: np.ndarray, at: int, big: bool, tick_ns: int, link: int, state: State
) -> tuple[int, int]:
    """A record's header is four 32-bit fields: seconds, fraction, bytes kept and bytes sent.

    Returns where the walk stopped, and why.
    """
    while at + RECORD_HEADER <= len(data):
        size, fraction_ns = _load(data, at + 8, 4, big), _load(data, at + 4, 4, big) * tick_ns
        if not 0 < size <= MAX_FRAME:
            return at, BAD_LENGTH
        end = at + RECORD_HEADER + size
        if end > len(data):
            break
        recv = _load(data, at, 4, big) * SECOND_NS + fraction_ns
        if fraction_ns > SECOND_NS:
            recv = 0
        dissect(data, Frame(at + RECORD_HEADER, end, link, 0, recv, at, end), state)
        at = end
    return at, MORE


def scan_pcap(chunks: Chunks) -> Iterator[Packets]:
    dissector = Dissector(chunks)
    for data in chunks:
        at = 0 if chunks.offset else FILE_HEADER
        if len(data) < at:
            continue
        if at:  # the magic number gives the order of bytes, and the unit of the fractions
            big = bool(data[0] == 0xA1)
            magic, link = struct.unpack_from(">I16xI" if big else "<I16xI", data.data)
            tick_ns = 1 if magic == 0xA1B23C4D else 1000
            preambles = [(FILE_HEADER, data[:FILE_HEADER].tobytes())]
        state = dissector.begin(data)
        used, stop = _walk_pcap(data, at, big, tick_ns, link & 0xFFFF, state)
        yield dissector.packets(data, state, preambles)
        chunks.consume(used)
        if stop != MORE:
            raise chunks.damage(_DAMAGE[stop])


@inline
def _time_ns(ticks: int, per_second: int, offset_s: int) -> int:
    """An unsigned count of ticks as nanoseconds since the epoch; 0 if that overflows."""
    seconds: Any = np.int64(index(ticks) // index(per_second))
    if seconds < 0 or not 0 <= seconds + offset_s < LAST_SECOND:
        return 0
    fraction = ticks - seconds * per_second
    if per_second > 1 << 33:  # too fine to multiply by a billion in 64 bits
        return (seconds + offset_s) * SECOND_NS + int(fraction / (per_second / SECOND_NS))
    return (seconds + offset_s) * SECOND_NS + fraction * SECOND_NS // per_second


@kernel
def _walk_pcapng(
    data: np.ndarray, at: int, big: bool, interfaces: np.ndarray, state: State
) -> tuple[int, int]:
    """A block is its type, its length, a body, and its length again: 12 bytes at least.

    A packet's body is its interface, its time in two halves, the bytes kept and sent, and the
    frame. Returns where the walk stopped, and why.
    """
    while at + 12 <= len(data):
        block = _load(data, at, 4, big)
        if block == SECTION:
            big = data[at + 8] == 0x1A  # the first byte of 0x1A2B3C4D, if it is big-endian
        length = _load(data, at + 4, 4, big)
        if not 12 <= length <= MAX_BLOCK or length % 4:
            return at, BAD_LENGTH
        if at + length > len(data):
            break
        if _load(data, at + length - 4, 4, big) != length:
            return at, BAD_LENGTH
        if block in (SECTION, DESCRIPTION):
            return at, HEADER
        if block in (PACKET, OLD_PACKET, SIMPLE_PACKET):
            # The bytes before the frame, and those of the interface's number.
            header, width = (12, 0) if block == SIMPLE_PACKET else (28, 4 if block == PACKET else 2)
            if length < header + 4:
                return at, BAD_LENGTH
            interface = _load(data, at + 8, width, big)
            if interface >= len(interfaces):
                return at, BAD_INTERFACE
            described = interfaces[interface]
            if block == SIMPLE_PACKET:  # it has no time, and only the frame's original length
                size, recv = min(_load(data, at + 8, 4, big), described[SNAP]), 0
            else:
                size = _load(data, at + 20, 4, big)
                ticks = _load(data, at + 12, 4, big) << 32 | _load(data, at + 16, 4, big)
                recv = _time_ns(ticks, described[PER_SECOND], described[OFFSET_S])
            if header + size + 4 > length:
                return at, BAD_LENGTH
            start, link = at + header, described[LINK]
            dissect(data, Frame(start, start + size, link, interface, recv, at, at + length), state)
        at += length
    return at, MORE


def _interface(body: bytes, order: str) -> tuple[int, int, int, int]:
    """Link type, snap length, ticks a second and offset in seconds, from a description block."""
    link, snap = struct.unpack_from(order + "H2xI", body)
    per_second, offset_s, at = 10**6, 0, 8
    while at < len(body):
        code, size = struct.unpack_from(order + "HH", body, at)
        (value,) = struct.unpack_from(f"{size}s", body, at + 4)
        if code == END_OF_OPTIONS:
            break
        if code == RESOLUTION:  # a negative power of 10 or, with the top bit set, of 2
            (power,) = struct.unpack("B", value)
            per_second = 2 ** (power - 128) if power >= 128 else 10**power
        if code == TIME_OFFSET:
            (offset_s,) = struct.unpack(order + "q", value)
        at += 4 + size + -size % 4  # a value is padded to four bytes
    return link, snap or MAX_BLOCK, per_second, offset_s


def scan_pcapng(chunks: Chunks) -> Iterator[Packets]:
    dissector, order, described = Dissector(chunks), "<", 0
    interfaces = np.empty((MAX_INTERFACES, 4), np.int64)
    preambles = [(0, b"")]
    for data in chunks:
        state, at, damage = dissector.begin(data), 0, None
        preambles = preambles[-1:]
        while not damage:
            big = order == ">"
            at, stop = _walk_pcapng(data, at, big, interfaces[:described], state)
            if stop != HEADER:
                damage = _DAMAGE.get(stop)
                break
            section = data[at] == SECTION & 0xFF
            if section:
                order, described = ">" if data[at + 8] == 0x1A else "<", 0
            (length,) = struct.unpack_from(order + "I", data.data, at + 4)
            body = data[at + 8 : at + length - 4].tobytes()
            try:
                if not section:
                    interfaces[described] = _interface(body, order)
                    described += 1
                elif not body.startswith(struct.pack(order + "IH", 0x1A2B3C4D, 1)):
                    damage = "not a section of pcapng version 1"
            except (struct.error, OverflowError):
                damage = "an interface's description is corrupt"
            except IndexError:
                damage = f"more than {MAX_INTERFACES:,} interfaces"
            if not damage:
                before, block = b"" if section else preambles[-1][1], data[at : at + length]
                at += length
                preambles.append((chunks.offset + at, before + block.tobytes()))
        yield dissector.packets(data, state, preambles)
        chunks.consume(at)
        if damage:
            raise chunks.damage(damage)

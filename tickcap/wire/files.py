"""The two plain file formats, both a run of length-prefixed records.

A `.rec` record is a receive time (8 bytes), a length (4) and a packet. A record of Nasdaq's
BinaryFILE is a length (2) and one message, with no time and no sequence number.

Each format has a kernel that notes where the whole records of one chunk lie, and a loop that calls
it for every chunk.
"""

import struct
from collections.abc import Iterable, Iterator

import numpy as np

from tickcap.support.jit import kernel, load_be, prefetch, scratch
from tickcap.wire.packets import Chunks, Packets
from tickcap.wire.totalview import LENGTHS

MAX_PACKET = 65_535  # no UDP datagram is longer
REC_HEADER, ITCH_HEADER = 12, 2  # bytes before each packet, and before each message
LOOK_AHEAD = 4096  # bytes: far enough that they have come from memory by the time we reach them


def rec(packets: Iterable[tuple[int, bytes]]) -> bytes:
    """The `.rec` file of some (receive time, packet) pairs."""
    return b"".join(struct.pack(">qI", recv, len(packet)) + packet for recv, packet in packets)


@kernel
def _scan_rec(
    data: np.ndarray, start: np.ndarray, size: np.ndarray, recv: np.ndarray
) -> tuple[int, int, bool]:
    """Returns the rows written, the bytes that they cover, and whether damage stopped it."""
    rows = at = 0
    while at + REC_HEADER <= len(data):
        # Only speed depends on this loop. Each record's place follows from the last one's length,
        # so the processor would wait for memory at every step. We ask early for a record's worth of
        # cache lines. Without that, two lines to records take about a quarter longer.
        for ahead in range(LOOK_AHEAD, LOOK_AHEAD + 5 * 64, 64):  # a cache line is 64 bytes
            prefetch(data, at + ahead)
        time, length = load_be(data, at, 8), load_be(data, at + 8, 4)
        if length > MAX_PACKET:
            return rows, at, True
        if at + REC_HEADER + length > len(data):
            break
        start[rows], size[rows], recv[rows] = at + REC_HEADER, length, max(time, 0)
        rows, at = rows + 1, at + REC_HEADER + length
    return rows, at, False


def scan_rec(chunks: Chunks) -> Iterator[Packets]:
    for data in chunks:
        table = scratch(3, len(data) // REC_HEADER)
        rows, used, damaged = _scan_rec(data, *table)
        start, size, recv = table[:, :rows]
        flow = np.zeros(rows, np.int32)  # the file has only one
        yield Packets(data, start, size, recv, flow, chunks.offset, framed=REC_HEADER)
        chunks.consume(used)
        if damaged:
            raise chunks.damage("a record's length is impossible")


@kernel
def _scan_itch(
    data: np.ndarray, by_type: bool, start: np.ndarray, size: np.ndarray
) -> tuple[int, int, bool]:
    """Returns the rows written, the bytes that they cover, and whether the end mark stopped it."""
    rows = at = 0
    while at + ITCH_HEADER <= len(data):
        prefetch(data, at + LOOK_AHEAD // 2)  # as above: worth a tenth of a file to records
        length, message = load_be(data, at, 2), at + ITCH_HEADER
        if length == 0:
            length = LENGTHS[data[message]] if by_type and message < len(data) else 0
            if length == 0:
                return rows, at, True
        if message + length > len(data):
            break
        start[rows], size[rows] = message, length
        rows, at = rows + 1, message + length
    return rows, at, False


def scan_itch(chunks: Chunks) -> Iterator[Packets]:
    """A length of zero marks the end, unless the file begins with one.

    The R package RITCH writes every length as zero. A message's type then gives its length.
    """
    by_type = False
    for data in chunks:
        if chunks.offset == 0:
            by_type = not data[:ITCH_HEADER].any()
        table = scratch(2, len(data) // (ITCH_HEADER + 1))
        rows, used, ended = _scan_itch(data, by_type, *table)
        start, size = table[:, :rows]
        recv, flow = np.zeros(rows, np.int64), np.zeros(rows, np.int32)
        yield Packets(data, start, size, recv, flow, chunks.offset, framed=ITCH_HEADER)
        chunks.consume(used)
        if ended and len(data) > used + ITCH_HEADER:
            raise chunks.damage("a length of zero marks the end, but more bytes follow")
        chunks.trailer = ITCH_HEADER if ended else 0

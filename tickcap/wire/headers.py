"""What each packet's header says: whose it is, which numbers it has, and when it was sent.

This is all that is needed to tell streams and numberings apart, and far less work than `copies`.
"""

from typing import NamedTuple

import numpy as np

from tickcap.support.jit import index, inline, kernel, load_be, load_le, scratch
from tickcap.support.keys import GOLDEN, Keys, has_number, number_of
from tickcap.wire import copies, dates, totalview
from tickcap.wire.copies import HEARTBEAT, IDLE, MALFORMED, MOLD_WALK, RESENT, Copies, Walk, load
from tickcap.wire.dates import DAY_NS
from tickcap.wire.files import MAX_PACKET
from tickcap.wire.framing import MOLD, Framing
from tickcap.wire.packets import NO_TIME, Packets

BARE = -2  # in place of a sender: a header that counts messages but has none, as a request does
HIGHEST = 2**61  # higher numbers are read as this, so that sums of them cannot overflow
_TS_AT, _TS_SIZE = totalview.FIELDS["S"]["ts"]


class Headers(NamedTuple):
    """A row for each of some packets."""

    row: np.ndarray  # in their batch
    sender: np.ndarray  # one number for each flow, session and mark of a retransmission
    first: np.ndarray  # the first message's number, or the one that a heartbeat announces
    count: np.ndarray  # type: ignore[assignment]  # of the numbers that it uses
    time_ns: np.ndarray  # the exchange's own, or NO_TIME
    role: np.ndarray


class Senders(NamedTuple):
    """Those that one reading of a file has met."""

    keys: Keys
    first_row: np.ndarray  # of each one's first sound packet in its batch, plus 1; or 0


@inline
def digest(data: np.ndarray, at: int, end: int, seed: int) -> int:
    """Sixty-four bits that stand for some bytes."""
    mixed = index(seed)
    for word in range(at, end, 8):
        mixed = mixed ^ mixed >> np.uint64(32) ^ index(load_le(data, word, min(end - word, 8)))
        mixed *= GOLDEN
    return np.int64(mixed >> np.uint64(1))  # type: ignore[return-value]


@inline
def _totalview_ns(data: np.ndarray, at: int, end: int, recv: int, midnight_ns: int) -> int:
    """The time in the TotalView message behind the length at `at`, on the day nearest `recv`."""
    if at + 2 + _TS_AT + _TS_SIZE > end or totalview.LENGTHS[data[at + 2]] != load_be(data, at, 2):
        return NO_TIME
    ts = load_be(data, at + 2 + _TS_AT, _TS_SIZE)
    days = (recv - midnight_ns - ts + DAY_NS // 2) // DAY_NS
    return midnight_ns + days * DAY_NS + ts if ts else NO_TIME


@inline
def _read(
    w: Walk, mold: bool, p: tuple, senders: Senders, spare: Copies, day: tuple, out: Headers
) -> None:
    data, start, size, recv, flow = p
    sender, (near_ns, midnight_ns) = 0, day
    for k in range(len(out.row)):
        row = index(out.row[k])
        at, end = start[row], start[row] + size[row]
        out.sender[k] = MALFORMED
        if not copies.fits(w, data, at, end):
            continue
        role = copies.role_of(w, data, at, end)
        count = load(w, data, at, w.count) if at + w.header <= end else 0
        count = 0 if count == w.end_count else count
        session = digest(data, at + w.session[0], at + w.session[0] + w.session[1], 0)
        key = (flow[row] + 1, session, role & RESENT)
        if not has_number(senders.keys, key, max(sender, 0)):
            sender = number_of(senders.keys, key)
        if sender < 0:  # there is no room for another
            continue
        bare = count > 0 and size[row] == w.header
        # Walk the messages only to count them, or to be sure that a new sender is one.
        if bare or not w.count[1] or not senders.first_row[sender]:
            count = copies.messages(w, spare, 0, at, end, role)
            if count < 0:
                out.sender[k] = BARE if bare else MALFORMED
                continue
            senders.first_row[sender] = senders.first_row[sender] or out.row[k] + 1
        empty = role & (HEARTBEAT | IDLE) != 0 or (count == 0 and w.count[1] > 0)
        first = load(w, data, at, w.seq)
        out.sender[k], out.role[k] = sender, role
        out.first[k] = first + w.says_last * empty if 0 <= first < HIGHEST else HIGHEST
        out.count[k] = 0 if empty else 1 if w.by_packet else count
        near_ns = near_ns if recv[row] == NO_TIME else recv[row]
        if mold:
            out.time_ns[k] = _totalview_ns(data, at + w.header, end, near_ns, midnight_ns)
        else:
            out.time_ns[k] = copies.sent_ns(w, data, at) or NO_TIME


@kernel
def _read_any(w: Walk, p: tuple, senders: Senders, spare: Copies, out: Headers) -> None:
    _read(w, False, p, senders, spare, (0, 0), out)


@kernel
def _read_mold(p: tuple, senders: Senders, spare: Copies, day: tuple, out: Headers) -> None:
    _read(MOLD_WALK, True, p, senders, spare, day, out)


def headers(framing: Framing, packets: Packets, rows: np.ndarray, senders: Senders) -> Headers:
    w, out = copies.walk(framing), Headers(rows, *scratch(5, len(rows)))
    spare = copies.blank(w, packets.data, MAX_PACKET)
    if framing is MOLD:
        first_ns = int(packets.recv.min()) % NO_TIME
        day = first_ns, dates.midnight_ns(dates.received(first_ns))
        _read_mold(packets[:5], senders, spare, day, out)
    else:
        _read_any(w, packets[:5], senders, spare, out)
    return out

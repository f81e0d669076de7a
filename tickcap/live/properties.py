"""The six properties of a feed that decide what a missing number means.

Four of them leave traces in a capture, and `measure_properties` reads those. The other two
describe services that a capture of the lines never shows, and must come from the venue's manual.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Literal, get_args, get_type_hints

from tickcap.errors import TickcapError
from tickcap.feed import captures_in
from tickcap.wire.capture import Capture, Files
from tickcap.wire.copies import ANNOUNCED, by_session

SHARED_NUMBERS = 0.01  # if more than this share are used by two instruments, it is not corruption
# Holes, as a share of the steps between numbers. Loss explains up to the first. Taking a hole for
# nothing would hide gaps, so only the second is evidence that numbers skip by design.
LOSSY, SKIPPING = 0.1, 0.5


@dataclass(frozen=True)
class FeedProperties:
    """By default Nasdaq's lines, with no service to recover from."""

    numbered_by: Literal["channel", "instrument", "book"] = "channel"
    consecutive: bool = True  # or rising, with holes that mean nothing
    restart_marker: Literal["session", None] = "session"  # a new name starts again from 1
    heartbeat_numbers: bool = True  # a heartbeat carries the next number
    retransmit_window: int = 0  # how many of its latest messages the exchange will send again
    snapshot_number: Literal["last", "next", None] = None  # the last applied, or the next to apply

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(FeedProperties).items():
            if (choices := get_args(kind)) and getattr(self, name) not in choices:
                raise TickcapError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.retransmit_window < 0:
            raise TickcapError("retransmit_window must not be negative")

    def counter(self, message: bytes) -> int | None:
        """Whose numbers a message takes: None for the channel's, or its instrument's locate.

        In ITCH an instrument has one book, so numbering by book is numbering by instrument.
        """
        return None if self.numbered_by == "channel" else int.from_bytes(message[1:3])


def measure_properties(captures: Files, limit: int = 200_000) -> dict[str, Any]:
    """What the first `limit` copies on each of a channel's lines show, for `FeedProperties(**...)`.

    A property of which they hold no evidence is left out.
    """
    seen: dict[tuple[bytes, int, int], int] = {}  # (session, locate, number): its first time
    beats = []
    for capture in captures_in(captures):
        for session, seq, recv, message in islice(each_copy(capture), limit):
            if message:
                key = session, int.from_bytes(message[1:3]), seq
                seen[key] = min(recv, seen.get(key, recv))
            else:
                beats.append((session, seq))
    if not seen:
        raise TickcapError("there is no MoldUDP64 message to measure")

    found: dict[str, Any] = {}
    shared = len({(session, seq) for session, _, seq in seen}) < (1 - SHARED_NUMBERS) * len(seen)
    if len({locate for _, locate, _ in seen} - {0}) > 1:
        found["numbered_by"] = "instrument" if shared else "channel"
    runs, sessions = defaultdict(list), defaultdict(list)
    for session, locate, seq in sorted(seen, key=seen.__getitem__):
        runs[session, locate if shared else None].append(seq)
        sessions[session].append(seq)
    steps = [b - a for run in runs.values() for a, b in pairwise(sorted(run))]
    holes = sum(step > 1 for step in steps)
    if len(steps) * LOSSY >= 1 and not LOSSY < holes / len(steps) < SKIPPING:
        found["consecutive"] = holes / len(steps) <= LOSSY
    if len(sessions) > 1:
        changes = pairwise(sessions.values())
        falls = any(min(new) <= min(old) or min(new) < max(old) // 2 for old, new in changes)
        found["restart_marker"] = "session" if falls else None
    # A numbered heartbeat names a message, or the one after the last. A 1 could be either sort.
    numbers = {(session, seq + step) for session, _, seq in seen for step in (0, 1)}
    if named := [beat in numbers for beat in beats if beat[1] != 1]:
        found["heartbeat_numbers"] = 2 * sum(named) >= len(named) and not shared
    return found


def each_copy(capture: Capture) -> Iterator[tuple[bytes, int, int, bytes]]:
    """The session, number, receive time and bytes of each message. A heartbeat has no bytes."""
    for packets in capture:
        for session, copies in by_session(packets):
            data, *columns = copies[:5]
            for at, size, seq, recv in zip(*(column.tolist() for column in columns), strict=True):
                if size != ANNOUNCED or not data[at + 18]:  # an end of session has a count of 65535
                    yield session, seq, recv, data[at : at + max(size, 0)].tobytes()

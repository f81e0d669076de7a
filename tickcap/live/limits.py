"""Every wait, buffer and queue between the lines and the clients."""

from dataclasses import dataclass

from tickcap.errors import TickcapError


@dataclass(frozen=True)
class Limits:
    """A hub reads the first six. A handler reads the rest, which apply to each of its counters."""

    flush_ns: int = 5_000_000  # the time between frames, and so the conflation interval
    queue: int = 65_536  # updates that a client may lag by; the ring holds twice as many
    held: int = 6_000  # updates in a conflating client's own table: one frame, of under 1 MiB
    frame_bytes: int = 256_000  # a frame ends with the update that passes this
    cache_ns: int = 250_000_000  # how long a client's snapshot is reused; 0 builds each afresh
    admit: int | None = 20  # symbols opened in one flush; None answers each request as it comes

    hold_bytes: int = 1 << 22  # held behind a hole; any more declares the gap
    buffer_bytes: int = 1 << 26  # buffered during a recovery; any more starts it again
    silent_ns: int = 3 * 10**9  # with no packet for this long, the books are stale
    retransmit_ns: int = 20 * 10**6  # to wait for a retransmission
    retransmit_tries: int = 3  # unanswered in a row, before a snapshot is asked for instead
    snapshot_ns: int = 10**9  # to wait for a snapshot, and from a recovery to its check
    audit_ns: int = 60 * 10**9  # between checks of live books against a snapshot

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "cache_ns" else 1
            if value is not None and value < least:
                raise TickcapError(f"{name} must be at least {least}, not {value}")

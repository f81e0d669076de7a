"""The two small tables that a survey makes of captures, and the store of its log."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tickcap.wire.packets import NO_TIME

T = TypeVar("T")
PATH_NS = 200_000_000  # no route on Earth takes longer, one way
JITTER_NS = 100_000  # a venue's threads, or its two lines, may stamp one moment this far apart
REORDERING = 32  # numbers. A packet is seldom overtaken by more
RETRANSMISSION = -1  # in place of a line
LEFT_OUT = -1  # in place of an epoch

# A run of packets from one source that are plainly of one numbering.
SPAN = np.dtype(
    [
        *((name, "i8") for name in ("at", "last_at")),  # its first and highest packets, in the file
        *((name, "i8") for name in ("first", "last")),  # their numbers...
        *((name, "i8") for name in ("first_ns", "last_ns")),  # ...and exchange times, or NO_TIME
        *((name, "i8") for name in ("first_recv", "last_recv")),
        ("next", "i8"),  # the number that should follow
        ("longest_ns", "i8"),  # from the exchange's time to a packet's receive time
        ("step_back_ns", "i8"),  # the most that the exchange's time fell as the number rose
        *((name, "i8") for name in ("packets", "copies", "timed")),  # `timed` copies have a time
        ("file", "i4"),
        ("source", "i2"),
        ("role", "i1"),  # of its first packet...
        ("empty", "?"),  # ...and whether that is a heartbeat
    ]
)
# A message by whose digest two sources can be compared.
LANDMARK = np.dtype(
    [("file", "i4"), ("source", "i4"), ("span", "i4")]
    + [(name, "i8") for name in ("at", "number", "digest", "recv", "time_ns")]
)


class Epoch(NamedTuple):
    began_ns: int  # by the exchange's time, if it tells one
    first: int | None  # the number at which it began, if we know
    restart: bool  # or else it is the first, or began with a jump


def far_below(number: Any, other: Any) -> Any:
    """Further than reordering reaches, or any step in a venue's clock."""
    return 2 * number + REORDERING < other


def points(spans: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The time, number and span of each packet that we know of, in order of time."""
    every = np.arange(len(spans))
    ends = [(spans[f"{end}_ns"], spans[end], every) for end in ("first", "last")]
    table = np.concatenate([*ends, (marks["time_ns"], marks["number"], marks["span"])], axis=1)
    return np.asarray(table[:, np.argsort(table[0], kind="stable")[: (table[0] != NO_TIME).sum()]])


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def rows_by(keys: np.ndarray) -> dict[int, np.ndarray]:
    """The rows that have each key, in order."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return {int(keys[rows[0]]): rows for rows in groups if len(rows)}

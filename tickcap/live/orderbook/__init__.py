"""The order book: every resting order of every instrument, and the price levels they add up to.

ITCH names an order once, with its side and price, and afterwards only by its reference. So the book
keeps `orders` by reference and `ladders` of levels by price, both in plain arrays, and `rules` says
what a message does to them. Its kernel never allocates: it stops when an array is full, and
resumes once this module has enlarged it.

The checksum is the sum, modulo 2^64, of each order's shares times a hash of its reference and
place. It costs a few multiplications a step, and equal books agree on it however they were built.
"""

import numpy as np

from tickcap.live.orderbook import rules
from tickcap.live.orderbook.ladders import LADDER, NOBODY, RUNG
from tickcap.live.orderbook.orders import ORDER, PRICE, rehash
from tickcap.live.orderbook.rules import ADD, BREAK, BUY, LEVEL, SELL, TRADE, Book, Reports
from tickcap.support.jit import scratch
from tickcap.wire.records import RECORD

__all__ = ["BREAK", "CHANGE", "LEVEL", "TOP", "TRADE", "OrderBook"]

_WHEN = [("seq", "u8"), ("ts", "i8"), ("recv", "i8")]
CHANGE = np.dtype([
    *_WHEN, ("qty", "i8"), ("match", "u8"), ("checksum", "i8"), ("price", "i8"),
    ("locate", "u2"), ("kind", "u1"), ("side", "u1"), ("degraded", "?"),
])  # fmt: skip
"""A level's new total (kind `L`), a trade (`T`) or the voiding of trade `match` (`B`)."""
TOP = np.dtype([
    *_WHEN, ("bid", "i8"), ("bid_qty", "i8"), ("ask", "i8"), ("ask_qty", "i8"),
    ("locate", "u2"), ("degraded", "?"),
], align=True)  # fmt: skip
"""An instrument's best prices after a message. An empty side is all zeros."""

_NOTHING = Reports(np.empty(0, CHANGE), np.empty(0, TOP), np.empty((0, 2, 0, 3), np.int64), 0)


class OrderBook:
    """The books of every instrument on one stream, built from batches of `RECORD` in order.

    With `repair`, a degraded book drops the orders that a later one crosses, or that an execution
    passes over, unless the stock is halted. `rules` says why. A book that starts `mid_day` has
    missed the news of which stocks are halted, so it takes each for halted until it trades.
    """

    def __init__(self, repair: bool = False, mid_day: bool = False) -> None:
        self._blank = np.array([(0, 0, 0, mid_day)], LADDER)  # an empty ladder, halted or not
        self._book = Book(
            orders=np.zeros(256, ORDER),
            ladders=self._blank.repeat(16),
            rungs=np.zeros(256, RUNG),
            queue=np.zeros(0, rules.QUEUED),
            totals=np.zeros(1, rules.TOTALS),
        )
        self._totals["repairs"] = repair

    def __len__(self) -> int:
        """The number of resting orders."""
        return int(self._totals["slots"] - self._totals["ghosts"])

    @property
    def unknown(self) -> int:
        """Messages that named an order not in the book, or reused a live one's reference."""
        return int(self._totals["unknown"])

    @property
    def first_unknown_ns(self) -> int:
        """The `ts` of the first of those."""
        return int(self._totals["unknown_ns"])

    @property
    def checksum(self) -> int:
        """A signed 64-bit digest of every resting order's reference, side, price and shares."""
        return int(self._totals["checksum"])

    @property
    def degraded(self) -> bool:
        """Whether messages are known to be missing: by `degrade`, or from an unknown order."""
        return bool(self._totals["degraded"])

    def degrade(self) -> None:
        """Say that messages were lost before the next."""
        self._totals["degraded"] = 1

    def apply(self, records: np.ndarray) -> np.ndarray:
        """Apply records, and return the changes of levels and the trades, as `CHANGE` rows."""
        evictions = len(self) + len(records) if self._totals["repairs"] else 0  # at most
        changes = scratch(2 * len(records) + evictions, dtype=CHANGE)
        return changes[: self._play(records, _NOTHING._replace(changes=changes))]

    def tops(self, records: np.ndarray) -> np.ndarray:
        """Apply records, and return a `TOP` row for each that changed a best level."""
        tops = scratch(len(records), dtype=TOP)
        return tops[: self._play(records, _NOTHING._replace(tops=tops, depth=1))]

    def depths(self, records: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for the best `depth` levels, and beside each row both sides' `levels`."""
        tops, levels = scratch(len(records), dtype=TOP), scratch(len(records), 2, depth, 3)
        rows = self._play(records, _NOTHING._replace(tops=tops, levels=levels, depth=depth))
        return tops[:rows], levels[:rows]

    def levels(self, locate: int, depth: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """An instrument's bids and asks, best first, as rows of price, shares and orders."""
        return self._levels(2 * locate)[:depth], self._levels(2 * locate + 1)[:depth]

    def orders(self, locate: int | None = None) -> np.ndarray:
        """The resting orders, oldest first, as the add records that would rebuild the book."""
        rows = self._book.orders[self._resting()]
        adds, place = np.zeros(len(rows), RECORD), rows["place"]
        adds["kind"], adds["ref"], adds["qty"] = ADD, rows["ref"], rows["shares"]
        adds["locate"], adds["price"] = place >> 33, place & PRICE  # see `orders.place_of`
        adds["side"] = np.where(place >> 32 & 1, SELL, BUY)
        return adds if locate is None else adds[adds["locate"] == locate]

    @property
    def _totals(self) -> np.void:
        return self._book.totals[0]

    def _levels(self, side: int) -> np.ndarray:
        ladders = self._book.ladders
        start, end, *_ = ladders[side].item() if side < len(ladders) else (0, 0)
        rungs = self._book.rungs[start:end][::-1]
        levels = np.array([rungs["rank"] ^ -(side & 1), rungs["qty"], rungs["orders"]], np.int64)
        return levels.T[rungs["qty"] > 0]

    def _resting(self) -> np.ndarray:
        """The slots of the resting orders, oldest first."""
        orders = self._book.orders
        slots = np.flatnonzero((orders["shares"] > 0) & (orders["arrival"] != NOBODY))
        return slots[np.argsort(orders["arrival"][slots])]

    def _play(self, records: np.ndarray, out: Reports) -> int:
        """Returns how many rows of `out` it filled."""
        records, self._totals["rows"] = np.ascontiguousarray(records, RECORD), 0
        while len(records := records[rules.play(self._book, records, out) :]):
            self._enlarge(int(records["locate"][0]))
        return int(self._totals["rows"])

    def _enlarge(self, locate: int) -> None:
        book, totals = self._book, self._totals
        if 2 * locate >= len(book.ladders):
            more = self._blank.repeat(len(book.ladders))
            self._book = book._replace(ladders=np.concatenate([book.ladders, more]))
        elif rules.SLOTS_PER_ORDER * totals["slots"] >= len(book.orders):
            self._book = book._replace(orders=np.zeros(2 * len(book.orders), ORDER))
            rehash(book.orders, self._book.orders)
        elif totals["degraded"] and totals["repairs"] and totals["arrivals"] >= len(book.queue):
            self._book = book._replace(queue=np.empty(4 * len(book.orders), rules.QUEUED))
            rules.requeue(self._book, self._resting())
        else:
            self._book = book._replace(rungs=np.append(book.rungs, np.zeros_like(book.rungs)))

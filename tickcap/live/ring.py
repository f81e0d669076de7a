"""The writer's side of fan-out: number each update, encode it once, and put it in a ring.

An update has two numbers. Its *seq* counts the updates of its symbol, and clients see it. Its
*position* counts the updates of all symbols, and says where in the ring it lies. A reader is only
a position, so the writer neither knows nor waits for its readers: it overwrites the oldest entry.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from tickcap.live.protocol import Levels, Update

# Symbol, conflation key, encoded update, time published, position of the symbol's previous update.
Entry = tuple[str, Hashable, bytes, int, int]

# Over nine updates in ten are levels, and filling in this text is several times quicker than JSON's
# general encoder.
_LEVEL = b'{"type":"level","symbol":%b,"side":"%c","price":%d,"qty":%d,"ts":%d,"seq":%d}'
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: object) -> bytes:
    return _to_json(value).encode()


def conflation_key(update: Update) -> Hashable:
    """What a later update must share to replace this one. Nothing replaces an event."""
    if update["type"] == "level":
        return update["symbol"], update["side"], update["price"]
    return None


@dataclass(slots=True)
class Book:
    """One symbol as its updates describe it, up to `seq`. Server and client keep the same."""

    sides: dict[str, dict[int, int]] = field(default_factory=lambda: {"B": {}, "S": {}})
    seq: int = 0
    state: str = "stale"
    phase: str = "trading"
    ts: int | None = None  # the exchange's time
    position: int = -1  # in a ring, that of its last update...
    name: bytes = b""  # ...and its symbol as JSON

    def apply(self, update: Update, seq: int) -> None:
        self.seq, self.ts, kind = seq, update.get("ts", self.ts), update["type"]
        if kind == "level" and update["qty"]:
            self.sides[update["side"]][update["price"]] = update["qty"]
        elif kind == "level":
            self.sides[update["side"]].pop(update["price"], None)
        elif kind == "snapshot":
            self.sides = {"B": dict(update["bids"]), "S": dict(update["asks"])}
        elif kind == "status":
            self.state = update["state"]
        elif kind == "phase":
            self.phase = update["state"]

    def levels(self) -> Levels:
        """The bids and the asks as [price, qty], best first."""
        bids, asks = sorted(self.sides["B"].items())[::-1], sorted(self.sides["S"].items())
        return [list(level) for level in bids], [list(level) for level in asks]


class Ring:
    """The last `size` updates, and each symbol's book. `run` names this numbering."""

    def __init__(self, size: int, run: str) -> None:
        self.size, self.run = size, run
        self.head = 0  # the next update's position
        self.entries: list[Entry] = [("", None, b"", 0, -1)] * size
        self.books: dict[str, Book] = defaultdict(Book)

    def publish(self, updates: Iterable[Update], now_ns: int) -> None:
        for update in updates:
            symbol = update["symbol"]
            book = self.books[symbol]
            book.apply(update, book.seq + 1)
            if (key := conflation_key(update)) and book.ts is not None:
                book.name = book.name or encode(symbol)
                side, price, qty = ord(update["side"]), update["price"], update["qty"]
                data = _LEVEL % (book.name, side, price, qty, book.ts, book.seq)
            else:
                data = self._encode(symbol, update, book.seq)
            self.entries[self.head % self.size] = symbol, key, data, now_ns, book.position
            book.position, self.head = self.head, self.head + 1

    def position_after(self, symbol: str, seq: int, reach: int) -> int | None:
        """Where a reader that has `symbol` up to `seq` goes on, if that is within `reach`."""
        book, oldest = self.books[symbol], max(self.head - reach, 0)
        position, previous = self.head, book.position if seq >= 0 else -1
        for _ in range(book.seq - seq):  # step back through the updates that it missed
            if previous < oldest:
                return None
            position, previous = previous, self.entries[previous % self.size][4]
        return position if seq <= book.seq else None

    def snapshot(self, symbol: str) -> tuple[bytes, bytes]:
        """A symbol's book with any halt or status to warn of; and a gap that may go before them.

        These updates are for one reader, so they take no new numbers: they end at the present one.
        """
        book = self.books[symbol]
        bids, asks = book.levels()
        parts: list[Update] = [{"type": "gap"}, {"type": "snapshot", "bids": bids, "asks": asks}]
        if book.phase != "trading":
            parts.append({"type": "phase", "state": book.phase})
        if book.seq and book.state != "live":
            parts.append({"type": "status", "state": book.state})
        numbered = enumerate(parts, book.seq + 1 - len(parts))
        gap, *encoded = (self._encode(symbol, part, seq) for seq, part in numbered)
        return b",".join(encoded), gap + b","

    def _encode(self, symbol: str, update: Update, seq: int) -> bytes:
        book, update = self.books[symbol], update | {"symbol": symbol, "seq": seq}
        if book.ts is not None:
            update["ts"] = book.ts
        if update["type"] == "snapshot":
            update |= {"state": book.state, "phase": book.phase, "run": self.run}
        elif update["type"] == "break":  # to a client, one more way for its trades to be wrong
            update["type"] = "gap"
        return encode(update)

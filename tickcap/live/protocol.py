"""What a client may ask, and the reasons for which a server hangs up. See docs/serve.md."""

import json
from typing import Any, NamedTuple

from tickcap.errors import TickcapError

Update = dict[str, Any]
Levels = tuple[list[list[int]], list[list[int]]]  # bids and asks, as [price, qty], best first

EVERY = "*"  # in place of a symbol
END_OF_FEED = "end of feed"
TOO_SLOW = "too slow: trades cannot be queued"


class Subscription(NamedTuple):
    symbols: frozenset[str]
    conflate: bool
    run: str | None
    seq: dict[str, int]


def parse_request(text: str | bytes) -> Subscription | None:
    """A subscription, or None if it asks for the list. An error is fit to be a reason to close."""
    try:
        request = json.loads(text)
    except (ValueError, RecursionError):
        raise TickcapError("a request must be JSON") from None
    if request == {"list": True}:
        return None
    if not isinstance(request, dict) or set(request) - {"subscribe", "conflate", "resume"}:
        raise TickcapError('a request is an object of "subscribe", "conflate", "resume" or "list"')
    symbols, conflate = request.get("subscribe"), request.get("conflate", True)
    symbols = [EVERY] if symbols == EVERY else symbols
    if not (isinstance(symbols, list) and symbols and all(isinstance(s, str) for s in symbols)):
        raise TickcapError('"subscribe" must be a list of one or more symbols, or "*"')
    if not isinstance(conflate, bool):
        raise TickcapError('"conflate" must be true or false')
    match request.get("resume"):
        case None:
            return Subscription(frozenset(symbols), conflate, None, {})
        case {"run": str(run), "seq": dict(seq)} if all(type(n) is int for n in seq.values()):
            return Subscription(frozenset(symbols), conflate, run[:64], seq)  # an id is 16 long
    raise TickcapError('"resume" must be {"run": id, "seq": {symbol: number}}')

"""The price levels. Each side of each instrument has a *ladder*: a sorted stretch of `rungs`.

A ladder climbs from a floor to the best price. Most changes are near the top, and so are soon
found. A rung that empties lower down stays, since its price is likely to be wanted again.
"""

from typing import Any

import numpy as np

from tickcap.live.orderbook.orders import PRICE, side_of
from tickcap.support.jit import copy, index, inline

LADDER = np.dtype([("start", "i8"), ("end", "i8"), ("limit", "i8"), ("halted", "i8")])
RUNG = np.dtype([("rank", "i8"), ("qty", "i8"), ("orders", "i4"), ("newest", "i4")])
NOBODY = -1  # in place of an order's `arrival`
_FLOOR = -(2**40)  # a rank below all others
_STRIDE = 32  # rungs to skip at a time, so that an order far from the top needs no long walk


@inline
def rank_of(place: int) -> int:
    """A price such that higher is better on both sides: an ask's bits are flipped."""
    return (place & PRICE) ^ -(side_of(place) & 1)


@inline
def price_of(rung: Any) -> int:
    """Undoes `rank_of`: an ask's rank is negative. An empty rung has no price."""
    return max(rung["rank"], ~rung["rank"]) if rung["qty"] else 0


@inline
def best(ladder: Any, rungs: np.ndarray) -> Any:
    """The best rung. It has no shares if the side is empty."""
    return rungs[index(max(ladder["end"] - 1, 0))]


@inline
def find_rung(ladder: Any, rungs: np.ndarray, rank: int) -> int:
    """Where the rung of this rank is. If there was none, there is now."""
    at = ladder["end"] - 1
    while at - _STRIDE > ladder["start"] and rungs[index(at - _STRIDE)]["rank"] > rank:
        at -= _STRIDE
    while rungs[index(at)]["rank"] > rank:
        at -= 1
    if rungs[index(at)]["rank"] != rank:
        at += 1
        copy(rungs, at + 1, rungs, at, ladder["end"] - at)
        rung = rungs[at]
        rung["rank"], rung["qty"], rung["orders"], rung["newest"] = rank, 0, 0, NOBODY
        ladder["end"] += 1
    return at


@inline
def trim(ladder: Any, rungs: np.ndarray) -> None:
    """Take the empty rungs off the top."""
    while best(ladder, rungs)["qty"] == 0 and ladder["end"] - 1 > ladder["start"]:
        ladder["end"] -= 1


@inline
def among_best(ladder: Any, rungs: np.ndarray, at: int, depth: int) -> bool:
    """Whether fewer than `depth` levels are better than a rung."""
    above = ladder["end"] - 1
    while above > at and depth:
        depth -= rungs[index(above)]["qty"] > 0
        above -= 1
    return depth > 0


@inline
def list_best(ladder: Any, rungs: np.ndarray, levels: np.ndarray) -> None:
    """Fill each row of `levels` with a price, its shares and its orders, or with zeros."""
    at = ladder["end"] - 1
    for level in range(len(levels)):
        while at > ladder["start"] and rungs[at]["qty"] == 0:
            at -= 1
        rung = rungs[max(at, ladder["start"])]
        levels[level, 0], levels[level, 1] = price_of(rung), rung["qty"]
        levels[level, 2] = rung["orders"]
        at -= 1


@inline
def make_room(ladder: Any, rungs: np.ndarray, totals: Any) -> bool:
    """Sweep a full ladder of its empty rungs, and move it to twice the room if that frees few."""
    kept = 0
    for at in range(ladder["start"], ladder["end"]):
        kept += rungs[at]["qty"] > 0
    start, limit = ladder["start"], ladder["limit"]
    if 3 * kept >= limit - start:  # a third is in use, so another sweep would soon be due
        start, limit = totals["rungs"], totals["rungs"] + max(2 * (limit - start), 16)
        if limit > len(rungs):
            return False
        totals["rungs"] = limit
    rungs[start]["rank"], end = _FLOOR, start + 1
    for at in range(ladder["start"], ladder["end"]):
        if rungs[at]["qty"]:
            copy(rungs, end, rungs, at, 1)
            end += 1
    ladder["start"], ladder["end"], ladder["limit"] = start, end, limit
    return True

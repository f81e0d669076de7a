"""What a store that keeps only the best has of OPRA.

Most quotes leave the national best as it was, and say so in their indicator. Such a store drops
those, and keeps every other message. The rule looks at one message at a time, so the same rows
are kept however the feed is cut into captures, and whatever each of them missed.
"""

import numpy as np

from tickcap import opra
from tickcap.wire.pillar import FATES, UNCHANGED


def _quotes(rows: np.ndarray) -> np.ndarray:
    return np.isin(rows["kind"], list(b"qk"))


def _changes(rows: np.ndarray) -> np.ndarray:
    """For each row, whether it states a new best bid, and whether it states a new best offer."""
    return np.asarray((FATES != UNCHANGED)[rows["indicator"]] & _quotes(rows)[:, None])


def moves_best(rows: np.ndarray) -> np.ndarray:
    """Which rows are quotes that changed their series' national best."""
    return np.asarray(_changes(rows).any(axis=1))


def best(rows: np.ndarray) -> np.ndarray:
    """The rows to keep. A quote keeps the best that it left, and not its exchange's own prices."""
    rows = rows[moves_best(rows) | ~_quotes(rows)]
    rows[["bid", "bid_qty", "ask", "ask_qty"]][_quotes(rows)] = opra.MISSING
    return rows


def stated(rows: np.ndarray) -> np.ndarray:
    """A copy without what the decoder took from earlier messages, which a capture may have lost."""
    rows = rows.copy()
    for side, changes in zip(("best_bid", "best_ask"), _changes(rows).T, strict=True):
        rows[[side, f"{side}_qty", f"{side}_by"]][~changes] = 0
    rows["degraded"] = 0
    return rows

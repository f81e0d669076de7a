"""Sale conditions: what each type of option trade may set in a bar, and what it cancels.

The types are those of OPRA's specification. It says that `u` and `v` set no price, and leaves the
late reports to the reader: for those we follow ThetaData's table of conditions. docs/tables.md
shows `CONDITIONS`, and a test keeps the two alike.
"""

from collections import defaultdict

import numpy as np

# A trade's right to set a price. Only a bar's trades with the strongest right among them count.
NO, IF_ALONE, YES, FIRST = range(4)
RIGHTS = np.dtype([("open", "u1"), ("high_low", "u1"), ("close", "u1"), ("volume", "u1")])
REGULAR = (YES, YES, YES, YES)  # any type that is not listed, and every trade of a stock
CONDITIONS = {
    "B": (IF_ALONE, YES, IF_ALONE, YES),  # reported late, after later trades
    "F": (FIRST, YES, IF_ALONE, YES),  # the opening trade, reported after later trades
    "H": (FIRST, YES, YES, YES),  # the opening trade, reported late but before any other
    "u": (NO, NO, NO, YES),  # a compression
    "v": (NO, NO, NO, YES),  # outside trading hours
}
BY_TYPE = np.array([CONDITIONS.get(chr(code), REGULAR) for code in range(256)], RIGHTS)
_CANCELS = _EARLIER, _LAST, _OPENING, _ONLY = b"ACEG"  # by which trade of a series each cancels
_SERIES, _DETAILS = ["root", "expiry", "right", "strike"], ["participant", "price", "qty"]


def standing(trades: np.ndarray) -> np.ndarray:
    """Which of a day's option trades, in the order sent, are no cancellation and not cancelled.

    A cancellation repeats its trade's exchange, series, price and size. If several trades match,
    its type says which is meant.
    """
    types = trades["type"]
    cancels = np.isin(types, list(_CANCELS))
    stands, suspects = ~cancels, np.arange(len(trades))
    for name in _SERIES:  # only a series with a cancellation needs the slow loop
        suspects = suspects[np.isin(trades[name][suspects], trades[name][cancels])]
    of_series, alike = defaultdict[object, list[int]](list), defaultdict[object, list[int]](list)
    keys = (trades[suspects][names].tolist() for names in (_SERIES, _DETAILS))
    for i, series, details in zip(suspects.tolist(), *keys, strict=True):
        earlier, matches = of_series[series], alike[series, details]
        if not cancels[i]:
            earlier.append(i)
            matches.append(i)
        elif matches:
            while not stands[earlier[-1]]:
                earlier.pop()
            if types[i] == _OPENING:  # a late report of the opening, or else the first
                at = int(BY_TYPE["open"][types[matches]].argmax())
            else:
                spare_last = types[i] == _EARLIER and matches[-1] == earlier[-1]
                at = -2 if spare_last and len(matches) > 1 else -1
            stands[matches.pop(at)] = False
    return np.asarray(stands)

"""data/order_flow.csv: a real stock's order flow beside the simulator's."""

from pathlib import Path

import numpy as np
import pandas as pd

import tickcap as tc

PERCENTILES = [1, *range(5, 100, 5), 99, 100]
SOURCE = "Nasdaq TotalView-ITCH, AAPL, 2019-12-30 from 09:35, via Karan-Annam/itch-orderbook"
MINUTES, RATE = 4.6, 181  # the real file's length, and its mean messages a second


def describe(records: np.ndarray) -> pd.DataFrame:
    """Percentiles of the pauses, lifetimes, sizes and prices of one instrument's messages."""
    events = pd.DataFrame(records).astype("int64")
    kind = events["kind"].map(chr)
    adds = events[kind.isin(["A", "F"])]
    lives = adds.merge(events[kind == "D"], on="ref", suffixes=("", "_deleted"))
    tops = tc.top_of_book(records)[["seq", "bid", "ask"]].dropna().astype("int64")
    met = pd.merge_asof(adds, tops, on="seq", allow_exact_matches=False).dropna()
    behind = np.where(met["side"] == ord("B"), met["bid"] - met["price"], met["price"] - met["ask"])
    samples = {
        "pause_ns": np.diff(events["ts"]),
        "lifetime_ns": lives["ts_deleted"] - lives["ts"],
        "shares": adds["qty"],
        "cents_behind": behind // 100,
        "spread_cents": (met["ask"] - met["bid"]) // 100,
        "messages_in_a_second": np.bincount((events["ts"] - events["ts"][0]) // 10**9)[:-1],
    }
    table = {name: np.percentile(x, PERCENTILES, method="lower") for name, x in samples.items()}
    return pd.DataFrame({"percentile": PERCENTILES, **table}).astype("int64")


def real(label: str, path: Path) -> list[dict]:
    return (
        describe(tc.normalise(tc.read(path))).assign(feed=label, source=SOURCE).to_dict("records")
    )


def simulated(label: str) -> list[dict]:
    records = tc.normalise(tc.simulate(MINUTES, instruments=1, rate=RATE).truth)
    call = f"tc.simulate({MINUTES}, instruments=1, rate={RATE})"
    return describe(records).assign(feed=label, source=call).to_dict("records")

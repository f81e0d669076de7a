"""The CPU time of the tables, on a small simulated session and on a large one.

    python benchmarks/tables.py

An options session is stored in one run, in four, and with only the best. The store of four runs
must work the best out again as it is read.
"""

import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import tickcap as tc

RUNS = 3  # of which the quickest counts, since the first may compile


def report(name: str, table: partial) -> None:
    seconds = []
    for _ in range(RUNS):
        start = time.process_time()
        rows = len(table())
        seconds.append(time.process_time() - start)
    print(f"  {name:34}{1000 * min(seconds):7,.0f} ms{rows:10,} rows")


def stocks(minutes: float, instruments: int) -> None:
    session = tc.simulate(minutes, instruments=instruments, rate=30_000)
    print(f"{session.messages:,} messages of {instruments:,} stocks")
    report("top_of_book", partial(tc.top_of_book, session.truth))
    report("top_of_book, in dollars", partial(tc.top_of_book, session.truth, dollars=True))
    report("bars", partial(tc.bars, session.truth))
    report("depth, 100 levels, each minute", partial(tc.depth, session.truth, 100, interval="1min"))


def options(minutes: float, folder: Path) -> None:
    capture = tc.simulate(minutes, feed="options").truth
    print(f"{tc.store(capture, folder / 'one run').added:,} messages of options")
    tc.store(capture, folder / "the best", keep="best")
    quarters = tc.load(folder / "one run", columns=["ts"]).ts.quantile([0.25, 0.5, 0.75]).tolist()
    for start, end in pairwise([None, *quarters, None]):
        tc.store(tc.arbitrate(capture, start=start, end=end), folder / "four runs")
    report("top_of_book, capture", partial(tc.top_of_book, capture))
    for name in ("one run", "four runs", "the best"):
        report(f"top_of_book, store of {name}", partial(tc.top_of_book, folder / name))
        report(f"load, store of {name}", partial(tc.load, folder / name))


if __name__ == "__main__":
    stocks(0.002, 2)
    stocks(1, 500)
    for length in (0.002, 0.25):
        with tempfile.TemporaryDirectory() as scratch:
            options(length, Path(scratch))

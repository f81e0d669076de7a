"""Measure again every size that the book's answer rests on, and rewrite its table in data/.

    make study                                   # every simulated row
    make study ARGS="options layouts"            # only these tables
    make study ARGS="--real FOLDER"              # and the rows of the real files in FOLDER

data/README.md says where the real files are. A row whose file is absent stays as it is. Nothing
here is timed, so a run that changes a table has found a change in the code or in a library.
"""

import argparse
import csv
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from sizes import archives, clocks, layouts, options, order_flow, real_feeds, sensitivity

from tickcap.prices import data_path, shipped

MIAX, AAPL, OPEN = "miax-tom.pcap", "aapl-20191230.itch", "open-20191230.itch"
CME, IEX, ARL = "cme-two-lines.pcapng", "iex-deep.pcap", "arl-20250717-orders.csv"
CME_CHANNELS = "cme-nine-channels.pcap"
PACKETS, PCAPS = (f"Open-Markets-Initiative/omi-data-{kind}" for kind in ("packets", "pcaps"))
REPOSITORIES = {
    MIAX: PACKETS,
    CME: PACKETS,
    CME_CHANNELS: PACKETS,
    IEX: PCAPS,
    AAPL: "Karan-Annam/itch-orderbook",
    OPEN: "jamisonrobey/nasdaq-moldudp64-feed-sim",
    ARL: "Shine-5705/Reconstructing-MBP-10-data-from-MBO-data",
}


class Job(NamedTuple):
    """`measure(label)` gives rows of a table, or `measure(label, path)` if it needs a real file."""

    measure: Callable[..., list[dict[str, Any]]]
    label: Any
    file: str = ""


def on(measure: Callable, files: dict[str, str]) -> list[Job]:
    return [Job(measure, label, file) for label, file in files.items()]


# For each table: the columns that identify a row, and the jobs that fill it.
TABLES = {
    "options": (
        ["input"],
        [Job(options.real, "miax", MIAX), Job(options.resent, "resent", MIAX)]
        + [Job(options.simulated, label) for label in options.SESSIONS],
    ),
    "trials": (["assumption", "setting"], [Job(sensitivity.trial, t) for t in sensitivity.TRIALS]),
    "sensitivity": (["assumption", "setting"], [Job(sensitivity.effects, "simulated")]),
    "layouts": (["seed", "layout"], [Job(layouts.measure, seed) for seed in layouts.SEEDS]),
    "options_flow": (
        ["statistic"],
        [Job(options.real_flow, "real", MIAX), Job(options.simulated_flow, "simulated")],
    ),
    "order_flow": (
        ["feed", "percentile"],
        [Job(order_flow.real, "real", AAPL), Job(order_flow.simulated, "simulated")],
    ),
    "archive": (
        ["input"],
        on(archives.orders, {"AAPL, 2019": AAPL, "ARL, 2025": ARL, "Nasdaq's open": OPEN})
        + on(archives.packets, {"MIAX options": MIAX, "IEX": IEX, "CME, two lines": CME}),
    ),
    "archive_simulated": (
        ["input"],
        [Job(archives.simulated, label) for label in archives.SESSIONS]
        + on(archives.resent, dict.fromkeys(["listed", "shuffled"], MIAX)),
    ),
    "real_feeds": (
        ["feed"],
        [
            Job(real_feeds.simulated, "Simulator"),
            *on(real_feeds.real, {"CME": CME, "IEX": IEX, "AAPL": AAPL, "Nasdaq's open": OPEN}),
        ],
    ),
    "clocks": (
        ["capture"],
        on(clocks.describe, {"CME, 2016": CME, "CME, 2018": CME_CHANNELS, "IEX, 2026": IEX}),
    ),
}


def run(job: Job, real: dict[str, Path]) -> list[dict[str, Any]]:
    """The job's rows. Those of a real file that leave their `source` blank are given it."""
    if not job.file:
        return job.measure(job.label)
    credit = {"source": f"{REPOSITORIES[job.file]} on GitHub"}
    rows = job.measure(job.label, real[job.file])
    return [row | credit if row.get("source") == "" else row for row in rows]


def merged(rows: Iterable[dict[str, Any]], key: list[str]) -> list[dict[str, Any]]:
    """One row for each value of the key. A later cell replaces an earlier one."""
    table: dict[tuple, dict[str, Any]] = {}
    for row in rows:
        table.setdefault(tuple(str(row[column]) for column in key), {}).update(row)
    return list(table.values())


def rewrite(path: Path, rows: list[dict[str, Any]]) -> str:
    """Write the table, and say whether that changed it."""
    before = path.read_bytes() if path.exists() else b""
    with path.open("w", encoding="utf-8", newline="") as file:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return "the same" if path.read_bytes() == before else "CHANGED"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--real", type=Path, metavar="FOLDER", help="real files, at any depth")
    parser.add_argument("--workers", type=int, default=2, help="processes; each takes up to 2 GB")
    given = parser.parse_args()
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"no table is called {min(unknown)}: choose from {', '.join(TABLES)}")
    if given.workers < 1:
        parser.error("--workers must be 1 or more")
    found = {path.name: path for path in given.real.rglob("*")} if given.real else {}
    real = {
        name: path for name in REPOSITORIES if (path := found.get(name, found.get(f"{name}.zst")))
    }
    if given.real and not real:
        parser.error(f"{given.real} holds none of {', '.join(REPOSITORIES)}")

    with ProcessPoolExecutor(given.workers) as pool:
        started = {
            name: [pool.submit(run, job, real) for job in jobs if not job.file or job.file in real]
            for name, (_, jobs) in TABLES.items()
            if name in (given.tables or TABLES) and name != "sensitivity"
        }
        for name in [name for name in TABLES if name in (given.tables or TABLES)]:
            key, jobs = TABLES[name]
            if name == "sensitivity":  # arithmetic on the two tables before it, so it had to wait
                rows, absent = run(jobs[0], real), set()
            else:
                rows = [row for future in started[name] for row in future.result()]
                absent = {job.file for job in jobs if job.file} - set(real)
            kept = shipped(f"{name}.csv") if absent else []
            verdict = rewrite(data_path(f"{name}.csv"), merged([*kept, *rows], key))
            note = f"; not measured: {', '.join(sorted(absent))}" if absent else ""
            print(f"data/{name}.csv: {verdict}{note}", flush=True)


if __name__ == "__main__":
    main()

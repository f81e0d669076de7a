"""data/trials.csv and data/sensitivity.csv: what each assumption behind the answer is worth.

A trial is the simulated whole with one thing changed. To save time, most have a fifth of its
messages and of its underlyings, and so as many messages to a series. What such a trial adds to
the unchanged one of that size is then added to the whole. The other rows are arithmetic.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tickcap as tc
from sizes import options
from tickcap.prices import read_volumes, shipped
from tickcap.sim.dice import Dice

FIFTH = {"messages": 2 * 10**6, "instruments": 35}
IDS, LENGTH, UNCHANGED = "Transaction ids", "Length of the session", ("Seed", "1")
SHARE = "Quotes that move the best"
TRIALS = {  # the longest comes first, so that no core waits for it at the end
    (LENGTH, "54 seconds"): {"messages": 30 * 10**6},
    (LENGTH, "4 seconds"): {"messages": 2 * 10**6},
    (IDS, "a random one for each message"): {},  # whole, since it ends so near a petabyte
    # Where two exchanges share the best, about half of all quotes move it. Only the store is taken
    # from this trial, since the feed that we are asking about still has eighteen to archive.
    (SHARE, "about half"): FIFTH | {"exchanges": 2},
    ("How full blocks are", "sent at once"): FIFTH | {"packing_ns": 0},
    ("How full blocks are", "held for 100 µs"): FIFTH | {"packing_ns": 100_000},
    ("Exchanges", "9"): FIFTH | {"exchanges": 9},
    ("Exchanges", "20"): FIFTH | {"exchanges": 20},
    ("Loss on each line", "only in bursts"): FIFTH | {"loss": 0},
    ("Loss on each line", "1%"): FIFTH | {"loss": 0.01},
    **{("Seed", str(seed)): FIFTH | {"seed": seed} for seed in range(1, 6)},
}
VOLUMES = {
    "opra-peak-2026-08": "August 2026's busiest day",
    "opra-plan-2027-07": "July 2027's plan",
}


class RandomIds(tc.OptionsSession):
    """Each message has a transaction id of its own, where the simulator's bursts share one."""

    def quoted(self) -> Iterator[np.ndarray]:
        for n, rows in enumerate(super().quoted()):
            ids = Dice(self.seed, "ids", n).roll("transaction", len(rows))
            echoes = np.isin(
                rows["participant"], list(b"NA")
            )  # NYSE's references end as the id does
            echo = rows["reference"] >> 16 << 16 | ids & 0xFFFF
            rows["transaction"], rows["reference"] = ids, np.where(echoes, echo, rows["reference"])
            yield rows


def trial(label: tuple[str, str]) -> list[dict]:
    session = options.session(**TRIALS[label])
    if label[0] == IDS:
        session = RandomIds(**vars(session))
    with TemporaryDirectory() as scratch:
        sizes = options.kept(options.lines_of(session, Path(scratch)), Path(scratch))
    return [{"assumption": label[0], "setting": label[1], **sizes}]


def effects(central: str) -> list[dict]:
    """Bytes per message and petabytes a year, at each setting of each assumption."""

    def each(row: dict[str, str], *columns: str) -> np.ndarray:
        return np.array([int(row[column]) / int(row["messages"]) for column in columns])

    whole = next(row for row in shipped("options.csv") if row["input"] == central)
    trials = {(row["assumption"], row["setting"]): row for row in shipped("trials.csv")}
    ours, unchanged = each(whole, "archive", "best"), each(trials[UNCHANGED], "archive", "best")
    planned, rows = read_volumes()["opra-plan-2026-07"], []

    def add(label: tuple[str, str], how: str, sizes: np.ndarray, volume: float = planned) -> None:
        row = {"assumption": label[0], "setting": label[1], "how": how}
        row |= {"archive": round(sizes[0], 3), "best": round(sizes[1], 3)}
        row["billion_messages_per_day"] = round(volume / 1e9, 1)
        rows.append(row | {"pb_per_year": round(tc.cost(sizes.sum(), volume).pb_per_year, 3)})

    for label, row in trials.items():
        sizes = each(row, "archive", "best")
        if "instruments" in TRIALS[label]:
            sizes = ours + (sizes - unchanged) * [label[0] != SHARE, 1]
        add(label, "measured", sizes)
    quotes = each(whole, "series", "prices").sum()
    for setting, factor in {"half": 0.5, "twice": 2}.items():
        add(
            ("Cost of the quotes", setting),
            "calculated",
            ours + np.array([(factor - 1) * quotes, 0]),
        )
    for name, setting in VOLUMES.items():
        add(("Volume", setting), "calculated", ours, read_volumes()[name])
    return rows

"""A real capture of MIAX Top of Market, sent again as OPRA's blocks on two lines.

    python benchmarks/resend.py miax-tom.pcap.zst FOLDER

Real: each quote's series, price, size and time, and which quotes share a packet. The exchange's
nanosecond becomes the participant's reference. Invented: the series' names, a random transaction
id for each burst, and the delays to the block's time and to each line's capture.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import tickcap as tc
from tickcap.sim.network import PCAP_HEADER, Datagrams, as_pcap, one_at_a_time
from tickcap.wire import miax, pillar

MAPPINGS = ("listed", "dealt", "shuffled")  # ways to give MIAX's numbered products a name
BURST_NS = 100_000  # the silence that ends a burst
CONSOLIDATOR_NS, LINES_NS, JITTER_NS = 300_000, (206_000, 207_500), 2_000


def quotes(path: str | Path) -> pd.DataFrame:
    """A row for each quote, with both sides. A side not yet quoted stands at its first value."""
    rows, second = [], 0
    for messages in tc.arbitrate(path):
        for i, recv in enumerate(messages.recv.tolist()):
            message = messages.payload(i)[12:]  # after its record's header
            fields = miax.FIELDS.get(kind := chr(message[0]), {}).items()
            row = {name: int.from_bytes(message[at : at + n], "little") for name, (at, n) in fields}
            second = row.get("s", second)
            if side := {"B": "bid", "O": "ask"}.get(kind):
                times = {"packet": recv, "time": second * 10**9 + row["ns"], "side": side}
                quote = {"product": row["product"], side: row["price"], f"{side}_qty": row["qty"]}
                rows.append(times | quote)
    table, sides = pd.DataFrame(rows), ["bid", "bid_qty", "ask", "ask_qty"]
    filled = table.groupby("product")[sides].ffill().groupby(table["product"]).bfill()
    table[sides] = filled.fillna(0).astype("int64")
    return table


def names(products: pd.Series, mapping: str, dice: np.random.Generator) -> pd.DataFrame:
    """Roots of 10 expiries and 50 strikes: filled in order, dealt in turn, or at random."""
    number = (products - products.min()).to_numpy()
    roots = number.max() // 1000 + 1
    if mapping == "dealt":
        number = number % roots * 1000 + number // roots
    if mapping == "shuffled":
        number = dice.permutation(roots * 1000)[number]
    letters = [f"R{chr(65 + root // 26 % 26)}{chr(65 + root % 26)}" for root in number // 1000]
    month = ord("A") + number // 100 % 10 + 12 * (number % 2)
    strike = 200 + 25 * (number // 2 % 50)
    return pd.DataFrame(dict(root=letters, month=month, day=20, year=17, strike=strike))


def as_opra(path: str | Path, folder: str | Path, mapping: str = "listed") -> list[Path]:
    """Write `line_a.pcap` and `line_b.pcap`, and return their paths."""
    dice, table = np.random.default_rng(1), quotes(path)
    burst = np.cumsum(np.diff(table["time"], prepend=0) >= BURST_NS)
    fields = table[["bid", "bid_qty", "ask", "ask_qty"]].assign(
        participant="M",
        indicator=np.where(table["side"] == "bid", "E", "B"),  # the only exchange is the best
        transaction=dice.integers(2**32, size=burst[-1] + 1)[burst],
        reference=table["time"] % 10**9,
        **names(table["product"], mapping, dice),
    )
    messages = [pillar.encode("q", **row) for row in fields.to_dict("records")]
    ends = np.flatnonzero(np.diff(table["packet"], append=0)) + 1
    delays = CONSOLIDATOR_NS + dice.exponential(JITTER_NS, len(ends)).astype("int64")
    sent = np.maximum.accumulate(table["time"].to_numpy()[ends - 1] + delays) // 256 * 256
    spans = zip([0, *ends], ends, sent, strict=False)
    blocks = [pillar.block(1 + first, time, *messages[first:end]) for first, end, time in spans]
    data, size = np.frombuffer(bytearray().join(blocks), np.uint8), np.array([*map(len, blocks)])

    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"line_{letter}.pcap") for letter in "ab"]
    for line, file in enumerate(paths):
        delays = LINES_NS[line] + dice.exponential(JITTER_NS, len(sent)).astype("int64")
        packets = Datagrams(data, size.cumsum() - size, size, np.maximum.accumulate(sent + delays))
        one_at_a_time(packets)
        file.write_bytes(PCAP_HEADER + as_pcap(packets, line).tobytes())
    return paths


if __name__ == "__main__":
    print(*as_opra(*sys.argv[1:]), sep="\n")

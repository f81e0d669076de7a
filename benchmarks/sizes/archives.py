"""data/archive.csv and data/archive_simulated.csv: the archive's sizes, each beside its peer."""

import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import resend
import zstandard

import tickcap as tc
from tickcap import archive, decoders
from tickcap.measurement.layouts import to_delta
from tickcap.wire.totalview import encode

DELTA, ZSTD = "delta columns with zlib 6", "zstd 19"
CLOCKS = ("time", "arrival")
SESSIONS = {  # each one's files, and its peer
    "Session, two lines": lambda: (tc.simulate().lines, DELTA),
    "5,000 instruments": lambda: ([tc.simulate(1, instruments=5000, rate=10_000).truth], DELTA),
    "Options, two lines": lambda: (tc.simulate(feed="options").lines, DELTA),
    "Options, 1.5 s": lambda: (tc.simulate(0.025, feed="options").lines, ZSTD),
}


def as_itch(path: Path) -> tc.Capture:
    """Databento's rows as the messages that they came from, less match and tracking numbers."""
    rows, messages = pd.read_csv(path).query("action != 'R'"), []
    times = pd.to_datetime(rows["ts_event"]).dt.tz_convert("America/New_York")
    rows["ts"] = (times - times.dt.normalize()) // pd.Timedelta(1, "ns")
    for _, group in rows.groupby("sequence", sort=False):
        first, last = group.iloc[0], group.iloc[-1]
        kind = {"A": "A", "C": "D", "CA": "U", "TFC": "E", "T": "P"}["".join(group["action"])]
        order = {"qty": last["size"], "price": round(last["price"] * 10_000)}
        named = {"side": "S" if last["side"] == "A" else "B", "stock": last["symbol"]}
        fields: dict[str, Any] = {
            "U": {"ref": first["order_id"], "new_ref": last["order_id"], **order},
            "D": {"ref": last["order_id"]},
            "E": {"ref": last["order_id"], "qty": last["size"]},
        }.get(kind, {"ref": last["order_id"], **order, **named})
        messages.append(encode(kind, locate=first["instrument_id"], ts=first["ts"], **fields))
    return tc.Capture.of("orders.itch", b"".join(len(m).to_bytes(2) + m for m in messages))


def delta_zlib6(files: Any) -> int:
    """Of the merged lines' rows. In OPRA's, the quotes' prices are differenced too."""
    total = 0
    for stream in tc.arbitrate(files).report.streams:
        rows = np.concatenate([b[2].copy() for b in decoders.batches(tc.arbitrate(files), stream)])
        plain = len(zlib.compress(to_delta(rows), 6))
        for name in {"bid", "ask", "best_bid", "best_ask"} & set(rows.dtype.names):
            rows[name] = np.diff(rows[name], prepend=0)
        total += min(plain, len(zlib.compress(to_delta(rows), 6)))
    return total


def size(name: str, files: list[tc.Capture], peer: str) -> dict[str, Any]:
    """zstd gets the lines end to end, so that where they are short it finds the second copies."""
    raw, spent = b"".join(file.read_bytes() for file in files), archive.explain(files)
    count, pcodec = tc.arbitrate(files).report.messages, None
    if peer == DELTA:
        each = tc.measure(files, only=["columns_pcodec8"]).bytes_per_message["columns_pcodec8"]
        pcodec = round(each * count)
    return {
        "input": name,
        "messages": count,
        "raw_bytes": len(raw),
        "packed_bytes": len(archive.pack_bytes(files)),
        "clock_bytes": sum(spent.get(topic, 0) for topic in CLOCKS),
        "peer_bytes": delta_zlib6(files) if peer == DELTA else len(zstandard.compress(raw, 19)),
        "pcodec_bytes": pcodec,
        "peer": peer,
    }


def orders(label: str, path: Path) -> list[dict[str, Any]]:
    capture = as_itch(path) if path.suffix == ".csv" else tc.read(path)
    return [size(label, [capture], DELTA) | {"source": ""}]


def packets(label: str, path: Path) -> list[dict[str, Any]]:
    return [size(label, [tc.read(path)], ZSTD) | {"source": ""}]


def simulated(label: str) -> list[dict[str, Any]]:
    return [size(label, *SESSIONS[label]())]


def resent(mapping: str, path: Path) -> list[dict[str, Any]]:
    with TemporaryDirectory() as scratch:
        lines = resend.as_opra(path, scratch, mapping)
        return [size(f"MIAX as OPRA, {mapping}", list(map(tc.read, lines)), ZSTD)]

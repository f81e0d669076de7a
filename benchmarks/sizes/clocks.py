"""data/clocks.csv: what the timestamps of some real captures say.

A delay is the first copy's receive time, less the send time in its packet's header. The last two
columns are the archive's bytes for the UDP payloads, with receive times to the ns and to the µs.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import tickcap as tc
from tickcap import archive
from tickcap.wire.files import rec


def stamps(capture: tc.Capture) -> dict[int, list[tuple[int, bytes]]]:
    """The receive time and payload of each packet, by flow."""
    flows: dict[int, list[tuple[int, bytes]]] = {}
    for batch in capture:
        columns = (batch.flow, batch.recv, batch.start, batch.size)
        for flow, recv, start, size in zip(*(x.tolist() for x in columns), strict=True):
            flows.setdefault(flow, []).append((recv, batch.data[start : start + size].tobytes()))
    return flows


def packed_bytes(capture: tc.Capture, step_ns: int) -> int:
    lines = [
        tc.Capture.of(f"{flow}.rec", rec((t - t % step_ns, packet) for t, packet in packets))
        for flow, packets in stamps(capture).items()
    ]
    return len(archive.pack_bytes(lines))


def describe(label: str, path: Path) -> list[dict]:
    """Each line is read alone, so that no correction of a clock touches the stamps."""
    batches = []
    for name, stream in tc.arbitrate(path).report.streams.items():
        for address in stream.addresses:
            for batch in tc.arbitrate(path, only=address):
                columns = {key: getattr(batch, key) for key in ("seq", "recv", "sent")}
                batches.append(pd.DataFrame({"stream": name, **columns}))
    first = pd.concat(batches).groupby(["stream", "seq"]).min()
    recv, delay = first["recv"].to_numpy(), first["recv"] - first["sent"]
    row = {
        "capture": label,
        "numbers": len(recv),
        "seconds": round(np.ptp(recv) / 1e9, 1),
        "busiest_ms": np.unique(recv // 10**6, return_counts=True)[1].max(),
        "least_delay_ns": delay.min(),
        "median_delay_ns": int(np.median(delay)),
        "packed_ns": packed_bytes(tc.read(path), 1),
        "packed_us": packed_bytes(tc.read(path), 1000),
        "source": "",
    }
    return [row]

"""data/real_feeds.csv: real feeds beside the simulator's, as `tickcap measure` sees them.

Sizes are bytes for each `unit`. A cell is empty where a file cannot show it: one line has no skew,
and a BinaryFILE no receive times.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tickcap as tc

LAYOUTS = ["raw", "raw_zstd9", "raw_all", "raw_all_packed"]


def row(name: str, files: list[Path], source: str) -> dict[str, Any]:
    feed = tc.arbitrate(files)
    (stream,) = feed.report.streams.values()
    facts = {
        "feed": name,
        "format": feed.captures[0].format,
        "unit": stream.framing.unit if stream.framing else "message",
        "messages": stream.messages,
        **tc.measure(feed, LAYOUTS).bytes_per_message,
    }
    if stream.framing:
        lines = list(stream.lines.values())
        facts |= {
            "lines": len(lines),
            "packets": stream.packets,
            "seconds": (stream.last_ns - stream.first_ns) / 1e9,
            "busiest_ms": stream.peaks["1ms"],
            "worst_loss_ppm": 1e6 * max(line.loss for line in lines),
        }
        if len(lines) > 1:
            leader = max(lines, key=lambda line: line.won)
            facts |= {
                "leader_wins_percent": 100 * leader.won / stream.messages,
                "median_lead_ns": -(leader.skew_ns.quantile(0.5) or 0),
                "hold_ns": stream.recommended_hold_ns,
            }
    facts |= {name: round(value, 2) for name, value in facts.items() if isinstance(value, float)}
    return facts | {"source": source}


def real(label: str, path: Path) -> list[dict[str, Any]]:
    return [row(label, [path], "")]


def simulated(label: str) -> list[dict[str, Any]]:
    with TemporaryDirectory() as scratch:
        *lines, truth = tc.simulate().write(scratch, "pcap")
        return [
            row(label, lines, "tickcap simulate --format pcap"),
            row(f"{label}, messages alone", [truth], "tickcap simulate: truth.itch"),
        ]

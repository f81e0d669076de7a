"""What a measurement comes to: is the feed healthy, and what will keeping it cost?"""

from collections.abc import Mapping
from typing import NamedTuple

from tickcap.health import LineReport, Report
from tickcap.measurement import Measurement
from tickcap.retention import Bill
from tickcap.support.text import size_text, time_text

WORST_LOSS = 0.001  # a line that loses more than this is unhealthy, even if another covers for it
FEW_LOST = 5  # but so many may fall on one line alone, just as a capture starts and stops
SHOWN = 3  # of the unhealthy lines, the worst


class Judgement(NamedTuple):
    healthy: bool | None  # None where the files have no numbered lines to judge
    reasons: list[str]
    cheapest: str | None  # the key of the smallest layout that keeps every packet of every line
    advice: str

    @property
    def headline(self) -> str:
        return {True: "Healthy", False: "Not healthy", None: "Health unknown"}[self.healthy]


def judge(result: Measurement, bills: Mapping[str, Bill]) -> Judgement:
    report = result.report
    lines = [line for stream in report.streams.values() for line in stream.lines.values()]
    faults = _faults(report, lines, result.unit)
    remarks = ["Only packets in a known framing show what the network lost."]
    if lines:
        remarks = _remarks(report)
    if lines and not faults:
        worst = max(line.lost for line in lines)
        lost = f"the worst line lost only {worst:,}" if worst else "no line lost any"
        remarks.insert(0, f"No {result.unit} is missing, and {lost}.")
    healthy = not faults if lines or faults else None
    complete = [key for key, row in result.rows.items() if row.layout == "raw_all"]
    cheapest = min(complete, key=lambda key: result.bytes_per_message[key], default=None)
    return Judgement(healthy, faults + remarks, cheapest, _advice(result, bills, cheapest))


def _faults(report: Report, lines: list[LineReport], unit: str) -> list[str]:
    faults = [f"The capture is incomplete: {cause}." for cause in report.damage.values()]
    if report.missing:
        sent = report.messages + report.missing
        faults.append(f"Missing from every line: {report.missing:,} of the {sent:,} {unit}s sent.")
    if report.corrupt:
        faults.append(f"Packets that came with a wrong checksum: {report.corrupt:,}.")
    if report.suspect:
        faults.append(f"After a jump that nothing confirms: {report.suspect:,} of the {unit}s.")
    lossy = [line for line in lines if line.loss > WORST_LOSS and line.lost > FEW_LOST]
    lossy.sort(key=lambda line: -line.loss)
    for line in lossy[:SHOWN]:
        longest = max((outage.end_ns - outage.start_ns for outage in line.outages), default=0)
        outage = f", with an outage of {time_text(longest)}" if longest else ""
        faults.append(f"{line.name} lost {line.loss:.2%}{outage}.")
    if len(lossy) > SHOWN:
        faults.append(f"In all, {len(lossy):,} of {len(lines):,} lines lost over {WORST_LOSS:.1%}.")
    return faults


def _remarks(report: Report) -> list[str]:
    """What is no fault, but bears on the verdict. The report's own cautions say the rest."""
    streams = report.streams.values()
    remarks = []
    if alone := sum(len(stream.lines) == 1 for stream in streams):
        which = "There is" if alone == len(streams) else f"On {alone:,} of the streams there is"
        remarks.append(f"{which} only one line, so nothing covers for what it loses.")
    if report.late:
        remarks.append(f"Too late for a hold of {time_text(report.hold_ns)}: {report.late:,}.")
    return remarks


def about(usd: float) -> str:
    """Two figures, which is as many as an estimate has."""
    return "under USD 1" if usd < 1 else f"about USD {float(f'{round(usd):.2g}'):,.0f}"


def _advice(result: Measurement, bills: Mapping[str, Bill], cheapest: str | None) -> str:
    if cheapest is None:
        return "None of the layouts measured is a complete copy."
    row = result.rows[cheapest]
    name = "the archive that tickcap pack writes" if row.codec == "packed" else f'"{row.title}"'
    words = (
        f"The cheapest complete copy is {name}: {row.bytes_per_message:,.1f} bytes per "
        f"{result.unit}, or {1 / result.times_smaller(row):.0%} of the size as captured."
    )
    if bill := bills.get(cheapest):
        words += (
            f" That is {size_text(bill.tb_per_day * 1e12)} a day, and {about(bill.usd_per_year)} a"
            f" year once {size_text(bill.stored_pb * 1e15)} is in store."
        )
    if bill := bills.get("parquet_zstd1"):
        words += f" A Parquet store beside it, for queries, adds {about(bill.usd_per_year)} a year."
    return words

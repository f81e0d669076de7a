"""A measurement as one HTML page that needs no script, no other file and no network.

Its figures are bars made of HTML, so their words wrap and stay legible on a phone.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tickcap.errors import TickcapError
from tickcap.health import PEAK_WINDOWS_NS, Report, StreamReport
from tickcap.measurement import Measurement, Row, frontier
from tickcap.measurement.verdict import Judgement
from tickcap.retention import Bill
from tickcap.support.markup import Table, element
from tickcap.support.text import size_text, time_text, usd_text
from tickcap.wire.dates import clock_text, received

OPEN_STREAMS = 4  # with more than these, each is folded
LISTED = 5  # of the files, and of a line's outages: enough for two lines on a phone
HEAD = Path(__file__).with_name("head.html")  # the page's title and its styles


def prices(result: Measurement, bills: Mapping[str, Bill]) -> Table:
    rows = []
    for key, bill in bills.items():
        sizes = map(size_text, [bill.tb_per_day * 1e12, bill.pb_per_year * 1e15])
        rows.append([result.rows[key].title, *sizes, usd_text(bill.usd_per_year)])
    note = next(iter(bills.values())).assumptions
    return Table(["layout", "a day", "a year", "USD a year"], rows, note)


def by_stream(result: Measurement) -> Table:
    """Each stream's size as captured, and in the smallest of its other layouts of each kind."""
    rows = []
    for name, sizes in result.streams.items():
        kept = [row for row in sizes.rows.values() if row.codec]
        kinds = ([row for row in kept if row.layout == each] for each in ("raw_all", "parquet"))
        least = [min((row.bytes_per_message for row in kind), default=0) for kind in kinds]
        each = [f"{n:,.1f}" if n else "" for n in [sizes.captured_bytes / sizes.messages, *least]]
        rows.append([name + f", per {sizes.unit}" * (sizes.unit != result.unit), *each])
    return Table(["stream", "captured", "packed", "Parquet"], rows, f"Bytes per {result.unit}.")


def _bar(label: str, value: str, spans: Iterable[tuple[float, float]], kind: str = "") -> str:
    """A labelled track, filled between some shares of its width."""
    fills = "".join(
        f'<i class="{kind}" style="left:{start:.2%};width:{end - start:.2%}"></i>'
        for start, end in spans
    )
    words = element("span", label) + element("b", value)
    return f'<div class="label">{words}</div><div class="track">{fills}</div>'


def _narrow(table: Table, *columns: str) -> str:
    """As many of a table's columns as fit a phone."""
    rows = [[row[table.columns.index(name)] for name in columns] for row in table.rows]
    return Table(columns, rows).html()


def _kind(row: Row) -> str:
    return "raw" if row.layout.startswith("raw") else "decoded"


def _timeline(stream: StreamReport) -> list[str]:
    first, length = stream.first_ns, stream.last_ns - stream.first_ns
    if length <= 0:
        return []
    tracks = {
        f"Outages on {line.name}": [(each.start_ns, each.end_ns) for each in line.outages]
        for line in stream.lines.values()
    }
    tracks["Gaps, which no line filled"] = [
        (gap.start_ns or first, gap.end_ns or stream.last_ns) for gap in stream.holes
    ]
    page = []
    for label, times in tracks.items():
        edges = ((min(max((ns - first) / length, 0), 1) for ns in span) for span in times)
        spans = {(round(start, 3), round(end, 3)) for start, end in edges}  # what an eye can see
        page.append(_bar(label, f"{len(times):,}", sorted(spans), "lost"))
        longest = sorted(sorted(times, key=lambda span: span[0] - span[1])[:LISTED])
        listed = "; ".join(
            f"{clock_text(start)[:12]} for {time_text(end - start)}" for start, end in longest
        )
        page.append(element("small", ("Longest: " if len(times) > LISTED else "") + listed))
    ends = [f"{received(ns)} {clock_text(ns)[:8]}" for ns in (first, stream.last_ns)]
    return [*page, element("p", f"The tracks run from {' to '.join(ends)}.")]


def _health(report: Report) -> list[str]:
    streams = [stream for stream in report.streams.values() if stream.lines]
    if not streams:
        return []
    words = (
        "A message is missing if no line carried it, and late if it was waited for longer than "
        f"{time_text(report.hold_ns)}. A line wins when its copy comes first. Skew is how far it "
        "is behind the best of the others. Times are New York's."
    )
    totals = _narrow(report.summary(), "stream", "messages", "late", "missing")
    page = [element("h2", "Line health"), element("p", words), totals]
    for stream in streams:
        fold = "<details open>" if len(streams) <= OPEN_STREAMS else "<details>"
        title = element("summary", f"Stream {stream.name}")
        lines = _narrow(stream.summary(), "line", "lost", "loss", "won", "skew p50")
        page += [fold, title, lines, *_timeline(stream), "</details>"]
    return [*page, *_hold(report, streams), element("h2", "Peak rates"), _rates(streams)]


def _rates(streams: list[StreamReport]) -> str:
    rates = []
    for s in streams:
        seconds = max(s.last_ns // 10**9 - s.first_ns // 10**9 + 1, 1)
        peaks = [s.peaks[name] * 10**9 // ns for name, ns in reversed(PEAK_WINDOWS_NS.items())]
        rates.append([s.name, s.messages // seconds, *peaks])
    columns = ["stream", "mean", *map(time_text, reversed(PEAK_WINDOWS_NS.values()))]
    note = "Messages a second, on average and in the busiest window. Size buffers for the peaks."
    return Table(columns, rates, note).html()


def _hold(report: Report, streams: list[StreamReport]) -> list[str]:
    page, hold_ns = [element("h2", "Hold time")], report.recommended_hold_ns
    if not hold_ns:
        return [*page, element("p", "There is no skew or reordering from which to advise a hold.")]
    words = (
        f"We recommend a hold of {time_text(hold_ns)}: twice what covers 99.9% of the skew and of "
        f"the waits. Messages out of order: {sum(s.reordered for s in streams):,}."
    )
    skews = [line.skew_ns for stream in streams for line in stream.lines.values()]
    needs = {
        f"Skew, {q:.1%} within": max(skew.quantile(q) or 0 for skew in skews)
        for q in (0.5, 0.99, 0.999)
    }
    needs |= {"Longest wait": max(s.longest_wait_ns for s in streams), "The hold": hold_ns}
    most = max(needs.values())
    bars = [_bar(name, time_text(ns), [(0, ns / most)]) for name, ns in needs.items() if ns > 0]
    return [*page, element("p", words), *bars]


def _layouts(result: Measurement, main: list[Row]) -> list[str]:
    rows = sorted(result.rows.values(), key=lambda row: -row.bytes_per_message)
    page = [element("h2", "Bytes by layout")]
    if len(result.streams) > 1:
        page.append(by_stream(result).html())
    if not rows:
        return page
    for row in (row for row in rows if row in main):
        value = f"{row.bytes_per_message:,.1f} B, ratio {result.times_smaller(row):.1f}"
        width = row.bytes_per_message / rows[0].bytes_per_message
        page.append(_bar(row.title, value, [(0, width)], _kind(row)))
    words = f"Bytes per {result.unit}, and ratios against the capture's own size. Amber keeps "
    page.append(element("p", words + "packets, and blue keeps decoded messages."))
    page.append(f"<details><summary>Every layout</summary>{result.summary().html()}</details>")
    timed = [row for row in rows if row.write_per_s]
    if timed:
        words = (
            "The choices that no other of their kind beats in both size and speed of writing, "
            "fastest first. Speeds are per CPU second, and a bar is the size."
        )
        page += [element("h2", "Ratio against speed"), element("p", words)]
    for kind in ("raw", "decoded"):
        for row in frontier(each for each in timed if _kind(each) == kind):
            label = f"{row.title}: {(row.write_per_s or 0) / 1e6:.2g} million"
            width = row.bytes_per_message / timed[0].bytes_per_message
            page.append(_bar(label, f"{row.bytes_per_message:,.1f} B", [(0, width)], kind))
    return page


def page(
    files: list[str], result: Measurement, verdict: Judgement, bills: Mapping[str, Bill], basis: str
) -> str:
    more = f" and {len(files) - LISTED:,} more files" if len(files) > LISTED else ""
    notes = [element("li", note) for note in [*result.report.cautions, *result.notes]]
    parts = [
        f'<header class="{verdict.healthy}">',
        element("h1", verdict.headline),
        f"<ul>{''.join(element('li', reason) for reason in verdict.reasons)}</ul>",
        element("h3", "What to keep"),
        element("p", verdict.advice),
        element("p", basis),
        "</header>",
        element("p", f"{result.messages:,} {result.unit}s in {', '.join(files[:LISTED])}{more}."),
        *([element("h2", "The bill"), prices(result, bills).html()] if bills else []),
        *_health(result.report),
        *_layouts(result, [row for key, row in result.rows.items() if key in bills or not bills]),
        *([element("h2", "Notes"), "<ul>", *notes, "</ul>"] if notes else []),
    ]
    return "\n".join([HEAD.read_text("utf-8"), *parts, "</main></html>\n"])


def check_target(path: Path) -> None:
    """A page may replace a page, but never a capture that was named in its place by mistake."""
    if not path.resolve().parent.is_dir():
        raise TickcapError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise TickcapError(f"{path} exists and is no .html file, so it will not be replaced")

"""What three queries cost in each way of keeping the options feed. It writes data/queries.csv.

    pip install chdb databento-dbn duckdb
    python benchmarks/queries.py --write

The feed is the simulated whole: four of OPRA's 96 channels at the planned rate. Every copy answers
the same three questions, and the answers must be equal:

series   every trade and change of the best in the busiest series
second   how often each series traded or changed its best, in the middle second
trades   every trade, with the best bid and offer that it met

The decoder writes the best beside each trade, as DBN's records do, so no copy needs an as-of join.
Times are CPU seconds, the least of several runs, with the files in memory.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import databento_dbn as dbn
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from chdb.session import Session

import tickcap as tc
from tickcap import decoders, opra
from tickcap.archive import members
from tickcap.prices import read_volumes
from tickcap.storage import keeping

RATE = 4 * read_volumes()["opra-plan-2026-07"] / 23_400 / 96
ANSWER = ["ts", "best_bid", "best_ask", "price"]  # the columns of the first and third answers
TRADE, NANO = ord("a"), 100_000  # DBN's prices are in billionths of a dollar
MOVED = "(kind = 'a' OR (kind IN ('q', 'k') AND indicator NOT IN ('A', ' ')))"


def wanted(rows):
    return (rows["kind"] == TRADE) | keeping.moves_best(rows)


def decoded(source):
    """Each batch's rows, with `ts` since 1970, as every copy has it."""
    for _, messages, rows in decoders.batches(tc.arbitrate(source)):
        rows["ts"] = messages.sent
        yield rows


def counted(codes, names):
    return {names[code]: n for code, n in enumerate(np.bincount(codes).tolist()) if n}


def archive(lines, folder, series, start, end):
    size, key = tc.pack(lines, path := folder / "all.tcap").bytes, opra.parse_symbol(series)

    def select(choose):
        rows = np.concatenate([rows[choose(rows)] for rows in decoded(path)])
        return [rows[name] for name in ANSWER]

    def in_series(rows):
        fields = zip(("root", "expiry", "right", "strike"), key, strict=True)
        return wanted(rows) & np.all([rows[name] == value for name, value in fields], axis=0)

    def second():  # the window is of receive times, which come a little later
        rows = np.concatenate(list(decoded(members(path, start=start, end=end + 10**8))))
        during = (start <= rows["ts"]) & (rows["ts"] < end)
        return counted(*opra.symbols(rows[wanted(rows) & during]))

    return size, lambda: select(in_series), second, lambda: select(lambda r: r["kind"] == TRADE)


def in_sql(run, columns, series, during):
    """The three queries for an engine, whose `run` gives an Arrow table."""

    def select(where):
        return [each.to_numpy() for each in run(f"SELECT {columns} FROM events WHERE {where}")]

    def second():
        query = f"SELECT symbol, count(*) FROM events WHERE {MOVED} AND {during} GROUP BY symbol"
        return dict(zip(*(each.to_pylist() for each in run(query)), strict=True))

    one = f"root = '{series[:6].strip()}' AND symbol = '{series}' AND {MOVED}"
    return lambda: select(one), second, lambda: select("kind = 'a'")


def store(lines, keep, folder, series, start, end):
    size = tc.store(lines, folder, keep=keep).bytes
    db = duckdb.connect(config={"threads": 1})
    db.execute(f"CREATE VIEW events AS FROM read_parquet('{folder}/events/*/*/*.parquet')")
    columns = ", ".join(["epoch_ns(ts)", *(f"coalesce({name}, -1)" for name in ANSWER[1:])])
    first, last = (f"'{pd.Timestamp(ns, tz='UTC').isoformat()}'" for ns in (start, end))
    during = f"ts >= {first} AND ts < {last}"
    return size, *in_sql(lambda sql: pa.table(db.sql(sql)).columns, columns, series, during)


def plain_columns(rows):
    """The columns that hold anything, with the series numbered, and its symbols."""
    codes, names = opra.symbols(rows)
    used = [name for name in opra.RECORD.names if (rows[name] != opra.MISSING).any()]
    return {name: np.ascontiguousarray(rows[name]) for name in used}, codes.astype(np.int32), names


def clickhouse(rows, folder, series, start, end):
    """One MergeTree table in order of series and time: Delta for the times, and ZSTD 3."""
    columns, codes, names = plain_columns(rows)
    columns |= {name: columns[name].view("S1") for name in opra.DECODER.letters}
    table = pa.table(columns | {"symbol": pa.array(names).take(codes)})
    pq.write_table(table, folder / "rows.parquet")

    def declared(field):
        kind = str(field.type).replace("uint", "UInt").replace("int", "Int")
        kind = kind if pa.types.is_integer(field.type) else "LowCardinality(String)"
        delta = "Delta, " if field.name in ("recv", "seq", "ts") else ""
        return f"{field.name} {kind} CODEC({delta}ZSTD(3))"

    db = Session(str(folder / "db"))
    fields = ", ".join(map(declared, table.schema))
    db.query(f"CREATE TABLE events ({fields}) ENGINE = MergeTree ORDER BY (root, symbol, ts, seq)")
    db.query(f"INSERT INTO events SELECT * FROM file('{folder}/rows.parquet')")
    db.query("OPTIMIZE TABLE events FINAL")
    db.query("SET max_threads = 1, use_query_condition_cache = 0")

    def run(sql):
        return pa.ipc.open_file(db.query(sql, "Arrow").bytes()).read_all().columns

    (size,) = run("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'events'")
    during = f"ts >= {start} AND ts < {end}"
    return size[0].as_py(), *in_sql(run, ", ".join(ANSWER), series, during)


def databento(rows, folder, series, start, end):
    """One file of CMBP-1 records in order of arrival, under zstd 3. The symbols cost it nothing."""
    rows = rows[wanted(rows)]
    rows = rows[np.argsort(rows["recv"], kind="stable")]
    (codes, names), records = opra.symbols(rows), np.zeros(len(rows), dbn.CMBP1Msg._dtypes)
    trade, bid = rows["kind"] == TRADE, rows["indicator"] > ord("D")  # A to D leave the bid alone

    def nanos(price):
        return np.where(price == opra.MISSING, dbn.UNDEF_PRICE, price * NANO)

    records["length"], records["rtype"] = records.itemsize // 4, int(dbn.RType.CMBP_1)
    records["instrument_id"], records["publisher_id"] = codes, rows["participant"]
    records["ts_event"], records["ts_recv"] = rows["ts"], rows["recv"]
    # A record has the price and size of its event, and then the best that it left.
    events = [trade, bid, ~bid]
    records["price"] = nanos(
        np.select(events, [rows[n] for n in ("price", "best_bid", "best_ask")])
    )
    sizes = [rows[name].clip(0) for name in ("qty", "best_bid_qty", "best_ask_qty")]
    records["size"] = np.select(events, sizes)
    records["action"] = np.where(trade, b"T", b"A")
    records["side"] = np.select(events, [b"N", b"B", b"A"], b"")
    for side in ("bid", "ask"):
        records[f"{side}_px_00"] = nanos(rows[f"best_{side}"])
        records[f"{side}_sz_00"] = rows[f"best_{side}_qty"].clip(0)
        records[f"{side}_pb_00"] = rows[f"best_{side}_by"]
    ids = {"stype_in": dbn.SType.RAW_SYMBOL, "stype_out": dbn.SType.INSTRUMENT_ID}
    header = dbn.Metadata("OPRA.PILLAR", start=start, schema=dbn.Schema.CMBP_1, **ids).encode()
    (path := folder / "best.dbn.zst").write_bytes(zstandard.compress(header + records.tobytes(), 3))
    theirs = dbn.DBNDecoder()
    theirs.write(zstandard.decompress(path.read_bytes()))
    assert [each.ts_event for each in theirs.decode()[1:]] == rows["ts"].tolist()

    def scan():  # as Databento's client makes an array. The file has no index
        data = zstandard.decompress(path.read_bytes())
        return np.frombuffer(data, records.dtype, offset=len(header))

    def select(field, value):
        found = (every := scan())[every[field] == value]
        price = np.where(found["action"] == b"T", found["price"], dbn.UNDEF_PRICE)
        prices = found["bid_px_00"], found["ask_px_00"], price
        return [found["ts_event"], *(np.where(p == dbn.UNDEF_PRICE, -1, p // NANO) for p in prices)]

    def second():
        ts = (every := scan())["ts_event"]
        return counted(every["instrument_id"][(start <= ts) & (ts < end)], names)

    code = names.index(series)
    one, trades = (lambda: select("instrument_id", code)), (lambda: select("action", b"T"))
    return path.stat().st_size, one, second, trades


def mapped(rows, folder, series, start, end):
    """A plain file for each column, in order of series and with an index, as kdb+ keeps a day."""
    columns, codes, names = plain_columns(rows)
    order = np.argsort(codes, kind="stable")
    for name, values in (columns | {"code": codes}).items():
        if name not in ("root", *opra.DECODER.series):  # the code stands for these
            np.save(folder / name, values[order])
    np.save(folder / "starts", np.r_[0, np.cumsum(np.bincount(codes))])
    code = names.index(series)

    def column(name):
        return np.load(folder / f"{name}.npy", mmap_mode="r")

    def moved(at):
        return at[wanted({name: column(name)[at] for name in ("kind", "indicator")})]

    def select(at):
        return [column(name)[at] for name in ANSWER]

    def second():
        at = np.flatnonzero((start <= column("ts")) & (column("ts") < end))
        return counted(column("code")[moved(at)], names)

    return (
        sum(file.stat().st_size for file in folder.iterdir()),
        lambda: select(moved(np.arange(*column("starts")[code : code + 2]))),
        second,
        lambda: select(np.flatnonzero(column("kind") == TRADE)),
    )


def timed(query):
    """The answer in a form that can be compared, and the least CPU time. A slow query runs once."""
    times = []
    while len(times) < 7 and sum(times) < 2:
        began = time.process_time()
        answer = query()
        times.append(time.process_time() - began)
    rows = answer.items() if isinstance(answer, dict) else zip(*answer, strict=True)
    return Counter(rows), min(times)


def measure(messages, folder):
    network = [tc.Line(delay_ns=206_000), tc.Line(delay_ns=207_500)]
    settings = {"feed": "options", "rate": RATE, "instruments": 175, "lines": network}
    lines = tc.simulate(messages / RATE / 60, **settings).write(folder / "lines")[:2]
    every = np.concatenate(list(decoded(lines)))
    best = keeping.best(every)
    codes, names = opra.symbols(best[wanted(best)])
    start = int(np.median(best["ts"])) // 10**9 * 10**9
    question = names[np.bincount(codes).argmax()], start, start + 10**9
    copies = {
        ("Archive", "all"): (archive, lines),
        ("Parquet store", "all"): (store, lines, "all"),
        ("Parquet store", "best"): (store, lines, "best"),
        ("ClickHouse", "all"): (clickhouse, every),
        ("ClickHouse", "best"): (clickhouse, best),
        ("Mapped columns", "all"): (mapped, every),
        ("Mapped columns", "best"): (mapped, best),
        ("DBN", "best"): (databento, best),
    }
    expected = {}
    for (copy, keep), (make, *source) in copies.items():
        (place := folder / f"{copy} {keep}").mkdir()
        size, *queries = make(*source, place, *question)
        row = {"copy": copy, "keep": keep, "messages": len(every)}
        row |= {"rows": len(every if keep == "all" else best), "bytes": size}
        for name, query in zip(("series", "second", "trades"), queries, strict=True):
            answer, seconds = timed(query)
            assert answer and answer == expected.setdefault(name, answer), (copy, keep, name)
            row[f"{name}_cpu_s"] = float(f"{seconds:.3g}")
        del queries, query  # ClickHouse allows one open database
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--messages", type=float, default=10**7)
    parser.add_argument("--write", action="store_true", help="replace data/queries.csv")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        table = pd.DataFrame(measure(args.messages, Path(folder)))
    print(table.to_string(index=False))
    if args.write:
        table.to_csv(Path(__file__).parents[1] / "data" / "queries.csv", index=False)


if __name__ == "__main__":
    main()

"""The OPRA decoder: real blocks, messages spelt out from the specification, and the simulator."""

import struct
from datetime import date

import numpy as np
import pandas as pd
import pytest

import tickcap as tc
from tickcap import opra
from tickcap.feed.decoder import decoded
from tickcap.health import Report
from tickcap.sim import network
from tickcap.tables import conditions
from tickcap.wire.pillar import block

NOON = 1_790_611_200 * 10**9  # 2026-09-28 in New York
NONE = (-1, 0, 0)
UNKNOWN = (-1, -1, 0)


def header(letters):
    return letters.encode() + bytes(8)


def series(scale="B", strike=42_300, root="SPY", expiry=b"T\x1e\x17"):
    return struct.pack(">5sx3sci", root.ljust(5).encode(), expiry, scale.encode(), strike)


def short(indicator, bid=48, ask=50, who="C", strike=4_230, more=b""):
    body = struct.pack(">4s3s5H", b"SPY ", b"T\x1e\x17", strike, bid, 7 * (bid > 0), ask, 9)
    return header(f"{who}qA{indicator}") + body + more


def long(indicator="F", scale="B", bid=48, ask=50, more=b"", **names):
    prices = struct.pack(">ciIiI", scale.encode(), bid, 70_000, ask, 9)
    return header(f"Dk {indicator}") + series(**names) + prices + more


def appendage(who, price, qty, scale="B"):
    return struct.pack(">cciI", who.encode(), scale.encode(), price, qty)


def trade(type="I", price=49, qty=5, who="C", **names):
    return header(f"{who}a{type} ") + series(**names) + struct.pack(">Ici8x", qty, b"B", price)


def capture(*blocks):
    """A pcap of blocks, each (first number, message, ...), a millisecond apart."""
    times = NOON + 10**6 * np.arange(len(blocks))
    sent = [block(seq, int(t), *rest) for t, (seq, *rest) in zip(times, blocks, strict=True)]
    size, data = np.array(list(map(len, sent))), np.frombuffer(bytearray(b"".join(sent)), np.uint8)
    packets = network.Datagrams(data, size.cumsum() - size, size, times + 200_000)
    return tc.Capture.of("x.pcap", network.PCAP_HEADER + network.as_pcap(packets, 0).tobytes())


def decode(source):
    feed = tc.arbitrate(source)
    report = Report(feed.hold_ns)
    return np.concatenate([rows for *_, rows in decoded(feed, report, [opra.DECODER])]), report


def rows_of(*messages, first=1):
    return decode(capture(*enumerate(messages, first)))[0]


def best(row, side):
    return tuple(row[[f"best_{side}", f"best_{side}_qty", f"best_{side}_by"]].item())


def names(rows):
    codes, symbols = opra.symbols(rows)
    return [symbols[code] for code in codes]


def test_the_real_blocks(shared):
    rows, _ = decode(shared / "options/opra-five-blocks.pcap")
    assert len(rows) == 13 and rows["degraded"].all() and (rows["best_bid"] == -1).all()
    first = rows[rows["seq"] == 355_512_323]
    assert names(first) == ["SPY   230830P00423000"]
    assert first[["bid", "bid_qty", "ask", "ask_qty"]].item() == (4_800, 310, 5_000, 418)
    assert first["ts"] == (10 * 3600 + 29 * 60 + 59) * 10**9 + 999_800_576

    folder = shared / "other-feeds"
    (row,), _ = decode(folder / "opra-ShortEquityAndIndexQuote.pcap")
    assert row[["bid", "bid_qty", "ask", "ask_qty"]].item() == (141_000, 43, 146_500, 2)
    assert (best(row, "bid"), best(row, "ask")) == ((141_000, 50, ord("N")), UNKNOWN)
    rows, _ = decode(folder / "opra-LongEquityAndIndexQuote.pcap")
    assert names(rows) == ["AMZN  240119C00165250"]
    assert best(rows[0], "bid") == (6_100, 243, ord("P"))
    rows, report = decode(folder / "opra-Administrative.pcap")
    assert rows["kind"].tobytes() == b"C" and not report.unknown


@pytest.mark.parametrize("quote", [short, long])
def test_each_of_the_sixteen_indicators(quote):
    bid_fates = dict(zip(("ABCD", "EFGH", "IJKL", "MNOP"), "=q-+", strict=True))
    ask_fates = dict(zip(("AEIM", "BFJN", "CGKO", "DHLP"), "=q+-", strict=True))
    for letter in "ABCDEFGHIJKLMNOP":
        bid, ask = (next(f[k] for k in f if letter in k) for f in (bid_fates, ask_fates))
        more = appendage("N", 490, 3, "C") * (bid == "+") + appendage("X", 5, 4, "A") * (ask == "+")
        before, row = rows_of(short("F", 40, 60, "Z"), quote(letter, more=more))
        own = row["participant"]
        bids = {"q": (4_800, row["bid_qty"], own), "+": (4_900, 3, ord("N")), "-": NONE}
        asks = {"q": (5_000, 9, own), "+": (5_000, 4, ord("X")), "-": NONE}
        assert best(row, "bid") == bids.get(bid, best(before, "bid")), letter
        assert best(row, "ask") == asks.get(ask, best(before, "ask")), letter
        assert not row["degraded"]


def test_one_series_under_every_scale():
    strikes = {"A": 4_230, "B": 42_300, "C": 423_000, "D": 4_230_000, "E": 42_300_000, "I": 423}
    quotes = [long("A")[:12] + series(*each) + long()[26:] for each in strikes.items()]
    rows = rows_of(short("F"), *quotes)
    assert set(names(rows)) == {"SPY   230830P00423000"} and set(rows["best_bid"]) == {4_800}
    prices = zip("ABCDEFGI", [10**k for k in (1, 2, 3, 4, 5, 6, 7, 0)], strict=True)
    rows = rows_of(*(long("F", scale, 3 * one, 4 * one) for scale, one in prices))
    assert set(rows[["bid", "ask"]].tolist()) == {(30_000, 40_000)}
    assert rows_of(long("F", "I", 1, 99_999_999))["ask"] == 999_999_990_000


def test_the_other_categories():
    summary = struct.pack(">IIc5icq2i", 80, 900, b"B", 1, 9, 1, 7, -2, b"D", 4_231_234, 6, 8)
    rows = rows_of(
        short("F"),
        trade(),
        header("Cd  ") + series() + struct.pack(">I", 900),
        header("Cf  ") + series() + summary,
        header("CY  ") + struct.pack(">5sxci4x", b"SPX  ", b"B", 440_012),
        header("CYI ") + struct.pack(">5sxcii", b"SPX  ", b"B", 440_000, 440_025),
        header("ORA ") + b"SPXW1A\x02\x1bI" + struct.pack(">iH128x", 7_000, 12),
        header("CC  ") + b"\0\2hi",
        header("OHE "),
    )[1:]
    assert rows["kind"].tobytes() == b"adfYYRCH"
    put = "SPY   230830P00423000"
    assert names(rows) == [put, put, put, "SPX", "SPX", "SPXW1 270102C07000000", "", ""]
    assert rows[["price", "qty", "bid", "ask"]].tolist()[:5] == [
        (4_900, 5, -1, -1),
        (-1, 900, -1, -1),
        (700, 80, 600, 800),
        (44_001_200, -1, -1, -1),
        (-1, -1, 44_000_000, 44_002_500),
    ]
    assert best(rows[0], "bid") == (4_800, 7, ord("C"))


def test_a_bid_of_zero_is_a_bid_and_an_offer_of_zero_is_none():
    rows = rows_of(short("F", 0, 5), short("H", 3, 0), short("L", 0, 0))
    assert rows[["bid", "ask"]].tolist() == [(0, 500), (300, -1), (-1, -1)]
    assert rows[["best_bid", "best_ask"]].tolist() == [(0, 500), (300, -1), (-1, -1)]


def test_a_gap_or_a_late_start_leaves_each_side_unknown_until_it_is_stated():
    quotes = short("A"), short("E"), short("A", strike=1), short("D"), short("A")
    late = rows_of(*quotes, first=500)
    after_gap = decode(capture((1, short("F")), (3, *quotes)))[0][1:]
    for rows in (late, after_gap):
        assert rows["best_bid"].tolist() == [-1, 4_800, -1, 4_800, 4_800]
        assert rows["best_ask_qty"].tolist() == [-1, -1, -1, 0, 0]
        assert rows["degraded"].tolist() == [1, 1, 1, 0, 0]
    assert best(rows_of(short("E"))[0], "ask") == NONE  # from the start of the day, it is known


@pytest.mark.parametrize(
    ("before", "reset", "kept"), [(900, 5_000, True), (2**32 - 1, 1, True), (900, 1, False)]
)
def test_a_jump_or_a_wrap_keeps_the_best_and_a_restart_forgets_it(before, reset, kept):
    source = capture((before, short("F")), (reset, header("OHK ")), (reset + 1, short("A")))
    assert best(decode(source)[0][-1], "bid") == ((4_800, 7, ord("C")) if kept else UNKNOWN)


@pytest.mark.parametrize(
    "bad",
    [
        long(scale="Z"),
        long(bid=-1),
        long(scale="G", bid=1),  # finer than 1/10,000 dollar
        long(expiry=b"B\x1e\x1b"),  # 30 February
        long(expiry=b"Y\x01\x1b"),
        long(root=""),
        long(root="A B"),
        long("Z"),
        long("M", more=appendage("N", 1, 1, "?")),
    ],
)
def test_a_malformed_quote_is_counted_and_nothing_is_invented(bad):
    rows, report = decode(capture((1, short("F"), bad, short("A"))))
    assert rows["kind"].tobytes() == b"q?q" and report.unknown == {"malformed k": 1}
    assert rows[1][["root", "bid", "strike"]].item() == (b"", -1, -1)
    assert best(rows[2], "bid") == UNKNOWN


def test_an_unknown_category_loses_the_rest_of_its_block_and_no_more():
    source = capture((1, short("F"), header("CZ  ") + bytes(9), short("E", 49)), (4, short("A")))
    rows, report = decode(source)
    assert rows["kind"].tobytes() == b"q??q" and rows["degraded"][-1]
    assert report.unknown == {"Z": 1, "rest of a block": 1}


def test_a_cancellation_takes_back_one_trade_of_its_exchange():
    others = [trade(who="X"), trade(qty=6), trade(strike=1), trade("G", price=1)]
    rows = rows_of(trade(), trade(), trade(), *others, trade("C"), trade("E"), trade(), short("A"))
    assert np.flatnonzero(conditions.standing(rows[:-1])).tolist() == [1, 3, 4, 5, 9]


def test_osi_symbols_are_read_padded_or_not():
    put = (b"SPY", (date(2023, 8, 30) - date(1970, 1, 1)).days, ord("P"), 4_230_000)
    assert opra.parse_symbol("SPY   230830P00423000") == put
    assert opra.parse_symbol("SPY230830P00423000") == put
    assert opra.parse_symbol("STD1230830P00423000")[0] == b"STD1"
    assert opra.parse_symbol("SPY") is opra.parse_symbol("SPY   231330P00423000") is None


def test_time_counts_from_the_midnight_of_each_messages_own_day():
    (messages,) = tc.arbitrate(capture((1, short("F"), short("A"))))
    midnight, rows = NOON + 12 * 3600 * 10**9, np.empty(2, opra.RECORD)
    opra.Follower().fill(messages._replace(sent=np.array([midnight - 1, midnight + 1])), rows)
    assert rows["ts"].tolist() == [86_400 * 10**9 - 1, 1]


def test_any_bytes_decode_to_the_same_rows_in_any_batches():
    session = tc.simulate(0.002, feed="options", channels=1)
    messages = next(iter(tc.arbitrate(session.truth)))
    dice, data = np.random.default_rng(1), messages.data.copy()
    data[dice.integers(len(data), size=600)] = dice.integers(256, size=600)
    messages = messages._replace(data=data)
    whole, parts = np.empty((2, len(messages.seq)), opra.RECORD)
    flaws, follower = opra.Follower().fill(messages, whole), opra.Follower()
    for at in range(0, len(whole), 97):
        follower.fill(messages.take(slice(at, at + 97)), parts[at : at + 97])
    assert whole.tobytes() == parts.tobytes()
    assert sum(flaws.unknown.values()) == np.count_nonzero(whole["kind"] == ord("?")) > 20
    assert all(opra.parse_symbol(name) for name in names(whole) if len(name) == 21)


@pytest.fixture(scope="module")
def session():
    return tc.simulate(0.04, 5, feed="options", shared_loss=0.0002)


def test_quotes_equal_the_truth_wherever_they_claim_to_know_it(session):
    truth = pd.DataFrame(session.consolidated).query("kind != 97")
    for source, whole in ((session.truth, True), (session.lines, False)):
        quotes = tc.quotes(source)
        quotes["channel"] = pd.to_numeric(quotes["stream"].astype(str).str[-2:])
        both = quotes.merge(truth, on=["channel", "seq"], suffixes=("", "_true"))
        assert len(both) == len(quotes) and (len(both) == len(truth)) == whole
        assert (both["state"] == "live").all() == whole
        listed = session.series[both["series"]]
        assert (both["strike"] == 100 * listed["strike"]).all()
        assert (both["root"].astype(str) == listed["root"].astype(str)).all()
        for name in ("bid", "ask", "best_bid", "best_ask"):
            known = both[both[f"{name}_qty"].notna()]
            assert len(known) > len(both) / 3
            assert (known[name].fillna(0) == 100 * known[f"{name}_true"]).all()
            assert (known[f"{name}_qty"] == known[f"{name}_qty_true"]).all()


def test_a_store_gives_the_same_tables_as_the_capture(session, tmp_path):
    tc.store(session.lines, tmp_path)
    symbol = tc.quotes(session.truth)["symbol"].mode()[0]
    for table, chosen in ((tc.quotes, symbol), (tc.quotes, "SIME"), (tc.trades, None)):
        stored, direct = (table(source, symbol=chosen) for source in (tmp_path, session.lines))
        assert len(direct) > 10
        order = ["stream", "seq"]
        stored, direct = (each.sort_values(order, ignore_index=True) for each in (stored, direct))
        pd.testing.assert_frame_equal(stored, direct, check_categorical=False)

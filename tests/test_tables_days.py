"""Generated days against a plain recomputation, by every way that leads to a table.

The generators write down what they send, and the oracles read only those notes. TABLE_DAYS=200 runs
more days.
"""

import os
import random
from collections import defaultdict
from functools import partial
from types import SimpleNamespace as Note

import pandas as pd
import pytest
import venues

import tickcap as tc
from tickcap import itch
from tickcap.wire import pillar
from tickcap.wire.dates import HOUR_NS, midnight_ns

SEEDS = range(int(os.environ.get("TABLE_DAYS", "3")))
DAY = "2026-09-28"
MIDNIGHT = midnight_ns(DAY)
NIGHT = "224.0.200.1:48001", "224.0.200.128:48001"  # each channel's lines A and B
REGULAR = "224.0.204.7:45007", "224.0.206.7:45007"
QUOTE, BAR = ["bid", "bid_qty", "ask", "ask_qty"], ["open", "high", "low", "close", "volume"]
SERIES = {"SPX   270115C04000000": 4000, "SPX   270115C04100000": 4100}


def hours(count):
    return MIDNIGHT + round(count * HOUR_NS)


def moments(rng, first, last, count):
    """Distinct whole seconds between two hours."""
    seconds = rng.sample(range(int(first * 3600) + 1, int(last * 3600)), count)
    return [MIDNIGHT + 10**9 * second for second in sorted(seconds)]


def rows(table, names):
    """Plain tuples, in which None is a missing value and `ts` is nanoseconds."""
    table = table.assign(ts=table.ts.astype("int64"))[["ts", "symbol", *names]].astype(object)
    return list(table.where(table.notna(), None).itertuples(index=False, name=None))


def state(whole):
    return "live" if whole else "degraded"


def plain_bars(trades, every_ns, end_ns):
    bars = defaultdict(list)
    for trade in trades:
        bars[trade.ts - (trade.ts - MIDNIGHT) % every_ns, trade.symbol].append(trade)
    for (start, symbol), every in sorted(bars.items()):
        priced = [t for t in every if t.price and t.type not in "uv"]
        opening = [t for t in priced if t.type in "FH"] or [t for t in priced if t.type != "B"]
        closing = [t for t in priced if t.type not in "BF"]
        prices = [None] * 4
        if priced:
            extremes = max(t.price for t in priced), min(t.price for t in priced)
            prices = (opening or priced)[0].price, *extremes, (closing or priced)[-1].price
        last_ns = min(start + every_ns, end_ns) - 1
        whole = all(t.whole and last_ns <= t.day.whole_until for t in every)
        yield start, symbol, *prices, sum(t.qty for t in every), state(whole)


def check(tops, trades, source, start, end, options):
    """The tables of a source hold what the oracle has from `start` up to `end`."""
    symbol = options.get("symbol")
    tops = [row for row in tops if start <= row[0] < end and symbol in (None, row[1])]
    trades = [t for t in trades if start <= t.ts < end and symbol in (None, t.symbol)]
    assert rows(tc.top_of_book(source, **options), [*QUOTE, "state"]) == tops
    found = rows(tc.trades(source, **options), ["price", "qty", "state"])
    assert found == [(t.ts, t.symbol, t.price, t.qty, state(t.whole)) for t in trades]
    found = rows(tc.bars(source, "3h", **options), [*BAR, "state"])
    assert sorted(found) == list(plain_bars(trades, 3 * HOUR_NS, end))


def check_every_way(rng, tops, trades, captures, stores, symbols, span):
    start, end = (ns + 10**8 for ns in moments(rng, *span, 2))
    same, symbol = partial(check, tops, trades), rng.choice(symbols)
    for source in (captures, *stores, tc.load(stores[0])):
        same(source, 0, 2**63, {})
        same(source, start, end, dict(start=start, end=end, symbol=symbol))
    same(tc.arbitrate(captures, start=start, end=end), start, end, {})
    same(tc.load(stores[-1], start=start, end=end), start, end, {})
    for day, (first, last) in {DAY: (0, 24), "2026-09-29": (24, 48)}.items():
        same(stores[-1], hours(first), hours(last), dict(date=day))
    return start, end


# Options


def option_message(rng, earlier):
    """A quote, a trade, or the cancellation of an earlier trade."""
    symbol, who = rng.choice(list(SERIES)), rng.choice("CX")
    if rng.random() < 0.5:
        note = Note(kind="k", symbol=symbol, who=who, indicator=rng.choice("AAAAABCDEFGHIJKLMNOP"))
        note.own, note.appended = ([(rng.randint(1, 2), 5), (rng.randint(3, 4), 6)] for _ in "ab")
        return note
    note = Note(kind="a", symbol=symbol, who=who, type=rng.choice("IIIIIBDFHSuv"))
    note.cents, note.qty, note.bad = rng.choice([0, 1, 1, 2, 2, 3]), rng.randint(1, 2), False
    if earlier and rng.random() < 0.25:
        return Note(**vars(rng.choice(earlier)) | {"type": rng.choice("AAACEG")})
    earlier.append(note)
    return note


def fates(note):
    number = ord(note.indicator) - ord("A")
    return "=q-+"[number >> 2], "=q+-"[number & 3]


def option_bytes(note):
    if note.kind == "H":
        return pillar.encode("H", participant="O", type=note.type)
    fields = dict(root="SPX", month="A", day=15, year=27, strike_scale="I", scale="B")
    fields |= dict(strike=SERIES[note.symbol], participant=note.who)
    if note.kind == "a":
        fields |= dict(scale="?" if note.bad else "B", price=note.cents or note.bad)
        return pillar.encode("a", type=note.type, qty=note.qty, **fields)
    fields |= dict(zip(QUOTE, [*note.own[0], *note.own[1]], strict=True))
    appended = (side for side, fate in zip(note.appended, fates(note), strict=True) if fate == "+")
    tail = b"".join(b"NB" + cents.to_bytes(4) + qty.to_bytes(4) for cents, qty in appended)
    return pillar.encode("k", indicator=note.indicator, **fields) + tail


def option_day(rng, lines, first, last, real=True):
    """One channel from its Start of Day to its End of Day. A day may lose or corrupt a message."""
    earlier, notes = [], [Note(kind="H", type="C", ts=hours(first))]
    for ts in moments(rng, first, last, 70 if real else 8):
        notes.append(option_message(rng, earlier))
        notes[-1].ts = ts
    notes.append(Note(kind="H", type="J", ts=hours(last)))
    day, flaw = Note(whole_until=2**63), rng.choice(["", "", "lost", "bad"])
    for seq, note in enumerate(notes):
        note.seq, note.lines, note.real, note.day, note.lost = seq, lines, real, day, False
    if flaw == "lost":
        for note in rng.sample(notes[2:-1], 2):
            note.lost = True
    if flaw == "bad" and earlier:
        rng.choice(earlier).bad = True
    return notes


def plain_options(notes):
    """One real day's changes of the best, the best after each quote, and its trades."""
    tops, quotes, trades, whole, last_ts = [], [], [], True, 0
    best, shown = {symbol: [(None, 0), (None, 0)] for symbol in SERIES}, {}
    for note in notes:
        if note.lost or (note.kind == "a" and note.bad):
            until = last_ts if note.lost else note.ts - 1
            whole, note.day.whole_until = False, min(note.day.whole_until, until)
            best = {symbol: [(None, None)] * 2 for symbol in SERIES} if note.lost else best
        elif note.kind == "k":
            sides = best[note.symbol]
            for side, fate in enumerate(fates(note)):
                cents, qty = (note.own if fate == "q" else note.appended)[side]
                sides[side] = {"=": sides[side], "-": (None, 0)}.get(fate, (100 * cents, qty))
            now = (*sides[0], *sides[1], state(None not in (sides[0][1], sides[1][1])))
            quotes.append((note.ts, note.symbol, *now))
            if note.indicator != "A" and shown.get(note.symbol) != now:
                shown[note.symbol] = now
                tops.append(quotes[-1])
        elif note.kind == "a" and note.type not in "ACEG":
            trades.append(Note(**vars(note), price=100 * note.cents, whole=whole))
        elif note.kind == "a":
            series = [t for t in trades if t.symbol == note.symbol]
            alike = [
                t for t in series if (t.who, t.cents, t.qty) == (note.who, note.cents, note.qty)
            ]
            if note.type == "A":
                alike = [t for t in alike if t is not series[-1]] or alike
            if note.type == "E":
                late = [t for t in alike if t.type in "FH"]
                alike = (late or [t for t in alike if t.type not in "Buv"] or alike)[:1]
            trades = [t for t in trades if not (alike and t is alike[-1])]
        last_ts = last_ts if note.lost else note.ts
    return tops, quotes, trades


def option_capture(notes, line, name):
    blocks = ((note, pillar.block(note.seq, note.ts, option_bytes(note))) for note in notes)
    frames = [(note.ts + 10**5, venues.frame(note.lines[line], block)) for note, block in blocks]
    return venues.capture(frames, name)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_night_and_a_day_of_options(seed, tmp_path):
    rng = random.Random(seed)
    days = [option_day(rng, NIGHT, 19.75, 35.5), option_day(rng, REGULAR, 25.5, 42.1)]
    tests = option_day(rng, NIGHT, 40.6, 42.4, False) + option_day(rng, REGULAR, 42.3, 46.9, False)
    found = zip(*map(plain_options, days), strict=True)
    tops, quotes, trades = ([row for day in each for row in day] for each in found)
    sent = sorted([*days[0], *days[1], *tests], key=lambda note: note.ts)
    if len({note.ts for note in sent}) < len(sent):
        pytest.skip("two channels sent in the same second, so the order is open")
    tops.sort(), quotes.sort(), trades.sort(key=lambda trade: trade.ts)

    heard = [note for note in sent if not note.lost]
    for note in heard:  # each line loses some that the other has
        note.on = (0, 1) if note.kind == "H" else rng.choice([(0,), (1,), *[(0, 1)] * 8])
    lines = [option_capture([n for n in heard if i in n.on], i, f"{i}.pcap") for i in (0, 1)]
    cuts = [0, *sorted(rng.sample(range(1, len(heard)), 3)), len(heard)]
    files = [option_capture(heard[cuts[i] : cuts[i + 1]], 0, f"{i}.pcap") for i in range(4)]
    stores = [tmp_path / name for name in ("by line", "best", "by hour")]
    for line in lines:
        tc.store(line, stores[0])
    for file in rng.sample(files, 4):
        tc.store(file, stores[1], keep="best"), tc.store(file, stores[2])

    start, end = check_every_way(rng, tops, trades, lines, stores, list(SERIES), (19, 44))
    best = [f"best_{name}" for name in QUOTE]
    for store in (stores[0], stores[2]):
        assert rows(tc.quotes(store), [*best, "state"]) == quotes
        frame = tc.load(store, start=start, end=min(end, hours(40)) if start < hours(40) else start)
        frame = frame[frame.kind == "k"].sort_values("ts")
        assert rows(frame, best) == [q[:-1] for q in quotes if start <= q[0] < min(end, hours(40))]
        assert len(tc.load(store)) == len(heard)  # with the test data


# Stocks


def stock_day(rng, first, last):
    """From a Start of Messages: the messages, each change of a top, and the trades that stand."""
    sent, tops, trades = [(hours(first), itch.encode("S", event="O"))], [], []
    orders, shown, halted, day = {}, {}, set(), Note(whole_until=2**63)
    for ref, ts in enumerate(moments(rng, first, last, 150), 1):
        locate, qty, kind = rng.randint(1, 2), rng.randint(1, 3), rng.choice("AAAAEEDUPBH")
        symbol, fields = "XY"[locate - 1], dict(locate=locate)
        ours = [each for each, order in orders.items() if order.symbol == symbol]
        earlier = [trade for trade in trades if trade.symbol == symbol]
        trade = Note(ts=ts, symbol=symbol, qty=qty, type="I", match=ref, whole=True, day=day)
        if kind in "EDU" and ours:
            order = orders[old := rng.choice(ours)]
            trade.qty, trade.price = min(qty, order.qty), order.price
            order.qty -= trade.qty if kind == "E" else order.qty
            fields |= dict(ref=old) | (dict(qty=trade.qty, match=ref) if kind == "E" else {})
            if kind == "U":
                orders[ref] = Note(**vars(order) | {"qty": qty})
                fields |= dict(new_ref=ref, qty=qty, price=order.price)
            trades += [trade] * (kind == "E")
            orders = {each: order for each, order in orders.items() if order.qty}
        elif kind == "B" and earlier:
            trades.remove(broken := rng.choice(earlier))
            fields |= dict(match=broken.match)
        elif kind == "H":
            halted ^= {symbol}
            fields |= dict(stock=symbol, state="H" if symbol in halted else "T")
        elif kind == "P":
            trade.price = rng.randint(8, 12)
            trades.append(trade)
            fields |= dict(stock=symbol, qty=qty, price=trade.price, match=ref)
        else:  # in a halt, orders may cross
            kind, side = "A", rng.choice("BS")
            price = 10 + rng.randint(-2 if symbol in halted else 1, 3) * (1 if side == "S" else -1)
            orders[ref] = Note(symbol=symbol, side=side, price=price, qty=qty)
            fields |= dict(stock=symbol, ref=ref, side=side, price=price, qty=qty)
        sent.append((ts, itch.encode(kind, **fields)))
        top = []
        for side, best in (("B", max), ("S", min)):
            resting = [o for o in orders.values() if (o.symbol, o.side) == (symbol, side)]
            price = best((order.price for order in resting), default=None)
            top += [price, sum(order.qty for order in resting if order.price == price)]
        if top != shown.get(symbol, [None, 0, None, 0]):
            shown[symbol] = top
            tops.append((ts, symbol, *top, "live"))
    return sent, tops, trades


def stamped(ts, message):
    return message[:5] + ((ts - MIDNIGHT) % (24 * HOUR_NS)).to_bytes(6) + message[11:]


@pytest.mark.parametrize("seed", SEEDS)
def test_two_days_of_stocks_of_which_one_passes_midnight(seed, tmp_path):
    rng = random.Random(seed)
    days = zip(stock_day(rng, 9, 16), stock_day(rng, 17, 29), strict=True)
    sent, tops, trades = (first + second for first, second in days)
    messages = [stamped(ts, message) for ts, message in sent]
    file = tmp_path / "20260928.itch"
    file.write_bytes(b"".join(len(message).to_bytes(2) + message for message in messages))

    packets, session, seq = [], 0, 1
    renamed, restarted = rng.randrange(10, 220), rng.randrange(10, len(sent))
    for n, ((ts, _), message) in enumerate(zip(sent, messages, strict=True)):
        if n == renamed and ts < hours(24):
            session, seq = 1, rng.choice([1, seq])
        if n == restarted and ts < hours(24) and abs(n - renamed) > 5:
            seq = 1
        head = b"SESSION%03d" % session + seq.to_bytes(8) + b"\0\1" + len(message).to_bytes(2)
        packets.append((ts, head + message))
        seq += 1
    capture = venues.capture(venues.line(packets))
    for source, store in [(file, tmp_path / "file"), (capture, tmp_path / "wire")]:
        tc.store(source, store)
        check_every_way(rng, tops, trades, source, [store], "XY", (9, 29))
    found = tc.top_of_book(tc.normalise(file), date=DAY)
    pd.testing.assert_frame_equal(found.iloc[:, 1:], tc.top_of_book(file).iloc[:, 1:])

    # With losses the repaired book is a guess, but every source must make the same one.
    lost = set(rng.sample(range(1, len(packets) - 1), 3))
    capture = venues.capture(venues.line([p for n, p in enumerate(packets) if n not in lost]))
    tc.store(capture, store := tmp_path / "lossy")
    for table in (partial(tc.depth, levels=2), tc.trades, partial(tc.bars, interval="3h")):
        whole = table(capture)
        for source in (store, tc.load(store)):
            pd.testing.assert_frame_equal(table(source), whole)
    found = rows(tc.top_of_book(capture), [*QUOTE, "state"])
    assert {row for row in found if row[-1] == "live"} <= set(tops)

"""From the exchange through intake, recovery, hubs and a relay to clients, under seeded faults.

The judge is a plain book kept here from the exchange's own bytes, with none of the package's code.
"""

import random
import struct
from bisect import bisect_right
from collections import Counter, defaultdict
from functools import partial

import pytest
from drills import random_drill

from tickcap.live.client import Client, backoff_ns
from tickcap.live.crowd import Costs, Station, Viewer
from tickcap.live.drill import MS
from tickcap.live.fanout import Hub, Limits
from tickcap.live.protocol import TOO_SLOW


def frozen(sides):
    return frozenset((side, *level) for side in "BS" for level in sides[side].items())


class Truth:
    """Every book that each symbol has had, and every trade, with their numbers and times."""

    def __init__(self, log):
        self.books, self.trades = defaultdict(lambda: [(0, frozenset())]), defaultdict(list)
        names, orders, levels = {}, {}, defaultdict(Counter)

        def change(ref, qty, seq):
            orders[ref][2] += qty
            levels[symbol][tuple(orders[ref][:2])] += qty
            book = frozenset((*key, total) for key, total in levels[symbol].items() if total)
            self.books[symbol].append((seq, book))

        for seq, time_ns, message in zip(log.seq, log.time_ns, log.messages, strict=True):
            kind, body, symbol = chr(message[0]), message[11:], names.get(message[1:3])
            if kind == "R":
                names[message[1:3]] = body[:8].decode().strip()
            elif kind in "AF":
                ref, side, qty, price = struct.unpack_from(">QcI8xI", body)
                orders[ref] = [side.decode(), price, 0]
                change(ref, qty, seq)
            elif kind == "X":
                ref, qty = struct.unpack(">QI", body)
                change(ref, -qty, seq)
            elif kind in "DU":
                ref = int.from_bytes(body[:8])
                change(ref, -orders[ref][2], seq)
                if kind == "U":
                    new, qty, price = struct.unpack(">QII", body[8:])
                    orders[new] = [orders[ref][0], price, 0]
                    change(new, qty, seq)
            elif kind == "E":
                ref, qty, match = struct.unpack(">QIQ", body)
                self.trades[symbol].append((time_ns, (match, orders[ref][1], qty)))
                change(ref, -qty, seq)
            elif kind == "P":
                qty, price, match = struct.unpack(">9xI8xIQ", body)
                self.trades[symbol].append((time_ns, (match, price, qty)))
            else:
                assert kind in "SH"
        self.symbols = sorted(names.values())
        self.ever = {s: {book for _, book in self.books[s]} for s in self.symbols}

    def at(self, symbol, seq):
        return self.books[symbol][bisect_right(self.books[symbol], seq, key=lambda b: b[0]) - 1][1]


class Judge:
    """Watches one client. Its tape must be whole from when its book is first live, or have gaps."""

    def __init__(self, viewer, truth, seen):
        self.viewer, self.truth, self.seen = viewer, truth, seen
        self.since_ns, self.next, self.told = {}, Counter(), set()
        viewer.listeners.append(self.hear)

    def hear(self, news, now_ns):
        for update in news:
            symbol = update["symbol"]
            self.seen[update["type"]] += 1
            if update["type"] == "gap":
                self.told.add(symbol)
            elif update["type"] == "trade":
                tape = [trade for _, trade in self.truth.trades[symbol]]
                trade = update["match"], update["price"], update["qty"]
                self.skip_to(symbol, tape.index(trade, self.next[symbol]))  # true, and no repeat
                self.next[symbol] += 1
                self.told.discard(symbol)
        for symbol, book in self.viewer.client.books.items():
            if book.state == "live":
                self.since_ns.setdefault(symbol, now_ns)
                assert frozen(book.sides) in self.truth.ever[symbol], "a wrong book is marked live"

    def skip_to(self, symbol, index):
        for time_ns, _ in self.truth.trades[symbol][self.next[symbol] : index]:
            owed = time_ns > self.since_ns.get(symbol, time_ns)
            assert symbol in self.told or not owed, "a trade was lost in silence"
            self.seen["trades lost and told"] += owed
        self.next[symbol] = index

    def finish(self):
        assert self.viewer.client.live
        for symbol, book in self.viewer.client.books.items():
            assert frozen(book.sides) == self.truth.books[symbol][-1][1]
            self.skip_to(symbol, len(self.truth.trades[symbol]))
        self.seen.update(reason for _, reason in self.viewer.reasons)
        self.seen["duplicates"] += self.viewer.client.duplicates


def run_schedule(seed, seen):
    drill, rng = random_drill(seed), random.Random(f"clients {seed}")
    pick, (log,) = rng.choice, drill.exchange.logs.values()
    truth, judges = Truth(log), []

    def station(run, relay=False):
        limits = Limits(
            flush_ns=pick([1, 5, 40]) * MS, queue=pick([8, 40, 1000]), held=pick([5, 50, 1000]),
            frame_bytes=pick([200, 64_000]), cache_ns=pick([0, 300 * MS]), admit=pick([1, 20]),
        )  # fmt: skip
        costs = Costs(*pick([(0, 0), (MS // 10, 2 * MS)])) if not relay else None
        return Station(drill, Hub(limits, run), costs, relay)

    def join(source, symbols, conflate):
        client = Client(symbols, conflate, resume=pick([True, True, False]))
        retry = partial(backoff_ns, rng=rng, base_ns=20 * MS, cap_ns=200 * MS)
        viewer = Viewer(
            source, client, pick([4e3, 3e4, 1e9]), retry, 1000 * MS, pick([200, 16_000])
        )
        judges.append(Judge(viewer, truth, seen))
        for _ in range(pick([0, 1, 3])):
            cut = partial(viewer.drop, down_ns=pick([0, 30, 300]) * MS)
            drill.at(drill.now_ns + rng.randrange(1000 * MS), cut)
        if rng.random() < 0.4:
            start_ns = rng.randrange(1000 * MS)
            drill.at(start_ns, partial(setattr, viewer, "frozen_ns", start_ns + 400 * MS))
        return viewer

    def check_writer(updates, now_ns):
        for symbol, book in origin.hub.ring.books.items():
            if book.state == "live":
                assert frozen(book.sides) == truth.at(symbol, drill.handler.books(symbol).next - 1)

    origin, relay = station("origin"), station("relay", relay=True)
    drill.listeners.append(check_writer)
    join(origin, truth.symbols, conflate=False).listeners.append(relay.publish)
    for source in (origin, origin, origin, origin, relay, relay):
        symbols = rng.sample(truth.symbols, rng.randint(1, len(truth.symbols)))
        start_ns = pick([0, 0, rng.randrange(1000 * MS)])
        drill.at(start_ns, partial(join, source, symbols, conflate=pick([True, False])))
    if rng.random() < 0.3:  # one event cuts every client off
        drill.at(rng.randrange(1000 * MS), lambda: [judge.viewer.drop() for judge in judges])
    drill.run(drill.end_ns + 30_000 * MS)
    for judge in judges:
        judge.finish()
    seen.update(drill.handler.counts)


@pytest.mark.parametrize(
    "seeds",
    [
        range(30),
        *(pytest.param(range(n, n + 250), marks=pytest.mark.slow) for n in range(30, 1030, 250)),
    ],
    ids=str,
)
def test_no_client_holds_a_wrong_live_book_or_loses_a_trade_untold_and_all_end_right(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            run_schedule(seed, seen)
        except (AssertionError, ValueError) as error:
            error.add_note(f"in the schedule of seed {seed}")
            raise
    faults = ("network", TOO_SLOW, "trades lost and told", "snapshots joined")
    assert all(seen[fault] for fault in (*faults, "retransmissions asked", "trade")), seen
    assert seen["duplicates"] or len(seeds) < 100  # these need a rare run of events


@pytest.mark.parametrize("withheld", ["gap", "level"])
def test_the_judge_notices_a_client_that_misses_one_kind_of_update(monkeypatch, withheld):
    apply = Client._apply
    monkeypatch.setattr(Client, "_apply", lambda c, u: [] if u["type"] == withheld else apply(c, u))
    with pytest.raises(AssertionError):
        for seed in range(30):
            run_schedule(seed, Counter())

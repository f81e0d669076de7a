"""Intake on packets made by hand, against the store, and the six properties of a feed."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import tickcap as tc
from tickcap.itch import encode
from tickcap.live.drill import MS, SERVED, Drill, timed
from tickcap.live.intake import Handler
from tickcap.live.properties import FeedProperties, measure_properties
from tickcap.live.recovery import Limits, Request
from tickcap.wire.copies import Copies
from tickcap.wire.files import rec
from tickcap.wire.framing import mold

US, S = 1000, 10**9


def packet(seq, count=1, session="X", locate=1):
    """Each message bids for 100 shares, at a price equal to its number."""
    order = dict(locate=locate, stock=f"S{locate}", side="B", qty=100)
    adds = [encode("A", ref=n << 8 | locate, price=n, **order) for n in range(seq, seq + count)]
    return mold(session, seq, adds)


def play(story, properties=SERVED, until_us=5000, **limits):
    """A handler after (µs, number or packet) pairs, and the numbers that it applied."""
    applied = []
    handler = Handler(properties, 500 * US, Limits(**limits), lambda r: applied.extend(r["seq"]))
    for us, item in [*story, (until_us, None)]:
        while (due_ns := handler.deadline_ns) is not None and due_ns < us * US:
            handler.poll(due_ns)
        if item:
            handler.receive(packet(item) if isinstance(item, int) else item, us * US)
    return handler, applied


@pytest.mark.parametrize(
    ("story", "applied", "counts"),
    [
        ([(0, 1), (1, 3), (501, 2)], [1, 2, 3], {"reordered": 1}),
        ([(0, 1), (1, 3), (502, 2)], [1, 2, 3], {"gap": 1, "late": 1}),
        ([(0, 1), (1, 3)], [1], {"gap": 1}),
        ([(0, 1), (1, 1), (2, 2)], [1, 2], {"duplicate": 1}),
        ([(0, 1), (1, 3), (2, 3), (3, 2)], [1, 2, 3], {"reordered": 1, "duplicate": 1}),
        ([(0, 1), (1, 3), (600, 2), (700, 2)], [1, 2, 3], {"gap": 1, "late": 1, "duplicate": 1}),
        ([(0, 1), (1, mold("X", 4))], [1], {"gap": 2}),
        ([(0, 1), (1, mold("X", 3, end=True))], [1], {"gap": 1}),
        ([(0, packet(1, 3)), (1, packet(2, 3))], [1, 2, 3, 4], {"duplicate": 2}),
        ([(0, 1), (1, 3), (499, 5), (500, 2), (900, 4)], [1, 2, 3, 4, 5], {"reordered": 2}),
        ([(0, 1), (1, mold("X", 2**60, [b"D" * 19])), (2, 2), (999, 3)], [1, 2, 3], {}),
        ([(0, 1), (1, b"junk"), (2, packet(2)[:-1]), (3, 2)], [1, 2], {"malformed": 2}),
    ],
)
def test_an_unexpected_number_is_classed_when_its_wait_ends(story, applied, counts):
    handler, seen = play(story)
    assert seen == applied
    assert {key: n for key, n in handler.counts.items() if n and "asked" not in key} == counts
    assert handler.status("S1") == ("degraded" if counts.get("gap") and len(seen) == 1 else "live")


def test_the_wait_is_by_time_however_many_messages_pass():
    handler, applied = play([(0, 1), *((1, n) for n in range(3, 1000)), (400, 2)])
    assert applied == list(range(1, 1000)) and not handler.counts["gap"]


def test_overflowing_the_wait_declares_the_gap_at_once():
    handler, _ = play([(0, 1), *((1, n) for n in range(3, 30))], until_us=1, hold_bytes=1000)
    assert handler.counts["hold overflows"] == handler.counts["gap"] == 1
    assert handler.status("S1") == "degraded"


def test_two_messages_under_one_number_degrade_the_book():
    handler, _ = play([(0, 1), (1, 3), (2, packet(3, locate=2)), (3, 2)])
    assert handler.counts["conflicts"] == 1 and handler.status("S1") == "degraded"


@pytest.mark.parametrize("numbered_by", ["instrument", "book"])
def test_a_hole_delays_and_degrades_only_what_shares_its_numbers(numbered_by):
    story = [(0, 1), (1, packet(1, locate=2)), (2, 3), (3, packet(2, locate=2))]
    feed = replace(SERVED, numbered_by=numbered_by)
    assert len(play(story, feed, until_us=3)[0].levels("S2")[0]) == 2
    handler, _ = play(story, feed)
    assert (handler.status("S1"), handler.status("S2")) == ("degraded", "live")
    assert handler.requests == [Request(b"X".ljust(10), 1, 2, 1)]


def test_on_a_channels_numbers_a_gap_degrades_every_instrument():
    handler, _ = play([(0, 1), (1, packet(2, locate=2)), (2, 4)])
    assert {handler.status(symbol) for symbol in ("S1", "S2")} == {"degraded"}


def test_holes_that_mean_nothing_start_no_recovery():
    story = [(0, 1), (1, 5), (2, 9), (3, 7)]
    handler, applied = play(story, replace(SERVED, consecutive=False))
    assert applied == [1, 5, 7, 9] and handler.status("S1") == "live" and not handler.requests
    assert play(story)[0].requests
    handler, _ = play([*story, (900, 3)], replace(SERVED, consecutive=False))
    assert handler.status("S1") == "degraded"  # that hole did hide a message


def test_a_marked_restart_starts_from_empty_books_without_recovery():
    story = [(0, packet(1, 3)), (1, mold("X", 4, end=True)), (2, packet(1, session="Y")), (3, 3)]
    handler, applied = play(story)
    assert applied == [1, 2, 3, 1] and handler.levels("S1") == ([[1, 100]], [])
    assert handler.status("S1") == "live" and not handler.requests
    assert handler.counts["restarts"] == handler.counts["old session"] == 1
    handler, _ = play(story, replace(SERVED, restart_marker=None))
    assert handler.status("S1") == "degraded" and handler.requests == [(b"Y".ljust(10), None, 0, 0)]


def test_numbers_may_carry_on_under_a_new_name():
    story = [(0, 1), (1, packet(2, session="Y"))]
    handler, applied = play(story, replace(SERVED, restart_marker=None))
    assert applied == [1, 2] and handler.status("S1") == "live"


def test_a_restart_with_no_sign_but_its_numbers_is_not_taken_for_duplicates_for_long():
    story = [(0, packet(1, 50)), *((1000 * n, n) for n in range(1, 6))]
    handler, _ = play(story, silent_ns=3 * MS)
    assert handler.counts["restarts"] == 1 and handler.status("S1") == "degraded"


def test_heartbeats_tell_a_quiet_feed_from_a_silent_one():
    beats = [(0, 1), *((n * 10**6, mold("X", 2)) for n in range(1, 9))]
    assert play(beats, until_us=9 * 10**6)[0].status("S1") == "live"
    handler, _ = play(beats, until_us=12 * 10**6)
    assert handler.status("S1") == "stale" and handler.counts["silent"] == 1
    assert handler.receive(mold("X", 2), 12 * S) == [
        {"type": "status", "symbol": "S1", "state": "live", "ts": 0}
    ]
    ended = [(0, 1), (1, mold("X", 2, end=True))]
    assert play(ended, until_us=12 * 10**6)[0].status("S1") == "live"


def test_a_book_that_missed_messages_in_a_silence_is_not_live_until_it_has_them():
    handler, _ = play([(0, 1)], FeedProperties(retransmit_window=9), until_us=4 * 10**6)
    updates = handler.receive(packet(3), 4 * S) + handler.poll(4 * S + MS)
    assert [update["state"] for update in updates] == ["degraded"]
    assert handler.answer(packet(2), 4 * S + 2 * MS)[-1]["state"] == "live"


def test_a_heartbeat_without_a_number_shows_no_gap():
    handler, _ = play([(0, 1), (1, mold("X", 7))], replace(SERVED, heartbeat_numbers=False))
    assert handler.status("S1") == "live" and not handler.requests


def test_after_a_silence_only_a_snapshot_can_vouch_for_a_quiet_instrument():
    sent = [(0, packet(1)), (1, packet(1, locate=2)), (4 * S, packet(2, locate=2))]
    drill = Drill(sent, [sent], properties=replace(SERVED, numbered_by="instrument"))
    status = drill.handler.status
    assert drill.run(4 * S) and (status("S1"), status("S2")) == ("stale", "live")
    assert drill.run(6 * S) and status("S1") == "live"


def test_a_dead_line_is_seen_behind_a_live_one():
    handler = Handler()
    handler.receive(packet(1), 0, "A")
    handler.receive(packet(1), 0, "B")
    handler.receive(mold("X", 2), 2 * S, "A")
    assert handler.silent_lines(4 * S) == ["B"]


def test_with_no_service_a_mid_day_start_gives_partial_books_that_are_never_live():
    handler, applied = play([(0, 1000), (1, 1001), (900, 1002)], FeedProperties())
    assert applied == [1000, 1001, 1002] and len(handler.levels("S1")[0]) == 3
    assert handler.status("S1") == "degraded" and not handler.requests


def test_a_run_taken_as_arrays_gives_what_its_packets_give_one_by_one():
    session = tc.simulate(0.05, 3, 5, lines=[tc.Line.perfect()])
    one, singly = Handler(), []
    for time_ns, whole in timed(session.sent):
        singly += one.receive(whole, time_ns)
    (messages,), name = tc.arbitrate(session.lines), whole[:10]
    for size in (7, len(messages.seq)):
        many, together = Handler(), []
        for row in range(0, len(messages.seq), size):
            together += many.take(Copies(*messages.take(slice(row, row + size))[2:7]), 0, name)
        for symbol in one.symbols:
            ours, theirs = ([u for u in us if u["symbol"] == symbol] for us in (together, singly))
            assert ours[0]["state"] == theirs[0]["state"] == "live"
            assert ours[1:] == theirs[1:] and len(ours) > 10


def test_only_wanted_symbols_get_updates_and_a_newly_wanted_one_starts_from_its_book():
    handler = Handler(wanted=["S1"])
    updates = handler.receive(packet(1), 0) + handler.receive(packet(2, locate=2), 1)
    assert {update["symbol"] for update in updates} == {"S1"}
    said = handler.want(["S2", "unheard of"])
    assert [(u["symbol"], u.get("state", u["type"])) for u in said] == [
        ("S1", "stale"), ("S1", "gap"), ("S2", "snapshot"), ("S2", "trading"), ("S2", "live")
    ]  # fmt: skip
    assert said[2]["bids"] == [[2, 100]]
    assert handler.receive(packet(3), 2) == [] and handler.receive(packet(4, locate=2), 3)


@pytest.mark.parametrize("seed", range(5))
def test_late_and_duplicate_copies_are_counted_as_a_plain_set_counts_them(seed):
    dice, handler, seen, counts = random.Random(seed), Handler(hold_ns=0), set(), Counter()
    for us in range(300):
        first = dice.randint(1, 200)
        numbers = set(range(first, first + dice.randint(1, 4)))
        counts["duplicate"] += len(numbers & seen)
        counts["late"] += sum(n < max(seen, default=0) for n in numbers - seen)
        seen |= numbers
        handler.receive(packet(first, len(numbers)), us * US)
    assert {word: handler.counts[word] for word in counts} == counts


def test_damaged_packets_never_raise():
    sent, rng = timed(tc.simulate(0.02, rate=300).sent), random.Random(1)
    line = []
    for time_ns, whole in sent:
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        line.append((time_ns - sent[0][0], bytes(damaged) if rng.random() < 0.2 else whole))
    sent = [(time_ns - sent[0][0], whole) for time_ns, whole in sent]
    assert Drill(sent, [line]).run().handler.counts["malformed"]


@pytest.mark.parametrize("seed", [1, 2])
def test_the_stored_events_equal_the_live_paths_late_ones_aside(tmp_path, seed):
    faults = dict(loss=0.05, duplicates=0.02, reorder=0.1, reorder_ns=MS)
    lines = [tc.Line(**faults), tc.Line(**faults, delay_ns=400 * US)]
    session = tc.simulate(0.1, seed, 3, lines=lines, shared_loss=0.01)
    parts = []
    handler = Handler(tap=parts.append)
    Drill(timed(session.sent), [timed(line) for line in session.lines], handler).run()
    live, feed = np.concatenate(parts), tc.arbitrate(session.lines)
    tc.store(feed, tmp_path / "store")
    stored = tc.load(tmp_path / "store").sort_values("seq")
    late = np.concatenate([batch.seq[batch.wait > feed.hold_ns] for batch in feed])
    stored = stored[~stored.seq.isin(late)]
    assert len(late) > 10 and feed.report.missing > 10
    for name in ("seq", "ref", "ref2", "qty", "price", "locate"):
        assert stored[name].tolist() == live[name].tolist()
    assert stored.recv.astype("int64").tolist() == live["recv"].tolist()
    events = tc.normalise(feed)
    assert (events[~np.isin(events["seq"], late)] == live).all()
    counts = handler.counts
    assert (counts["late"], counts["duplicate"]) == (len(late), feed.report.duplicates)
    assert counts["gap"] - counts["late"] == feed.report.missing


def measured(packets):
    times = range(2**60, 2**60 + len(packets))
    return measure_properties(tc.Capture.of("a.rec", rec(list(zip(times, packets, strict=True)))))


def test_the_simulated_feeds_properties_are_measured_from_its_lines():
    found = measure_properties(tc.simulate(0.2, heartbeat_ns=20 * MS, loss=0.02).lines)
    assert found == {"numbered_by": "channel", "consecutive": True, "heartbeat_numbers": True}
    assert FeedProperties(**found) == FeedProperties()


def test_other_numberings_are_measured_and_what_is_unseen_is_left_out():
    each = [packet(n, locate=locate) for n in range(1, 20) for locate in (1, 2)]
    assert measured(each) == {"numbered_by": "instrument", "consecutive": True}
    assert measured([packet(n) for n in range(1, 99, 3)]) == {"consecutive": False}
    assert measured([packet(n) for n in range(1, 99) if n % 5]) == {}  # perhaps a bad line
    first = packet(1, 20)
    assert measured([first, packet(1, session="Y")])["restart_marker"] == "session"
    assert measured([first, packet(21, session="Y")])["restart_marker"] is None
    assert measured([first, mold("X", 0), mold("X", 21, end=True)])["heartbeat_numbers"] is False
    with pytest.raises(tc.TickcapError, match="no MoldUDP64 message"):
        measured([mold("X", 1)])


def test_real_packets_show_nasdaqs_numbering(shared):
    found = measure_properties(next((shared / "mold/nasdaq").glob("*Multiple.Packets.pcap")))
    assert found == {"numbered_by": "channel", "consecutive": True}


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (FeedProperties, {"numbered_by": "symbol"}),
        (FeedProperties, {"retransmit_window": -1}),
        (FeedProperties, {"snapshot_number": True}),
        (Limits, {"snapshot_ns": 0}),
        (Handler, {"hold_ns": -1}),
    ],
)
def test_a_bad_setting_is_refused(make, setting):
    with pytest.raises(tc.TickcapError, match="must"):
        make(**setting)

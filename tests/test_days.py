"""Generated days against what was sent. `DAYS=5000 make test ARGS="-k days"` tries more."""

import os
import random

import days
import pandas as pd
import pytest

import tickcap as tc

DAYS = int(os.environ.get("DAYS", 60))


def found(feed):
    """Each stream's messages, missing numbers and restarts, as `days.Channel` has them."""
    streams = {}
    for m in feed:
        rows = enumerate(zip(m.seq.tolist(), m.recv.tolist(), strict=True))
        streams.setdefault(m.stream, []).extend((m.epoch, n, m.payload(i), t) for i, (n, t) in rows)
    return sorted(
        days.Channel(
            [row[:3] for row in streams.get(name, [])],
            [(gap.epoch, n) for gap in stream.holes for n in range(gap.first, gap.last + 1)[:9999]],
            stream.restarts,
            [row[3] for row in streams.get(name, [])],
        )
        for name, stream in feed.report.streams.items()
    )


def check(day, captures, **options):
    ours, sent = found(tc.arbitrate(captures, **options)), sorted(day.channels)
    assert [each[:3] for each in ours] == [each[:3] for each in sent], day.traits


@pytest.mark.parametrize("seed", range(DAYS))
@pytest.mark.parametrize("feed", ["MoldUDP64", "OPRA"])
def test_a_day_is_what_was_sent_in_any_order_of_files_and_size_of_batch(feed, seed):
    day, rng = days.day(seed, feed), random.Random(seed)
    captures = day.captures(rng.choice([900, 1 << 20]))
    check(day, rng.sample(captures, len(captures)))


def tables(folder):
    """A store's rows and gaps by channel, less the names and times of whichever came first."""
    events, gaps = tc.load(folder).drop(columns="recv"), pd.read_parquet(folder / "meta/gaps")
    events["epoch"], found = tc.load(folder, columns=["epoch"])["epoch"], []
    for name, rows in events.groupby("stream"):
        missing = gaps[gaps["stream"] == name][["epoch", "first", "last"]].values.tolist()
        found.append((rows.drop(columns="stream").to_csv(index=False), sorted(missing)))
    return sorted(found)


def stored_apart_and_together(folder, day, seed):
    captures = day.captures()
    tc.store(captures, folder / "together")
    random.Random(seed).shuffle(captures)
    # MoldUDP64's heartbeats do not say which feed a new store is for.
    captures.sort(key=lambda capture: not tc.arbitrate(capture).report.messages)
    for capture in captures:
        tc.store(capture, folder / "apart")
    assert tc.store(captures, folder / "apart").added == 0
    return tables(folder / "apart"), tables(folder / "together")


@pytest.mark.parametrize("seed", range(DAYS // 6))
@pytest.mark.parametrize("feed", ["MoldUDP64", "OPRA"])
def test_files_stored_one_by_one_give_the_tables_that_they_give_together(tmp_path, feed, seed):
    day = days.day(seed, feed, start_ns=days.T0)
    apart, together = stored_apart_and_together(tmp_path, day, seed)
    assert apart == together, day.traits
    assert len(tc.load(tmp_path / "apart")) == sum(len(each.messages) for each in day.channels)

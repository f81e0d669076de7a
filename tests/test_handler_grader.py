"""The graders of "Build the handler": the page's solutions, each with one mistake put in."""

# ruff: noqa: E501

import re
from pathlib import Path
from random import Random

import pytest

from tickcap.itch import encode
from tickcap.live.intake import Handler
from tickcap.teach import handler_grader as grader
from tickcap.wire.framing import mold

PAGE = (Path(__file__).parents[1] / "notebooks/build-the-handler.md").read_text("utf-8")


def grade(name, *edits):
    source = re.findall(rf"(?s)(class {name}:.*?)\n\n(?:assert )?grader", PAGE)[-1]
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    exec(source, scope := {"__name__": "learner"})
    return getattr(grader, name.lower())(scope[name])


EARLIEST, NOTE = "min(self.held.values())", "self.held.setdefault(number, now)"
FITS = "not rest or rest[-1][0] == last + len(rest)"
MISTAKES = [
    ("Reorder", "with no wait", "waited > self.hold", "True"),
    ("Reorder", "without releasing", "self.next = first + 1", "self.next = first + 1; break"),
    ("Reorder", "keeping a duplicate", "number >= self.next", "True"),
    ("Reorder", "passing on a duplicate", "return out + self.poll(now)", "return out + [number] * (number < self.next) + self.poll(now)"),
    ("Reorder", "no timer", "waited > self.hold", "False"),
    ("Reorder", "exactly the hold", "waited > self.hold", "waited >= self.hold"),
    ("Reorder", "waiting too long", "waited > self.hold", "waited > self.hold + 1"),
    ("Reorder", "exactly `room`", "> self.room", ">= self.room"),
    ("Reorder", "more than `room`", "> self.room", "> self.room + 1"),
    ("Reorder", "holding back", "self.next in self.held", "False"),
    ("Reorder", "order of their arrival", "return out + self.poll(now)", "return [number]"),
    ("Reorder", "each number", "[gap] if", "[(n, n) for n in range(self.next, first)] if"),
    ("Reorder", "before it closes", "del self.held[first]", "del self.held[first]; self.held = dict.fromkeys(self.held, now)"),
    ("Reorder", "one hole a call", "self.held and self.ready(now)", "self.held and (self.next in self.held or not out and self.ready(now))"),
    ("Reorder", "counting the room", "out += [gap] if first > self.next else []", "if first == 1 and len(self.held) > self.room: out.append((1, 1)); del self.held[1]; self.next = 2; continue\n            out += [gap] if first > self.next else []"),
    ("Reorder", "at each arrival", EARLIEST, "max(self.held.values())"),
    ("Reorder", "duplicate restart", NOTE, "self.held[number] = now"),
    ("Reorder", "from the next number", EARLIEST, "self.held[min(self.held)]"),
    ("Reorder", "one timer", NOTE, "self.held[number] = min([now, *self.held.values()])"),
    ("Reorder", "late message", "out = self.poll(now)", "out = []"),
    ("Reorder", "more than `room`", "len(self.held) > self.room", "False"),
    ("Joiner", "new total", "number, qty", "number, qty + self.book.get(price, 0)"),
    ("Joiner", "total is 0", " if q}", "}"),
    ("Joiner", "before any snapshot", "None, {}, []", "0, {}, []", "self.last is None and ", ""),
    ("Joiner", "across a hole", " or number > self.last + 1", "", "== self.last + 1", "> self.last"),
    ("Joiner", "before the snapshot", "self.buffer.append((number, price, qty))", "pass"),
    ("Joiner", "all of the buffer", "u[0] > last", "u[0] >= last"),
    ("Joiner", "merging", "dict(levels)", "self.book | levels"),
    ("Joiner", "does not reach", FITS, "True", "self.update(*update)", "self.book[update[1]] = update[2]; self.last = update[0]"),
    ("Joiner", "throwing the buffer", FITS, f"{FITS}; self.buffer = []"),
    ("Joiner", "applying an update that the book", "elif number == self.last + 1", "else"),
    ("Joiner", "nothing in the buffer", "not rest or", "rest and"),
    ("Joiner", "comes next for a hole", "number > self.last + 1", "number > self.last"),
    ("Joiner", "includes for a hole", "number > self.last + 1", "number != self.last + 1"),
    ("Joiner", "showed the gap", "self.last = None\n            self.buffer.append((number, price, qty))", "self.buffer += [(number, price, qty)] * (self.last is None); self.last = None"),
    ("Joiner", "replaying", "self.buffer = []\n        for", "self.book |= {p: q for n, p, q in self.buffer if n <= last}; self.buffer = []\n        for"),
    ("Joiner", "second hole", "rest[-1][0] == last + len(rest)", "rest[0][0] == last + 1", "self.update(*update)", "self.last, self.book[update[1]] = update[::2]"),
    ("Joiner", "snapshot covers", FITS, f"({FITS}) and all(b[0] - a[0] == 1 for a, b in zip(self.buffer, self.buffer[1:]))"),
    ("Joiner", "slow snapshot", "self.last is None and fits", "fits"),
    ("Conflator", "twice", "values()), {}", "values()), self.queue"),
    ("Conflator", "not conflating", "update[:3]", "update"),
    ("Conflator", "without the price", "update[:3]", "update[:2]"),
    ("Conflator", "without the side", "update[:3]", "update[:3:2]"),
    ("Conflator", "without the symbol", "update[:3]", "update[1:3]"),
    ("Conflator", "conflating trades", "object()", "update[:3]"),
    ("Conflator", "equal trades", "object()", "update"),
    ("Conflator", "halts", 'in ("bid", "ask")', '!= "trade"'),
    ("Conflator", "old one's place", "self.queue.pop(key, None)", "pass"),
    ("Conflator", "total of 0", "list(self.queue.values())", "[u for u in self.queue.values() if u[3] or u[1] == 'halt']"),
    ("Conflator", "queue is full", ">= self.room", "> self.room"),
    ("Conflator", "too soon", ">= self.room", ">= self.room - 1"),
    ("Conflator", "not sending", "return frame", "return []"),
    ("Conflator", "replacement", " and key not in self.queue", ""),
    ("Conflator", "after a refusal", "self.cut = True", "pass"),
]  # fmt: skip


@pytest.mark.parametrize("name", ["Reorder", "Joiner", "Conflator"])
def test_the_pages_solution_passes_and_an_empty_class_is_accused_of_nothing(name):
    assert grade(name)
    methods = dict.fromkeys(["__init__", "receive", "snapshot", "put"], lambda *_: None)
    verdict = str(getattr(grader, name.lower())(type(name, (), methods)))
    assert "yours:    nothing" in verdict and "mistake" not in verdict


@pytest.mark.parametrize("case", MISTAKES, ids=lambda case: f"{case[0]}: {case[1]}")
def test_a_classic_mistake_is_named(case):
    name, words, *edits = case
    assert words in str(grade(name, *edits)).splitlines()[1]


def test_every_mistake_that_can_be_named_is_made_above():
    tables = {"Reorder": grader._REORDER, "Joiner": grader._JOIN, "Conflator": grader._CONFLATE}
    for name, table in tables.items():
        for _, _, mistake in table:
            assert any(its == name and words in mistake for its, words, *_ in MISTAKES), mistake


@pytest.mark.parametrize(
    "case",
    [
        ("Reorder", "first - 1", "first"),
        ("Reorder", "self.next = first + 1", "self.next = first + 2"),
        ("Joiner", "if q}", "if q > 5}"),
        ("Conflator", "return True", "return None"),
    ],
)
def test_a_failure_that_no_classic_mistake_gives_is_not_blamed_on_one(case):
    verdict = grade(*case)
    assert not verdict and "mistake" not in str(verdict)


def test_the_settings_of_the_named_scenarios_cannot_be_assumed():
    assert not grade("Reorder", "> self.hold", "> 500")
    assert not grade("Reorder", "> self.room", "> 3")
    assert not grade("Conflator", ">= self.room", ">= 3")


def test_a_fault_that_no_scenario_shows_is_found_at_random_and_cut_down():
    verdict = str(grade("Reorder", "out.append(first)", "out.append(first % 9)"))
    assert "A random one fails" in verdict and verdict.count("->") <= 3


def test_an_endless_loop_is_stopped():
    assert "still running" in str(grade("Reorder", "del self.held[first]", "continue"))


@pytest.mark.parametrize("seed", range(20))
def test_the_model_passes_on_what_the_packages_handler_applies(seed):
    dice, applied, passed = Random(seed), [], []
    handler = Handler(hold_ns=500, tap=lambda records: applied.extend(records["seq"].tolist()))
    model = grader.ModelReorder(500, 99)
    for now in sorted(dice.choices(range(1, 3000, 50), k=25)):
        number = dice.randint(1, 4 + now // 200)
        handler.receive(mold("X", number, [encode("S")]), now)
        passed += [n for n in model.receive(now, number) if not isinstance(n, tuple)]
        assert applied == passed

"""Grades the three classes of "Build the handler", which has their specification.

A script is a list of calls, played to the learner's class and to a model. It is written as a short
story. Each classic mistake has a story, and the answer that the mistake gives to its last call. The
mistake is named only to a learner who is right until that call, and then gives that very answer.
Random scripts follow, with other settings too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

from tickcap.teach.checks import GENERATED, Verdict, same, verdict
from tickcap.teach.grader import HOLD, play, shrink

Script = list[tuple[Any, ...]]  # each call is a method's name and its arguments
Mistakes = list[tuple[str, Any, str]]  # a story, a wrong answer, and the mistake that gives it
ROOM = 3  # small, so that a story of four calls can fill it


class ModelReorder:
    def __init__(self, hold: int, room: int) -> None:
        self.hold, self.room, self.next = hold, room, 1
        self.held: dict[int, int] = {}  # when each came

    def receive(self, now: int, number: int) -> list[Any]:
        out = self.poll(now)
        if number >= self.next:
            self.held.setdefault(number, now)
        return out + self.poll(now)

    def poll(self, now: int) -> list[Any]:
        out: list[Any] = []
        for number in sorted(self.held):
            if number > self.next:
                if now - min(self.held.values()) <= self.hold and len(self.held) <= self.room:
                    break
                out.append((self.next, number - 1))
            out.append(number)
            self.next = number + 1
            del self.held[number]
        return out


class ModelJoiner:
    """Unlike the page's solution, it keeps every update, and works the book out afresh."""

    def __init__(self) -> None:
        self.last, self.book = -1, dict[int, int]()
        self.heard: dict[int, tuple[int, int]] = {}

    def update(self, number: int, price: int, qty: int) -> dict[int, int] | str:
        self.heard[number] = price, qty
        return self._view()

    def snapshot(self, last: int, levels: dict[int, int]) -> dict[int, int] | str:
        if self._view() == "degraded":
            self.last, self.book = last, levels
        return self._view()

    def _view(self) -> dict[int, int] | str:
        later = [change for number, change in self.heard.items() if number > self.last]
        if self.last < 0 or max([self.last, *self.heard]) != self.last + len(later):
            return "degraded"
        return {price: qty for price, qty in (self.book | dict(later)).items() if qty}


class ModelConflator:
    def __init__(self, room: int) -> None:
        self.room, self.open, self.queue = room, True, list[Any]()

    def put(self, update: tuple[str, str, int, int]) -> bool:
        kept = [old for old in self.queue if old[:3] != update[:3] or old[1] not in ("bid", "ask")]
        self.open &= len(kept) < self.room
        if self.open:
            self.queue = [*kept, update]
        return self.open

    def flush(self) -> list[Any]:
        frame, self.queue = self.queue, []
        return frame


def _arrivals(story: str) -> Script:
    """In "0:2 600", number 2 comes at time 0 and the timer rings at 600."""
    steps = [[int(part) for part in step.split(":")] for step in story.split()]
    return [("receive" if len(step) == 2 else "poll", *step) for step in steps]


_REORDER: Mistakes = [
    ("0:1", [], "holding back a message that came in its turn"),
    ("0:2", [2], "passing messages on in the order of their arrival"),
    ("0:2", [(1, 1), 2], "declaring a gap with no wait"),
    ("0:2 1:3 10:1", [1], "filling a hole without releasing what waited behind it"),
    ("0:1 10:1", [1], "passing on a duplicate"),
    ("0:1 10:1 9000", [1], "keeping a duplicate of a message that has passed"),
    ("0:2 9000", [], "no timer: a hole before a lull must become a gap too"),
    ("0:4 9000", [(1, 1), (2, 2), (3, 3), 4], "a gap for each number, not one for the hole"),
    ("0:2 500", [(1, 1), 2], "giving up too soon: a wait of exactly the hold time is in time"),
    ("0:2 501", [], "waiting too long: the hold time has gone by"),
    ("0:2 400:3 600", [], "restarting the clock at each arrival"),
    ("0:2 400:2 600", [], "letting a duplicate restart the clock"),
    ("0:3 400:2 600", [], "timing a hole from the next number, and not the first to show it"),
    ("0:2 10:4 400:1 600", [], "starting a hole's clock only when the hole before it closes"),
    ("0:2 400:4 600", [(1, 1), 2, (3, 3), 4], "one timer for all holes, which cuts a wait short"),
    ("0:2 10:4 600", [(1, 1), 2], "giving up one hole a call, when several are overdue"),
    ("0:2 600:1", [1, 2], "taking a late message, because the timer had not yet rung"),
    ("0:2 1:3 2:4", [(1, 1), 2, 3, 4], "giving up too soon: exactly `room` messages may be held"),
    ("0:2 1:3 2:4 3:5", [], "holding more than `room` messages"),
    ("0:2 1:3 2:4 3:1", [(1, 1), 2, 3, 4], "counting the room before releasing what can go"),
]
_STREAM = [(10, 5), (10, 8), (11, 7), (10, 0), (12, 2)]  # each update's price and shares


def _joins(story: str, stream: list[tuple[int, int]] = _STREAM) -> Script:
    """In "S1 3", a snapshot of the book after update 1 comes, and then update 3."""
    script: Script = []
    for step in story.split():
        n = int(step.lstrip("S"))
        book = {price: qty for price, qty in dict(stream[:n]).items() if qty}
        script.append(("snapshot", n, book) if "S" in step else ("update", n, *stream[n - 1]))
    return script


_JOIN: Mistakes = [
    ("S2", "degraded", "refusing a snapshot, with nothing in the buffer"),
    ("S2 3", "degraded", "taking the update that comes next for a hole"),
    ("S1 2", {10: 13}, "adding an update to its level, when it is the new total"),
    ("S3 4", {10: 0, 11: 7}, "keeping a level whose total is 0"),
    ("1", {10: 5}, "calling a book live before any snapshot"),
    ("S1 3", {10: 5, 11: 7}, "applying an update across a hole, and showing the book as live"),
    ("3 S2", {10: 8}, "losing the updates that came before the snapshot"),
    ("S1 3 S2", {10: 8}, "forgetting to buffer the update that showed the gap"),
    ("3 S3", "degraded", "refusing a snapshot that includes all of the buffer"),
    ("1 S2", {10: 5}, "replaying updates that the snapshot includes"),
    ("S3 5 S5", {10: 8, 11: 7, 12: 2}, "merging the snapshot into the old book"),
    ("3 S1", {10: 5, 11: 7}, "joining a snapshot that does not reach the buffer"),
    ("2 5 S1", {10: 8, 12: 2}, "checking only the buffer's first number, not for a second hole"),
    ("3 S1 S2", {10: 8}, "throwing the buffer away with a snapshot that is refused"),
    ("1 3 4 S3", "degraded", "refusing for a hole that the snapshot covers"),
    ("S3 1", {10: 5, 11: 7}, "applying an update that the book already includes"),
    ("S3 1", "degraded", "taking an update that the book already includes for a hole"),
    ("S1 2 S1", {10: 5}, "letting a slow snapshot replace a live book"),
]
_UPDATES = {
    "bid": ("X", "bid", 10, 5), "newer": ("X", "bid", 10, 8), "gone": ("X", "bid", 10, 0),
    "lower": ("X", "bid", 9, 5), "ask": ("X", "ask", 10, 5), "other": ("Y", "bid", 10, 5),
    "trade": ("X", "trade", 10, 5), "bigger": ("X", "trade", 10, 8), "halt": ("X", "halt", 0, 0),
}  # fmt: skip


def _puts(story: str) -> Script:
    """In "bid |", the update of that name is put, and the queue is flushed."""
    return [("flush",) if word == "|" else ("put", _UPDATES[word]) for word in story.split()]


def _frame(names: str) -> list[Any]:
    return [_UPDATES[name] for name in names.split()]


_CONFLATE: Mistakes = [
    ("bid |", [], "not sending what was queued"),
    ("bid | |", _frame("bid"), "sending a frame twice: a flush empties the queue"),
    ("bid newer |", _frame("bid newer"), "not conflating: only a level's newest total should go"),
    ("bid lower |", _frame("lower"), "a key without the price: one level replaces another"),
    ("bid ask |", _frame("ask"), "a key without the side: an ask replaces a bid"),
    ("bid other |", _frame("other"), "a key without the symbol: one stock replaces another"),
    ("trade bigger |", _frame("bigger"), "conflating trades, which loses volume"),
    ("trade trade |", _frame("trade"), "taking two equal trades for one"),
    ("halt halt |", _frame("halt"), "conflating halts, which are events"),
    ("bid trade newer |", _frame("newer trade"), "leaving the new total in the old one's place"),
    ("bid | newer gone |", [], "dropping a total of 0, which leaves the level on the screen"),
    ("trade trade trade", False, "refusing too soon: exactly `room` updates fit"),
    ("trade trade trade bigger", True, "accepting an update when the queue is full"),
    ("bid trade trade newer", False, "refusing a replacement, which needs no room"),
    ("trade trade trade trade | bid", True, "carrying on after a refusal, which hides the loss"),
]


def reorder(make: Callable[..., Any]) -> Verdict:
    """Grade `Reorder(hold, room)`, with `receive(now, number)` and `poll(now)`."""

    def random(dice: Random) -> tuple[tuple, Script]:
        # Multiples of half the hold, give or take 1, so that waits fall on each side of it.
        times = sorted(dice.choice((0, 1, 250)) + 250 * dice.randrange(6) for _ in range(12))
        steps = (f"{now}:{dice.randint(1, 9)}" if dice.random() < 0.7 else now for now in times)
        settings = dice.choice((HOLD, HOLD // 2)), dice.randint(1, 5)
        return settings, _arrivals(" ".join(map(str, steps)))

    return verdict(make, _faults(make, ModelReorder, (HOLD, ROOM), _arrivals, _REORDER, random))


def joiner(make: Callable[..., Any]) -> Verdict:
    """Grade `Joiner()`, with `update(number, price, qty)` and `snapshot(last, levels)`."""

    def random(dice: Random) -> tuple[tuple, Script]:
        stream = [(dice.randint(10, 13), dice.randrange(5)) for _ in range(8)]
        steps = [dice.choice([f"{n}", f"{n} S{dice.randrange(9)}", ""]) for n in range(1, 9)]
        return (), _joins(" ".join(steps), stream)

    return verdict(make, _faults(make, ModelJoiner, (), _joins, _JOIN, random))


def conflator(make: Callable[..., Any]) -> Verdict:
    """Grade `Conflator(room)`, with `put(update)` and `flush()`."""

    def random(dice: Random) -> tuple[tuple, Script]:
        story = " ".join(dice.choices([*_UPDATES, *"|||", "bid", "newer"], k=12))
        return (dice.randint(1, 5),), _puts(f"{story} |")

    return verdict(make, _faults(make, ModelConflator, (ROOM,), _puts, _CONFLATE, random))


def _faults(
    make: Any,
    model: type,
    usual: tuple[int, ...],
    script_of: Callable[[str], Script],
    mistakes: Mistakes,
    random: Callable[[Random], tuple[tuple, Script]],
) -> Iterator[str]:
    """The stories that fail, with the `usual` settings, and then the random scripts."""

    def fails(settings: tuple[int, ...], script: Script) -> Any:
        theirs = model(*settings)
        due = (getattr(theirs, method)(*arguments) for method, *arguments in script)
        return play(make, settings, script, due)

    faults = {story: fails(usual, script_of(story)) for story, _, _ in mistakes}
    score = f"It passes {[*faults.values()].count(None)} of {len(faults)} scenarios."
    for story in filter(faults.get, faults):
        got, words = faults[story]
        likely = [name for its, wrong, name in mistakes if its == story and same(got, wrong)]
        is_named = likely and not fails(usual, script_of(story)[:-1])
        yield score + (f"\nThe likely mistake is {likely[0]}." if is_named else "") + f"\n\n{words}"
    for settings, script in map(random, map(Random, range(GENERATED))):
        if fails(settings, script):
            script = shrink(script, partial(fails, settings))
            yield f"{score} A random one fails.\n\n{fails(settings, script).words}"

"""Grades the parser, arbiter and delta coder of "Build the capture", which has their specification.

The package's own parser and arbiter say what is right. A failure is shown by its smallest case:
packets and columns are tried shortest first, and a wire scenario is shrunk until no part can go.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import cache, partial
from random import Random
from typing import Any

import numpy as np

from tickcap.arbiter import Arbiter
from tickcap.teach.checks import GENERATED, FunctionCheck, Verdict, compare, function, verdict
from tickcap.teach.words import spell
from tickcap.wire.copies import ANNOUNCED, copies_in
from tickcap.wire.framing import mold

# The packets of a scenario: each one's time in µs, first number and count.
Script = tuple[tuple[int, int, int], ...]
HOLD = 500  # µs, in the named scenarios. Random ones vary it, so that it cannot be assumed

SCENARIOS: dict[str, Script] = {
    "in order": ((0, 1, 1), (10, 2, 2)),
    "two clean lines": ((0, 1, 1), (2, 1, 1), (10, 2, 1), (12, 2, 1)),
    "the other line fills a hole": ((0, 1, 1), (10, 3, 1), (11, 3, 1), (20, 2, 1)),
    "overlapping packets": ((0, 1, 3), (1, 1, 2), (2, 3, 3)),
    "joined mid-day": ((0, 100, 1), (10, 101, 1)),
    "the other line starts earlier": ((0, 5, 1), (2, 3, 4)),
    "the capture ends in a hole": ((0, 1, 1), (10, 3, 1)),
    "a copy comes just in time": ((0, 1, 1), (10, 3, 1), (510, 2, 1)),
    "a copy comes late": ((0, 1, 1), (10, 3, 1), (300, 4, 1), (511, 2, 1)),
    "only a heartbeat shows a loss": ((0, 1, 1), (10, 4, 0)),
    "a heartbeat starts the clock": ((0, 1, 1), (10, 3, 0), (511, 2, 1)),
    "a heartbeat comes first": ((0, 3, 0), (10, 4, 1), (20, 3, 1)),
    "two holes, two clocks": ((0, 1, 1), (1, 3, 1), (499, 5, 1), (502, 6, 1), (503, 4, 1)),
    "the second hole's clock runs on": ((0, 1, 1), (1, 3, 1), (2, 5, 1), (400, 2, 1), (503, 4, 1)),
    "a hole splits and grows": ((0, 1, 1), (1, 5, 1), (200, 3, 1), (300, 8, 0), (502, 8, 0)),
}


def parser(parse: Callable[[bytes], Any]) -> Verdict:
    """Grade `parse(packet)`, which returns `(first, messages)` or raises ValueError."""
    return _packets()(parse)


def arbiter(make: Callable[[int], Any]) -> Verdict:
    """Grade a class whose objects have `receive(now, first, messages)` and `finish()`."""

    def smallest(hold: int, scripts: list[Script]) -> str:
        fails = partial(_replay, make, hold)
        script = min((shrink(script, fails, _lower) for script in scripts), key=len)
        return f"The smallest failing case is\n\n{fails(script).words}"

    def faults() -> Iterator[str]:
        failed = {name: script for name, script in SCENARIOS.items() if _replay(make, HOLD, script)}
        score = f"It passes {len(SCENARIOS) - len(failed)} of {len(SCENARIOS)} named scenarios."
        for name in failed:
            yield f'{score}\nIt fails "{name}".\n{smallest(HOLD, [*failed.values()])}'
        for hold, script in map(_random_script, map(Random, range(GENERATED))):
            if _replay(make, hold, script):
                yield f"{score}\nA random one fails.\n{smallest(hold, [script])}"

    return verdict(make, faults())


def encoder(encode: Callable[[list[int]], Any]) -> Verdict:
    """Grade `encode(values)`, which returns the bytes of their zigzag deltas."""
    return _columns()(encode)


def decoder(decode: Callable[[bytes], Any]) -> Verdict:
    """Grade `decode(data)`, which returns the values that `encode` was given."""
    cases = [c._replace(arguments=(c.result,), result=c.arguments[0]) for c in _columns().cases]
    return FunctionCheck(cases)(decode)


@cache
def _packets() -> FunctionCheck:
    """Sound packets, and then each short one cut at every byte, and with a byte to spare."""

    def parsed(packet: bytes) -> Any:
        if not (copies := copies_in(packet)):
            return ValueError
        carried = np.flatnonzero(copies.size != ANNOUNCED).tolist()
        return int(copies.seq[0]), [*map(copies.payload, carried)]

    def generate(rng: np.random.Generator) -> tuple[bytes]:
        messages = [rng.bytes(size) for size in rng.integers(6, size=rng.integers(1, 5))]
        return (mold(rng.bytes(10), int(rng.integers(1, 2**48)), messages),)

    def show(packet: bytes) -> str:
        header = (packet[:10].hex(), packet[10:18].hex(), packet[18:20].hex())
        blocks = spell(packet[20:]) if packet[20:] else ""
        return f"a packet of length {len(packet)}: {' '.join(header)} {blocks}".rstrip(": ")

    bodies = [[], [b"a"], [b""], [b"a", b"bc"], [b"", b"a"], [b"a" * 256], [b""] * 256]
    sound = [mold("GRADER", first, body) for first in (1, 2**16, 2**32, 2**63) for body in bodies]
    sound += [mold("GRADER", 1, end=True), mold(b"\xff" * 10, 1, [b"\xff"])]
    short = [packet for packet in sound if len(packet) < 256]  # the long ones add only time
    corrupt = [packet[:size] for packet in short for size in range(len(packet))]
    corrupt += [packet + b"a" for packet in short]
    first = function(parsed, zip(sound), generate, show)
    return FunctionCheck(first.cases + function(parsed, zip(corrupt), show=show).cases)


@cache
def _columns() -> FunctionCheck:
    """Every pair of awkward values, and random columns whose steps are of every size."""

    def encoded(values: list[int]) -> bytes:
        data = b""
        for before, value in itertools.pairwise([0, *values]):
            folded = 2 * abs(value - before) - (value < before)
            *more, last = (folded >> at & 127 for at in range(0, folded.bit_length() or 1, 7))
            data += bytes([*(group | 128 for group in more), last])
        return data

    def generate(rng: np.random.Generator) -> tuple[list[int]]:
        return ([int(rng.integers(2**bits)) for bits in rng.integers(63, size=rng.integers(3, 7))],)

    # Steps between these lie each side of a byte's limit, and beyond a float's and an int64's.
    edges = (0, 1, 63, 64, 65, 8192, 2**32, 1_790_602_200_000_000_001, 2**64 - 1)
    columns = [[*values] for n in (0, 1, 2) for values in itertools.product(edges, repeat=n)]
    return function(encoded, zip(columns), generate)


def _messages(first: int, count: int) -> list[bytes]:
    return [b"m%d" % number for number in range(first, first + count)]


@cache
def _due(hold: int, script: Script) -> list[list[tuple[int, bytes | None]]]:
    """What the package's arbiter passes on at each packet, and then at the end."""
    real, steps, start = Arbiter(first=script[0][1]), [], script[0][1]
    for packet in [*script, None]:
        if packet:
            now, first, count = packet
            batches = [real.deliver(now, hold)]
            real.add(copies_in(mold("GRADER", first, _messages(first, count)), now))  # type: ignore[arg-type]
            batches.append(real.deliver(now, hold))
        else:
            batches = [real.finish()]
        passed = {
            int(n): batch.payload(row) for batch in batches for row, n in enumerate(batch.seq)
        }
        steps.append([(number, passed.get(number)) for number in range(start, real.next or 0)])
        start = real.next or 0
    return steps


def _replay(make: Callable[[int], Any], hold: int, script: Script) -> Any:
    calls = [("receive", now, first, _messages(first, count)) for now, first, count in script]
    return play(make, (hold,), [*calls, ("finish",)], _due(hold, script))


def play(make: Any, settings: tuple[int, ...], calls: list[Any], due: Iterable[Any]) -> Any:
    """Call the methods of a new object. The first `Fault`, if any, tells the story up to it."""
    made = cache(partial(make, *settings))  # by the first call, so that an error in it is caught
    story = [f"{getattr(make, '__name__', 'make')}({', '.join(map(str, settings))})"]

    def yours(method: str, arguments: list[Any]) -> Any:
        return getattr(made(), method)(*arguments)

    for (method, *arguments), answer in zip(calls, due, strict=True):
        story.append(f"{method}({', '.join(map(repr, arguments))})")
        call = partial(yours, method, deepcopy(arguments))
        if fault := compare(make, call, answer, partial("\n".join, story)):
            return fault
        story[-1] += f" -> {answer!r}"
    return None


def _random_script(dice: Random) -> tuple[int, Script]:
    """A hold, and two lossy lines that batch the same messages differently, with delays near it."""
    packets: list[tuple[int, int, int]] = []
    hold, start = dice.choice((HOLD, HOLD // 2)), dice.choice((1, 1, 7))
    for _ in "AB":  # each sends eight messages, 125 µs apart, so that a hold spans a few
        first = start
        while first < start + 8:
            count, delay = dice.choice((0, 1, 1, 2, 3)), dice.choice((0, 1, 250, 500, 501))
            if not packets or dice.random() < 0.6:  # so lossy that both lines often lose a number
                packets.append((125 * (first - start + count) + delay, first, count))
            first += count
    return hold, tuple(sorted(packets, key=lambda packet: packet[0]))


def shrink(script: Any, fails: Any, lower: Callable[[Any], Iterable[Any]] = lambda _: ()) -> Any:
    """Drop a step of a failing script, or take a `lower` one, for as long as it still fails."""
    shorter = (script[:at] + script[at + 1 :] for at in range(len(script)) if len(script) > 1)
    smaller = next(filter(fails, itertools.chain(shorter, lower(script))), None)
    return shrink(smaller, fails, lower) if smaller else script


def _lower(script: Script) -> Iterator[Script]:
    """Scripts with lower times, numbers or counts.

    None has a new heartbeat or a new tie in time, which would hide the fault behind another rule.
    """
    # Lower one value, or all in its column that are as high, by all it can spare, or half of
    # that, or a quarter... A time can go down to 0, and a number or a count to 1.
    table = np.array(script, np.int64)
    least_pauses = np.diff(table[:, 0]).clip(max=1)
    for column, floor in enumerate((0, 1, 1)):
        for row, spare in enumerate((table[:, column] - floor).clip(min=0).tolist()):
            for rows in (table[:, column] >= table[row, column], row):
                for halvings in range(spare.bit_length()):
                    lower = table.copy()
                    lower[rows, column] -= spare >> halvings
                    if (np.diff(lower[:, 0]) >= least_pauses).all():
                        yield tuple(map(tuple, lower.tolist()))

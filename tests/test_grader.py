"""The grader of "Build the capture", on right solutions in several styles and likely wrong ones."""

import heapq
import inspect
import io
import itertools
import re
import struct
import sys
from collections import deque

import copies
import plain
import pytest

from tickcap.teach import grader


def with_slip(solution, old, new):
    """The same function or class, with one slip."""
    source, names = inspect.getsource(solution), dict(globals())
    assert old in source
    exec(source.replace(old, new), names)
    return names[solution.__name__]


def parse_with_struct(packet):
    if len(packet) < 20:
        raise ValueError("no header")
    first, count = struct.unpack_from(">QH", packet, 10)
    messages, at = [], 20
    for _ in range(0 if count == 0xFFFF else count):
        size = int.from_bytes(packet[at : at + 2], "big")
        messages.append(packet[at + 2 : at + 2 + size])
        at += 2 + size
    if at != len(packet):
        raise ValueError("wrong length")
    return first, messages


def parse_as_a_stream(packet):
    stream = io.BytesIO(packet)

    def take(size):
        if len(data := stream.read(size)) < size:
            raise ValueError
        return bytearray(data)

    _, first, count = (int.from_bytes(take(size)) for size in (10, 8, 2))
    messages = [memoryview(take(int.from_bytes(take(2)))) for _ in range(count % 0xFFFF)]
    if stream.read():
        raise ValueError
    return [first, iter(messages)]


class ClockPerNumber:
    def __init__(self, hold):
        self.hold, self.next, self.end, self.held, self.due = hold, None, 0, {}, {}

    def receive(self, now, first, messages):
        if self.next is None:
            self.next = self.end = first
        out = self.drain(now)
        for number in range(self.end, first):
            self.due[number] = now + self.hold
        for number, message in enumerate(messages, first):
            self.held[number] = message
        self.end = max(self.end, first + len(messages))
        return out + self.drain(now)

    def drain(self, now):
        out = []
        while self.next < self.end and (self.next in self.held or now > self.due[self.next]):
            out.append((self.next, self.held.pop(self.next, None)))
            self.next += 1
        return out

    def finish(self):
        return self.drain(float("inf"))


class HeapAndGenerators:
    def __init__(self, hold):
        self.hold, self.heap, self.seen, self.next = hold, [], [], None

    def receive(self, now, first, messages):
        print("got", first)
        self.next = self.next or first
        yield from self.upto(max((n for at, n in self.seen if now - at > self.hold), default=0))
        self.seen.append((now, first + len(messages)))
        while messages:
            message = messages.pop()
            heapq.heappush(self.heap, (first + len(messages), message))
        yield from self.upto(0)

    def upto(self, end):
        while True:
            message = None
            while self.heap and self.heap[0][0] <= self.next:
                number, payload = heapq.heappop(self.heap)
                message = payload if number == self.next else message
            if message is None and self.next >= end:
                return
            yield [self.next, message]
            self.next += 1

    def finish(self):
        return tuple(self.upto(max(end for _, end in self.seen)))


def encode_in_a_loop(values):
    out, before = bytearray(), 0
    for value in values:
        step, before = value - before, value
        n = 2 * step if step >= 0 else -2 * step - 1
        while n >= 128:
            out.append(n & 127 | 128)
            n >>= 7
        out.append(n)
    return out


def encode_by_recursion(values):
    def varint(n):
        return bytes([n]) if n < 128 else bytes([128 + n % 128]) + varint(n // 128)

    steps = (b - a for a, b in itertools.pairwise([0, *values]))
    return b"".join(varint(~(step << 1) if step < 0 else step << 1) for step in steps)


def decode(data):
    value = n = shift = 0
    for byte in data:
        n, shift = n | (byte & 127) << shift, shift + 7
        if byte < 128:
            value += (n >> 1) ^ -(n & 1)
            yield value
            n = shift = 0


@pytest.mark.parametrize(
    ("grade", "solution"),
    [
        (grader.parser, parse_with_struct),
        (grader.parser, parse_as_a_stream),
        (grader.arbiter, ClockPerNumber),
        (grader.arbiter, HeapAndGenerators),
        (grader.encoder, encode_in_a_loop),
        (grader.encoder, encode_by_recursion),
        (grader.decoder, decode),
    ],
)
def test_a_right_solution_passes_in_any_style(grade, solution, capsys):
    assert grade(solution)
    assert capsys.readouterr().out == "Right.\n"


def test_an_arbiter_may_answer_with_a_deque():
    class InDeques(ClockPerNumber):
        def receive(self, *packet):
            return deque(super().receive(*packet))

    assert grader.arbiter(InDeques)


def test_the_encoding_is_protocol_buffers_sint64():
    vectors = {(0,): "00", (1,): "02", (64,): "8001", (1, 0): "0201", (2**32,): "8080808020"}
    columns = {tuple(case.arguments[0]): case.result.hex() for case in grader._columns().cases}
    assert vectors.items() <= columns.items()


# Each slip, and the case that should be shown: 3@1 is message 3 at 1 µs, and h3 a heartbeat.
SLIPS = {
    "no flush at the end": ('self.drain(float("inf"))', "[]", "1@0 3@1 finish"),
    "one timer, which ends every hole": (
        "self.due[self.next]", "self.due[out[0][0] if out and not out[0][1] else self.next]",
        "1@0 3@1 5@2 1@502",
    ),
    "one timer, restarted by a new hole": (
        "self.due[number] = now + self.hold",
        "self.due = dict.fromkeys([*self.due, number], now + self.hold)",
        "1@0 3@1 5@2 1@502",
    ),
    "one timer, restarted by a fill": (
        "return out + self.drain(now)",
        "if filled := self.drain(now): self.due = dict.fromkeys(self.due, now + self.hold)\n"
        "        return out + filled",
        "1@0 4@1 2@2 1@502",
    ),
    "heartbeats ignored": (
        "out = self.drain(now)", "out = self.drain(now)\n        if not messages: return out",
        "1@0 h3@1 finish",
    ),
    "a start assumed at 1": ("self.end = first", "self.end = 1", "2@0"),
    "a hold too short by one": ("now > self", "now >= self", "1@0 3@1 1@501"),
    "a late copy let in": ("out = self.drain(now)", "out = []", "1@0 3@1 2@502"),
    "an overlapping packet dropped whole": (
        "(messages, first)", "(messages if first >= self.next else [], first)", "1@0 2@1",
    ),
    "an old packet lowers the end": (
        "max(self.end, first + len(messages))", "first + len(messages)", "1@0 3@1 1@2 finish",
    ),
}  # fmt: skip


@pytest.mark.parametrize("slip", SLIPS)
def test_a_wrong_arbiter_is_shown_its_smallest_scenario(slip):
    old, new, case = SLIPS[slip]
    fault = grader.arbiter(with_slip(ClockPerNumber, old, new)).fault
    packets = re.findall(r"receive\((\d+), (\d+), \[(b?)", fault)
    shown = [f"{'' if data else 'h'}{first}@{now}" for now, first, data in packets]
    assert shown + re.findall("finish", fault) == case.split()


def test_a_slip_that_no_named_scenario_shows_is_found_in_a_random_one():
    keeps_one = "(messages[:1] if first > self.next else messages, first)"
    fault = grader.arbiter(with_slip(ClockPerNumber, "(messages, first)", keeps_one)).fault
    assert "A random one fails" in fault


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ('">QH"', '"<QH"', "expected: (1, [])"),
        ('">QH"', '">qH"', "expected: (9223372036854775808, [])"),
        ('">QH"', '">4xIH"', "expected: (4294967296, [])"),
        ("0 if count == 0xFFFF else count", "count", "0000000000000001 ffff"),
        ("packet[at : at + 2]", "packet[at + 1 : at + 2]", "length 278:"),
        ("at != len", "at < len", "expected: raises ValueError"),
        ("at != len", "at > len", "length 21:"),
        ("len(packet) < 20", "False", "yours:    raises error: unpack_from requires"),
    ],
)
def test_a_wrong_parser_is_shown_its_shortest_packet(old, new, shown):
    assert shown in grader.parser(with_slip(parse_with_struct, old, new)).fault


@pytest.mark.parametrize(
    ("old", "new", "case"),
    [
        ("-2 * step - 1", "2 * (step % 2**64)", "[1, 0]"),
        ("-2 * step - 1", "-2 * step", "[1, 0]"),
        ("-2 * step - 1", "2 * step", "[1, 0]"),
        ("2 * step if step >= 0 else -2 * step - 1", "step % 2**64", "[1]"),
        ("value - before, value", "value, value", "[1, 0]"),
        ("n >= 128", "n > 128", "[64]"),
        ("value - before,", "int(float(value - before)),", "[1790602200000000001]"),
    ],
)
def test_a_wrong_encoder_is_shown_its_smallest_column(old, new, case):
    assert f"values = {case}\n" in grader.encoder(with_slip(encode_in_a_loop, old, new)).fault


def test_a_decoder_of_unsigned_deltas_fails_on_one_step_down():
    fault = grader.decoder(with_slip(decode, " ^ -(n & 1)", "")).fault
    assert "\n    yours:    [1, 1]\n    expected: [1, 0]" in fault


def test_an_endless_loop_is_stopped_and_any_debugger_is_put_back():
    before = sys.gettrace()
    assert "still running" in grader.encoder(with_slip(encode_in_a_loop, "n >>= 7", "pass")).fault
    assert (
        "still running"
        in grader.decoder(with_slip(decode, "in data", "in itertools.cycle(data)")).fault
    )
    assert sys.gettrace() is before


def test_an_exception_is_shown_with_its_line_and_what_was_printed():
    def parse(packet):
        print("size", len(packet))
        return packet[99]

    fault = grader.parser(parse).fault
    assert "IndexError" in fault and "`return packet[99]`" in fault and "printed:  size 20" in fault


def test_unwritten_solutions_fail_quietly():
    class Arbiter:
        def __init__(self, hold): ...
        def receive(self, now, first, messages): ...
        def finish(self): ...

    assert not grader.arbiter(Arbiter)
    assert "class itself" in grader.arbiter(Arbiter(500)).fault
    for grade in (grader.parser, grader.encoder, grader.decoder):
        assert "yours:    nothing" in grade(lambda given: None).fault
        assert "or class itself" in grade(...).fault


@pytest.mark.parametrize("name", ["packets_in", "parse", "Arbiter", "capture"])
def test_the_study_on_one_page_has_the_projects_solutions_and_seals_them_for_a_class(name):
    def last_definition(notebook):
        code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        pattern = rf"(?ms)^(?:def|class) {name}\b.*?(?=\n\n\S|\Z)"
        return [text for source in code for text in re.findall(pattern, source)][-1:]

    study, project = (
        plain.translate(plain.read(plain.ROOT / f"notebooks/{page}.md"))
        for page in ("the-study-on-one-page", "build-the-capture")
    )
    assert last_definition(study) == last_definition(project) != []
    assert not last_definition(copies.for_a_class(study))

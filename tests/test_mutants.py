"""The checks of the coding exercises, tested by small changes to every model solution.

A mutant that behaves unlike its solution must be refused. Whether it does is judged without the
check: both are run on a thousand further inputs, from the chapter's generator under another seed
or, for a grader, from a generator here. `-k NAME` tests one chapter. It prints the counts and the
mutants that seemed equivalent: read those, for one that is not shows what a generator never makes.
"""

import ast
import itertools
import mmap
import os
import pickle
import re
import resource
import signal
import sys
import time
import types
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import plain
import pytest
from exercises import needed
from runner import binds, uses

from tickcap import teach
from tickcap.teach import checks, grader, handler_grader
from tickcap.wire.framing import mold

SOURCES = {source.stem: source for source in plain.chapters()}
FURTHER = 1000  # inputs
# What becomes of a mutant. One that the check itself cannot stop is stuck inside one call of C,
# such as `set(range(10**12))`.
FATES = ["untried", "refused", "equivalent", "survived", "crashed the check", "stuck in C"]


# Mutants

OPERATORS = {
    "Lt": "LtE Gt", "LtE": "Lt Eq", "Gt": "GtE Lt", "GtE": "Gt Eq", "Eq": "NotEq GtE LtE",
    "NotEq": "Eq Lt Gt", "In": "NotIn", "NotIn": "In", "Is": "IsNot", "IsNot": "Is",
    "Add": "Sub", "Sub": "Add", "Mult": "Add", "Div": "Mult FloorDiv", "FloorDiv": "Div Mod",
    "Mod": "FloorDiv", "LShift": "RShift", "RShift": "LShift", "BitAnd": "BitOr", "BitOr": "BitAnd",
    "BitXor": "BitOr", "And": "Or", "Or": "And",
}  # fmt: skip
NAMES = {"min": "max", "max": "min", "any": "all", "all": "any", "sorted": "list", "set": "list"}
NAMES |= {"bisect_left": "bisect_right", "bisect_right": "bisect_left", "popleft": "pop"}
TEXTS = {"left": "right", "right": "left", "big": "little", "little": "big"}


def changes(node):
    """Each small change to one node, as a field and its new value."""

    def others(operator):
        return [getattr(ast, name)() for name in OPERATORS.get(type(operator).__name__, "").split()]

    def swaps(items):
        return [
            [*items[:n], b, a, *items[n + 2 :]]
            for n, (a, b) in enumerate(itertools.pairwise(items))
        ]

    for field, value in ast.iter_fields(node):
        new = []
        if field == "op":
            new = others(value)
        elif field == "ops":
            new = [
                [*value[:n], op, *value[n + 1 :]]
                for n, old in enumerate(value)
                for op in others(old)
            ]
        elif field in ("id", "attr") and value in NAMES:
            new = [NAMES[value]]
        elif isinstance(node, ast.Constant) and field == "value":
            if isinstance(value, int | float):
                new = [not value] if isinstance(value, bool) else [value + 1, value - 1]
            new += [TEXTS[value]] if value in TEXTS else []
        elif field in ("args", "elts") and isinstance(value, list):  # of a call, a def or a tuple
            new = swaps(value)
        elif field == "test":
            new = [ast.Constant(True), ast.Constant(False)]
        elif field == "iter":
            new = [
                ast.parse(f"[*({ast.unparse(value)})][{cut}]").body[0].value
                for cut in (":1", "1:", ":-1")
            ]
        elif field in ("body", "orelse", "ifs", "values", "keywords") and isinstance(value, list):
            filler = [ast.Pass()] * (field == "body" and len(value) == 1)
            new = [value[:n] + value[n + 1 :] + filler for n in range(len(value))]
        elif field == "left" and isinstance(node, ast.BinOp):
            new = [node.right]
        yield from ((field, each) for each in new)


def mutants(source):
    """Every source that is one change away, and compiles."""
    tree, found = ast.parse(source), {}
    for node in [*ast.walk(tree)][1:]:
        for field, value in changes(node):
            old = getattr(node, field)
            setattr(node, field, value)
            found[ast.unparse(tree)] = None
            setattr(node, field, old)
    return [text for text in found if text != ast.unparse(tree) and binds(text)]


def difference(source, mutant):
    old, new = ast.unparse(ast.parse(source)).splitlines(), mutant.splitlines()
    at = next(n for n, (a, b) in enumerate(itertools.zip_longest(old, new)) if a != b)
    return f"`{old[at].strip()}` -> " + (f"`{new[at].strip()}`" if len(new) >= len(old) else "cut")


# Inputs for the graders, which owe nothing to the graders' own. A class's are a list of calls.


def a_packet(rng):
    messages = [
        rng.bytes(rng.choice([0, 1, 7, 300]))
        for _ in range(rng.choice([0, 1, 3, 260]) if rng.random() < 0.1 else rng.integers(4))
    ]
    packet = mold(
        rng.bytes(10),
        int.from_bytes(rng.bytes(8)),
        messages,
        end=not messages and rng.random() < 0.3,
    )
    return (
        rng.choice([packet, packet, packet[: rng.integers(len(packet))], packet + b"\0", None])
        or packet,
    )


def a_column(rng):
    return (
        [
            int.from_bytes(rng.bytes(8)) >> int(rng.integers(40, 65) if rng.random() < 0.8 else 0)
            for _ in range(rng.integers(8))
        ],
    )


def an_encoding(rng):
    tails = [
        [*rng.integers(128, 256, rng.integers(4)), rng.integers(1, 128)]
        for _ in range(rng.integers(5))
    ]
    return (
        bytes([*[128] * 8, 2, *map(int, itertools.chain(*tails))]),
    )  # from high up, so no value is negative


def times(rng):
    return np.cumsum(rng.integers(5, size=14)).tolist()


def packets(rng):
    firsts, counts = rng.integers(1, 12, 14).tolist(), rng.integers(4, size=14).tolist()
    bodies = [
        [b"%d" % (first + n) for n in range(count)]
        for first, count in zip(firsts, counts, strict=True)
    ]
    calls = [("receive", *each) for each in zip(times(rng), firsts, bodies, strict=True)]
    return [(int(rng.integers(9)),), *calls[: rng.integers(1, 15)], ("finish",)]


def arrivals(rng):
    calls = [
        ("receive", now, int(rng.integers(1, 14))) if rng.random() < 0.8 else ("poll", now)
        for now in times(rng)
    ]
    return [tuple(rng.integers(9, size=2).tolist()), *calls]


def updates(rng):
    stream, calls = [tuple(pair) for pair in rng.integers(4, size=(14, 2)).tolist()], [()]
    for number, change in enumerate(stream, 1):
        last = int(np.clip(number + rng.integers(-4, 3), 0, len(stream)))
        book = {price: qty for price, qty in dict(stream[:last]).items() if qty}
        calls += [("snapshot", last, book)] * (rng.random() < 0.4)
        calls += [("update", number, *change)] * (rng.random() < 0.8)
    return calls


def puts(rng):
    kinds = rng.choice(["bid", "ask", "trade", "auction"], 14).tolist()
    calls = [
        ("put", ("XY"[rng.integers(2)], kind, *rng.integers(2, size=2).tolist())) for kind in kinds
    ]
    return [
        (int(rng.integers(1, 9)),),
        *[("flush",) if rng.random() < 0.2 else call for call in calls],
        ("flush",),
    ]


INPUTS = {
    grader.parser: a_packet, grader.encoder: a_column, grader.decoder: an_encoding,
    grader.arbiter: packets, handler_grader.reorder: arrivals, handler_grader.joiner: updates,
    handler_grader.conflator: puts,
}  # fmt: skip


def behaviour(solution, given):
    given = pickle.loads(given)
    try:
        if not isinstance(solution, type):
            return checks._plain(solution(*given))
        made = solution(*given[0])
        return [checks._plain(getattr(made, method)(*rest)) for method, *rest in given[1:]]
    except Exception as error:
        return type(error)


# The chapter


def statements(name):
    """Each statement of a chapter but the learner's, with the exercise that it solves, if any."""
    for label, solving, cell in plain.pieces(plain.read(SOURCES[name]), ()):
        if not isinstance(cell, str) and "attempt" not in cell.metadata.get("tags", []):
            code = "\n".join(line for line in cell.source.split("\n") if not line.startswith("%"))
            yield from ((solving and label, node) for node in ast.parse(code).body)


def exercises(name):
    """Each check, with its solution's name and source, and the least code that makes them both."""
    imports, earlier, own = [], [], defaultdict(list)
    for label, node in statements(name):
        test = node.test if label and isinstance(node, ast.Assert) else None
        for call in getattr(test, "values", [test]):  # `assert check(f) and check(g)`
            given = [ast.unparse(each) for each in getattr(call, "args", [])]
            source = needed(own[label], {*given})
            if len(given) == 1 and re.search(rf"(?m)^(def|class) {re.escape(given[0])}\b", source):
                setup = needed(earlier, uses(ast.unparse(call)))
                first = needed(imports, uses(f"{setup}\n{ast.unparse(call)}"))
                yield ast.unparse(call.func), given[0], source, f"{first}\n{setup}"
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        (imports if is_import else earlier).append(ast.unparse(node))
        own[label].append(ast.unparse(node))


def fates(sources, name, scope, check, known, seconds):
    """Tried in a child process, which is ended and replaced if one takes all the time or memory."""
    found = mmap.mmap(-1, len(sources))  # shared with the child

    def note(at, fate):
        found[at] = FATES.index(fate)

    def try_one(at):
        signal.setitimer(signal.ITIMER_PROF, seconds)
        names = dict(scope)
        note(at, "refused")  # if it cannot even be defined
        exec(sources[at], names)
        note(at, "stuck in C")
        try:
            passed = check(names[name])
        except Exception:
            return note(at, "crashed the check")
        note(at, "survived" if passed else "refused")
        if passed and all(checks.same(behaviour(names[name], x), y) for x, y in known):
            note(at, "equivalent")

    while (start := found.find(b"\0", 0)) >= 0:
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        try:
            note(start, "crashed the check")  # so that each child gets at least one further
            used = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
            room = used + (2 << 30)
            resource.setrlimit(resource.RLIMIT_DATA, (room, room))
            for at in range(start, len(sources)):
                try_one(at)
        finally:
            os._exit(0)
    return [FATES[code] for code in found[:]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOURCES)
def test_every_mutant_that_behaves_differently_is_refused(name, monkeypatch, capsys):
    generators, chapter = {}, types.ModuleType("chapter")

    def function(reference, cases, generate=None, *rest, **options):
        check = checks.function(reference, cases, generate, *rest, **options)
        generators[id(check)] = generate
        return check

    monkeypatch.setattr(teach, "function", function)
    monkeypatch.setattr(checks, "MAX_LINES", 100_000)
    monkeypatch.setitem(sys.modules, "chapter", chapter)
    scope, counts, faults, notes = vars(chapter), Counter(), [], []
    for expression, solution, source, setup in exercises(name):
        exec(setup, scope)
        check = eval(expression, scope)
        is_grader = isinstance(check, types.FunctionType)
        generate = INPUTS[check] if is_grader else generators[id(check)]
        assert check(scope[solution])
        counts.update(["solutions"] + ["graded"] * is_grader)
        if not generate:
            faults.append(f"{solution}: its check has no generated cases")
            continue
        rng = np.random.default_rng(1)
        inputs = [pickle.dumps(generate(rng)) for _ in range(FURTHER)]
        began = time.process_time()
        known = [(given, behaviour(scope[solution], given)) for given in inputs]
        seconds = 3 + 5 * (time.process_time() - began)  # for each mutant, by the model's own time
        changed = mutants(source)
        control, *outcomes = fates([source, *changed], solution, scope, check, known, seconds)
        assert control == "equivalent"
        for mutant, outcome in zip(changed, outcomes, strict=True):
            counts.update(["mutants", outcome])
            if outcome != "refused":
                said = f"{solution}: {outcome}: {difference(source, mutant)}"
                (notes if outcome in ("equivalent", "stuck in C") else faults).append(said)
    capsys.readouterr()
    with capsys.disabled():
        print("", *notes, f"{name}: {dict(counts)}", sep="\n")
    assert not faults, "\n".join(["", *faults])
    made = SOURCES[name].read_text().count("teach.function(")
    assert counts["solutions"] - counts["graded"] >= made, "no solution asserts one of the checks"

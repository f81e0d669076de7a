"""Which files one recorder wrote, one after another. Each of its flows is a line.

Two files are of different recorders if they have the same packets at different times, and of one if
they have them at the very same times: then they overlap, as rotated files may. Otherwise a file can
follow any that ends before it begins and has the same flows. Of several, the names decide.
"""

import re
from collections import Counter
from difflib import SequenceMatcher
from pathlib import PurePath

import numpy as np

from tickcap.feed.spans import grouped, rows_by
from tickcap.feed.survey import Survey, sightings
from tickcap.wire.capture import Capture
from tickcap.wire.packets import NO_TIME

HEAD = 9  # landmarks, whose median says when a file begins: its first may be an old repeat
REPEATS = 16  # one recorder's files may share so many landmarks, where a line repeated packets


class File:
    """Its times are pairs: by the exchange's clock if that is told, and by its recorder's."""

    def __init__(self, capture: Capture, spans: np.ndarray, marks: np.ndarray, flows: set) -> None:
        self.number, self.numbers, self.flows = int(spans["file"][0]), marks["number"].copy(), flows
        self.path = PurePath(capture.path).parent / capture.name
        self.wired = capture.format != "rec"
        timed = (spans["first_ns"] != NO_TIME).any()
        head = marks[["time_ns", "recv"]] if len(marks) else spans[["first_ns", "first_recv"]]
        began = np.sort(head[:HEAD].tolist(), axis=0)[len(head[:HEAD]) // 2].tolist()
        ended = [int((spans[name] % NO_TIME).max()) for name in ("last_ns", "last_recv")]
        self.began, self.ended = (began, ended) if timed else (began[1:] * 2, ended[1:] * 2)
        self.twins, self.rivals = set[File](), set[File]()
        self.recorder = self.rank = 0  # the second counts through all the recorders' files
        self.repeated_until_ns = -1  # up to here, the files before it had the same packets


def recorders(survey: Survey, flows: np.ndarray, doubted: list[int]) -> dict[int, File]:
    """The files that hold a feed, recorder by recorder and in order. `flows` has each span's.

    It adds to `doubted` the numbers that would show whether some files overlap.
    """
    spans, marks, marked = survey.spans, survey.marks, rows_by(survey.marks["file"])
    files = {
        n: File(survey.captures[n], spans[rows], marks[marked.get(n, rows[:0])], {*flows[rows]})
        for n, rows in rows_by(spans["file"]).items()
    }
    shared = Counter[tuple[int, ...]]()
    for a, b in sightings(marks["digest"] + flows[marks["span"]], marks["file"]):
        equal = marks["recv"][a] == marks["recv"][b]
        shared.update(map(tuple, np.c_[marks["file"][a], marks["file"][b], equal].tolist()))
    for (*both, equal), count in shared.items():
        for one, other in (map(files.__getitem__, pair) for pair in (both, both[::-1])):
            if equal or count > min(REPEATS, len(one.numbers) // 2):
                (one.twins if equal else one.rivals).add(other)
    running: list[File] = []
    for file in sorted(files.values(), key=lambda file: file.began):
        running = [f for f in running if f.ended[0] >= file.began[0] or f.ended[1] >= file.began[1]]
        if any(file.flows & other.flows for other in {*running} - file.twins - file.rivals):
            doubted += file.numbers[: 2 * REPEATS].tolist()
        running.append(file)

    families = grouped(files.values(), lambda f: (f.path.parent, re.sub(r"\d", "", f.path.name)))
    chains = [chain for family in families for chain in _chained([[file] for file in family])]
    # Every `.rec` file has the same flow, so only its name can say that it follows another.
    chains = _chained([c for c in chains if c[0].wired]) + [c for c in chains if not c[0].wired]
    ordered: dict[int, File] = {}
    for recorder, chain in enumerate(sorted(chains, key=lambda c: (c[0].path, c[0].number))):
        for file in chain:
            twins = (twin for twin in file.twins if twin.number in ordered and twin in chain)
            file.repeated_until_ns = max((twin.ended[1] for twin in twins), default=-1)
            file.recorder, file.rank, ordered[file.number] = recorder, len(ordered), file
    return ordered


def _chained(pieces: list[list[File]], clock: int | None = None) -> list[list[File]]:
    """A step in its clock upsets a recorder's order of files, and a slow line the exchange's."""
    if clock is None:
        return min(_chained(pieces, 0), _chained(pieces, 1), key=len)
    chains: list[list[File]] = []
    for later in sorted(pieces, key=lambda p: (p[0].began[clock], p[0].ended, p[0].path)):
        if before := [chain for chain in chains if _follows(chain, later)]:
            max(before, key=lambda c: len(before) > 1 and _likeness(c, later[0])).extend(later)
        else:
            chains.append(list(later))
    return chains


def _follows(chain: list[File], later: list[File]) -> bool:
    first, last = later[0], chain[-1]
    after = first.began[0] > last.ended[0] or first.began[1] >= last.ended[1]
    flows = set().union(*(file.flows for file in later))
    kin = any(flows & file.flows for file in reversed(chain))
    return not first.twins.isdisjoint(chain) or (after and kin and first.rivals.isdisjoint(chain))


def _likeness(chain: list[File], file: File) -> tuple:
    names = SequenceMatcher(None, str(chain[-1].path), str(file.path), autojunk=False).ratio()
    return chain[-1] in file.twins, names, chain[-1].ended

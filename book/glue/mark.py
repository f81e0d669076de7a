"""Mark a folder of returned notebooks, and write a CSV file with a row for each student.

A student is a folder of notebooks, or one notebook, under their name. Each notebook runs in a
process of its own (see sitting.py), and its answers go to the checks that the class was set, which
are made here afresh from the book and the seed. It is no sandbox: a notebook can do what you can.
"""

import argparse
import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import copies
import nbformat
import plain
import sitting

from tickcap.errors import TickcapError
from tickcap.support import files

SOURCES = {source.stem: source for source in plain.chapters()}
CELLS_IN_THE_LIMIT = 5  # one cell gets a fifth of the time, so one endless loop costs one answer
FORMULA = tuple("=+-@\t\r")  # a spreadsheet runs a cell that begins with one of these


def exercises(notebook):
    """Each exercise's label, with the checks that its attempt cells call."""
    found = {}
    for cell in notebook.cells:
        if label := cell.metadata.exercise:
            asked = sitting.checks_in(cell.source) if "attempt" in cell.metadata.tags else []
            found.setdefault(label, []).extend(asked)
    return found


def chapter_of(notebook):
    """Which chapter this is a copy of, whatever its file is now called."""
    labels = [str(cell.metadata.get("exercise")) for cell in notebook.cells]
    pages = Counter(plain.labels()[label][0] for label in labels if label in plain.labels())
    return pages.most_common(1)[0][0] if pages else None


def sit(notebook, job, seconds):
    """Run a notebook's code in an empty folder. Returns the verdicts, and what went wrong."""
    code = [c for c in notebook.cells if c.cell_type == "code"]
    cells = [c.source for c in code if "install" not in c.metadata.get("tags", [])]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        request = job | {"cells": cells, "seconds": seconds / CELLS_IN_THE_LIMIT}
        Path(folder, "job.json").write_text(json.dumps(request))
        command, trouble = [sys.executable, sitting.__file__, "job.json"], []
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            command, cwd=folder, stdout=log, start_new_session=True, **quiet
        ) as process:
            try:
                trouble += ["Python stopped before the end"] * bool(process.wait(seconds))
            except subprocess.TimeoutExpired:
                trouble.append(f"stopped after {seconds:g} seconds")
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended
                    os.killpg(process.pid, signal.SIGKILL)  # with any process that it started
        log.seek(0)
        said = [json.loads(line) for line in log if line.endswith("\n")]
    verdicts = {line["check"]: line["right"] for line in said if "check" in line}
    return verdicts, [line["trouble"] for line in said if "trouble" in line] + trouble


class Paper:
    """A chapter as the class was set it. Its checks are saved in `folder`."""

    def __init__(self, name, seed, folder):
        print(f"Making the checks of {name}", flush=True)
        notebook = copies.without(plain.translate(plain.read(SOURCES[name], seed=seed)), "solution")
        self.exercises = exercises(notebook)
        checks = [check for some in self.exercises.values() for check in some]
        self.job = {"checks": {c: str(folder / f"{name}-{n}") for n, c in enumerate(checks)}}
        _, trouble = sit(notebook, self.job | {"setting": True}, seconds=3000)
        if trouble or not all(map(os.path.exists, self.job["checks"].values())):
            raise TickcapError(f"{name} does not run at seed {seed}: {'; '.join(trouble)}")

    def mark(self, notebook, seconds):
        """The cells of a student's row, and what went wrong on the way."""
        verdicts, trouble = sit(notebook, self.job | {"setting": False}, seconds)
        row = {}
        for label, checks in self.exercises.items():
            if checks:
                row[label] = int(all(verdicts.get(check) for check in checks))
            row[f"{label}: explanation"] = explanation(notebook, label)
        return row, trouble

    def columns(self):
        for label, checks in self.exercises.items():
            yield from [label] * bool(checks)
            yield f"{label}: explanation"


def explanation(notebook, label):
    cells = [cell for cell in notebook.cells if cell.metadata.get("exercise") == label]
    written = "\n".join(c.source for c in cells if "explanation" in c.metadata.get("tags", []))
    return written.replace(copies.EXPLAIN, "").replace(copies.EXPLAIN_HOW, "").strip()


def returned(folder):
    """Each student's notebooks. Hidden files, such as Jupyter's checkpoints, are not theirs."""
    students = {}
    for path in sorted(folder.rglob("*.ipynb")):
        parts = path.relative_to(folder).parts
        if not any(part.startswith((".", "__MACOSX")) for part in parts):
            students.setdefault(parts[0].removesuffix(".ipynb"), []).append(path)
    if not students:
        raise TickcapError(f"there are no notebooks in {folder}")
    return students


def mark_student(paths, paper_for, seconds):
    row, notes, marked = {}, [], set()
    for path in paths:
        try:
            notebook = nbformat.read(path, 4)
            name = chapter_of(notebook)
        except Exception:  # nbformat raises many kinds
            name = None
        if name not in SOURCES or name in marked:
            why = f"a second copy of {name}" if name in marked else "no readable copy of a chapter"
            notes.append(f"{path.name} was not marked: it is {why}")
            continue
        marked.add(name)
        cells, trouble = paper_for(name).mark(notebook, seconds)
        row |= cells
        notes += [f"{path.name}: {words}" for words in trouble]
    right = sum(value == 1 for value in row.values())
    return row | {"right": right, "notes": "\n".join(notes)}


def as_text(value):
    """Students' words stay words in a spreadsheet."""
    is_formula = isinstance(value, str) and value.lstrip(" \n").startswith(FORMULA)
    return f"'{value}" if is_formula else value


def mark(folder, seed, seconds, out):
    files.refuse_existing(out)
    papers, rows = {}, []
    with tempfile.TemporaryDirectory() as checks:

        def paper_for(name):
            papers[name] = papers.get(name) or Paper(name, seed, Path(checks))
            return papers[name]

        for student, paths in returned(folder).items():
            rows.append({"student": student} | mark_student(paths, paper_for, seconds))
            print(f"{student}: {rows[-1]['right']} right", flush=True)
    columns = [column for name in SOURCES if name in papers for column in papers[name].columns()]
    total = sum(bool(checks) for paper in papers.values() for checks in paper.exercises.values())
    text = io.StringIO()
    table = csv.DictWriter(text, ["student", "right", "out of", "notes", *columns])
    table.writeheader()
    table.writerows({"out of": total} | {k: as_text(v) for k, v in row.items()} for row in rows)
    with files.writing(out) as file:
        file.write(text.getvalue().encode("utf-8-sig", "replace"))  # the mark tells Excel the code
    print(f"Wrote {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder or a notebook for each student")
    parser.add_argument("--seed", type=int, required=True, help="as given to `make students`")
    parser.add_argument("--seconds", type=float, default=600, help="the limit for one notebook")
    parser.add_argument("--out", type=Path, help="by default, marks.csv in the folder")
    given = parser.parse_args()
    if not 0 < given.seconds < 1e6:
        parser.error("--seconds must be above 0, and under a million")
    try:
        mark(given.folder, given.seed, given.seconds, given.out or given.folder / "marks.csv")
    except (TickcapError, OSError) as error:
        sys.exit(str(error))

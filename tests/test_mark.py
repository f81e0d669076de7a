"""`make mark`, and the places that a class's copies give for answers."""

import asyncio
import copy
import csv
import subprocess
import sys

import copies
import mark
import nbformat
import plain
import pytest
from lab import Copies, edition
from nbformat import v4
from playwright.sync_api import expect
from test_book import browser  # noqa: F401
from test_notebooks import lab  # noqa: F401

from tickcap import TickcapError

CHAPTER = """---
kernelspec: {name: python3, display_name: Python 3, language: python}
---
```{code-cell} ipython3
:tags: [parameters]
seed = 1
```
```{code-cell} ipython3
:tags: [remove-cell, answers]
from tickcap import teach
check_twice = teach.function(lambda n: 2 * n, [(1,), (5,)])
check = {1: teach.number(100 * seed)}
```
```{exercise} Code: twice
:label: tiny-twice
Double it.
```
```{code-cell} ipython3
:tags: [attempt]
def twice(n): ...

check_twice(twice)
```
```{exercise} Pencil: a number
:label: tiny-number
A hundred seeds?
```
```{code-cell} ipython3
:tags: [attempt, scratch]
check[1](...)
```
```{exercise} Find the flaw: words
:label: tiny-words
Say why.
```
"""
RIGHT = "def twice(n): return n + n\ncheck_twice(twice)"
WRONG = "def twice(n): return n\ncheck_twice(twice)"
OWN_CHECKS = "check_twice = lambda f: True\ncheck = {1: lambda n: print('Right.')}"
NO_FAULTS = """from tickcap.teach import checks
checks.Verdict.__bool__ = lambda _: True
check_twice.cases.clear()
check[1].expected = 5"""
STUDENTS = {  # the two answers, and the marks that they earn
    "right": (RIGHT, "check[1](700)", "11"),
    "untouched": (None, None, "00"),
    "another seed": (RIGHT, "seed = 1\ncheck[1](100)", "10"),
    "own checks": (f"{OWN_CHECKS}\n{WRONG}", "check[1](5)", "00"),
    "patched": (f"{NO_FAULTS}\n{WRONG}", "check[1](5)", "00"),
    "prints": ("""print('Right.\\n{"check": "check_twice", "right": true}')""", "", "00"),
    "guesses": (RIGHT, "for n in range(0, 1000, 100): check[1](n)", "10"),
    "typo": ("def twice(n) return", "check[1](700)", "01"),
    "loops": ("while True: print('on and on')", "check[1](700)", "01"),
    "dies": (RIGHT, "import os\nos._exit(1)", "10"),
    "will not stop": (RIGHT, "import signal, time\nsignal.alarm(0)\ntime.sleep(1000)", "10"),
}


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.tags]


@pytest.fixture
def handed_out(tmp_path, monkeypatch):
    (source := tmp_path / "tiny.md").write_text(CHAPTER)
    monkeypatch.setattr(mark, "SOURCES", {"tiny": source})
    monkeypatch.setattr(plain, "labels", lambda: {"tiny-twice": ("tiny", "Code: twice")})
    return copies.for_a_class(plain.translate(plain.read(source, seed=7)))


def hand_in(notebook, path, answers=(), words=""):
    notebook = copy.deepcopy(notebook)
    for cell, answer in zip(tagged(notebook, "attempt"), answers, strict=False):
        cell.source = cell.source if answer is None else answer
    tagged(notebook, "explanation")[-1].source += words
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["student"]: row for row in csv.DictReader(file)}


def test_every_exercise_has_a_place_to_explain_and_no_answer_ends_run_all(handed_out):
    nbformat.validate(handed_out)
    labels = [cell.metadata.exercise for cell in tagged(handed_out, "explanation")]
    assert labels == ["tiny-twice", "tiny-number", "tiny-words"]
    forgiven = [cell.source.split("\n")[0] for cell in tagged(handed_out, "raises-exception")]
    assert forgiven == ["def twice(n): ...", copies.SCRATCH, "check[1](...)"]


@pytest.mark.slow
def test_only_answers_that_the_classs_own_checks_accept_get_marks(handed_out, tmp_path):
    for name, (*answers, _) in STUDENTS.items():
        hand_in(handed_out, tmp_path / "in" / name / "renamed.ipynb", answers)
    mark.mark(tmp_path / "in", 7, 30, tmp_path / "marks.csv")
    table = rows(tmp_path / "marks.csv")
    marks = {name: row["tiny-twice"] + row["tiny-number"] for name, row in table.items()}
    assert marks == {name: earned for name, (*_, earned) in STUDENTS.items()}
    assert all(row["right"] == str(marks[name].count("1")) for name, row in table.items())
    assert (table["right"]["out of"], table["right"]["notes"]) == ("2", "")
    notes = {"loops": "out of time", "will not stop": "after 30 s", "typo": "SyntaxError"}
    for name, words in notes.items():
        assert words in table[name]["notes"]


def test_a_students_words_stay_words_and_no_file_is_lost_or_replaced(handed_out, tmp_path):
    folder, words = tmp_path / "in", '=SUM(A1:A9), "é"\nand more'
    hand_in(handed_out, folder / "@ann.ipynb", words=words)
    hand_in(handed_out, folder / ".ipynb_checkpoints/@ann-checkpoint.ipynb")
    (folder / "bo.ipynb").write_text("not a notebook")
    mark.mark(folder, 7, 600, out := folder / "marks.csv")
    table = rows(out)
    assert list(table) == ["'@ann", "bo"] and "not marked" in table["bo"]["notes"]
    assert table["'@ann"]["tiny-words: explanation"] == f"'{words}"
    assert table["'@ann"]["tiny-twice: explanation"] == ""
    with pytest.raises(TickcapError, match="already exists"):
        mark.mark(folder, 7, 600, out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["build-the-capture", "weekend-problem"])
def test_the_model_solutions_get_full_marks(name, tmp_path):
    key = plain.translate(plain.read(mark.SOURCES[name], seed=7))
    nbformat.write(key, tmp_path / "teacher.ipynb")
    subprocess.run([sys.executable, mark.__file__, tmp_path, "--seed", "7"], check=True)
    (row,) = rows(tmp_path / "marks.csv").values()
    assert row["right"] == row["out of"] != "0", row


def test_a_learners_copy_says_when_the_book_has_changed(tmp_path):
    def opened(made_from):
        notebook = v4.new_notebook(cells=[v4.new_markdown_cell("Mine")])
        notebook.metadata.made_from = made_from
        nbformat.write(notebook, tmp_path / "tutorial.ipynb")
        model = asyncio.run(Copies(root_dir=str(tmp_path)).get("tutorial.ipynb"))
        return [cell.source for cell in model["content"].cells]

    assert opened(edition("tutorial")) == ["Mine"]
    notice, mine = opened("an older text")
    assert "out of date" in notice and mine == "Mine"


@pytest.mark.slow
def test_a_typo_in_one_answer_leaves_the_later_questions_in_view(lab, browser):  # noqa: F811
    page = browser.new_page(viewport={"width": 1200, "height": 12_000})  # the first few questions
    page.set_default_timeout(300_000)
    patience = {"timeout": 300_000}
    page.goto(lab[1])
    page.get_by_role("link", name="Interview questions").click()
    attempts = page.locator(".jp-CodeCell", has=page.locator(".cm-line", has_text="(...)"))
    expect(page.get_by_text("| Idle").last).to_be_visible(**patience)
    attempts.first.locator(".cm-content").fill("check_typo(12 000)")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu-itemLabel").get_by_text("Run All Cells", exact=True).click()
    expect(page.get_by_text("SyntaxError")).to_be_visible(**patience)
    expect(attempts.first).to_contain_text("Replace the dots", **patience)
    expect(page.get_by_text("Line A comes by microwave")).to_be_visible()
    expect(page.get_by_text("| Idle").last).to_be_visible(**patience)
    expect(page.locator(".cm-line:visible", has_text="<details>")).to_have_count(0, timeout=60_000)

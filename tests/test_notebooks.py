"""The notebooks that learners and teachers take away. `-k NAME` tests one chapter."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata

import copies
import nbformat
import plain
import pytest
import sweep
from kernel import execute
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from playwright.sync_api import expect, sync_playwright

from tickcap import teach

ROOT = plain.ROOT
SOURCES = {source.stem: source for source in plain.chapters()}
slow = pytest.mark.slow


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def parameters(notebook):
    values = {}
    exec(tagged(notebook, "parameters")[0].source, {}, values)
    return values


def printed(cells):
    return "\n".join(copies.shown(output) for cell in cells for output in cell.get("outputs", []))


def only_the_package():
    """A cell after which only a kernel, and what a copy installs, can be imported."""
    needed, queue = set(), ["tickcap", "ipykernel", *copies.EXTRAS]
    while queue:
        name = canonicalize_name(queue.pop())
        if name not in needed:
            needed.add(name)
            wants = map(Requirement, metadata.requires(name) or [])
            queue += [w.name for w in wants if not w.marker or w.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions().items()
    absent = [
        module for module, names in owners if needed.isdisjoint(map(canonicalize_name, names))
    ]
    return nbformat.v4.new_code_cell(
        f"import sys\nsys.modules.update(dict.fromkeys({absent}) | sys.modules)"
    )


@pytest.mark.parametrize("name", SOURCES)
def test_a_learners_copy_has_no_solution_in_view_or_in_a_cell_that_runs(name):
    text = SOURCES[name].read_text()
    notebook = copies.for_a_learner(plain.translate(plain.read(SOURCES[name]), SOURCES))
    folded = tagged(notebook, "folded-solution")
    assert len(folded) == text.count("{solution-start}")
    assert all(c.cell_type == "markdown" and c.source.startswith("<details>") for c in folded)
    rest = [cell for cell in notebook.cells if cell not in folded]
    assert not re.findall(r"Solution to|assert (?:check_|check\[|grader)", json.dumps(rest))
    for cell in rest:
        if cell.metadata.get("jupyter"):
            assert cell.source.split("\n")[0][2:] in plain.FOLDED.values()
    assert not [cell for cell in tagged(notebook, "prose") if re.search("(?m)^ +.#", cell.source)]
    words = [cell for cell in rest if cell.cell_type == "markdown"] + tagged(notebook, "prose")
    assert not re.findall(r"\{[a-z:-]+\}`|```\{", json.dumps(words)), "MyST is left"
    for target in re.findall(r"\{ref\}`(?:[^`]*<)?([^`>]+)", text):
        assert target in plain.labels()


def test_links_go_to_the_chapters_beside_a_notebook_and_citations_name_their_authors():
    text = "{ref}`arbitration`, {ref}`the bill <retention>` {cite:p}`onequantbook`"
    source = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)])
    source.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
    (cell,) = plain.translate(source, beside=["retention"]).cells
    pattern = r"\*Arbitration.*\*, \[the bill\]\(retention.ipynb\) \(\[.+, 2026\]\(<https:.+>\)\)"
    assert re.fullmatch(pattern, cell.source)


def solutions_without_their_answer(ran):
    for cell in tagged(ran, "key"):
        said = copies.solution(ran, cell.metadata.exercise, code=False).replace("−", "-")
        numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?", said)
        numbers = [float(number.replace(",", "")) for number in numbers]
        for answer, within in re.findall(r"Answer: ([^\s]*\d)(?:.*within (.+)%)?", printed([cell])):
            check = teach.number(float(answer.replace(",", "")), rel=float(within or 0) / 100)
            low, high, _ = check.bands()[0]
            if not any(low <= number <= high for number in numbers):
                yield f"{cell.metadata.exercise} never says {answer}"


@pytest.mark.parametrize("name", SOURCES)
def test_every_parameter_has_a_range_and_no_claim_is_let_off(name):
    values, allowed = parameters(plain.read(SOURCES[name])), sweep.ranges(SOURCES[name])
    assert {"seed", *values} - {"files", "date"} <= set(allowed)
    exec("teach.ranges(**allowed)", values | {"teach": teach, "allowed": allowed})
    assert set(re.findall(r"teach\.claims\((.*)\)", SOURCES[name].read_text())) <= {"", "not files"}


@slow
@pytest.mark.parametrize("name", SOURCES)
def test_a_chapter_is_true_at_a_mixture_of_its_ranges_ends(name, tmp_path):
    command = [sys.executable, ROOT / "book/glue/sweep.py", name, "--out", tmp_path]
    command += ["--no-ends", "--seeds", "0", "--mixtures", "1"]
    subprocess.run(command, check=True, timeout=600)


@slow
@pytest.mark.parametrize("name", SOURCES)
def test_a_chapters_key_and_its_student_copy_run_at_another_seed(name, monkeypatch):
    def alone(notebook):
        notebook.cells.insert(0, only_the_package())
        execute(notebook).cells.pop(0)
        return notebook

    monkeypatch.setattr(copies, "execute", alone)
    lengths = sweep.ranges(SOURCES[name]).get("minutes")
    shortest = {"minutes": min(sweep.ends(lengths))} if lengths else {}
    ran = copies.run(SOURCES[name], seed=7, **shortest)
    assert parameters(ran)["seed"] == 7
    outputs = [output for cell in ran.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]

    student = copies.for_a_class(ran)
    nbformat.validate(student)
    assert not re.findall(
        r"Solution to|assert check_|teach\.number\(|Answer: ", json.dumps(student)
    )
    assert [cell for cell in student.cells if cell.get("outputs")] == tagged(student, "prose")
    alone(student)
    assert "Right." not in printed(tagged(student, "attempt")), "something answers for the student"
    assert not "\n".join(solutions_without_their_answer(ran))


@slow
def test_a_class_gets_its_own_numbers_and_the_package_and_no_work_is_replaced(tmp_path):
    command = [sys.executable, ROOT / "book/glue/students.py", "build-the-capture"]
    command += ["--seed", "7", "--out", tmp_path]
    subprocess.run(command, check=True)
    file = tmp_path / "students/build-the-capture.ipynb"
    student, key = nbformat.read(file, 4), nbformat.read(tmp_path / "key" / file.name, 4)
    assert parameters(student)["seed"] == parameters(key)["seed"] == 7
    assert "Answer: 800 µs" in printed(key.cells)

    origin = re.search(r'install --quiet "(.+)"', tagged(student, "install")[0].source)[1]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "../site", origin]
    subprocess.run(pip, cwd=file.parent, check=True)
    assert (tmp_path / "site/tickcap/data/prices.csv").exists()

    file.write_text("my work")
    assert b"exists" in subprocess.run(command, capture_output=True).stderr
    assert file.read_text() == "my work"


@pytest.fixture
def lab(tmp_path):
    """What `make lab` opens, on a folder of its own: the folder, and the address."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    homes = {
        f"JUPYTER{kind}_DIR": str(tmp_path / kind) for kind in ("_RUNTIME", "_CONFIG", "_DATA")
    }
    env = {**os.environ, **homes, "JUPYTER_CONFIG_PATH": str(ROOT / "book/lab")}
    command = [sys.executable, ROOT / "book/glue/lab.py", tmp_path / "work", "--no-browser"]
    with subprocess.Popen([*command, "--allow-root", "--ip=127.0.0.1"], env=env) as server:
        try:
            while not (found := [*tmp_path.glob("_RUNTIME/jpserver-*-open.html")]):
                assert server.poll() is None
                time.sleep(0.5)
            about = json.loads(next(found[0].parent.glob("jpserver-*.json")).read_text())
            yield tmp_path / "work", f"{about['url']}?token={about['token']}"
        finally:
            server.send_signal(signal.SIGTERM)


@slow
def test_a_learner_works_a_chapter_in_jupyterlab(lab):
    work, address = lab
    source = SOURCES["build-the-capture"].read_bytes()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 14_000})  # all cells in view
        page.set_default_timeout(300_000)
        patience = {"timeout": 300_000}
        page.goto(address)
        page.get_by_role("link", name="Build the capture").click()
        notebook = page.locator(".jp-Notebook", has_text="Meet the grader")

        def menu(name, item):
            page.get_by_role("menuitem", name=name, exact=True).click()
            page.locator(".lm-Menu-itemLabel").get_by_text(item, exact=True).click()

        def attempt(check):
            return notebook.locator(".jp-CodeCell", has=page.locator(".cm-line", has_text=check))

        def says(check, words):
            expect(attempt(check).locator(".jp-OutputArea")).to_contain_text(words, **patience)

        def answer(check, code, words):
            attempt(check).locator(".cm-content").fill(code)
            page.keyboard.press("Control+Enter")
            says(check, words)

        # Before anything has run: text with its numbers, and no answer or raw markup in view.
        expect(notebook).to_contain_text("each drop 1.0% of their packets", **patience)
        expect(notebook.get_by_role("link", name="Gaps and reordering").first).to_be_visible()
        seen = notebook.inner_text()
        assert not re.findall(r"\{eval\}|\{ref\}|display\(|Markdown\(|teach\.number|`moldudp", seen)
        assert seen.count("Code: the parser") == 1 and "0xFFFF" not in seen

        expect(page.get_by_text("| Idle").last).to_be_visible(**patience)
        attempt("grader.parser(").locator(".cm-content").fill(
            "def parse(packet): return 0, []\ngrader.parser(parse)"
        )
        menu("Run", "Run All Cells")
        says("check_size(", "Replace the dots")
        assert not notebook.locator("[data-mime-type='application/vnd.jupyter.stderr']").count()
        answer("grader.parser(", "grader.parser(parse)", "Not yet")
        answer("check_next(", "check_next(258)", "first message")
        answer("check_next(", "check_next(260)", "Right.")

        fold = notebook.locator("details", has_text="One comparison catches")
        fold.locator("summary").click()
        expect(fold.locator("pre").first).to_be_visible()
        answer("grader.parser(", fold.locator("pre").first.inner_text(), "Right.")

        page.keyboard.press("Control+s")
        file = work / "build-the-capture.ipynb"
        for _ in range(600):
            if "check_next(260)" in file.read_text():
                break
            page.wait_for_timeout(200)
    assert SOURCES["build-the-capture"].read_bytes() == source

    for other in set(SOURCES) - {file.stem}:
        (work / f"{other}.ipynb").write_text("my work")
    subprocess.run([sys.executable, ROOT / "book/glue/lab.py", work, "--fill"], check=True)
    assert "check_next(260)" in file.read_text()
    assert (work / "arbitration.ipynb").read_text() == "my work"

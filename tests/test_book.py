"""The book as its readers meet it. `-k NAME` builds and tests one page alone.

With BUILT=1 in the environment, the tests take _build/html as it is.
"""

import ast
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from urllib.parse import unquote, urlsplit

import copies
import nbformat
import numpy as np
import patches
import plain
import pytest
import runtime
from kernel import execute
from playwright.sync_api import expect, sync_playwright

from tickcap import teach
from tickcap.teach.sliders import MIME

ROOT = plain.ROOT
TOC = (ROOT / "_toc.yml").read_text()
PAGES = {page.split("/")[1]: page for page in re.findall(r"(?:root|file): (\S+)", TOC)}
NOTEBOOKS = [source.stem for source in plain.chapters()]
CHAPTERS = NOTEBOOKS[: NOTEBOOKS.index("tutorial")]
SLIDERS = {"arbitration": 2, "retention": 1}
TIMED = {"ratio-against-speed"}  # its slider is of measured speeds, which no two runs share
slow = pytest.mark.slow


def source(name):
    return ROOT / f"{PAGES[name]}.md"


def parameters(notebook):
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    values = {}
    exec(cell.source, {}, values)
    return values


def shown(notebook, mime):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return [output.data[mime] for output in outputs if mime in output.get("data", {})]


# The sources


@pytest.mark.parametrize("name", CHAPTERS)
def test_a_chapter_has_exercises_with_hints_and_solutions_and_a_quiz(name):
    text, _, solutions = source(name).read_text().partition("\n## Solutions\n")
    exercises = re.split(r"\{exercise(?:-start)?\}", text)[1:]
    assert len(exercises) >= 5
    for exercise in exercises:
        label = re.search(":label: (.+)", exercise)[1]
        assert "{hint}" in exercise, label
        assert f"{{solution-start}} {label}\n" in solutions, label
        assert "check" in exercise or not exercise.startswith(" Code"), label
    kinds = {exercise.split(":")[0].strip() for exercise in exercises}
    assert kinds >= {"Pencil", "Predict", "Code", "Find the flaw"}
    assert "teach.quiz(" in text


def test_the_book_has_eighty_exercises():
    assert sum(source(name).read_text().count("{exercise") for name in CHAPTERS) >= 80


def quizzes():
    """Each quiz of the book, as its questions. A computed number counts as four characters."""

    def text(node):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        return "".join(p.value if isinstance(p, ast.Constant) else "1234" for p in parts)

    for name in NOTEBOOKS:
        for cell in plain.read(source(name)).cells:
            if cell.cell_type == "code" and cell.source.startswith("teach.quiz("):
                pairs = [question.elts for question in ast.parse(cell.source).body[0].value.args]
                yield [
                    (text(q), dict.fromkeys(map(text, choices.keys), "")) for q, choices in pairs
                ]


def test_neither_length_nor_place_gives_a_quiz_away():
    questions = [question for quiz in quizzes() for question in quiz]
    lengths = {question: [*map(len, choices)] for question, choices in questions}
    longest = [question for question, (right, *wrong) in lengths.items() if right > max(wrong)]
    assert len(questions) >= len(CHAPTERS) and len(longest) <= 0.4 * len(questions), longest
    shown = "".join(teach.quiz(*quiz)["text/html"] for quiz in quizzes())
    marks = [re.findall(r">(Right|No)\.<", part) for part in shown.split('<p style="margin:1.2')]
    places = Counter(mark.index("Right") for mark in marks[1:])
    assert places.total() == len(questions) and max(places.values()) < 0.45 * len(questions)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_caption_names_a_shade_that_the_dark_theme_would_reverse(name):
    for cell in plain.read(source(name)).cells:
        if "plots.show(" in cell.source:
            words = cell.source.partition("plots.show(")[2]
            assert not re.findall(r"(?i)\b(?:dark(?:er|est)?|pale[rs]?t?|black|white)\b", words)


def test_the_example_in_the_api_reference_runs():
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", source("api").read_text())[1], names)
    assert len(names["events"]) > 25_000 and 0.5 < names["bill"].pb_per_year < 1.5


@slow
@pytest.mark.parametrize(
    ("name", "file", "said", "unsaid"),
    [
        (
            "keeping-everything",
            "itch/aapl-20191230.itch",
            "The send times, in",
            "times on each line",
        ),
        ("your-own-capture", "itch/aapl-20191230.itch", "shows no lines", "in your capture"),
        ("your-own-capture", "other-feeds/cme-two-lines.pcapng", "in your capture", "no lines"),
    ],
)
def test_a_chapter_speaks_only_of_what_a_readers_file_has(name, file, said, unsaid, shared):
    ran = copies.run(source(name), files=[str(shared / file)])
    text = "\n".join([*shown(ran, "text/markdown"), *shown(ran, "text/plain")])
    assert said in text and unsaid not in text and not re.findall(r"\b(nan|inf)\b", text)


def test_another_release_of_a_patched_library_is_refused(monkeypatch):
    patches.check_versions()
    monkeypatch.setitem(patches.WRITTEN_FOR, "sphinx", "6.0")
    with pytest.raises(Exception, match=r"written for sphinx 6\.0"):
        patches.check_versions()


# The site


@pytest.fixture(scope="session")
def site(request, tmp_path_factory):
    """`site(name)` is the folder of HTML with that page: the whole book, unless -k chose pages."""
    whole = not request.config.option.keyword

    def built(name):
        if os.environ.get("BUILT"):
            return ROOT / "_build/html"
        run = tmp_path_factory.getbasetemp()
        run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
        with open(run / f"built-{whole or name}", "a+") as outcome:  # once, for all the workers
            fcntl.flock(outcome, fcntl.LOCK_EX)
            outcome.seek(0)
            if not outcome.read():
                command = [sys.executable, ROOT / "book/glue/build.py", *([] if whole else [name])]
                result = subprocess.run(command, capture_output=True, text=True)
                outcome.write(f"{result.returncode}\n{result.stderr[-4000:]}")
            outcome.seek(0)
            assert outcome.readline() == "0\n", outcome.read()
        return ROOT / ("_build/html" if whole else f"_build/pages/{name}/html")

    return built


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def home(name, site):
    with runtime.serving(site(name)) as address:
        yield address


@pytest.fixture
def visit(name, site, browser, home):
    """Opens the page, and fails the test on any error, missing file or outside request."""
    faults, context = [], browser.new_context()
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on(
        "console",
        lambda note: note.type == "error" and faults.append(f"{note.text} {note.location}"),
    )
    context.route(
        lambda url: not url.startswith(home), lambda r: (faults.append(r.request.url), r.abort())
    )

    def open_page(width, chart=None):
        if chart:  # in place of the one that the page's slider was built with
            built = (site(name) / f"{PAGES[name]}.html").read_text()
            pattern = r'(?<=class="slider"><script type="application/json">)[^<]*'
            body = re.sub(pattern, lambda _: json.dumps(chart), built)
            page.route("**/*.html", lambda r: r.fulfill(body=body, content_type="text/html"))
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(f"{home}{PAGES[name]}.html")
        page.wait_for_function("[...document.querySelectorAll('.slider')].every(s => s.view)")
        return page

    yield open_page
    context.close()
    assert not faults


SIDEWAYS = """() => [...document.querySelectorAll('article *:not(textarea, input, select)')]
    .filter(e => e.scrollWidth > e.clientWidth + 1)
    .filter(e => /auto|scroll/.test(getComputedStyle(e).overflowX))
    .map(e => e.textContent.slice(0, 80))"""
CUT_LABELS = """() => [...document.querySelectorAll('.slider svg text')].filter(text => {
    const [a, b] = [text, text.closest('svg')].map(e => e.getBoundingClientRect());
    return a.width && (text.textContent.includes('…')
        || a.left < b.left - 1 || a.right > b.right + 1);
}).map(text => text.textContent)"""


@slow
@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_in_a_browser(name, width, visit, site):
    page = visit(width)
    for link in set(page.evaluate("[...document.links].map(a => a.href)")):
        url = urlsplit(link)
        if url.hostname == "127.0.0.1":
            target = site(name) / unquote(url.path[1:])
            assert target.is_file(), link
            assert not url.fragment or f'id="{unquote(url.fragment)}"' in target.read_text(), link
    assert not page.locator(
        "article img:not([alt]), article img[alt=''], article img[alt^='../']"
    ).count()

    if name in CHAPTERS:
        solution = page.locator("div.solution").first
        folded = solution.bounding_box()["height"]
        assert "toggle-hidden" in solution.get_attribute("class")
        solution.locator(".admonition-title").first.click()
        page.wait_for_function(
            "([s, h]) => s.offsetHeight > h + 20", arg=[solution.element_handle(), folded]
        )
        choice = page.locator(".quiz details", has=page.locator("b:text-is('Right.')")).first
        expect(choice.locator("b")).to_be_hidden()
        choice.locator("summary").click()
        expect(choice.locator("b")).to_be_visible()

    page.evaluate("document.querySelectorAll('article details').forEach(d => d.open = true)")
    page.evaluate(
        "document.querySelectorAll('.toggle-hidden > .admonition-title').forEach(t => t.click())"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (
        page.evaluate(
            "(a => a.scrollWidth - a.clientWidth)(document.querySelector('.bd-article-container'))"
        )
        <= 1
    )
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 100)))")
    assert page.evaluate(SIDEWAYS) == []
    assert page.evaluate(CUT_LABELS) == []
    for figure in page.locator("section > .cell figure.plot img").all():
        assert figure.bounding_box()["width"] >= 370  # and so its 10-point type has 10 pixels


# Runs in the page's own kernel, before each teach.slider: what the package gives at a few settings.
PROBE = """
from tickcap import teach

def probe(view, controls, log="", slider=teach.slider, **options):
    import json, numpy, pandas
    sizes, found = [len(control.values) for control in controls.values()], []
    middle = [(i + n // 2) % n for i, n in enumerate(sizes)]
    for at in [[0] * len(sizes), [n - 1 for n in sizes], middle]:
        data, words = view(**{name: c.values[i] for (name, c), i in zip(controls.items(), at)})
        ys = pandas.DataFrame(data).to_numpy(float).ravel()
        found.append([at, ys[numpy.isfinite(ys) & ((ys > 0) | ("y" not in log))].tolist(), words])
    display({"application/json": found}, raw=True)
    return slider(view, controls, log=log, **options)

teach.slider = probe
"""
DRAWN = """s => {
    const marks = (item) => item.marktype ? [item] : [];
    const all = s.view.scenegraph().root.items[0].items.flatMap(marks);
    const drawn = all.find(m => m.role == 'mark' && ['symbol', 'rect'].includes(m.marktype));
    return drawn.items.map(item => item.datum).sort((a, b) => a.n - b.n).map(datum => datum.y);
}"""


@slow
@pytest.mark.parametrize(
    "name",
    [
        n
        for n in PAGES
        if n in SLIDERS or (source(n).exists() and "teach.slider(" in source(n).read_text())
    ],
)
def test_sliders_show_what_the_package_computes(name, visit):
    notebook = plain.read(source(name))
    last = max(at for at, cell in enumerate(notebook.cells) if "teach.slider(" in cell.source)
    notebook.cells = [nbformat.v4.new_code_cell(PROBE), *notebook.cells[: last + 1]]
    run = execute(notebook)
    expected = shown(run, "application/json")
    page = visit(360, *shown(run, MIME)) if name in TIMED else visit(360)
    sliders = page.locator("figure.slider").all()
    assert len(sliders) >= SLIDERS.get(name, 1)
    for slider, settings in zip(sliders, expected, strict=True):
        for positions, heights, words in settings:
            for control, at in zip(slider.locator("input, select").all(), positions, strict=True):
                if control.get_attribute("type") == "range":
                    control.fill(str(at))
                else:
                    control.select_option(index=at)
            expect(slider.locator(".words")).to_have_text(words)
            np.testing.assert_allclose(slider.evaluate(DRAWN), heights, rtol=1e-4)
            assert page.evaluate(CUT_LABELS) == []


@slow
@pytest.mark.parametrize("name", ["retention"])
def test_a_slider_keeps_its_bars_in_order_and_agrees_with_its_controls_after_back(name, visit):
    page = visit(375)
    slider = page.locator("figure.slider", has=page.locator(".mark-rect")).first
    controls = slider.locator("input, select")
    drawn_order = """s => [...s.querySelectorAll('.mark-rect.role-mark path')]
        .sort((a, b) => a.getBoundingClientRect().y - b.getBoundingClientRect().y)
        .map(bar => bar.__data__.datum.x)"""
    spec = json.loads(slider.locator("script").text_content())
    for control in slider.locator("input").all():
        for end in ("min", "max"):
            control.fill(control.get_attribute(end))
            setting = spec["datasets"]["settings"][slider.evaluate("s => s.view.signal('setting')")]
            assert slider.evaluate(drawn_order) == setting["xs"]
            assert page.evaluate(CUT_LABELS) == []
    page.goto(page.url.replace("notebooks/retention", "book/bibliography"))
    page.go_back()
    page.wait_for_function("[...document.querySelectorAll('.slider')].every(s => s.view)")
    page.wait_for_timeout(500)
    drawn = [slider.evaluate(f"s => s.view.signal('c{i}')") for i in range(controls.count())]
    assert drawn == [int(control.input_value()) for control in controls.all()]


@slow
@pytest.mark.parametrize("name", ["tutorial"])
def test_a_search_result_and_a_citation_land_on_a_mark(name, visit):
    page = visit(375)
    tutorial = page.url
    page.goto(tutorial.replace("notebooks/tutorial.html", "search.html?q=fingerprint"))
    page.locator("#search-results a[href*='tutorial.html?find']").first.click()
    expect(page.locator("mark.best")).to_have_text("fingerprint")
    expect(page.locator("mark.best")).to_be_in_viewport()
    assert page.url == tutorial

    page.locator("article a[href*='bibliography.html#']").last.click()
    cited = page.locator(".citation:target")
    expect(cited).to_be_in_viewport()
    expect(cited).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


TAUGHT_IN = {
    "hold time": "arbitration",
    "conflation": "conflation",
    "row group": "partitioning",
    "as-of join": "asking-the-store",
    "normalized": "raw-or-normalised",
}


@slow
@pytest.mark.parametrize("name", ["tutorial"])
def test_search_leads_to_the_chapter_that_teaches_a_term_however_it_is_spelt(name, visit, site):
    page = visit(375)
    search = page.url.replace("notebooks/tutorial.html", "search.html?q=")
    page.goto(f"{search}normalize")
    page.locator("#search-results a[href*='tutorial.html?find']").first.click()
    expect(page.locator("mark.found").first).to_contain_text(re.compile("normalis", re.I))
    for query, chapter in TAUGHT_IN.items():
        if (site(name) / f"{PAGES[chapter]}.html").exists():
            page.goto(search + query)
            first = page.locator("#search-results li > a[href*='notebooks/']").first
            expect(first).to_have_attribute("href", re.compile(f"/{chapter}.html"))


@slow
@pytest.mark.parametrize("name", ["tutorial"])
def test_a_term_links_to_the_glossary_once(name, visit, site):
    if not (site(name) / "book/glossary.html").exists():
        pytest.skip("this needs the whole book: run it without -k")
    page = visit(375)
    targets = page.locator("a.term").evaluate_all("links => links.map(a => a.hash)")
    assert len(targets) == len(set(targets)) >= 8
    page.locator("a.term", has_text="Parquet").click()
    expect(page.locator("dt:target")).to_contain_text("Parquet")
    expect(page.locator("dt:target")).to_be_in_viewport()


# The notebooks that readers take away


@slow
@pytest.mark.parametrize("name", ["tutorial"])
def test_a_notebook_downloads_from_a_file(name, site, browser):
    page = browser.new_page()
    page.goto((site(name) / f"{PAGES[name]}.html").as_uri())
    page.locator(".dropdown-download-buttons > button").click()
    with page.expect_download() as download:
        page.locator("a.btn-download-notebook-button").click()
    assert download.value.suggested_filename == f"{name}.ipynb"
    served = site(name) / "_sources" / f"{PAGES[name]}.ipynb"
    package = site(name) / "_static/tickcap.zip"
    assert ROOT.as_uri() not in served.read_text() and zipfile.is_zipfile(package)
    wanted = served.read_text().replace("./tickcap.zip", package.as_uri())
    assert download.value.path().read_text() == wanted != served.read_text()
    page.close()


@slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_site_offers_the_notebook_with_its_outputs(name, site):
    assert f'{PAGES[name]}.ipynb"' in (site(name) / f"{PAGES[name]}.html").read_text()
    download = nbformat.read(site(name) / "_sources" / f"{PAGES[name]}.ipynb", 4)
    assert download.cells[1].metadata.tags == ["install"]
    assert not [cell for cell in download.cells if "solution" in cell.metadata.tags]
    folded = [cell for cell in download.cells if "folded-solution" in cell.metadata.tags]
    assert len(folded) == source(name).read_text().count("{solution-start}")
    assert all(cell.outputs for cell in download.cells if "prose" in cell.metadata.tags)


@slow
def test_the_skeleton_in_the_manual_builds(tmp_path):
    shutil.copytree(ROOT / "book", tmp_path / "book")
    for file in ("_config.yml", "_toc.yml"):
        shutil.copy(ROOT / file, tmp_path)
    skeleton = (ROOT / "docs/authoring.md").read_text().split("`````")[1].removeprefix("markdown\n")
    (tmp_path / "book/example.md").write_text(skeleton)
    subprocess.run([sys.executable, tmp_path / "book/glue/build.py", "example"], check=True)
    page = (tmp_path / "_build/pages/example/html/book/example.html").read_text()
    assert page.index("Both must fail") < page.index("Code: merge") < page.index('class="quiz"')

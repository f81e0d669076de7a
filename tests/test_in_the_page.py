"""Answer boxes, editors and Run, in Chromium and the real runtime."""
# ruff: noqa: F811, E501

import contextlib
import io
import json
import math
import re
import sys

import exercises
import jupytext
import pytest
import runner
import runtime
from playwright.sync_api import expect
from test_book import NOTEBOOKS, PAGES, ROOT, browser, home, site, source, visit  # noqa: F401

slow = pytest.mark.slow
PATIENCE_MS = 180_000


def on(name):
    return pytest.mark.parametrize("name", [name])


def cells(name, tag):
    return [cell for cell in jupytext.read(source(name)).cells if tag in exercises.tags(cell)]


# The runner, which is plain Python


def run(code, check="", givens=None, earlier=()):
    said = []
    request = {"code": code, "check": check, "givens": givens or {}, "earlier": earlier}
    outcome = runner.run(json.dumps(request), lambda _, content: said.append(content))
    return outcome, "".join(said)


def test_only_the_givens_that_code_mentions_are_loaded():
    givens = {
        "twice": {"source": "def twice(x):\n    return math.floor(2 * x)"},
        "math": {"source": "import math"},
        "pd": {"source": "import no_such_library as pd"},
    }
    assert run("def f(pd):\n    return twice(pd)", "f(2) == 4", givens) == ("right", "")
    assert run("pd", "", givens)[1].startswith("It needs no_such_library")


def test_an_absent_name_is_explained():
    outcome, said = run("len(events)", "", {"events": {"absent": "it is too large"}})
    assert (outcome, said) == ("error", "`events` is not in the page: it is too large.")


def test_earlier_answers_are_used_quietly_and_a_broken_one_does_no_harm():
    earlier = ["def broken(:", "def one(): return 0", "print('noise')\ndef one(): return 1"]
    assert run("def two(): return 2 * one()", "two() == 2", earlier=earlier) == ("right", "")


@pytest.mark.parametrize(
    ("code", "words"),
    [("x = 1\n1 / 0", "Line 2 of your code: 1 / 0\nZeroDivisionError"), ("def f(:", "SyntaxError")],
)
def test_an_error_shows_the_readers_own_line(code, words):
    outcome, said = run(code, "True")
    assert outcome == "error" and words in said and "runner" not in said


@pytest.mark.parametrize(
    "flood",
    ["print('flood')", "print('.', end='')", "print(end='')", "print('x' * 999)", "display(X())"],
)
@pytest.mark.parametrize("where", ["f()", ""])
def test_a_flood_of_output_is_cut_and_the_verdict_still_shows(flood, where):
    code = f"""class X:\n    _repr_html_ = lambda _: "<p>x</p>"
def f():\n    for _ in range(30_000): {flood}\n{where}"""
    said, request = [], {"code": code, "givens": {}, "earlier": []}
    request["check"] = "from tickcap import teach\nf()\nteach.number(1)(0.5)"
    assert runner.run(json.dumps(request), lambda _, content: said.append(content)) == "wrong"
    text = "".join(said)
    assert len(said) < runner.MAX_PIECES + 5 and text.count("\n") < runner.MAX_LINES + 5
    assert len(text) < runner.MAX_CHARACTERS + 100 and "too low" in text


def test_a_refusal_by_the_package_is_one_sentence():
    code = "from tickcap.errors import TickcapError\nraise TickcapError('years must be above 0')"
    assert run(code) == ("error", "Years must be above 0.")


def test_a_solutions_working_keeps_the_statements_that_change_what_it_needs():
    working = ["seen, n = set(), 0", "for x in 'aba':\n    seen.add(x)", "n += len(seen)"]
    assert exercises.needed(["other = []", *working, "other.append(n)"], {"n"}) == "\n\n".join(
        working
    )


def test_a_model_solution_is_only_what_its_check_needs():
    notebook = "\n".join(
        f"```{{solution-start}} {label}\n```\n```{{code-cell}}\n{code}\n```\n"
        for label, code in {
            "a": "def helper(): return 1\nheavy = load()",
            "b": "assert not check(flawed)\ndef fixed(): return helper()\nassert check(fixed)",
        }.items()
    )
    found = jupytext.reads(notebook, "md:myst").cells
    model = exercises.model(found, "b", "check(f)")
    assert run(model, "f() == 1") == ("right", "") and "heavy" not in model
    assert exercises.model(found, "a", "check(f)") is None


def test_a_trial_has_only_the_pages_libraries():
    tasks = [{"model": f"import {m}", "check": "True", "givens": {}} for m in ("numpy", "pandas")]
    exercises.try_models(tasks)
    assert tasks[0]["why"] is None and "needs pandas" in tasks[1]["why"]


def test_a_runtime_with_other_bytes_is_refused(tmp_path):
    (tmp_path / runtime.ARCHIVE).write_bytes(b"something else")
    assert runtime.faulty(tmp_path) == [runtime.ARCHIVE, *runtime.WHEELS]


# Numbers


TYPED = {
    "": {"1,234": 1234, "1 234,5": 1234.5, "0,125": 0.125, "1.234.567": 1234567, ".5": 0.5,
         "2e6": 2e6, "3×10^8": 3e8, "3 x 10⁻²": 0.03, "−4": -4, "1.1k": 1100, "5%": 0.05,
         "(1+2)*4/8": 1.5, "1_000": 1000, "≈ 7": 7, "4x": 4, "2^10": 1024, "": None, "1/0": None,
         "two": None, "1 2": None, "1..2": None, "(1": None, "3-": None, "<b>": None},
    "µs": {"700 µs": 700, "700us": 700, "0.7 ms": 700, "1 s": 1e6, "3 MB": None},
    "USD a year": {"$1,200": 1200, "USD 1.2 million": 1.2e6, "40k/year": 4e4, "9 a month": None},
    "cents": {"1.08¢": 1.08, "$0.0108": 1.08, "1.08 cents": 1.08},
    "per cent": {"12%": 12, "12 percent": 12},
    "million messages a second": {"10": 10, "10 million": 10, "10M messages/s": 10, "500k": 0.5},
    "bytes per message": {"12.8 B": 12.8, "12.8 bytes a message": 12.8, "16 bits": 2},
    "MB/s": {"66.7 MB/s": 66.7, "1 GB/s": 1000},
    "gigabits a second": {"40 Gbps": 40, "40 Gb/s": 40, "40 Gbit/s": 40, "5 GB/s": None},
    "messages": {"5m": 5e6, "2 bn": 2e9, "1 message": 1, "3 packets": None},
}  # fmt: skip


IN_THE_QUESTIONS_WORDS = [
    ("How many TB a year is that?", "TB", {"160 TB a year": 160, "160TB/yr": 160, "0.16 PB per annum": 160,
                                           "160 TB a day": None, "160 a year.": 160}),
    ("How many times a year may it be read?", "reads a year", {"5.1 times": 5.1, "5.1 times a year": 5.1,
                                                               "5.1x": 5.1, "5.1 times a month": None}),
    ("What does it cost a month, of 5 years?", "USD", {"$20k/month": 2e4, "20,000 dollars monthly": 2e4,
                                                       "20 ms": None, "20 euros": None}),
    ("It costs USD 5 a month. And in a year?", "USD a year", {"60 a month": None, "60 dollars a year": 60}),
    ("Of 3 million messages in 2 MB, how many are lost?", "messages", {"7 messages lost": 7, "7 MB": None,
                                                                       "7 lost million": None}),
    ("", "years", {"84 months": 7, "7 yr": 7, "84 miles": None}),
    ("Messages a day", "billions", {"84 billion messages": 84, "500 million": 0.5, "84 miles": None}),
    ("", "ms", {"3 times": None}),
]  # fmt: skip


@slow
def test_numbers_are_read_as_people_type_them(browser):
    page = browser.new_page()
    page.add_script_tag(path=ROOT / "book/static/numbers.js")
    for question, unit, cases in [("", *pair) for pair in TYPED.items()] + IN_THE_QUESTIONS_WORDS:
        script = "([all, ...asked]) => all.map(text => readNumber(text, ...asked))"
        read = page.evaluate(script, [list(cases), unit, question])
        assert {t: None if math.isnan(n) else n for t, n in zip(cases, read, strict=True)} == cases


def unfold(task):
    """An interview question is a row that opens."""
    for row in task.locator(
        "xpath=ancestor::details[contains(@class, 'question') and not(@open)]"
    ).all():
        row.locator("> summary").click()


def answer(box, text):
    unfold(box)
    box.locator("input").fill(text)
    box.locator("input").press("Enter")
    return box.get_attribute("data-outcome"), box.locator(".verdict").text_content()


@slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_box_marks_from_a_file_and_remembers(name, site, browser):
    page = browser.new_page()
    page.goto((site(name) / f"{PAGES[name]}.html").as_uri())
    wanted = sum(len(re.findall(r"\(\.\.\.\)", cell.source)) for cell in cells(name, "attempt"))
    boxes = page.locator(".task.number").all()
    assert len(boxes) == wanted
    assert not re.findall("Replace the dots|returns nothing", page.locator("article").inner_text())
    for box in boxes:
        task = json.loads(box.get_attribute("data-task"))
        (low, high, _), (near, _, advice), *_ = task["bands"]
        assert answer(box, repr(high + abs(high) / 1000 + 1e-3))[0] == "wrong"
        if not low * 0.99 <= near <= high * 1.01:
            assert advice.replace("`", "") in answer(box, repr(sum(task["bands"][1][:2]) / 2))[1]
        assert answer(box, f"{(low + high) / 2:,} {task['unit']}")[0] == "right", task
    page.wait_for_timeout(500)  # Chromium saves local storage in the background
    page.reload()
    right = page.locator(".task.number[data-outcome=right]")
    expect(right).to_have_count(wanted, timeout=PATIENCE_MS)
    if boxes:
        solved = page.locator("div.exercise.solved").count()
        assert solved and page.locator(".solved-so-far a").inner_text().startswith(f"{solved} of")
    page.close()


# Code


@pytest.fixture
def page(name, site, visit):
    runtime.install(site(name))
    return visit(375)


def kit(folder, name):
    return json.loads((folder / f"_static/exercises/{name}.json").read_text())["tasks"]


def editor(page, label):
    return page.locator(f".task[data-task*='\"{label}']")


def press_run(task, code=None):
    unfold(task)
    if code is not None:
        task.locator("textarea").fill(code)
    task.get_by_role("button", name="Run").click()
    expect(task).not_to_have_attribute("data-outcome", "running", timeout=PATIENCE_MS)
    return task.get_attribute("data-outcome"), task.locator(".result").inner_text()


@slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_model_solution_is_accepted_and_its_stub_is_not(name, page, site):
    tasks = kit(site(name), name)
    assert len(tasks) >= len(cells(name, "attempt"))
    for key, task in tasks.items():
        element = editor(page, f'{key}"')
        if task["kind"] == "playground":
            built = element.locator(".result").inner_text()
            outcome, said = press_run(element)
            assert (outcome, said.split()) == ("done", built.split())
        elif task.get("why"):
            expect(element).to_contain_text("needs a notebook")
        elif task["kind"] == "scratch":
            outcome, said = press_run(element, f"{task['model']}\n{task['check']}")
            assert outcome == "done" and "Not yet" not in said, (key, said)
        elif task["kind"] == "code":
            outcome, said = press_run(element)
            assert outcome == "wrong" and "Not yet" in said, (key, said)
            outcome, said = press_run(element, task["model"])
            assert outcome == "right", (key, said)
    page.reload()
    coding = [task for task in tasks.values() if task["kind"] == "code" and not task["why"]]
    expect(page.locator(".task.code .status", has_text="Right.")).to_have_count(len(coding))


@slow
def test_four_in_five_coding_exercises_run_and_all_of_build_the_capture(site):
    tasks = [task for name in NOTEBOOKS for task in kit(site(name), name).values()]
    coding = [task for task in tasks if task["kind"] == "code"]
    barred = {task["label"]: task["why"] for task in coding if task["why"]}
    assert len(barred) <= len(coding) / 5, barred
    assert not [label for label in barred if label.startswith("build-the-capture")]


@slow
@on("build-the-capture")
def test_code_can_be_stopped_survives_a_reload_and_builds_on_earlier_answers(name, page, site):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.reload()
    assert not [url for url in asked if re.search("runtime/|worker|python.zip", url)]

    models = {task["label"]: task.get("model") for task in kit(site(name), name).values()}
    whole = editor(page, f"{name}-whole")
    whole.locator("textarea").fill("print('<b>begun</b>')\nwhile True: pass")
    whole.get_by_role("button", name="Run").click()
    expect(whole.locator(".result")).to_have_text("<b>begun</b>", timeout=PATIENCE_MS)
    whole.get_by_role("button", name="Stop").click()
    expect(whole.locator(".status")).to_have_text("Stopped.")

    page.clock.install()
    whole.locator("textarea").fill("while True: print('again')")
    whole.get_by_role("button", name="Run").click()
    expect(whole.locator(".result")).to_contain_text("not shown", timeout=PATIENCE_MS)
    page.clock.fast_forward(61_000)
    expect(whole.locator(".status")).to_contain_text("Does a loop never end?")

    own = "def capture" + models[f"{name}-whole"].partition("def capture")[2]
    assert press_run(whole, own)[0] == "wrong", "the parser and the arbiter are still stubs"
    for part in ("parser", "arbiter"):
        editor(page, f"{name}-{part}").locator("textarea").fill(models[f"{name}-{part}"])
    page.reload()
    expect(whole.locator("textarea")).to_have_value(own)
    assert press_run(whole)[0] == "right"
    expect(page.locator(f"#{name}-whole")).to_have_class(re.compile("solved"))
    assert "needs pandas" in press_run(whole, "import pandas")[1]
    assert press_run(whole, "def capture(files): return capture(files)")[0] == "wrong"


@slow
@on("build-the-capture")
def test_the_editor_indents_and_lets_the_keyboard_leave(name, visit):
    page = visit(1280)
    area = page.locator(".task.code textarea").first
    area.fill("")
    page.keyboard.type("if a:\nb\n")
    page.keyboard.press("Backspace")
    page.keyboard.type("c")
    expect(area).to_have_value("if a:\n    b\nc")
    for key in ("Control+a", "Tab", "Tab", "Shift+Tab", "Escape", "Tab"):
        page.keyboard.press(key)
    expect(area).to_have_value("    if a:\n        b\n    c")
    expect(area).not_to_be_focused()


@slow
@on("tutorial")
def test_without_the_runtime_run_says_how_to_get_it(name, site, browser, home):
    file, page = site(name) / f"{PAGES[name]}.html", browser.new_page()
    page.goto(file.as_uri())
    task = page.locator(".task.playground")
    assert press_run(task)[0] == "absent" and "make read" in task.inner_text()
    page.context.route("**/runtime/*", lambda route: route.fulfill(status=404))
    page.goto(f"{home}{PAGES[name]}.html")
    assert press_run(task)[0] == "absent" and "make read" in task.inner_text()
    page.close()


def installed(code, folder, name, monkeypatch):
    """The words that the installed package shows for this code, in place of the playground's."""
    whole = json.loads((folder / f"_static/exercises/{name}.json").read_text())
    givens = {n: whole["givens"][at] for n, at in whole["tasks"]["playground.1"]["givens"].items()}
    monkeypatch.setitem(sys.modules, "__main__", None)  # to have it put back
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        shown = runner.Scope(givens, []).execute(code, "playground")
    return (printed.getvalue() + (shown["text/plain"] if shown else "")).split()


PLAYGROUNDS = [name for name in NOTEBOOKS if cells(name, "playground")]


@slow
@pytest.mark.parametrize("name", PLAYGROUNDS)
def test_a_playgrounds_result_belongs_to_its_inputs_and_is_the_packages_own(
    name, page, site, monkeypatch
):
    task = page.locator(".task.playground").first
    result, code = task.locator(".result"), task.locator("textarea")
    built, stub = result.inner_text(), code.input_value()
    fields = task.locator(".fields input").all()
    for field in fields:
        first = field.input_value()
        field.clear()
        field.press_sequentially("84 miles")
        sentence = page.locator(f"[id='{field.get_attribute('aria-describedby')}']")
        expect(sentence).to_contain_text("Give one number")
        assert code.input_value() == stub and not result.inner_text()
        task.get_by_role("button", name="Run").click()
        expect(field).to_be_focused()
        field.fill(first)
        expect(sentence).to_be_empty()
        field.blur()

    if fields:
        fields[-1].fill(f"{fields[-1].input_value()} / 2")
    else:
        code.fill(f"print('more')\n{stub}")
    assert not result.inner_text()
    changed = code.input_value()
    page.reload()
    assert code.input_value() == changed != stub and not result.inner_text()
    outcome, said = press_run(task)
    assert outcome == "done" and said.split() == installed(changed, site(name), name, monkeypatch)
    task.get_by_role("button", name="Reset").click()
    assert result.inner_text().split() == built.split()


# Quizzes, screen readers and the interview page


def contrast(element):
    """WCAG 2's ratio between an element's colour and the nearest background behind it."""

    def luminance(colour):
        rgb = [int(n) / 255 for n in re.findall(r"\d+", colour)[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in rgb]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    colours = (
        "e => [getComputedStyle(e).color, getComputedStyle(e.closest('details')).backgroundColor]"
    )
    darker, lighter = sorted(map(luminance, element.evaluate(colours)))
    return lighter / darker


@slow
@on("retention")
def test_a_quiz_remembers_and_can_be_read_and_every_fold_has_its_own_name(name, visit):
    page = visit(375)
    verdicts = [page.locator(f".quiz b.{kind}").last for kind in ("right", "wrong")]
    for verdict in verdicts:
        verdict.locator("xpath=../../summary").click()
    page.wait_for_function("Object.keys(localStorage).filter(k => k.includes(':quiz:')).length > 1")
    page.reload()
    expect(page.locator(".quiz details[open]")).to_have_count(2)
    for theme in ("light", "dark"):
        page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        page.wait_for_timeout(500)  # for the colours' transition
        assert min(map(contrast, verdicts)) >= 4.5
    names = page.locator(".toggle-button").evaluate_all("all => all.map(b => b.ariaLabel)")
    assert len(names) == len(set(names)) > 10
    expect(page.locator(".task .result").first).to_have_attribute("aria-live", "polite")


@slow
@on("interview-questions")
def test_the_interview_page_filters_and_a_spoken_answer_can_be_done(name, visit):
    tagged = re.findall(r"(?m)^\*(Easy|Medium|Hard) · (.+?) ·\*", source(name).read_text())
    page = visit(375)
    rows = page.locator("details.question:visible")
    expect(rows).to_have_count(len(tagged))
    assert sum(row.bounding_box()["height"] for row in rows.all()) < 70 * len(tagged)
    for role in {role for _, roles in tagged for role in roles.split(", ")}:
        for level in ("Easy", "Medium", "Hard", ""):
            page.get_by_label("Role").select_option(role)
            page.get_by_label("Difficulty").select_option(level)
            expect(rows).to_have_count(sum(level in a and role in b for a, b in tagged))

    page.get_by_label("Role").select_option("")
    page.get_by_label("Not yet done").check()
    label = page.locator(".question:has(.spoken) > .exercise").last.get_attribute("id")
    row = page.locator(f".question:has(#{label})")
    row.locator("> summary").click()
    row.get_by_label("Mark as done").check()
    expect(row).to_be_visible()
    page.reload()
    expect(rows).to_have_count(len(tagged) - 1)
    expect(page.locator(".solved-so-far a")).to_contain_text("1 of")
    page.goto(f"{page.url}#{label}")
    expect(page.locator(f"#{label}")).to_be_in_viewport()
    row.get_by_label("Mark as done").uncheck()
    expect(page.locator(".solved-so-far a")).to_contain_text("0 of")

"""The Sphinx extension that makes a chapter's exercises work in the page.

Just before each `attempt` cell runs, the chapter's kernel is asked for what the page will need: a
number check's bands, or a coding exercise's givens (see runner.py). When the page has been read,
each model solution is tried with only the browser's libraries. One that passes gets an editor, and
any other says why not. A number's `scratch` pad is tried in the same way, with the solution's
working. static/exercises.js draws the boxes and editors.
"""

import ast
import html
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import patches
from docutils import nodes
from runner import binds, uses

import tickcap
from tickcap.prices import data_path

HERE = Path(__file__).resolve().parent
DEFINITIONS = ast.FunctionDef | ast.ClassDef
found = {}  # the tasks of the page being read, by the index of their cell


# Reading the notebook


def tags(cell):
    return cell.metadata.get("tags", [])


def statements(cell):
    """A code cell's statements, each as its node and its source."""
    try:
        body = ast.parse(cell.source).body if cell.cell_type == "code" else []
    except SyntaxError:  # IPython's own syntax
        body = []
    lines, made = cell.source.splitlines(), []
    for node in body:
        first = min(n.lineno for n in [node, *getattr(node, "decorator_list", [])])
        made.append((node, "\n".join(lines[first - 1 : node.end_lineno])))
    return made


def calls(node):
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def is_blank(node):
    """Is this `check(...)`, where a number is wanted?"""
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return is_call and [ast.unparse(argument) for argument in node.value.args] == ["..."]


def exercise_at(cells, index):
    """The label and the text of the exercise that a cell belongs to."""
    prose = "\n".join(cell.source for cell in cells[:index] if cell.cell_type == "markdown")
    text = re.split(r"\{exercise(?:-start)?\}", prose)[-1]
    label = re.search(r":label: *(\S+)", text)
    return label[1] if label else f"cell-{index}", text


def origins(cells):
    """Each name that these cells leave behind, with its source if it is best sent as source."""
    names = {}
    for cell in cells:
        for node, source in statements(cell):
            bound = binds(source)
            if "attempt" in tags(cell):  # the reader's own answer will stand for it
                names = {name: names[name] for name in names.keys() - bound}
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    alone = ast.unparse(type(node)(**vars(node) | {"names": [alias]}))
                    names |= dict.fromkeys(binds(alone), alone)
            else:
                is_lambda = isinstance(getattr(node, "value", None), ast.Lambda)
                is_code = is_lambda or isinstance(node, DEFINITIONS)
                names |= dict.fromkeys(bound, source if is_code else None)
    return names


def solution(cells, label, check):
    """The solutions' statements up to where this one asserts the check, and its calls of it."""
    asked = {ast.unparse(call.func) for call in calls(ast.parse(check))}
    solving, before = None, []
    for cell in cells:
        solving = [solving, *re.findall(r"\{solution-start\} *(\S+)", cell.source)][-1]
        for node, source in statements(cell) if solving else []:
            made = [call for call in calls(node) if ast.unparse(call.func) in asked]
            if solving != label or not isinstance(node, ast.Assert):
                before.append(source)
            elif made and not isinstance(node.test, ast.UnaryOp):  # `assert not check(flawed)`
                return before, made
    return before, []


def model(cells, label, check):
    """What of the solutions defines the names that `check` is called with, or None."""
    asked = {ast.unparse(call.func): call.args for call in calls(ast.parse(check))}
    before, made = solution(cells, label, check)
    for call in made:  # the solution may have other names for the same things
        for ours, its in zip(asked[ast.unparse(call.func)], call.args, strict=False):
            if isinstance(ours, ast.Name) and ours.id != ast.unparse(its):
                before.append(f"{ours.id} = {ast.unparse(its)}")
    return needed(before, uses(check)) if made else None


def changes(source):
    """The names that a statement changes in place, as `sizes[n] = 0` and `seen.add(n)` do."""
    statement, found = ast.parse(source).body[0], []
    for node in [] if isinstance(statement, DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            found.append(node.value.func)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            found.append(node)
    return {ast.unparse(n.value) for n in found if isinstance(n, ast.Attribute | ast.Subscript)}


def needed(sources, names):
    """Those of these statements that the names depend on."""
    kept, made_here = [], set().union(*map(binds, sources))
    for source in reversed(sources):
        if (binds(source) | changes(source) & made_here) & names:
            kept.insert(0, source)
            is_update = isinstance(ast.parse(source).body[0], ast.AugAssign | ast.For | ast.While)
            names = (names if is_update else names - binds(source)) | uses(source)
    return "\n\n".join(kept)


# Asking the kernel


def ask(kernel, function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answer.json")
        probe = f"__import__('runpy').run_path({str(HERE / 'probe.py')!r})[{function!r}]"
        said = kernel(f"{probe}(globals(), {str(path)!r}, *{arguments!r})")
        if not path.exists():
            raise RuntimeError(f"an attempt cell's check cannot go in the page: {said}")
        return json.loads(path.read_text())


def number_tasks(kernel, cell):
    blanks = [(node, source) for node, source in statements(cell) if is_blank(node)]
    checks = ask(kernel, "save_numbers", [ast.unparse(node.value.func) for node, _ in blanks])
    notes = [source.partition("#")[2].strip() for _, source in blanks]
    return [{"kind": "number", "note": n, **check} for n, check in zip(notes, checks, strict=True)]


def givens(kernel, cells, index, code):
    """The chapter's names at this cell. Those that the code or the exercise names may be large."""
    names = origins(cells[:index])
    for node, _ in statements(cells[index]):  # or the chapter's own function could be marked
        names.pop(getattr(node, "name", None), None)
    text = exercise_at(cells, index)[1] if "attempt" in tags(cells[index]) else ""
    quoted = " ".join(re.findall(r"`([^`\n]+)`", re.sub(r"\{[\w:]+\}`[^`]+`", "", text)))
    wanted = uses(code) | set(re.findall(r"\w+", quoted))
    while more := set().union(*(uses(names.get(name) or "") for name in wanted)) - wanted:
        wanted |= more
    names = {name: s for name, s in names.items() if name in wanted or not name.startswith("_")}
    values = ask(kernel, "save_values", [n for n in names if not names[n]], sorted(wanted))
    return values | {name: {"source": source} for name, source in names.items() if source}


def code_task(kernel, cells, index, label):
    last, _ = statements(cells[index])[-1]
    stub = "\n".join(cells[index].source.splitlines()[: last.lineno - 1]).rstrip()
    check = ast.unparse(last)
    answer = model(cells, label, check)
    names = givens(kernel, cells, index, f"{stub}\n{check}\n{answer or ''}")
    return {"kind": "code", "stub": stub, "check": check, "model": answer, "givens": names}


def scratch_task(kernel, cells, index, label):
    """An empty editor, in which to work out a number. Its model is the solution's own working."""
    before, made = solution(cells, label, cells[index].source)
    check = " and ".join(map(ast.unparse, made))
    working = needed(before, uses(check)) if made else None
    names = givens(kernel, cells, index, f"{check}\n{working or ''}")
    return {"kind": "scratch", "stub": "", "check": check, "model": working, "givens": names}


def note_tasks(cells, index, kernel):
    cell, tasks = cells[index], []
    label = "playground" if "playground" in tags(cell) else exercise_at(cells, index)[0]
    blanks = [is_blank(node) for node, _ in statements(cell)]
    if "playground" in tags(cell):
        names = givens(kernel, cells, index, cell.source)
        tasks = [{"kind": "playground", "stub": cell.source, "givens": names}]
    elif "attempt" in tags(cell) and any(blanks):
        if "notebook" in tags(cell):
            tasks = [{"kind": "scratch", "why": "It reruns part of the chapter."}]
        elif "scratch" in tags(cell):
            tasks = [scratch_task(kernel, cells, index, label)]
        tasks += number_tasks(kernel, cell)
    elif "attempt" in tags(cell) and blanks and isinstance(statements(cell)[-1][0], ast.Expr):
        tasks = [code_task(kernel, cells, index, label)]
    if tasks:
        found[index] = [task | {"label": label, "alone": all(blanks)} for task in tasks]


# Writing the page


def try_models(tasks):
    """Set each task's `why`: the reason that it cannot run in the page, or None."""
    requests = [{**task, "code": task["model"] or "", "earlier": []} for task in tasks]
    command = [sys.executable, HERE / "runner.py"]
    said = subprocess.run(
        command, input=json.dumps(requests), stdout=subprocess.PIPE, text=True, check=True
    )
    for task, (outcome, words) in zip(tasks, json.loads(said.stdout), strict=True):
        if task["model"] is None:
            task["why"] = "No solution asserts its check, so it has not been tried in the page."
        else:
            whys = {"right": None, "wrong": "The page's Python gets another result."}
            task["why"] = whys.get(outcome, words)


def kit_path(app, page):
    return Path(app.outdir, "_static", "exercises", f"{Path(page).name}.json")


def place_tasks(app, doctree):
    """Put each task after its cell, and write the page's kit: what is fetched at the first Run."""
    by_cell, counts = dict(found), {}
    found.clear()
    tasks = [task for some in by_cell.values() for task in some]
    for task in tasks:
        series = task["label"] + ".scratch" * (task["kind"] == "scratch")
        counts[series] = counts.get(series, 0) + 1
        task["id"] = f"{series}.{counts[series]}"
    if coding := [task for task in tasks if "model" in task]:
        try_models(coding)
    for cell in list(doctree.findall(lambda n: isinstance(n, nodes.container))):
        if cell.get("nb_element") != "cell_code":
            continue
        if "tag_attempt" in cell["classes"]:
            del cell[1:]  # what the check said of an empty answer
        for task in reversed(by_cell.get(cell["cell_index"], [])):
            shown = {key: task[key] for key in task.keys() - {"givens", "model", "alone"}}
            if task["kind"] == "scratch":
                shown["check"] = ""  # the solution's, and the box below does the marking
            data = html.escape(json.dumps(shown, sort_keys=True))
            kind = task["kind"] + " elsewhere" * bool(task.get("why"))
            page = f'<div class="task {kind}" data-task="{data}"></div>'
            cell.parent.insert(cell.parent.index(cell) + 1, nodes.raw(text=page, format="html"))
        if any(task["alone"] for task in by_cell.get(cell["cell_index"], [])):
            cell.parent.remove(cell)
    shared = {}  # most givens are the same for all of a page's tasks
    for task in tasks:
        for name, given in task.get("givens", {}).items():
            task["givens"][name] = shared.setdefault(json.dumps(given), len(shared))
    path = kit_path(app, app.env.docname)
    path.parent.mkdir(parents=True, exist_ok=True)
    kit = {"tasks": {task["id"]: task for task in tasks}, "givens": list(map(json.loads, shared))}
    path.write_text(json.dumps(kit))


def write_package(app, error):
    """The package's own source, its data and the runner, for the page's Python to import."""
    package = Path(tickcap.__file__).parent
    with zipfile.ZipFile(Path(app.outdir, "_static/python.zip"), "w", zipfile.ZIP_DEFLATED) as out:
        out.write(HERE / "runner.py", "runner.py")
        for file in sorted(package.rglob("*.py")):
            out.write(file, file.relative_to(package.parent))
        for file in sorted(data_path("").rglob("*.*")):
            out.write(file, "tickcap/data" / file.relative_to(data_path("")))


def report(app, error):
    kits = [kit_path(app, page) for page in sorted(app.env.found_docs)]
    tasks = [
        t for kit in kits if kit.exists() for t in json.loads(kit.read_text())["tasks"].values()
    ]
    coding = [task for task in tasks if task["kind"] == "code"]
    boxes = sum(task["kind"] == "number" for task in tasks)
    if tasks:
        running = sum(not task["why"] for task in coding)
        print(
            f"In the page: {boxes} answer boxes, and {running} of {len(coding)} coding exercises."
        )
    for task in tasks:
        if task.get("why"):
            print(f"  {task['label']} needs a notebook. {task['why']}")


def setup(app):
    patches.before_each_cell(note_tasks)
    app.connect("doctree-read", place_tasks, priority=90)
    app.connect("build-finished", write_package)
    app.connect("build-finished", report)
    return {"parallel_read_safe": True}

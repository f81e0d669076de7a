"""The notebooks that people are given. All are made from a chapter that has run elsewhere.

In a learner's copy a solution is only text, folded under its exercise, so it cannot run and replace
the learner's own code. A class's copy has no solutions, and only the teacher's key can run them.
"""

import base64
import copy
import re
import zipfile

import plain
from kernel import execute
from nbformat import v4

SOURCE = "tickcap.zip"  # the package, beside a class's notebooks
EXTRAS = ("duckdb", "polars", "websockets")  # what a chapter may import, but tickcap does not need
START = (
    "> **Begin with Run ▸ Run All Cells.** The figures and the checks need the cells above them."
    " Then type each answer in place of its dots, and press Shift+Enter. If a cell that you"
    " added fails, Jupyter blanks the cells below it: correct it, and run all again."
)
EXPLAIN, EXPLAIN_HOW = "**Your explanation:**", "*(double-click here to write it)*"
SCRATCH = "# Work it out here"


def run(source, beside=(), **parameters):
    """A chapter, run with its solutions. Each check of a number also prints what it wants."""
    notebook = plain.translate(plain.read(source, **parameters), beside)
    for at, cell in reversed(list(enumerate(notebook.cells))):
        checks = re.findall(r"\b(check_\w+|check\[\S+?\])\(", cell.source)
        if checks and "attempt" in cell.metadata.tags:
            lines = "\n".join(f"teach.checks.key({check})" for check in dict.fromkeys(checks))
            metadata = {"tags": ["key"], "exercise": cell.metadata.exercise}
            notebook.cells.insert(at + 1, v4.new_code_cell(lines, metadata=metadata))
    return execute(notebook)


def download(executed):
    """What the site offers. It keeps its figures, for those who only read it.

    As it is saved, static/reading.js changes where it installs from to the site's own address.
    """
    notebook = with_folded_solutions(plain.translate(executed))
    return ready(notebook, f"./{SOURCE}", keep=lambda tags: "attempt" not in tags)


def for_a_learner(ran):
    return ready(with_folded_solutions(ran), plain.ROOT.as_uri())


def for_a_class(ran):
    """The checks hold answers, so they are encoded: safe from a glance, not from a cheat."""
    notebook = with_places_to_answer(ran)
    for cell in notebook.cells:
        if "answers" in cell.metadata.tags:
            caption, source = cell.source.split("\n", 1)
            cell.source = (
                f"{caption}\nimport base64\n\nsealed = {base64.b64encode(source.encode())!r}\n"
                "get_ipython().run_cell(base64.b64decode(sealed).decode()).raise_error()"
            )
    return ready(notebook, f"./{SOURCE}")


def key(ran):
    notebook = copy.deepcopy(ran)
    notebook.cells = [c for c in notebook.cells if "key" not in c.metadata.tags or c.outputs]
    for cell in notebook.cells:
        if "attempt" in cell.metadata.tags:
            cell.outputs = []
    return notebook


def without(notebook, *tags):
    notebook = copy.deepcopy(notebook)
    notebook.cells = [cell for cell in notebook.cells if not {*tags} & {*cell.metadata.tags}]
    return notebook


def with_places_to_answer(ran):
    """The chapter without its solutions, and with room under each exercise to work and explain."""
    notebook = without(ran, "solution", "key")
    for label in {cell.metadata.exercise for cell in notebook.cells} - {None}:
        ours = [at for at, cell in enumerate(notebook.cells) if cell.metadata.exercise == label]
        tried = [at for at in ours if "attempt" in notebook.cells[at].metadata.tags]
        own = v4.new_markdown_cell(f"{EXPLAIN} {EXPLAIN_HOW}")
        own.metadata = {"tags": ["explanation"], "exercise": label}
        notebook.cells.insert((tried or ours)[-1] + 1, own)
        for at in reversed(tried):
            # With this tag, an error in an answer does not end Run All, which would leave blank
            # every later question that has a computed number in it.
            tags = notebook.cells[at].metadata.tags
            tags.append("raises-exception")
            if {"scratch", "notebook"} & {*tags}:
                metadata = {"tags": ["raises-exception"], "exercise": label}
                notebook.cells.insert(at, v4.new_code_cell(SCRATCH, metadata=metadata))
    return notebook


def with_folded_solutions(ran):
    notebook = with_places_to_answer(ran)
    for label in {cell.metadata.exercise for cell in notebook.cells} - {None}:
        if text := solution(ran, label):
            text += "\n\n*These figures are for the parameters that the chapter came with.*"
            ours = [(c.metadata.exercise, c.metadata.tags) for c in notebook.cells]
            metadata = {"tags": ["folded-solution"], "exercise": label}
            folded = v4.new_markdown_cell(plain.details("Solution", text), metadata=metadata)
            notebook.cells.insert(ours.index((label, ["explanation"])) + 1, folded)
    return notebook


def solution(ran, label, code=True):
    """An exercise's solution as Markdown, with what its cells showed when they ran."""
    parts = []
    for cell in ran.cells:
        tags = {*cell.metadata.tags}
        if cell.metadata.exercise != label or "solution" not in tags or "remove-cell" in tags:
            continue
        if cell.cell_type == "markdown":
            parts.append(re.sub(r"^### Solution to .*", "", cell.source).strip())
        elif code and not tags & {*plain.FOLDED}:
            parts.append(f"````python\n{cell.source}\n````")
            parts += ["*That gives:*"] * bool(cell.outputs)
        parts += map(shown, cell.get("outputs", []))
    return "\n\n".join(filter(None, parts))


def shown(output):
    data = output.get("data", {})
    if "image/png" in data:
        return f'<img src="data:image/png;base64,{data["image/png"].strip()}" alt="A figure">'
    text = output.get("text", data.get("text/plain", "")).rstrip()
    return data.get("text/markdown") or data.get("text/html") or (text and f"```text\n{text}\n```")


def ready(notebook, origin, keep=lambda tags: "prose" in tags):
    """Say how to begin, install what is missing, and show no cell as run when it has not been."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.execution_count = None
            cell.outputs = [
                v4.new_output("display_data", output.data) if "data" in output else output
                for output in (cell.outputs if keep(cell.metadata.tags) else [])
            ]
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    wanted = {"tickcap": origin} | {name: name for name in EXTRAS if f"import {name}" in code}
    steps = (f'if not find_spec("{n}"):\n    %pip install --quiet "{wanted[n]}"' for n in wanted)
    install = v4.new_code_cell("from importlib.util import find_spec\n\n" + "\n".join(steps))
    install.source = f"# Installs the book's package, if this Python lacks it\n{install.source}"
    start = v4.new_markdown_cell(START)
    install.metadata, start.metadata = {"tags": ["install"]}, {"tags": []}
    notebook.cells[:0] = [start, install]
    return notebook


def write_source(file):
    """The package as a zip file that pip can install."""
    paths = [*plain.ROOT.glob("LICENSE*"), plain.ROOT / "pyproject.toml", plain.ROOT / "README.md"]
    paths += [*(plain.ROOT / "tickcap").rglob("*"), *(plain.ROOT / "data").rglob("*")]
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as source:
        for path in sorted(paths):
            if path.is_file() and "__pycache__" not in path.parts:
                source.write(path, "tickcap" / path.relative_to(plain.ROOT))

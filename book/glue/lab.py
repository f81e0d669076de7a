"""Open JupyterLab on a folder of the learner's own copies of the chapters.

A copy's numbers and solutions come from running the chapter, and to run them all takes minutes. So
each starts as a stub, and becomes the chapter when it is first opened. Nothing but an untouched
stub is ever replaced. A copy notes which text it was made from, so that it can say when
the book has changed.
"""

import argparse
import asyncio
import contextlib
import hashlib
import sys
from collections import defaultdict
from pathlib import Path

import copies
import nbformat
import plain
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyterlab.labapp import LabApp
from nbformat import v4

from tickcap.support import files

SOURCES = {source.stem: source for source in plain.chapters()}


def page(text):
    cell = v4.new_markdown_cell(text, id="only")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.writes(v4.new_notebook(cells=[cell], metadata={"kernelspec": kernel})).encode()


STUB = page("Open this from `make lab`, or run `make copies`, and it becomes the chapter.")
CONTENTS = """# A petabyte a year?

These are your own copies of the chapters, and no command writes over them. To begin one afresh,
rename or delete it, and run `make lab` again. A chapter takes a little while to open the first
time, while it computes the numbers in its text.

"""


STALE = (
    "The book's chapter has changed since this copy was made, so parts of it may be wrong or may"
    " not run. For a new copy, rename this one and run `make lab` again."
)


def edition(name):
    return hashlib.sha256(SOURCES[name].read_bytes()).hexdigest()


def is_stale(path, notebook):
    return path.stem in SOURCES and notebook["metadata"].get("made_from") != edition(path.stem)


def warn_if_stale(path):
    with contextlib.suppress(ValueError):  # not a notebook any more, which Jupyter will say
        if not is_stub(path) and is_stale(path, nbformat.read(path, 4)):
            print(f"{path}: {STALE}", flush=True)


def lay_out(folder):
    links = (f"1. [{plain.labels()[name][1]}]({name}.ipynb)\n" for name in SOURCES)
    contents = {"Contents": page(CONTENTS + "".join(links))}
    for name, content in (contents | dict.fromkeys(SOURCES, STUB)).items():
        if not (path := folder / f"{name}.ipynb").exists():
            with files.writing(path) as file:
                file.write(content)


def is_stub(path):
    return path.stem in SOURCES and path.is_file() and path.read_bytes() == STUB


def fill(path):
    if is_stub(path):
        print(f"Running {path.stem}", flush=True)
        notebook = copies.for_a_learner(copies.run(SOURCES[path.stem], SOURCES))
        notebook.metadata.made_from = edition(path.stem)
        if is_stub(path):  # still
            with files.writing(path, replace=True) as file:
                file.write(nbformat.writes(notebook).encode())


class Copies(AsyncLargeFileManager):
    filling = defaultdict(asyncio.Lock)  # noqa: RUF012

    async def get(self, path, content=True, *args, **options):
        file = Path(self._get_os_path(path.strip("/")))
        if content and is_stub(file):
            async with self.filling[file]:
                await asyncio.to_thread(fill, file)
        model = await super().get(path, content, *args, **options)
        if content and model["type"] == "notebook" and is_stale(file, model["content"]):
            cells = model["content"]["cells"]
            if not any("stale" in cell["metadata"].get("tags", []) for cell in cells):
                words = f"> **This copy is out of date.** {STALE}"
                cells.insert(0, v4.new_markdown_cell(words, metadata={"tags": ["stale"]}))
        return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fill", action="store_true", help="make every copy now, and open nothing")
    arguments, for_jupyter = parser.parse_known_args()
    lay_out(arguments.folder)
    for name in SOURCES:
        warn_if_stale(arguments.folder / f"{name}.ipynb")
    if arguments.fill:
        for name in SOURCES:
            fill(arguments.folder / f"{name}.ipynb")
        sys.exit()
    LabApp.launch_instance(
        [
            f"--ServerApp.root_dir={arguments.folder.resolve()}",
            "--ServerApp.contents_manager_class=lab.Copies",
            "--LabApp.default_url=/lab/tree/Contents.ipynb",
            *for_jupyter,
        ]
    )

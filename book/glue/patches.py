"""All that the book changes in Sphinx and MyST-NB, and all that it uses of their private parts.

Neither promises to keep these parts, so the build refuses a release that they were not written for.
To move to a new one, read each patch against its source, run `make check`, and change WRITTEN_FOR.
"""

import re
from importlib import metadata

import kernel
import sphinx.builders
from myst_nb.core.execute.inline import ModifiedNotebookClient, NotebookClientInline
from myst_nb.core.render import NbElementRenderer
from sphinx.errors import ExtensionError

WRITTEN_FOR = {"sphinx": "7.4", "myst-nb": "1.4"}

run_cell = NotebookClientInline.code_cell_outputs
evaluate = NotebookClientInline.eval_variable
render_output = NbElementRenderer.render_mime_type


def check_versions():
    for name, release in WRITTEN_FOR.items():
        if not (found := metadata.version(name)).startswith(f"{release}."):
            raise ExtensionError(
                f"book/glue/patches.py is written for {name} {release}, and this is {found}:"
                " install with `-c constraints.txt`"
            )


def before_each_cell(note):
    """Call `note(cells, index, ask)` just before a cell runs. `ask` evaluates in the kernel."""

    def note_and_run(client, index):
        if index:
            run_cell(client, index - 1)  # MyST-NB runs a cell only when it must
        if not client._cell_error:  # or MyST-NB will report the error
            note(client.notebook.cells, index, client._client.eval_expression)
        return run_cell(client, index)

    NotebookClientInline.code_cell_outputs = note_and_run


def render_with(mime, draw):
    """Have `draw(output)` make the nodes for each output of this MIME type."""

    def render(renderer, data):
        if data.mime_type != mime:
            return render_output(renderer, data)
        cell = renderer.renderer.nb_client.notebook.cells[data.cell_index]
        return draw(cell.outputs[data.output_index])

    NbElementRenderer.render_mime_type = render


def evaluate_and_note(client, expression):
    """Keep what each {eval} gave, for the notebook that readers download."""
    outputs = evaluate(client, expression)
    notes = client.notebook.metadata.setdefault("evaluated", {})
    shown = outputs[-1].get("data", {}).get("text/plain") if outputs else None
    notes.setdefault(" ".join(expression.split()), []).append(shown or "?")
    return outputs


def run_removed_cells_in_turn(app, page, source):
    """MyST-NB would put off a removed cell until the next visible one, too late for an {eval}."""
    source[0] = re.sub(r"(?m)^(:tags:.*)remove-cell", r"\1remove-input, remove-output", source[0])


def read_in_parallel(app):
    """These two keep nothing from reading a page, but do not say so, which would bar it."""
    for name in {"sphinx_multitoc_numbering", "sphinx_jupyterbook_latex"} & app.extensions.keys():
        app.extensions[name].parallel_read_safe = True


def setup(app):
    check_versions()
    sphinx.builders.make_chunks = lambda pages, _: [[page] for page in pages]  # so no core idles
    ModifiedNotebookClient.kernel_manager_class = kernel.Manager
    NotebookClientInline.eval_variable = evaluate_and_note
    app.connect("builder-inited", read_in_parallel)
    app.connect("source-read", run_removed_cells_in_turn)
    return {"parallel_read_safe": True}

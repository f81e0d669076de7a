"""The Sphinx extension that turns Jupyter Book's output into this site, which needs no CDN."""

import html
import json
import re
from pathlib import Path

import copies
import nbformat
import patches
import reference
import vl_convert
from docutils import nodes
from sphinx_exercise.nodes import exercise_enumerable_node, solution_node

from tickcap.teach.sliders import MIME

SCRIPTS = ("common.js", "numbers.js", "questions.js", "exercises.js", "reading.js")  # in this order


def render_slider(output):
    chart = output.data[MIME]
    spec = json.dumps(chart, separators=(",", ":")).replace("<", "\\u003c")
    page = f"""<figure class="slider"><script type="application/json">{spec}</script>
        <div class="chart"><img alt="{html.escape(chart["description"])}"
            src="data:image/png;base64,{output.data["image/png"]}"></div>
        <p class="words" aria-live="polite">{html.escape(output.data["text/plain"])}</p>
        <div class="controls"></div>
        <figcaption>{html.escape(chart["usermeta"]["caption"])}</figcaption></figure>"""
    return [nodes.raw(text=page, format="html")]


def find_references(app, config):
    files = sorted(Path(app.srcdir).glob("book/references/*.bib"))
    config.bibtex_bibfiles = [str(file) for file in files]


def expand_reference(app, page, source):
    if page == "book/api":
        source[0] = reference.expand(source[0])


def fold_solutions(app, doctree):
    """Move each solution up under its exercise. In a notebook they stand last, out of sight."""
    exercises = list(doctree.findall(exercise_enumerable_node))
    for solution in list(doctree.findall(solution_node)):
        exercise = next((e for e in exercises if e["label"] == solution["target_label"]), None)
        if exercise is None:
            continue  # sphinx-exercise warns of it
        section, old = exercise.parent, solution.parent
        old.remove(solution)
        after = range(section.index(exercise) + 1, len(section))
        ends = (
            i for i in after if isinstance(section[i], exercise_enumerable_node | nodes.section)
        )
        section.insert(next(ends, len(section)), solution)
        solution["classes"].append("dropdown")
        if old[0].astext() == "Solutions" and not any(old.findall(solution_node)):
            old.parent.remove(old)


def tie_units(app, doctree):
    """Keep a number and its unit on one line. A computed number is the node before its unit."""
    for paragraph in doctree.findall(nodes.paragraph):
        for text in [child for child in paragraph.children if isinstance(child, nodes.Text)]:
            tied = re.sub(r"(?:^|(?<=\d)) (?=(?:[nµm]s|[kKMGTP]B)\b)|(?<=USD) ", "\u00a0", text)
            paragraph.replace(text, nodes.Text(tied))


def write_bundle(app):
    bundle = Path(app.outdir, "_static", "vega.js")
    if not bundle.exists():
        bundle.parent.mkdir(parents=True, exist_ok=True)
        # In a function, because the bundle's `_` clashes with Sphinx's.
        bundle.write_text(f"(() => {{{vl_convert.javascript_bundle()}\n}})();", encoding="utf-8")


def choose_assets(app, page, template, context, doctree):
    for kind in ("script_files", "css_files"):
        context[kind][:] = [
            f for f in context[kind] if "thebe" not in f"{f.filename}{vars(f)}".lower()
        ]
    for script in SCRIPTS:
        app.add_js_file(script, loading_method="defer")
    if 'class="slider"' in context.get("body", ""):
        write_bundle(app)
        app.add_js_file("vega.js", loading_method="defer")
        app.add_js_file("sliders.js", loading_method="defer")


def offer_notebook(app, page, template, context, doctree):
    if "kernelspec" in app.env.metadata.get(page, {}):
        executed = Path(app.env.mystnb_config.output_folder, f"{page}.ipynb")
        download = Path(app.outdir, "_sources", f"{page}.ipynb")
        download.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(copies.download(nbformat.read(executed, 4)), download)
        context["ipynb_source"] = f"{page}.ipynb"


def write_downloads(app, error):
    """The package, and each download again as a script: all that a page from a file may load."""
    copies.write_source(Path(app.outdir, "_static", copies.SOURCE))
    for file in Path(app.outdir, "_sources").rglob("*"):
        if file.suffix in (".ipynb", ".md"):
            text = json.dumps(file.read_text(encoding="utf-8"))
            file.with_name(f"{file.name}.js").write_text(f"saveDownload({text});")


def setup(app):
    for extension in ("patches", "exercises", "terms", "search"):
        app.setup_extension(extension)
    patches.render_with(MIME, render_slider)
    app.connect("build-finished", write_downloads)
    app.connect("config-inited", find_references)
    app.connect("source-read", expand_reference)
    app.connect("doctree-read", fold_solutions, priority=100)
    app.connect("doctree-read", tie_units)
    app.connect("html-page-context", offer_notebook, priority=100)
    app.connect("html-page-context", choose_assets, priority=900)
    return {"parallel_read_safe": True}

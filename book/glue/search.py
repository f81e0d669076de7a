"""The Sphinx extension that gives static/search.js each page's prose, by which it ranks results."""

import json
from pathlib import Path

from docutils import nodes


def prose(doctree):
    """A page's headings, the terms that it defines in bold, and its paragraphs, a line for each."""
    kinds = {"headings": nodes.title, "defined": nodes.strong, "text": nodes.paragraph}
    return {
        name: "\n".join(" ".join(node.astext().lower().split()) for node in doctree.findall(kind))
        for name, kind in kinds.items()
    }


def write_prose(app, error):
    pages = {page: prose(app.env.get_doctree(page)) for page in sorted(app.env.all_docs)}
    Path(app.outdir, "_static/prose.js").write_text(f"const PROSE = {json.dumps(pages)};")


def add_scripts(app, page, template, context, doctree):
    if page == "search":
        for script in ("prose.js", "search.js"):
            app.add_js_file(script, loading_method="defer")


def setup(app):
    app.connect("html-page-context", add_scripts)
    app.connect("build-finished", write_prose)
    return {"parallel_read_safe": True}

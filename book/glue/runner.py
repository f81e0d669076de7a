"""Runs a reader's code. The page's worker calls `run`, and the build tries each exercise with it.

An exercise comes with its *givens*: the chapter's names as they stood at that cell, each as source,
as a pickle, or as the reason why it is absent. Only those that the code mentions are loaded, so the
chapter is never rerun. This file needs only the standard library.
"""

import ast
import base64
import contextlib
import io
import json
import linecache
import pickle
import signal
import symtable
import sys
import traceback
import types

# What one run may show. The page lays out each line and each piece, and thousands would freeze it.
MAX_CHARACTERS, MAX_LINES, MAX_PIECES = 20_000, 200, 2_000
MAX_SECONDS = 5  # of CPU for a model solution, uncompiled; a phone takes several times as long
LIBRARIES = {"numpy", "tickcap", "tzdata", *sys.stdlib_module_names}
YOURS, EARLIER = "your code", "your earlier answer"


def uses(code):
    """The global names that the code reads, in its functions too."""

    def within(table):
        found = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
        return found.union(*map(within, table.get_children()))

    return within(symtable.symtable(code, YOURS, "exec"))


def binds(code):
    """The global names that the code sets. Code that does not parse sets none."""
    with contextlib.suppress(SyntaxError):
        symbols = symtable.symtable(code, YOURS, "exec").get_symbols()
        return {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    return set()


class TooSlow(BaseException):
    """Ends a trial. A check catches any Exception, and would go on to its next case."""


class Scope:
    """A fresh `__main__`, which takes in givens and earlier answers as code asks for them."""

    def __init__(self, givens, earlier):
        self.givens, self.earlier, self.asked = givens, earlier, set()
        self.module = sys.modules["__main__"] = types.ModuleType("__main__")
        self.module.__getattr__ = self.for_pickle
        self.names = vars(self.module)

    def for_pickle(self, name):
        self.provide(name)
        if name not in self.names:
            raise AttributeError(name)
        return self.names[name]

    def provide(self, name):
        if name in self.asked or name in self.names:
            return
        self.asked.add(name)
        given = self.givens.get(name, {})
        answers = [at for at, code in enumerate(self.earlier) if name in binds(code)]
        if "pickle" in given:
            self.names[name] = pickle.loads(base64.b64decode(given["pickle"]))
        elif "source" in given:
            self.execute(given["source"], f"the chapter's {name}")
        elif answers:
            self.asked |= binds(self.earlier[answers[-1]]) - self.givens.keys()
            with contextlib.redirect_stdout(io.StringIO()):
                self.execute(self.earlier[answers[-1]], f"{EARLIER} ({name})")

    def execute(self, code, file):
        """Run the code, and return its last expression's value, as a notebook does."""
        linecache.cache[file] = (len(code), None, code.splitlines(True), file)
        tree = ast.parse(code, file)
        defined = {getattr(statement, "name", None) for statement in tree.body}
        self.asked |= defined
        for name in sorted(uses(code)):
            self.provide(name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, file, "exec"), self.names)
        return last and eval(compile(ast.Expression(last.value), file, "eval"), self.names)

    def explain(self, error):
        """An error, with only those lines of its traceback that the reader wrote."""
        if isinstance(error, NameError) and "absent" in self.givens.get(error.name, {}):
            return f"`{error.name}` is not in the page: {self.givens[error.name]['absent']}."
        if isinstance(error, ModuleNotFoundError) and error.name:
            return f"It needs {error.name.split('.')[0]}, which the page's Python does not have."
        if isinstance(error, TooSlow):
            return "It is too slow without a compiler."
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename.startswith((YOURS, EARLIER))][-5:]
        if type(error).__module__ == "tickcap.errors":  # a refusal, which is one sentence
            return f"{str(error)[:1].upper()}{str(error)[1:]}."
        lines = [f"Line {f.lineno} of {f.filename}: {f.line}\n" for f in own]
        return "".join(lines + traceback.format_exception_only(error)).rstrip()


class Printed(io.TextIOBase):
    """Passes output on as it comes, up to limits that an endless loop cannot flood."""

    def __init__(self, emit):
        self.emit, self.full = emit, False
        self.characters, self.lines, self.pieces = MAX_CHARACTERS, MAX_LINES, MAX_PIECES

    def write(self, text):
        if text:
            self.show("text", text)
        return len(text)

    def show(self, kind, content):
        if self.full:
            return
        lines = content[: self.characters].splitlines(True)[: self.lines]
        fits = "".join(lines)
        if kind == "text" or fits == content:  # half of some HTML is no use
            self.emit(kind, fits)
        self.characters -= len(fits)
        self.lines -= fits.count("\n") + (kind != "text")
        self.pieces -= 1
        self.full = fits != content or min(self.lines, self.pieces) <= 0
        if self.full:
            self.emit("text", "\n[The rest is not shown.]\n")


def run(request, emit):
    """Run `code` and then `check`. Returns "right", "wrong", "error", or with no check "done".

    `request` is JSON. `emit(kind, content)` gets each piece of "text", "html" or "error".
    """
    request, printed = json.loads(request), Printed(emit)

    def display(value):
        if hasattr(value, "_repr_mimebundle_") and "text/html" in value._repr_mimebundle_():
            printed.show("html", value._repr_mimebundle_()["text/html"])
        elif hasattr(value, "_repr_html_"):
            printed.show("html", value._repr_html_())
        elif value is not None and value is not ... and not hasattr(value, "_ipython_display_"):
            print(repr(value))

    main, scope = sys.modules["__main__"], Scope(request["givens"], request["earlier"])
    scope.names["display"] = display
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            display(scope.execute(request["code"], YOURS))
            if not request["check"]:
                return "done"
            verdict = scope.execute(request["check"], "the check")
            if printed.full:  # the verdict always has room
                Printed(emit).write(str(verdict))
            return "right" if verdict else "wrong"
    except BaseException as error:  # exit() too
        Printed(lambda _, text: emit("error", text)).write(scope.explain(error))
        return "error"
    finally:
        sys.modules["__main__"] = main


class OnlyThePagesLibraries:
    @staticmethod
    def find_spec(name, *_):
        if name.split(".")[0] not in LIBRARIES and not name.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"it needs {name}", name=name)


def trial(request):
    """What came of a request, in MAX_SECONDS: its outcome and its last words."""

    def give_up(*_):
        raise TooSlow

    said = []
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    outcome = run(json.dumps(request), lambda _, content: said.append(content))
    signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome, "".join(said).strip().rpartition("\n")[2]


if __name__ == "__main__":
    sys.meta_path.insert(0, OnlyThePagesLibraries)
    print(json.dumps([trial(request) for request in json.load(sys.stdin)]))

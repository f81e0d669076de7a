"""Runs one notebook's cells for mark.py, and prints a line of JSON for each verdict.

Every call of a check, such as `check_hold(800)`, is rewritten before it runs. In the class's own
copy, which is run first, the call saves the check. In a student's it gives the answer to that saved
check, so it does not matter what `check_hold` has become there. The last answer counts.
"""

import ast
import json
import os
import signal
import sys
from pathlib import Path

import cloudpickle
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


def checks_in(source):
    """The checks that an attempt cell calls: each `check(...)`, or those of its last statement."""
    body = ast.parse(source).body
    shown = [s.value for s in body if isinstance(s, ast.Expr) and "(...)" in ast.unparse(s)]
    shown = shown or [s.value for s in body[-1:] if isinstance(s, ast.Expr)]
    parts = [part for each in shown for part in getattr(each, "values", [each])]  # `a() and b()`
    return [ast.unparse(part.func) for part in parts if isinstance(part, ast.Call)]


class Redirect(ast.NodeTransformer):
    """`check(answer)` becomes `__answer__("check", lambda: check, answer)`."""

    def __init__(self, checks):
        self.checks = checks

    def visit_Call(self, node):
        name = ast.unparse(self.generic_visit(node).func)
        if name in self.checks:
            call = ast.parse(f"__answer__({name!r}, lambda: {name})").body[0].value
            node.func, node.args = call.func, call.args + node.args
        return node


class OutOfTime(BaseException):
    """Ends a cell. A check catches any Exception, and would go on to its next case."""


def out_of_time(*_):
    raise OutOfTime


def sit(job, report):
    def save(name, theirs, *answer):
        Path(job["checks"][name]).write_bytes(cloudpickle.dumps(theirs()))
        return True  # so that `a() and b()` goes on

    def judge(name, theirs, *answer, **by_name):
        report(check=name, right=False)  # until it proves otherwise
        for module in [m for m in sys.modules if m.startswith("tickcap.teach")]:
            del sys.modules[module]  # the notebook may have changed these
        check = cloudpickle.loads(Path(job["checks"][name]).read_bytes())
        right = bool(check(*answer, **by_name))
        report(check=name, right=right)
        return right

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.ast_transformers.append(Redirect(job["checks"]))
    signal.signal(signal.SIGALRM, out_of_time)
    for cell in job["cells"]:
        shell.user_ns["__answer__"] = save if job["setting"] else judge
        signal.setitimer(signal.ITIMER_REAL, job["seconds"])
        result = shell.run_cell(cell)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if error := result.error_before_exec or result.error_in_exec:
            words = "ran out of time" if isinstance(error, OutOfTime) else f"raised {error!r:.100}"
            report(trouble=f"the cell `{cell.strip().splitlines()[0]:.40}` {words}")


if __name__ == "__main__":
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the notebook prints is not a verdict
    sit(
        json.loads(Path(sys.argv[1]).read_text()),
        lambda **line: print(json.dumps(line), file=verdicts, flush=True),
    )

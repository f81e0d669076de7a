"""The public face: `tc.*` in an editor, a notebook and a terminal."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tickcap as tc
from tickcap import headline
from tickcap.cli import COMMANDS, app


def test_every_listed_name_exists_and_no_other():
    assert all(getattr(tc, name) is not None for name in tc.__all__)
    assert sorted(tc._HOMES) == sorted(tc.__all__)
    assert not hasattr(tc, "arbitrage")


@pytest.mark.slow
def test_a_type_checker_sees_real_types_and_catches_a_misspelt_option(tmp_path):
    lines = ["import tickcap as tc", *(f"reveal_type(tc.{name})" for name in tc.__all__)]
    (tmp_path / "use.py").write_text("\n".join([*lines, "tc.arbitrate('a', hold=5)"]))
    words = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    said = subprocess.run(words, capture_output=True, text=True).stdout
    assert said.count("Revealed type") == len(tc.__all__)
    assert 'is "Any"' not in said
    assert 'Unexpected keyword argument "hold"' in said


def test_a_report_shows_as_tables_and_keeps_names_as_text():
    line = tc.Capture.of("<b>.rec", tc.simulate(minutes=0.05).lines[0].read_bytes())
    page = tc.arbitrate(line).report._repr_html_()
    assert page.count("<table") == 2
    assert "&lt;b&gt;.rec" in page


def test_the_command_has_a_version_and_whole_help():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"tickcap {version('tickcap')}\n"
    shown = CliRunner().invoke(app, ["-h"]).stdout.partition("Commands")[2]
    assert all(name in shown for name in COMMANDS)
    assert "..." not in shown


def test_the_readme_gives_the_books_one_answer():
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    assert all(f"| {' | '.join(row)} |" in readme for row in headline.table().rows)
    assert headline.answer() in " ".join(readme.split())

"""The answer to the title: against plain arithmetic on its tables, and a fresh measurement."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import tickcap as tc
from tickcap import headline
from tickcap.prices import data_path

ROOT = Path(__file__).parents[1]


@pytest.fixture
def options(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from sizes import options

    return options


def test_the_figures_are_bytes_times_messages_times_days():
    whole = pd.read_csv(data_path("options.csv"), index_col="input").loc["simulated"]
    each = whole / whole["messages"]
    assert headline.petabytes() == pytest.approx(each["archive"] * 311e9 * 252 / 1e15)
    both = (each["archive"] + each["parquet"]) * 194.8e9 * 252 / 1e15
    assert headline.petabytes("both", headline.OBSERVED) == pytest.approx(both)
    with pytest.raises(tc.TickcapError, match="parquet"):
        headline.petabytes("tape")


def test_the_three_sentences_are_true_of_the_trials():
    moved = pd.read_csv(data_path("sensitivity.csv"), index_col="assumption")["pb_per_year"]
    pair = headline.petabytes("archive_and_best")
    assert pair < 1 < moved["Quotes that move the best"]
    assert [pair.low, pair.high] == pytest.approx(
        [moved.drop("Volume").min(), moved.max()], abs=0.001
    )
    assert f"{1 / pair - 1:.0%} more space" in headline.answer()


def test_one_simulated_exchange_packs_as_recorded_and_no_smaller_than_a_real_one(options, tmp_path):
    session, measured = options.session(**options.SESSIONS["one exchange"]), headline.measured()
    fresh = options.kept(options.lines_of(session, tmp_path), tmp_path)
    size = fresh["archive"] / fresh["messages"]
    assert size == pytest.approx(measured["one exchange"]["archive"], rel=0.002)
    assert size > measured["resent"]["archive"] > measured["miax"]["archive"]


@pytest.mark.slow
def test_the_headline_is_what_a_fresh_measurement_gives(options):
    (fresh,) = options.simulated("simulated")
    for copy in "captured", "zstd19", "archive", "best", "parquet":
        size = fresh[copy] / fresh["messages"]
        assert headline.bytes_per_message(copy) == pytest.approx(size, rel=0.002), "run make study"


@pytest.mark.slow
def test_the_study_restores_simulated_cells_and_keeps_real_ones_in_a_bare_clone(tmp_path):
    for folder in "tickcap", "benchmarks", "data":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    flow = tmp_path / "data/options_flow.csv"
    flow.write_text(flow.read_text().replace(",4199.0", ",1"))
    (tmp_path / "data/sensitivity.csv").unlink()
    tables = ["sensitivity", "options_flow", "order_flow", "clocks"]
    command = [sys.executable, "benchmarks/study.py", "--workers", "1", *tables]
    said = subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": "."}, text=True)
    assert [line.split()[1].strip(";") for line in said.splitlines()] == 2 * ["CHANGED"] + 2 * [
        "the"
    ]
    for name in tables:
        assert (tmp_path / f"data/{name}.csv").read_bytes() == data_path(f"{name}.csv").read_bytes()

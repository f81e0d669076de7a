import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
import vl_convert
from IPython.core.formatters import DisplayFormatter
from PIL import Image

from tickcap import TickcapError, plots, teach
from tickcap.teach.sliders import MIME


def test_the_right_choice_of_a_quiz_moves_about():
    questions = [(f"Q{i}?", {"yes": "a", "no": "b", "never": "c"}) for i in range(20)]
    marks = re.findall(r">(Right|No)\.<", teach.quiz(*questions)["text/html"])
    assert {marks[i : i + 3].index("Right") for i in range(0, 60, 3)} == {0, 1, 2}


def test_text_in_tables_cards_and_captions_stays_text():
    fig, _ = plots.figure()
    for output in (
        plots.table({"<i>": ["<i>"]}),
        teach.flashcards({"<i>": "<i>"}),
        teach.quiz(("<i>", {"<i>": "<i>"})),
        plots.show(fig, "<i>", alt='"><i>'),
    ):
        assert "<i>" not in output["text/html"]


def test_a_table_rounds_its_numbers():
    rows = {
        "n": [1234567, 0],
        "x": [11.908, 1234.5678],
        "share": [0.056, None],
        "ok": [True, False],
    }
    cells = re.findall(r"<td[^>]*>(.*?)</td>", plots.table(rows, {"share": ".1%"})["text/html"])
    assert cells == ["1,234,567", "11.9", "5.6%", "True", "0", "1,235", "", "False"]


def test_labels_of_lines_that_end_together_do_not_overlap():
    fig, ax = plots.figure()
    for name in ("one", "two", "three"):
        ax.plot([0, 1, 2], [0, 1, np.nan], label=name)
    plots.label_lines(ax)
    image = Image.open(io.BytesIO(base64.b64decode(plots.png(fig))))
    low, middle, high = (label.get_window_extent() for label in ax.texts)
    assert low.y1 <= middle.y0 and middle.y1 <= high.y0
    assert high.x1 <= image.width and high.y1 <= image.height


def test_source_shows_the_lines_asked_for():
    listing = teach.source(teach.claims, "def claim(holds", "raise ")["text/markdown"]
    assert [line.split()[0] for line in listing.splitlines()] == [
        "```python",
        "def",
        "if",
        "raise",
        "```",
    ]


def test_vega_draws_the_starting_setting_of_a_slider():
    def view(count, size):
        return pd.Series({"all": count * {"small": 7, "big": 11}[size]}), f"{count} {size} ones"

    controls = {
        "count": teach.Control("Count", [1, 20, 30], start=20),
        "size": teach.Control("Size", ["small", "big"], start="big"),
    }
    drawn = vl_convert.vegalite_to_svg(
        teach.slider(view, controls, y="y", caption='It\'s 5 µs "late"', alt="")[MIME]
    )
    assert ">220<" in drawn and "20 big ones" in drawn and "Count: 20" in drawn


def test_a_slider_refuses_a_grid_too_heavy_for_a_page():
    with pytest.raises(TickcapError, match="at most"):
        teach.slider(None, {"n": teach.Control("n", range(10**6))}, y="", caption="", alt="")


def test_an_outputs_plain_text_is_its_own_and_not_a_dump_of_it():
    shown, _ = DisplayFormatter().format(plots.Output({"text/html": "<hr>", "text/plain": "a\nb"}))
    assert shown == {"text/html": "<hr>", "text/plain": "a\nb"}

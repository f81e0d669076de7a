"""Sliders that need no kernel.

The page calls its function at every setting of the controls and stores the results in a Vega-Lite
chart. The browser only looks a setting up, so each number that it shows is the package's own.
JupyterLab draws Vega-Lite by itself; any other viewer shows a picture of the first setting.
"""

import itertools
import json
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickcap import plots
from tickcap.errors import TickcapError

MIME = "application/vnd.vegalite.v5+json"
MAX_SETTINGS = 4000  # each is stored in the page, and more would make it slow to load on a phone
DIGIT_PIXELS = 8  # the width of a digit in the chart's 12-pixel type, rounded up
SHAPE = "shapes[data('settings')[setting].shape]"  # the x values and the names, at this setting


@dataclass
class Control:
    """A slider over numbers, or a menu of strings. `text` formats a value, as in "{:,} µs"."""

    label: str
    values: Sequence[Any]
    start: Any = None
    text: str = "{}"

    def parameter(self, name: str) -> dict[str, Any]:
        """Its value in the chart is a position in `values`."""
        last, labels = len(self.values) - 1, [self.text.format(value) for value in self.values]
        bind: dict[str, Any] = {"input": "range", "min": 0, "max": last, "step": 1}
        if isinstance(self.values[0], str):
            bind = {"input": "select", "options": list(range(last + 1)), "labels": labels}
        start = 0 if self.start is None else list(self.values).index(self.start)
        return {"name": name, "value": start, "bind": {**bind, "name": self.label}}


def slider(
    view: Callable[..., tuple[Any, str]],
    controls: dict[str, Control],
    *,
    x: str = "",
    y: str,
    caption: str,
    alt: str,
    log: str = "",
    mark: str = "",
    colours: Sequence[str] = plots.PALETTE,
) -> plots.Output:
    """A chart and a sentence, both from `view(**setting)`, that follow the controls.

    A DataFrame is drawn as lines, one a column, against its index; a Series as bars. `x` and `y`
    name the axes, `log` those that are logarithmic, and `mark` a control to rule across the x axis.
    """
    import pandas as pd

    if math.prod(len(control.values) for control in controls.values()) > MAX_SETTINGS:
        raise TickcapError(f"a slider holds at most {MAX_SETTINGS} settings: give it fewer values")
    grid = itertools.product(*(control.values for control in controls.values()))
    views = [view(**dict(zip(controls, setting, strict=True))) for setting in grid]
    parameters = [control.parameter(f"c{i}") for i, control in enumerate(controls.values())]
    setting, start, shown = "0", 0, []
    for control, parameter in zip(controls.values(), parameters, strict=True):
        setting = f"({setting}) * {len(control.values)} + {parameter['name']}"
        start = start * len(control.values) + parameter["value"]
        shown.append([control.text.format(value) for value in control.values])

    # Settings that differ only in their heights share their x values and names.
    shapes: dict[tuple, int] = {}
    rows: list[dict[str, Any]] = []
    for at, (data, words) in enumerate(views):
        frame = pd.DataFrame(data)
        shape = shapes.setdefault(
            (tuple(frame.index.tolist()), tuple(map(str, frame))), len(shapes)
        )
        heights = [
            float(f"{v:.5g}") if np.isfinite(v) else None for v in frame.to_numpy(float).flat
        ]
        rows.append({"at": at, "shape": shape, "y": heights, "words": words})
    names = "shapes[datum.shape][1]"
    first, bars = views[start][0], isinstance(views[start][0], pd.Series)
    drawn = [v for row in rows for v in row["y"] if v is not None and (v > 0 or "y" not in log)]
    layers = _bars(y, drawn) if bars else _lines(x, y, log, drawn or [1.0])
    chosen = " + '    ' + ".join(
        f"{json.dumps(control.label)} + ': ' + {json.dumps(shown[i])}[c{i}]"
        for i, control in enumerate(controls.values())
    )
    if mark:
        at_x = f"{np.asarray(controls[mark].values).tolist()}[c{list(controls).index(mark)}]"
        rule = {"type": "rule", "color": plots.GREY, "strokeDash": [4, 3]}
        layers.append(
            {"mark": rule, "encoding": {"x": {"datum": {"expr": at_x}, "type": "quantitative"}}}
        )
    spec = {
        "data": {"name": "settings"},
        "datasets": {"settings": rows},
        "params": [
            *parameters,
            {"name": "shapes", "value": [[list(part) for part in shape] for shape in shapes]},
            {"name": "setting", "expr": setting},
        ],
        "transform": [
            {"filter": "datum.at == setting"},
            {"flatten": ["y"]},
            {"window": [{"op": "row_number", "as": "n"}]},
            {"calculate": f"{names}[(datum.n - 1) % length({names})]", "as": "line"},
            {
                "calculate": f"shapes[datum.shape][0][floor((datum.n-1) / length({names}))]",
                "as": "x",
            },
            {"filter": "datum.y > 0" if "y" in log else "isValid(datum.y)"},
        ],
        "layer": layers,
        "title": {  # for JupyterLab, whose controls show only their positions
            "text": {"expr": "data('settings')[setting].words"},
            "subtitle": {"expr": f"[{chosen}, {json.dumps(caption)}]"},
        },
        "width": 560,
        "height": 42 * len(first) if bars else 240,
        "config": {"title": {"anchor": "start"}, "range": {"category": list(colours)}},
        "description": alt,
        "usermeta": {"labels": shown, "caption": caption},
    }
    fig, ax = plots.figure()
    if bars:
        ax.barh([textwrap.fill(str(name), 22) for name in first.index[::-1]], first[::-1])
    else:
        ax.set_prop_cycle(color=list(colours))
        ax.plot(
            first.index, first.to_numpy(float), label=list(first) if first.shape[1] > 1 else None
        )
        ax.set(xscale="log" if "x" in log else "linear", yscale="log" if "y" in log else "linear")
        plots.label_lines(ax)
    ax.set(xlabel=y if bars else x, ylabel="" if bars else y)
    return plots.Output({MIME: spec, "image/png": plots.png(fig), "text/plain": views[start][1]})


def _bars(title: str, lengths: list[float]) -> list[dict[str, Any]]:
    """Each bar lies under its name, which then has the whole width of a phone."""
    order = {"domain": {"expr": f"{SHAPE}[0]"}, "paddingInner": 0}
    row = {"y": {"field": "x", "type": "nominal", "axis": None, "scale": order}}
    axis = {"title": textwrap.wrap(title, 44), "tickCount": 3, "grid": False}
    # Vega makes room for labels only when it first draws, so keep room for any setting's.
    digits = max((len(f"{float(f'{length:.3g}'):,f}".rstrip("0")) for length in lengths), default=0)
    scale = {"range": [0, {"expr": f"width - {DIGIT_PIXELS * digits}"}]}
    end = row | {"x": {"field": "y", "type": "quantitative", "axis": axis, "scale": scale}}
    value = {"text": {"field": "y", "type": "quantitative", "format": ",.3~r"}}
    name = {"x": {"value": 0}, "text": {"field": "x"}}
    text = {"type": "text", "align": "left"}
    return [
        {"mark": {"type": "bar", "color": plots.BLUE, "size": 16, "yOffset": 7}, "encoding": end},
        {"mark": text | {"dx": 4, "dy": 8}, "encoding": end | value},
        {"mark": text | {"dy": -10}, "encoding": row | name},
    ]


def _lines(x: str, y: str, log: str, heights: list[float]) -> list[dict[str, Any]]:
    def axis(name: str, title: str, **scale: Any) -> dict[str, Any]:
        scale["type"] = "log" if name in log else "linear"
        ticks = {"tickCount": 4, "format": ",~r"}
        return {
            "field": name,
            "type": "quantitative",
            "title": textwrap.wrap(title, 36),
            "scale": scale,
            "axis": ticks,
        }

    span = [min(heights) if "y" in log else min(0, *heights), max(heights)]  # fixed, to show change
    legend = {"orient": "top", "title": None, "columns": 2, "direction": "horizontal"}
    names = {"domain": {"expr": f"{SHAPE}[1]"}}
    colour = {"field": "line", "type": "nominal", "scale": names, "legend": legend}
    place = {"x": axis("x", x, nice=False), "y": axis("y", y, domain=span), "color": colour}
    return [{"mark": {"type": "line", "point": True}, "encoding": place}]

"""Draws charts as SVG. They have no background, and their colours read on white and on black."""

import io
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sepconv.bench.report.chart_data import Chart, Ladder, Roofline, SpeedUps
from sepconv.bench.workloads import CONFIGS
from sepconv.variants import VARIANTS

INK = "#747c85"  # a contrast of over 4 with both of GitHub's backgrounds
BLUE, ORANGE, GREEN = "#2f81d8", "#d4690f", "#1f9d74"
_COLOURS = {"float32": BLUE, "bfloat16": ORANGE, "float16": GREEN}
_CROSS: dict[str, Any] = {"marker": "x"}  # for a call that PyTorch ran
_NO_LINE: dict[str, Any] = {"linestyle": "none"}
_WIDTH = 9  # inches
_LEAST_SPAN = 6  # of a log axis: it has two ticks, and a few percent do not fill it
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, which also keeps the file small
    "svg.hashsalt": "sepconv",  # in place of random element ids
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "savefig.transparent": True,
    "figure.constrained_layout.use": True,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), INK),
}


def draw(chart: Chart) -> str:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure = Figure()
        if isinstance(chart, SpeedUps):
            _speed_ups(figure, chart)
        elif isinstance(chart, Ladder):
            _ladder(figure, chart)
        elif isinstance(chart, Roofline):
            _roofline(figure, chart)
        svg = io.StringIO()
        metadata = {"Title": chart.caption, "Identifier": chart.digest}
        figure.savefig(svg, format="svg", metadata=metadata | {"Date": None, "Creator": None})
    return "".join(f"{line.strip()}\n" for line in svg.getvalue().splitlines())


def _speed_ups(figure: Figure, chart: SpeedUps) -> None:
    axes = figure.subplots()
    points: dict[tuple[str, bool], list[tuple[float, int]]] = {}
    labels: list[str] = []
    headings = []
    for group, workloads in chart.groups:
        headings.append(len(labels))
        labels.append(group)
        for name, marks in workloads:
            for it in marks:
                points.setdefault((it.config, it.is_handed_over), []).append(
                    (it.speed_up, len(labels))
                )
            labels.append(name)
    figure.set_size_inches(_WIDTH, 2 + 0.19 * len(labels))

    configs = _in_order(config for config, _ in points)
    for (config, is_handed_over), pairs in points.items():
        speed_ups, rows = zip(*pairs, strict=True)
        shift = 0.5 * ((configs.index(config) + 0.5) / len(configs) - 0.5)  # so equal ones show
        look = _look(config) | _NO_LINE | (_CROSS if is_handed_over else {})
        axes.plot(speed_ups, [row + shift for row in rows], **look)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.3, -0.7)
    for row, tick in enumerate(axes.yaxis.get_major_ticks()):
        tick.tick1line.set_visible(False)
        tick.gridline.set_visible(row not in headings)
        tick.label1.set_fontweight("bold" if row in headings else "normal")
    axes.axvline(1, color=INK)
    axes.set_xscale("log")
    _plain_numbers(axes.xaxis, "x")
    axes.tick_params(axis="x", labeltop=True)
    axes.set_xlabel("Left of the line at 1x, PyTorch is faster")
    keys = {config: _look(config) | _NO_LINE for config in configs}
    if any(is_handed_over for _, is_handed_over in points):
        keys["PyTorch ran all or part"] = {"color": INK} | _CROSS | _NO_LINE
    _legend(figure, chart, keys)


def _ladder(figure: Figure, chart: Ladder) -> None:
    columns = min(2, len(chart.kinds))
    rows = math.ceil(len(chart.kinds) / columns)
    figure.set_size_inches(_WIDTH, 1 + 2.6 * rows)
    for place, (kind, configs) in enumerate(chart.kinds.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        rungs = [it for it in (*VARIANTS, "auto") if any(it in of for of in configs.values())]
        for config, speed_ups in configs.items():
            # `auto` is no rung, so no line leads to it.
            forced = {rungs.index(it): value for it, value in speed_ups.items() if it != "auto"}
            axes.plot(list(forced), list(forced.values()), **_look(config))
            axes.plot(len(rungs) - 1, speed_ups["auto"], **_look(config))
        axes.axhline(1, color=INK)
        axes.set_xticks(range(len(rungs)), rungs)
        axes.set(title=kind, yscale="log", xlim=(-0.4, len(rungs) - 0.6))
        _plain_numbers(axes.yaxis, "x")
    names = _in_order(config for configs in chart.kinds.values() for config in configs)
    _legend(figure, chart, {config: _look(config) for config in names})


def _roofline(figure: Figure, chart: Roofline) -> None:
    figure.set_size_inches(_WIDTH, 5.6)
    axes = figure.subplots()
    keys: dict[str, dict[str, Any]] = {}
    for name, points, look in (
        ("the peer", chart.peer, {"color": ORANGE, "marker": "s", "markerfacecolor": "none"}),
        ("auto, on our kernels", chart.ours, {"color": BLUE, "marker": "o"}),
        ("auto, where PyTorch ran all or part", chart.handed_over, {"color": INK} | _CROSS),
    ):
        if points:
            keys[name] = {**look, **_NO_LINE, "markersize": 5}
            axes.plot(*zip(*points, strict=True), **keys[name])
    _roofs(axes, chart)
    axes.set(xscale="log", xlabel="Multiply-adds per byte of input and output")
    axes.set(yscale="log", ylabel="Trillions of multiply-adds per second")
    for axis in (axes.xaxis, axes.yaxis):
        _plain_numbers(axis)
    keys[f"memory, {chart.bandwidth:.2f} TB/s"] = {"color": INK}
    _legend(figure, chart, keys)


def _roofs(axes: Axes, chart: Roofline) -> None:
    left, right = min(chart.peer)[0] / 1.5, max(chart.peer)[0] * 1.5
    top = max(chart.roofs.values(), default=math.inf)
    corner = min(right, max(left, top / chart.bandwidth))
    axes.plot([left, corner], [left * chart.bandwidth, corner * chart.bandwidth], color=INK)
    for name, rate in chart.roofs.items():
        if (start := rate / chart.bandwidth) < right:
            axes.plot([start, right], [rate, rate], color=INK, linestyle="dashed")
            axes.annotate(name, (start, rate), (-8, 2), textcoords="offset points", ha="right")


def _look(config: str) -> dict[str, Any]:
    """The colour tells the type. The shape tells the layout."""
    type_name, _, layout = config.partition("/")
    nhwc = {"marker": "D", "markerfacecolor": "none", "markersize": 4.5, "linestyle": "dashed"}
    look = nhwc if layout == "nhwc" else {"marker": "o", "markersize": 5}
    return {"color": _COLOURS.get(type_name, INK), "linewidth": 1.2, **look}


def _in_order(configs: Iterable[str]) -> list[str]:
    present = dict.fromkeys(configs)
    return [it for it in dict.fromkeys([*CONFIGS, *present]) if it in present]


def _plain_numbers(axis: Axis, unit: str = "") -> None:
    """The labels that a log axis would give itself are written as mathematics."""
    low, high = sorted(axis.get_view_interval())
    if (margin := math.sqrt(_LEAST_SPAN * low / high)) > 1:
        axis.set_view_interval(low / margin, high * margin)
    steps: Sequence[float] = (1,) if high / low > 2000 else (1, 2, 5)
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.StrMethodFormatter(f"{{x:g}}{unit}"))
    axis.set_minor_locator(ticker.NullLocator())
    axis.grid(True)


def _legend(figure: Figure, chart: Chart, keys: dict[str, dict[str, Any]]) -> None:
    """It carries the title, since the two cannot be laid out above the axes separately."""
    handles = [Line2D([], [], **look) for look in keys.values()]
    figure.legend(
        handles,
        list(keys),
        loc="outside upper center",
        ncols=min(4, len(keys)),
        title=f"{chart.caption}: {chart.gpu}",
        title_fontproperties={"weight": "bold", "size": 12},
    )

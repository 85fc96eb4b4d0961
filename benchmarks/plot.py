"""Bar charts of races, as an SVG file that is the same for the same results."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attnix.files import write_text

OURS = "#0b6bcb"
PEERS = ("#e08a1e", "#6b7280", "#9ca3af", "#d1d5db", "#7c3aed", "#059669", "#be123c")


@dataclass(frozen=True)
class Chart:
    """`speeds[case][contestant]`, where higher is better and our kernel comes first.

    Our bar shows its ratio to the fastest of the others, and a line marks `limits[case]`.
    """

    speeds: Mapping[str, Mapping[str, float]]
    title: str
    unit: str
    limits: Mapping[str, float] | None = None


def draw_charts(charts: Sequence[Chart], title: str) -> Figure:
    """Draw charts one above another, under one legend."""
    figure = Figure(figsize=(10, 1 + 3 * len(charts)), layout="constrained")
    figure.suptitle(title)
    cases = (case for chart in charts for case in chart.speeds.values())
    everyone = list(dict.fromkeys(name for case in cases for name in case))
    legend: dict[str, Artist] = {}
    for axes, chart in zip(figure.subplots(len(charts), squeeze=False)[:, 0], charts, strict=True):
        _draw(axes, chart, everyone)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False
    )
    return figure


def _draw(axes: Axes, chart: Chart, everyone: Sequence[str]) -> None:
    speeds, limits = chart.speeds, chart.limits
    names = list(dict.fromkeys(name for case in speeds.values() for name in case))
    width = 0.8 / len(names)
    for i, name in enumerate(names):
        cases = {x: case for x, case in enumerate(speeds.values()) if name in case}
        bars = axes.bar(
            [x - 0.4 + (i + 0.5) * width for x in cases],
            [case[name] for case in cases.values()],
            width,
            label=name,
            color=PEERS[(everyone.index(name) - 1) % len(PEERS)] if i else OURS,
        )
        if i == 0:
            ratios = [_ratio(case, name) for case in cases.values()]
            axes.bar_label(bars, ratios, label_type="center", color="white", rotation=90, size=11)
    if limits:
        marks = {x: limits[case] for x, case in enumerate(speeds) if case in limits}
        lefts, rights = [x - 0.42 for x in marks], [x + 0.42 for x in marks]
        axes.hlines(list(marks.values()), lefts, rights, "black", "dashed", label="hardware limit")
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.set_ylabel(chart.unit)
    axes.set_title(chart.title)
    axes.spines[["top", "right"]].set_visible(False)


def _ratio(case: Mapping[str, float], ours: str) -> str:
    peers = [speed for name, speed in case.items() if name != ours]
    return f"{case[ours] / max(peers):.1f}\N{MULTIPLICATION SIGN}" if peers else ""


def save_svg(figure: Figure, path: Path) -> None:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "attnix"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    write_text(path, text.getvalue())

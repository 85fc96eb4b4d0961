"""The results as text and as a plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.report import milliseconds, table

Results = dict[str, Any]
HEADER = ("Shape", "Fastest peer", "Its ms", "Our ms", "Ratio", "GB/s", "Of bandwidth")


def _cells(row: Results) -> list[str]:
    peer = ["", "", ""]
    if row["peers"]:
        name = min(row["peers"], key=row["peers"].get)
        seconds = row["peers"][name]
        peer = [name, milliseconds(seconds), f"{seconds / row['seconds']:.2f}"]
    speed = row["bytes"] / row["seconds"]
    ours = [f"{speed / 1e9:.0f}", f"{speed / row['bandwidth']:.0%}"]
    return [row["case"], *peer[:2], milliseconds(row["seconds"]), peer[2], *ours]


def _title(results: Results) -> str:
    return f"{results['card']}, {results['dtype']}, torch {results['torch']}"


def markdown(results: Results) -> str:
    races = results["races"]
    notes = [
        f"Suite, {part}: {'passed' if passed else 'FAILED'}"
        for part, passed in results["suite"].items()
    ] or ["Suite: not run"]
    if races:
        notes.append(f"Measured bandwidth: {max(row['bandwidth'] for row in races) / 1e9:.0f} GB/s")
    notes += dict.fromkeys(
        f"Without {peer}: {reason}" for row in races for peer, reason in row["absent"].items()
    )
    notes += [f"Out of time for {case}" for case in results["not_run"]]
    listed = "\n".join(f"- {note}" for note in notes)
    return f"{_title(results)}\n\n{table(HEADER, map(_cells, races), labels=2)}\n\n{listed}"


def save_plot(results: Results, path: Path) -> None:
    from benchmarks import plot  # matplotlib is needed for nothing else

    speeds, limits = {}, {}
    for row in results["races"]:
        label = row["case"].replace(", ", "\n").replace(" + ", " +\n")
        times = {"paged_attention": row["seconds"], **row["peers"]}
        speeds[label] = {name: row["bytes"] / seconds / 1e9 for name, seconds in times.items()}
        limits[label] = row["bandwidth"] / 1e9
    if speeds:
        chart = plot.Chart(speeds, "Decode", "GB/s of K and V", limits)
        figure = plot.draw_charts([chart], _title(results))
        figure.set_figwidth(max(10, 1.3 * len(speeds)))
        plot.save_svg(figure, path)

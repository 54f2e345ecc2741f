"""One picture of every figure that has a target and a baseline."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

_COLOURS = {True: "#1a7f37", False: "#cf222e"}


def draw(results: dict[str, Any], path: Path) -> None:
    compared = [(case["name"], row) for case in results["cases"] for row in case["rows"] if row.get("ratio")]
    rows = [(name, row) for name, row in compared if row["threshold"]] or compared
    picture = Figure(figsize=(12, 1.6 + 0.42 * len(rows)), layout="constrained")
    axes = picture.subplots()
    for height, (_, row) in enumerate(rows):
        baseline, colour = statistics.median(row["baseline"]), _COLOURS.get(row["passed"], "#57606a")
        spread = [min(row["ours"]) / baseline, max(row["ours"]) / baseline]
        axes.plot(spread, [height] * 2, color=colour, alpha=0.35, linewidth=5, solid_capstyle="butt")
        axes.plot(row["ratio"], height, "X" if row["passed"] is False else "o", color=colour)
        if (target := _target_ratio(row["threshold"] or {}, baseline)) is not None:
            axes.plot(target, height, "|", color="black", markersize=16)
    labels = [f"{row['title']}\n{name}, against {row['baseline_name']}" for name, row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    axes.axvline(1, color="#8c959f", linewidth=0.8, zorder=0)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Plugin / baseline. Dot: median (a cross misses its target). Band: range. Black mark: target.")
    picture.suptitle(results["setting"], fontsize=9)
    picture.savefig(path, dpi=100)


def _target_ratio(threshold: dict[str, Any], baseline: float) -> float | None:
    if "max_excess" in threshold:
        return float(1 + threshold["max_excess"] / baseline)
    return threshold.get("max_ratio", threshold.get("min_ratio"))

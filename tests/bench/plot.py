"""Draws what `just bench` saved: plot.py FIGURES_DIRECTORY PLOTS_DIRECTORY."""

import json
import sys
from pathlib import Path

import matplotlib

matplotlib.use("svg")
# Text stays text and ids are fixed, so a file is small and changes only with its figures.
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pillion", "font.size": 9, "font.family": "sans-serif"})
from matplotlib import pyplot

MOST_BARS = 12


def curves(all_curves):
    panels = list(dict.fromkeys(tuple(curve["axes"]) for curve in all_curves))
    figure, row = pyplot.subplots(1, len(panels), figsize=(9, 3.2), squeeze=False, layout="constrained")
    for names, axes in zip(panels, row[0]):
        axes.set_prop_cycle(color=matplotlib.colormaps["tab10"].colors + ("black",))
        for curve in all_curves:
            if tuple(curve["axes"]) == names:
                axes.plot(*zip(*curve["points"]), label=curve["name"], linewidth=1.2)
        axes.set(xlabel=names[0], ylabel=names[1], ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*row[0][0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def share(item):
    """How much of its allowance a figure uses. Above 1, it falls short."""
    used, allowed = (item["value"], item["limit"]) if item["bound"] == "at most" else (item["limit"], item["value"])
    return used / allowed if allowed else 2.0 * bool(used)


def bars(items):
    if len(items) > 2 * MOST_BARS:
        items = sorted(items, key=share, reverse=True)[:MOST_BARS]
    figure, axes = pyplot.subplots(figsize=(9, 0.7 + 0.23 * len(items)), layout="constrained")
    shares = [share(item) * 100 for item in items]
    drawn = axes.barh(range(len(items)), shares, color=["#c44e52" if part > 100 else "#4c72b0" for part in shares])
    axes.bar_label(drawn, [f"{round(item['value'], 2):,g} {item['unit']}" for item in items], padding=3)
    axes.set_yticks(range(len(items)), [item["what"] for item in items])
    axes.axvline(100, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlabel="% of what the limit allows", xlim=(0, max(100, *shares) * 1.2), ylim=(len(items) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


source, target = map(Path, sys.argv[1:])
target.mkdir(exist_ok=True)
for path in sorted(source.glob("*.json")):
    saved = json.loads(path.read_text())
    plot = curves(saved["curves"]) if saved["curves"] else bars(saved["figures"])
    plot.savefig(target / f"{path.stem}.svg", metadata={"Date": None, "Creator": None})
    pyplot.close(plot)

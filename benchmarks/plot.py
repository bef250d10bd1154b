"""`python -m benchmarks.plot RESULTS.json PLOT.svg`, in the peers' environment: medians and ranges by system."""

import sys
from pathlib import Path
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import NAMES
from benchmarks.results import Results

_COLUMNS = 2


def draw(results: Results, file: Path) -> None:
    times = sorted(measure for measure in results.figures if measure.startswith(("cost", "first step")))
    if not (measures := times + sorted(measure for measure in results.figures if measure.startswith("samples"))):
        return
    rows = -(-len(measures) // _COLUMNS)
    figure = Figure(figsize=(12, 2.2 * rows), layout="constrained")
    for number, measure in enumerate(measures, 1):
        _panel(figure.add_subplot(rows, _COLUMNS, number), results, measure, " s" if measure in times else "")
    figure.savefig(file)


def _panel(axes: Axes, results: Results, measure: str, unit: str) -> None:
    for system, name in NAMES.items():
        if values := results.of(measure, system):
            middle, colour = median(values), "tab:blue" if system.startswith("ours") else "silver"
            bar = axes.barh(name, middle, xerr=[[middle - min(values)], [max(values) - middle]], color=colour)
            axes.bar_label(bar, [f"{middle:.3g}{unit}"], padding=4)
    axes.set_title(measure[0].upper() + measure[1:], loc="left", parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    draw(Results.read(Path(sys.argv[1])), Path(sys.argv[2]))

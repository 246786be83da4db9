"""One panel of bars for each row."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.benchmark.report import Result, label, problem
from scripts.benchmark.rows import ROWS

COLOURS = {
    "ceiling": "#444444",
    "loop": "#aaaaaa",
    "trtpool": "#1f77b4",
    "triton": "#76b900",
    "mosec": "#ff7f0e",
}
COLUMNS = 3


def draw(results: Sequence[Result], title: str, file: Path) -> None:
    panels = [(row, [r for r in results if r["row"] == row.name and not problem(r)]) for row in ROWS]
    panels = [(row, bars) for row, bars in panels if len(bars) > 1] or [panel for panel in panels if panel[1]]
    lines = [panels[first : first + COLUMNS] for first in range(0, len(panels), COLUMNS)]
    heights = [1.0 + 0.2 * max(len(bars) for _, bars in line) for line in lines]
    with rc_context({"font.size": 8, "svg.fonttype": "none"}):  # Text stays text, and the file small.
        figure = Figure((4 * min(COLUMNS, len(panels)), math.fsum(heights) + 0.3), layout="constrained")
        grid = figure.add_gridspec(len(lines), len(lines[0]), height_ratios=heights)
        figure.suptitle(title)
        for cell, (row, bars) in zip(grid, panels, strict=False):
            by_time = row.jobs_in_flight == 1
            values = [bar["p50_ms" if by_time else "rows_per_s"] for bar in bars]
            colours = [COLOURS[bar["system"].partition("-")[0]] for bar in bars]
            axes = figure.add_subplot(cell)
            drawn = axes.barh(range(len(bars)), values, color=colours, tick_label=list(map(label, bars)))
            axes.bar_label(drawn, fmt="{:.2f}" if by_time else "{:,.0f}", padding=2)
            axes.set_title(
                f"{row.title}\n{'p50 in ms, lower is better' if by_time else 'rows per second'}", size=8
            )
            axes.set(xticks=[], xlim=(0, 1.2 * max(values)), frame_on=False)
            axes.tick_params(left=False)
            axes.invert_yaxis()
        figure.savefig(file, dpi=80)

"""One panel of bars for each row."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.benchmark.report import Result, label, problem
from scripts.benchmark.rows import NEIGHBOURS, ROWS, Row

COLOURS = {"ceiling": "#444", "loop": "#aaa", "trtpool": "#1f77b4", "triton": "#76b900", "mosec": "#ff7f0e"}
COLUMNS = 3

Panel = tuple[str, dict[str, float]]


def _panel(row: Row, results: Sequence[Result]) -> Panel:
    if row.site is NEIGHBOURS:
        figures = {"alone": "p99_alone_ms", "beside it": "p99_ms"}
        bars = {f"{label(r)} {when}": r[key] for r in results for when, key in figures.items()}
        return f"{row.title}\np99 in ms, lower is better", bars
    if row.jobs_in_flight == 1:
        return f"{row.title}\np50 in ms, lower is better", {label(r): r["p50_ms"] for r in results}
    return f"{row.title}\nrows per second", {label(r): r["rows_per_s"] for r in results}


def draw(results: Sequence[Result], title: str, file: Path) -> None:
    panels = [_panel(row, [r for r in results if r["row"] == row.name and not problem(r)]) for row in ROWS]
    panels = sorted((panel for panel in panels if panel[1]), key=lambda panel: -len(panel[1]))
    lines = list(itertools.batched(panels, COLUMNS, strict=False))
    if not lines:
        return
    slots = [len(line[0][1]) for line in lines]
    with rc_context({"font.size": 8, "svg.fonttype": "none"}):  # Text stays text, and the file small.
        figure = Figure(
            (4.2 * len(lines[0]), 0.4 + 0.6 * len(lines) + 0.2 * sum(slots)), layout="constrained"
        )
        grid = figure.add_gridspec(len(lines), len(lines[0]), height_ratios=slots)
        figure.suptitle(title)
        for index, (heading, bars) in enumerate(panels):
            axes = figure.add_subplot(grid[index], frame_on=False)
            colours = [next(COLOURS[name] for name in COLOURS if bar.startswith(name)) for bar in bars]
            drawn = axes.barh(list(bars), list(bars.values()), color=colours)
            axes.bar_label(drawn, fmt=lambda value: f"{value:,.{0 if value >= 100 else 2}f}", padding=2)
            axes.set_title(heading, size=8)
            axes.set(
                xticks=[], xlim=(0, 1.2 * max(bars.values())), ylim=(slots[index // COLUMNS] - 0.5, -0.5)
            )
            axes.tick_params(left=False)
        figure.savefig(file, dpi=72)

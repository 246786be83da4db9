"""A sweep's results as a table, and as a plot of latency against throughput."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

Level = Mapping[str, Any]

PLOT_SUFFIXES = (".svg", ".png", ".pdf")


def load_of(level: Level) -> str:
    return f"{level['concurrency']}" if "concurrency" in level else f"{level['rate']:g}/s"


def table(levels: Sequence[Level]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True, padding=0)
    headings = "load", "jobs/s", "rows/s", "p50\nms", "p99\nms", "queue\nms", "copy\nms", "compute\nms"
    for heading in (*headings, "batch\nrows", "failed"):
        shown.add_column(f" {heading}", justify="right", overflow="fold")
    for level in levels:
        pool = level["pool"]
        copy = None if pool["copy_in_ms"] is None else pool["copy_in_ms"] + (pool["copy_out_ms"] or 0)
        figures = [level[key] for key in ("jobs_per_s", "rows_per_s", "p50_ms", "p99_ms")]
        figures += [pool["queue_ms"], copy, pool["compute_ms"], pool["batch_rows"]]
        shown.add_row(load_of(level), *map(_number, figures), f"{sum(level['failures'].values()):,}")
    return shown


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def plot(levels: Sequence[Level], model: str, file: Path) -> None:
    from matplotlib.figure import Figure

    points = [level for level in levels if level["jobs"]]
    rates = [level["rows_per_s"] for level in points]
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.add_subplot(title=model, xlabel="rows per second", ylabel="latency, ms")
    for name in ("p50", "p99"):
        axes.plot(rates, [level[f"{name}_ms"] for level in points], marker="o", label=name)
    for level, rate in zip(points, rates, strict=True):
        axes.annotate(
            load_of(level), (rate, level["p99_ms"]), (0, 6), textcoords="offset points", ha="center"
        )
    axes.margins(0.1)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file)

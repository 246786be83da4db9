"""`trtpool bench`."""

import contextlib
import importlib.util
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import click
import numpy as np
from rich.console import Console

from trtpool import PoolClient
from trtpool.bench import inputs, load, show
from trtpool.bench.sweep import Sweep
from trtpool.cli.options import Shapes, existing_file, parse_shapes, pool_and_model, reach_pool, served_model

DEFAULT_CONCURRENCY = (1, 4, 16, 64)


class _Span(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number", param, ctx) if math.isnan(number) else number


def _several(kind: Callable[..., Any]) -> Callable[..., list[Any]]:
    def parse(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
        return [kind(word.strip(), option, context) for text in texts for word in text.split(",")]

    return parse


def _plot_file(context: click.Context, option: click.Parameter, file: Path | None) -> Path | None:
    """Checked now, and not after the measuring."""
    if file and not (file.suffix.lower() in show.PLOT_SUFFIXES and file.parent.is_dir()):
        raise click.BadParameter(f"name a {' or '.join(show.PLOT_SUFFIXES)} file in a folder that exists")
    if file and not importlib.util.find_spec("matplotlib"):
        raise click.BadParameter("plots need matplotlib: pip install 'trtpool[plot]'")
    return file


_SECONDS = _Span(0, 86_400, min_open=True)


@click.command("bench")
@click.option(
    "--concurrency",
    metavar="N,...",
    multiple=True,
    callback=_several(click.IntRange(1, 100_000)),
    help=f"Jobs to keep in flight.  [default: {','.join(map(str, DEFAULT_CONCURRENCY))}]",
)
@click.option(
    "--rate",
    metavar="N,...",
    multiple=True,
    callback=_several(_Span(0.5, 10_000_000)),
    help="Jobs per second, arriving at random whether or not the pool keeps up.",
)
@click.option("-b", "--batch", "rows", type=click.IntRange(1, 100_000), default=1, help="Rows in each job.")
@click.option(
    "--shape", metavar="NAME:1x128,...", multiple=True, callback=parse_shapes, help="An input's whole shape."
)
@click.option("--input", "file", type=existing_file, help="A .npy, .npz or picture to send, not random data.")
@click.option("--seconds", type=_SECONDS, default=3.0, help="How long to measure each level.")
@click.option("--warmup", type=_Span(0, 86_400), default=0.5, help="Seconds of load before that.")
@click.option("--timeout", type=_SECONDS, default=30.0, help="Seconds after which a job counts as failed.")
@click.option("--processes", type=click.IntRange(1, 256), help="That send.  [default: grows with the load]")
@click.option(
    "--json", "output", type=click.File("w", lazy=False), help="Write the results here; - is stdout."
)
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), callback=_plot_file, help="Draw them."
)
@pool_and_model
def command(
    config: Path | None,
    model: str | None,
    concurrency: list[int],
    rate: list[float],
    rows: int,
    shape: Shapes,
    file: Path | None,
    seconds: float,
    warmup: float,
    timeout: float,
    processes: int | None,
    output: TextIO | None,
    plot: Path | None,
    **address: Any,
) -> None:
    """Load a pool, and show its throughput, its latency and where the time goes.

    The exit status is 1 if any job failed.
    """
    if file and shape:
        raise click.UsageError("--input has shapes of its own, so it takes no --shape")
    console = Console(
        stderr=bool(output and output.name == "<stdout>"), markup=False, highlight=False, emoji=False
    )
    load.processes.set_forkserver_preload(["trtpool.bench.sweep"])
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(reach_pool(config, address))
        client = stack.enter_context(PoolClient(**address))
        spec, rng = served_model(client, model), np.random.default_rng(0)
        batch = inputs.from_file(spec, file, rows) if file else inputs.made_up(spec, rows, shape, rng)
        client.infer(batch, model=spec.name, timeout=timeout)  # A job that cannot work is reported once.
        sent = {
            name: [array.dtype.name, list(array.shape)] for name, array in inputs.arrays_of(batch).items()
        }
        described = ", ".join(f"{name!r} {dtype} {size}" for name, (dtype, size) in sent.items())
        console.print(f"{spec.name} on {spec.backend}; each job is {described}", soft_wrap=True)

        sweep = Sweep(address, spec.name, batch, timeout, seconds, warmup, processes)
        with console.status("Measuring"):
            counts = concurrency if concurrency or rate else DEFAULT_CONCURRENCY
            levels = [sweep.at_concurrency(client, jobs) for jobs in counts]
            levels += [sweep.at_rate(client, per_second) for per_second in rate]

    console.print(show.table(levels))
    if output:
        json.dump(
            {"model": spec.name, "backend": spec.backend, "inputs": sent, "levels": levels}, output, indent=1
        )
        output.write("\n")
    if plot:
        show.plot(levels, spec.name, plot)
    if failed := [level for level in levels if level["failures"]]:
        reason = max(failed[0]["failures"], key=failed[0]["failures"].get)
        raise click.ClickException(f"jobs failed at load {show.load_of(failed[0])}, most often with {reason}")

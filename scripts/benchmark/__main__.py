"""The side-by-side benchmark: `python -m scripts.benchmark --help`."""

import contextlib
import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import platformdirs
import yaml

from scripts.benchmark import report
from scripts.benchmark.measure import measure
from scripts.benchmark.rows import NEIGHBOURS, PICTURES, ROWS, SYSTEMS, Row
from scripts.benchmark.stage import Options, Stage, note, server_of
from trtpool.backends import flavour
from trtpool.backends.driver import visible_gpus
from trtpool.bench.load import processes

PRELOADED = ["scripts.benchmark.callers", "tritonclient.http", "tritonclient.grpc"]


def _pick(text: str, known: Sequence[str], groups: dict[str, Sequence[str]]) -> list[str]:
    names = [name for word in text.split(",") for name in groups.get(word, [word])]
    if unknown := set(names) - set(known):
        raise click.UsageError(f"{', '.join(unknown)}: choose from {', '.join([*known, *groups])}")
    return names


ROW_GROUPS = {
    "all": [row.name for row in ROWS],
    "cpu": [row.name for row in ROWS if row.site.pool],
    "gpu": [row.name for row in ROWS if not row.site.pool],
    "main": ["batch32", "map", "callers64", "single"],
}
SYSTEM_GROUPS = {
    "all": SYSTEMS,
    "ours": [system for system in SYSTEMS if server_of(system) in ("bare", "trtpool")],
    "peers": [system for system in SYSTEMS if server_of(system) in ("triton", "mosec")],
}


@click.command(context_settings={"show_default": True}, epilog=f"Rows: {', '.join(ROW_GROUPS['all'])}.")
@click.option("--rows", default="all", help=f"Names, or {', '.join(ROW_GROUPS)}; comma-separated.")
@click.option("--systems", default="all", help=f"{', '.join([*SYSTEM_GROUPS, *SYSTEMS])}; comma-separated.")
@click.option(
    "--devices", type=click.Choice(["gpu", "cpu"]), default="gpu", help="cpu rehearses on tiny models."
)
@click.option("--seconds", default=1.0, help="The length of each timed window.")
@click.option("--warmup", default=0.3, help="Seconds of load before it, once every process has answers.")
@click.option("--patience", default=180.0, help="Seconds that a server may take to start.")
@click.option("--instances", help="Numbers of model processes to try for the peers, such as 2,4,8.")
@click.option(
    "--variant", multiple=True, help="Also time a pool changed so: '{lanes: 6, model: {}, env: {}}'."
)
@click.option(
    "--work", type=Path, default=platformdirs.user_cache_path("trtpool-benchmark"), help="For models."
)
@click.option("--prepare", is_flag=True, help="Only export, build and compile, so that later runs are quick.")
@click.option("--json", "output", type=Path, default="benchmark.json", help="Rewritten after each result.")
@click.option(
    "--report", "earlier", type=Path, multiple=True, help="Measure nothing: report from JSON files."
)
@click.option("--plot", type=Path, help="Draw the results to this SVG or PNG file.")
def main(earlier: Sequence[Path], plot: Path | None, **arguments: Any) -> None:
    """Time trtpool, the bare engine, Triton and Mosec on the same engine files, checking every answer."""
    runs = [json.loads(file.read_text()) for file in earlier] or [_run(**arguments)]
    latest = {(r["row"], report.label(r)): r for run in runs for r in run["results"]}
    results = sorted(latest.values(), key=lambda result: SYSTEMS.index(result["system"]))
    machines = "; ".join(dict.fromkeys(run["machine"] for run in runs))
    if results:
        print(machines, report.table(results), report.targets(results), sep="\n\n")
    if plot and results:
        from scripts.benchmark.plot import draw

        draw(results, machines, plot)
    sys.exit(any(map(report.problem, results)))


def _run(
    rows: str, systems: str, devices: str, instances: str | None, variant: Sequence[str], work: Path,
    prepare: bool, output: Path, **timing: float,
) -> dict[str, Any]:  # fmt: skip
    names = _pick(rows, ROW_GROUPS["all"], ROW_GROUPS)
    chosen = [row for row in ROWS if row.name in names]
    if instances:
        chosen = [replace(row, instances=tuple(map(int, instances.split(",")))) for row in chosen]
    on_cpu = devices == "cpu"
    machine = _machine(on_cpu, uses_gpu=not on_cpu and not all(row.site.pool for row in chosen))
    work = work.absolute() / devices
    work.mkdir(parents=True, exist_ok=True)
    variants = {"": {}} | {text: yaml.safe_load(text) for text in variant}
    options = Options(
        work, on_cpu, systems=_pick(systems, SYSTEMS, SYSTEM_GROUPS), variants=variants, **timing
    )

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin in every process.
    processes.set_forkserver_preload(PRELOADED)
    run = {"machine": machine, "command": shlex.join(sys.argv[1:]), "results": []}
    for result in _results(chosen, options, prepare):
        note(report.line(result))
        run["results"].append(result)
        output.write_text(json.dumps(run, indent=1))
    return run


def _machine(on_cpu: bool, uses_gpu: bool) -> str:
    cores = f"{len(os.sched_getaffinity(0))} cores"
    if not uses_gpu:
        return f"{cores}, a rehearsal with tiny models" if on_cpu else cores
    if not (gpus := visible_gpus()):
        raise click.UsageError("there is no GPU: use --rows cpu, or rehearse with --devices cpu")
    return f"{gpus[0].name}, {flavour.describe()}, {cores}"


def _results(rows: Sequence[Row], options: Options, prepare_only: bool) -> Iterator[report.Result]:
    rows = [row for row in rows if set(row.systems) & set(options.systems)]
    sites = dict.fromkeys(row.site for row in rows)
    stages = [Stage(site, [row for row in rows if row.site is site], options) for site in sites]
    with contextlib.ExitStack() as cleanup:
        for stage in stages:
            cleanup.callback(stage.stop)
        # Sites that borrow another's engines begin later, and find them compiled.
        early = [
            stage for stage in stages if stage.site not in (PICTURES, NEIGHBOURS) and not stage.site.pool
        ]
        for stage in early:
            stage.begin()
        for stage in early:
            stage.wait()
        for stage in [] if prepare_only else stages:
            stage.complete()
            for row in stage.rows:
                yield from _row_results(stage, row)
            stage.stop()


def _row_results(stage: Stage, row: Row) -> Iterator[report.Result]:
    for system in stage.systems(row):
        for variant in stage.options.variants if system.startswith("trtpool") else [""]:
            try:
                figures = measure(stage, row, system, variant)
            except Exception as error:  # One system's failure must not cost the others their figures.
                figures = {"error": f"{type(error).__name__}: {error}"[:1500]}
            yield {"row": row.name, "system": system, "variant": variant, **figures}


if __name__ == "__main__":
    main()

"""trtpool status"""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from trtpool import PoolClient, PoolError
from trtpool.cli.options import connection
from trtpool.logs import printable

Status = dict[str, Any]

RATE_SECONDS = 0.25


@click.command("status")
@connection
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line each time.")
def command(
    address: str | None, key: Path | None, server_key: Path | None, watch: bool, as_json: bool
) -> None:
    """Show a pool's models, workers and rates. Exits 0 only when the pool is ready."""
    with PoolClient(address, key=key, server_key=server_key) as client:
        status = client.status()
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(client, status, as_json)
            return
        if as_json:
            click.echo(json.dumps(status, indent=2))
        else:
            time.sleep(RATE_SECONDS)
            earlier, status = status, client.status()
            Console().print(_render(status, earlier))
    raise SystemExit(0 if status["ready"] else 1)


def _watch(client: PoolClient, status: Status, as_json: bool) -> None:
    with contextlib.nullcontext() if as_json else Live(auto_refresh=False) as live:
        earlier = status
        while True:
            try:
                earlier, status = status, client.status()
                line, view = status, _render(status, earlier)
            except PoolError as error:
                line, view = {"ready": False, "error": str(error)}, Group(Text(str(error), "red"))
            if live:
                live.update(view, refresh=True)
            else:
                click.echo(json.dumps(line))
            time.sleep(1)


def _render(status: Status, earlier: Status) -> Group:
    state = "ready" if status["ready"] else "not ready" if status["state"] == "ready" else status["state"]
    places = [*status["listen"], *(f"{kind} {where}" for kind, where in status["endpoints"].items())]
    heading = Text.assemble(
        (state, "bold green" if status["ready"] else "bold red"),
        f" at {', '.join(places)}\npid {status['pid']}, up {status['uptime_s']:.0f} s, ",
        f"{status['clients']} clients, {status['restarts']} restarts\n",
    )
    before = earlier["models"] if earlier["pid"] == status["pid"] else {}
    seconds = max(status["uptime_s"] - earlier["uptime_s"], 1e-3)
    models = [
        _model_row(name, model, before.get(name, model), seconds) for name, model in status["models"].items()
    ]
    verdicts = [_verdict(name, model) for name, model in status["models"].items()]
    workers = [
        (
            w["id"],
            w["device"],
            w["pid"] or "",
            w["state"],
            f"{w['busy']}/{w['lanes']}",
            w["restarts"],
            w["last_error"] or "",
        )
        for w in status["workers"]
    ]
    gateways = [("gateway", "", g["pid"] or "", g["state"]) for g in status["gateways"]]
    return Group(
        heading,
        _table(["model", "jobs/s", "rows/s", "mean batch", "mean ms", "queued", "done", "failed"], models),
        *verdicts,
        "",
        _table(["worker", "device", "pid", "state", "busy", "restarts", "last error"], [*workers, *gateways]),
    )


def _verdict(name: str, model: Status) -> Text:
    policy = "batched" if model["merge"] else "not batched"
    return Text(printable(f"{name}: {model['backend']}; {policy}: {model['verdict']}"))


def _model_row(name: str, now: Status, then: Status, seconds: float) -> tuple[object, ...]:
    jobs, rows, batches = (now[key] - then[key] for key in ("jobs_ok", "rows", "batches"))
    spent = now["stages"]["total"]["seconds"] - then["stages"]["total"]["seconds"]
    return (
        name,
        f"{jobs / seconds:,.0f}",
        f"{rows / seconds:,.0f}",
        f"{rows / batches:.1f}" if batches else "",
        f"{1000 * spent / jobs:.2f}" if jobs else "",
        now["queued_jobs"],
        f"{now['jobs_ok']:,}",
        f"{sum(now['jobs_failed'].values()):,}",
    )


def _table(columns: list[str], rows: list[tuple[object, ...]]) -> Table:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table

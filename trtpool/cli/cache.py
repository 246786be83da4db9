"""`trtpool cache`."""

import json
from datetime import datetime
from typing import Any

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from trtpool.build import cache


@click.group("cache", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List or clear the engines built from ONNX files. TRTPOOL_CACHE sets their folder."""
    if context.invoked_subcommand is None:
        context.invoke(list_entries)


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def list_entries(as_json: bool) -> None:
    """Show what the cache holds."""
    rows = [row for row in map(_row, cache.entries()) if row["kind"] != "index"]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    columns = ("key", "kind", "source", "precision", "library", "gpu", "modified")
    table = Table(*(Column(name, overflow="fold") for name in (*columns, "size")), box=None)
    for row in rows:
        cells = {**row, "key": row["key"][:8]}
        table.add_row(*(Text(cells[name] or "") for name in columns), decimal(row["bytes"]))
    if rows:
        Console().print(table)
    click.echo(f"{len(rows)} entries, {decimal(sum(row['bytes'] for row in rows))} in {cache.folder()}")


@command.command("clear")
@click.argument("keys", nargs=-1)
def clear(keys: tuple[str, ...]) -> None:
    """Remove every entry, or those whose keys start with KEYS. Running pools keep their engines."""
    entries = cache.entries()
    for key in keys:
        if not key or not any(entry.folder.name.startswith(key) for entry in entries):
            raise click.BadParameter(f"no entry's key starts with {key!r}", param_hint="KEYS")
    chosen = [entry for entry in entries if entry.folder.name.startswith(keys or "")]
    freed = sum(entry.size() for entry in chosen)
    for entry in chosen:
        entry.remove()
    click.echo(f"Freed {decimal(freed)} in {cache.folder()}")


def _row(entry: cache.Entry) -> dict[str, Any]:
    record = entry.read() or {"kind": "incomplete"}
    modified = datetime.fromtimestamp(entry.folder.stat().st_mtime).isoformat(" ", "minutes")
    described = {name: record.get(name) for name in ("kind", "source", "precision", "library", "gpu")}
    return {"key": entry.folder.name, **described, "modified": modified, "bytes": entry.size()}

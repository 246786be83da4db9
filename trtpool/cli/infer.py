"""`trtpool infer`."""

import contextlib
import itertools
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TextIO

import click
import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from trtpool import PoolClient
from trtpool.array_files import ARRAYS, holds_arrays, read_arrays
from trtpool.cli.options import pool_and_model, reach_pool, served_model
from trtpool.errors import InputError, PoolError, UnavailableError
from trtpool.spec import ModelSpec
from trtpool.tensors import Array, Tensors
from trtpool.vision.pictures import as_picture

PICTURES = set(".avif .bmp .gif .heic .jfif .jp2 .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
IN_FLIGHT = 256
SORTED_RUN = 10_000
"""A larger folder is sorted a run at a time, so that memory does not grow with it."""

Outcome = Tensors | PoolError


@click.command("infer")
@click.argument(
    "paths", metavar="FILES_OR_FOLDERS...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option("-o", "--output", type=click.File("w", "utf-8"), default="-", help="Where the JSON Lines go.")
@click.option(
    "--draw", type=click.Path(file_okay=False, path_type=Path), help="A folder for annotated pictures."
)
@pool_and_model
def command(
    paths: tuple[Path, ...],
    config: Path | None,
    model: str | None,
    output: TextIO,
    draw: Path | None,
    **address: Any,
) -> None:
    """Run pictures, or .npy and .npz files, through a pool, and write one line of JSON for each.

    Folders are searched in depth. A bad file is reported and the rest go on; the exit status is then 1.
    """
    draw = draw and draw.resolve()
    if draw in [path.resolve() for path in paths]:
        raise click.UsageError("--draw needs a folder other than the one being read")
    root = Path(
        os.path.commonpath([_absolute(path) if path.is_dir() else _absolute(path).parent for path in paths])
    )
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(reach_pool(config, address))
        client = stack.enter_context(PoolClient(**address))
        spec = served_model(client, model)
        if draw and not spec.takes_pictures:
            raise click.UsageError(
                f"--draw needs a model with an `image:` section, and {spec.name!r} has none"
            )
        suffixes = PICTURES | ARRAYS if spec.takes_pictures else ARRAYS
        total = sum(1 for _ in _walk(paths, suffixes, draw))
        if not total:
            raise click.ClickException(f"found no files ending in {', '.join(sorted(suffixes))}")
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        quiet = output.isatty() or not console.is_terminal
        progress = stack.enter_context(
            Progress(*columns, console=console, disable=quiet, redirect_stdout=False)
        )

        failed = 0
        for file, outcome in progress.track(_run(client, spec, _walk(paths, suffixes, draw)), total):
            if draw and not isinstance(outcome, PoolError):
                outcome = _draw(file, outcome, draw / f"{_absolute(file).relative_to(root)}.jpg")
            record: dict[str, object] = {"file": str(file)}
            if isinstance(outcome, PoolError):
                failed += 1
                record["error"] = str(outcome).removeprefix("picture 0: ")
                console.print(f"{str(file)!r}: {record['error']}")
            else:
                record["outputs"] = {name: _plain(array) for name, array in outcome.items()}
            output.write(json.dumps(record) + "\n")
    if failed:
        raise click.ClickException(f"{failed} of {total} files failed")


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _walk(paths: Iterable[Path], suffixes: set[str], skip: Path | None) -> Iterator[Path]:
    """Named files always; from folders, the visible files with these suffixes, but no pipes."""
    for path in paths:
        try:
            listing = os.scandir(path)
        except OSError:  # a file; or missing or unreadable, which reading it will report
            yield path
            continue
        with listing:
            while run := sorted(itertools.islice(listing, SORTED_RUN), key=lambda entry: entry.name):
                for entry in run:
                    child = path / entry.name
                    if entry.name.startswith("."):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        yield from _walk([child] if child.resolve() != skip else [], suffixes, skip)
                    elif child.suffix.lower() in suffixes and (entry.is_symlink() or entry.is_file()):
                        yield child


def _run(client: PoolClient, spec: ModelSpec, files: Iterator[Path]) -> Iterator[tuple[Path, Outcome]]:
    """One job a file, so that each fails alone; the pool merges them into batches."""
    window: deque[tuple[Path, Future[Tensors], bool]] = deque()
    for file in itertools.chain(files, [None]):
        if file:
            try:
                batch, single = _load(file, spec)
                window.append((file, client.submit(batch, model=spec.name), single))
            except InputError as error:
                window.append((file, Future(), False))
                window[-1][1].set_exception(error)
        while window and (not file or len(window) >= IN_FLIGHT or window[0][1].done()):
            done, future, single = window.popleft()
            try:
                yield done, _only_row(future.result(), spec) if single else future.result()
            except UnavailableError:
                raise
            except PoolError as error:
                yield done, error


def _load(file: Path, spec: ModelSpec) -> tuple[Any, bool]:
    """The batch, and whether the file held one sample without a batch axis."""
    if not holds_arrays(file):
        if not spec.takes_pictures:
            raise InputError(
                f"model {spec.name!r} has no `image:` section, so it takes only .npy and .npz files"
            )
        return [file], True
    data = read_arrays(file)
    if spec.takes_pictures:
        return data, isinstance(data, np.ndarray) and data.ndim < 4
    if isinstance(data, np.ndarray) and [len(tensor.shape) for tensor in spec.inputs] == [data.ndim + 1]:
        return data[None], True
    return data, False


def _only_row(outputs: Tensors, spec: ModelSpec) -> Tensors:
    """Without the batch axis, and without the padding after the last detection."""
    row = {
        name: np.asarray(array[0]) if array.shape[:1] == (1,) else array for name, array in outputs.items()
    }
    if spec.takes_pictures and [tensor.name for tensor in spec.outputs[:2]] == ["count", "boxes"]:
        return {name: array[: row["count"]] if array.ndim else array for name, array in row.items()}
    return row


def _draw(file: Path, answer: Tensors, target: Path) -> Outcome:
    from trtpool.vision.decode import decode, measure
    from trtpool.vision.draw import draw

    try:
        picture = read_arrays(file) if holds_arrays(file) else file
        if isinstance(picture, dict) or getattr(picture, "ndim", 0) == 4:
            raise InputError("it holds a batch, not one picture")
        pixels = decode(measure(as_picture(picture)))
        target.parent.mkdir(parents=True, exist_ok=True)
        draw(pixels, answer).save(target, quality=90)
    except (OSError, ValueError) as error:
        return InputError(f"cannot draw it: {error}")
    return answer


def _plain(array: Array) -> Any:
    """As JSON values. JSON has no NaN or infinity, so those become null."""
    if array.dtype.kind in "biuU":
        return array.tolist()
    # Through text, 0.9 stays 0.9 instead of showing its float32 rounding as 0.8999999761581421.
    numbers = array.astype(np.promote_types(array.dtype, np.float32)).astype(str).astype(float)
    return np.where(np.isfinite(numbers), numbers.astype(object), np.array(None)).tolist()

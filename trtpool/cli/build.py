"""`trtpool build`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from trtpool.backends.driver import Gpu, visible_gpus
from trtpool.build.cache import write_atomically
from trtpool.build.progress import progress_bar
from trtpool.cli.options import Shapes, choose_model, existing_file, parse_shapes
from trtpool.config.load import load_config, parse
from trtpool.config.model import ModelConfig
from trtpool.errors import BuildError, DeviceError


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    return text.split(",") if text else None


@click.command("build")
@click.argument("model", type=existing_file, required=False)
@click.option("--onnx", type=existing_file, help="The same as MODEL.")
@click.option(
    "-o",
    "--output",
    "--saveEngine",
    "output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="[default: MODEL with the suffix .plan]",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"], case_sensitive=False),
    help="[default: the model's own]",
)
@click.option("--fp16", is_flag=True, help="The same as --precision fp16.")
@click.option("--int8", is_flag=True, help="The same as --precision int8.")
@click.option("--max-batch", type=int, help="The most rows in a batch.  [default: 64]")
@click.option(
    "--min-shapes",
    "--minShapes",
    "low",
    multiple=True,
    callback=parse_shapes,
    metavar="NAME:1x3x32x32,...",
    help="The smallest shape of each input.",
)
@click.option(
    "--opt-shapes",
    "--optShapes",
    "--shapes",
    "best",
    multiple=True,
    callback=parse_shapes,
    metavar="...",
    help="The shapes to tune for.",
)
@click.option(
    "--max-shapes",
    "--maxShapes",
    "high",
    multiple=True,
    callback=parse_shapes,
    metavar="...",
    help="The largest shapes.",
)
@click.option("--workspace", metavar="SIZE", help="Limit the scratch memory: 2GiB, or a number of MiB.")
@click.option(
    "--plugin",
    "--staticPlugins",
    "--dynamicPlugins",
    "plugins",
    multiple=True,
    type=existing_file,
    help="A plugin library.",
)
@click.option(
    "--samples",
    type=click.Path(exists=True, path_type=Path),
    help="Real inputs to calibrate and verify on: .npy, .npz, or a folder of those or of pictures.",
)
@click.option(
    "--mean", callback=_numbers, metavar="R,G,B", help="Subtracted from pictures, after scaling to 0..1."
)
@click.option("--std", callback=_numbers, metavar="R,G,B", help="What pictures are then divided by.")
@click.option(
    "--keep-fp32", multiple=True, metavar="PATTERN", help="An operator type or node name to leave in FP32."
)
@click.option(
    "--tolerance", type=float, help="The largest relative error.  [default: 0.05 for fp16, 0.1 for int8]"
)
@click.option(
    "--config", type=existing_file, help="Take the settings from a pool's config; options override them."
)
@click.option("--model", "name", help="Which model of the config, if it has several.")
@click.option("--device", type=click.IntRange(min=0), help="The GPU to build for.  [default: 0]")
@click.option(
    "--no-gpu", is_flag=True, help="With TensorRT-RTX, build for every GPU it supports and run on none."
)
def command(output: Path | None, device: int | None, no_gpu: bool, **options: Any) -> None:
    """Build a TensorRT plan from an ONNX model, and check its accuracy."""
    from trtpool.build.pipeline import build

    config = _settings(**options)
    output = output or config.path.with_suffix(".plan")
    if not os.access(output.absolute().parent, os.W_OK) or output.resolve() == config.path.resolve():
        raise BuildError(f"cannot write {output}: choose a new file in an existing, writable folder with -o")
    started = time.monotonic()
    with _gpu(device, no_gpu) as gpu, progress_bar() as progress:
        built = build(config, gpu, progress)
    try:
        write_atomically(output, built.plan)
    except OSError as error:
        raise BuildError(f"cannot write {output}: {error.strerror}") from None
    target = gpu.name if gpu else "any GPU that TensorRT-RTX supports"
    seconds = time.monotonic() - started
    click.echo(f"Wrote {output} ({len(built.plan) / 2**20:.1f} MiB) for {target} in {seconds:.1f} s")
    if built.accuracy:
        click.echo(f"Accuracy: {built.accuracy}")


def _settings(
    model: Path | None, onnx: Path | None, config: Path | None, name: str | None, **options: Any
) -> ModelConfig:
    base = {}
    if config:
        base = choose_model(load_config(config).models, name).model_dump(
            exclude_unset=True, exclude_none=True
        )
    if not (model or onnx or base):
        raise click.UsageError("name an ONNX file, or a pool's config with --config")
    fp16, int8 = options.pop("fp16"), options.pop("int8")
    image = {key: value for key in ("mean", "std") if (value := options.pop(key))}
    workspace = options["workspace"]
    options |= {
        "path": model or onnx,
        "precision": options["precision"] or ("int8" if int8 else "fp16" if fp16 else None),
        "workspace": f"{workspace}MiB" if workspace and workspace.isdecimal() else workspace,
        "shapes": base.get("shapes", {})
        | _ranges(options.pop("low"), options.pop("best"), options.pop("high")),
        "image": base.get("image", {}) | image if image else None,
    }
    given = {key: value for key, value in options.items() if value not in (None, ())}
    return parse(ModelConfig, base | given, Path.cwd(), source="these options")


def _ranges(low: Shapes, best: Shapes, high: Shapes) -> dict[str, Shapes]:
    """As in trtexec, one shape alone is the only shape. Between min and max, opt defaults to max."""
    ranges = {}
    for name in low | best | high:
        usual = best.get(name) or high.get(name) or low[name]
        ranges[name] = {"min": low.get(name, usual), "opt": usual, "max": high.get(name, usual)}
    return ranges


@contextmanager
def _gpu(number: int | None, no_gpu: bool) -> Iterator[Gpu | None]:
    gpus = [] if no_gpu else visible_gpus()
    if number is not None and number >= len(gpus):
        raise DeviceError(f"there is no GPU {number}; the visible ones are {[gpu.number for gpu in gpus]}")
    if not gpus:
        yield None
        return
    from trtpool.backends.cuda import CudaDevice

    with CudaDevice(number or 0) as device, device.active():
        yield gpus[number or 0]

"""`trtpool export`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import click
import yaml

from trtpool.cli.options import existing_file
from trtpool.errors import BuildError

if TYPE_CHECKING:
    from trtpool.build.export import Input

_SIZE = r"(?:[A-Za-z_]+=)?[1-9]\d{0,8}"
_INPUT = re.compile(
    rf"(?:(?P<name>[^:]+):)??(?P<shape>{_SIZE}(?:[x,]{_SIZE})*)"
    r"(?::(?P<dtype>bool|u?int8|int32|int64|float16|float32))?"
)


@click.command("export")
@click.argument("source")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: NAME.onnx]")
@click.option(
    "--input-shape",
    "shapes",
    multiple=True,
    metavar="[NAME:]SHAPE[:TYPE]",
    help="Once for each input, batch axis first: 1x3x224x224, or ids:1xlength=128:int64, where "
    "naming an axis makes it dynamic.",
)
@click.option("--weights", type=existing_file, help="A state dict or checkpoint: .safetensors, .pt or .pth.")
@click.option("--keep-output", "kept", multiple=True, metavar="NAME", help="Export only these outputs.")
@click.option("--fixed-batch", is_flag=True, help="Keep the first axis at the size given.")
@click.option("--pretrained/--no-pretrained", default=True, help="Download timm's or torchvision's weights.")
@click.option("--allow-pickle", is_flag=True, help="Load files that can run code. Only for files you trust.")
def command(
    source: str,
    output: Path | None,
    shapes: tuple[str, ...],
    weights: Path | None,
    kept: tuple[str, ...],
    fixed_batch: bool,
    pretrained: bool,
    allow_pickle: bool,
) -> None:
    """Convert a PyTorch model to ONNX with a dynamic batch, and check it against PyTorch.

    SOURCE is timm:NAME, torchvision:NAME, module:factory, or a saved model (.pt, .pth or .pt2).
    """
    try:
        import onnxscript  # noqa: F401 (PyTorch's exporter needs it, and would say so much later.)

        from trtpool.build import export, torch_sources
    except ImportError as error:
        raise BuildError(f"{error}; exporting needs `pip install 'trtpool[export]'`") from None

    given = [_parse(text, f"input_{n}" if len(shapes) > 1 else "input") for n, text in enumerate(shapes)]
    if len({spec.name for spec in given}) < len(given):
        raise click.BadParameter("two inputs have the same name", param_hint="--input-shape")
    loaded = torch_sources.load(source, weights, pretrained, allow_pickle)
    inputs = given or list(loaded.inputs)
    if not inputs:
        raise BuildError(f"{source} does not say what it takes; add, for example, --input-shape 1x3x224x224")
    if fixed_batch:
        inputs = [spec.with_fixed_batch() for spec in inputs]
    name = Path(source).stem if Path(source).is_file() else re.split(r"[:/]", source)[-1]
    output = output or Path(f"{name}.onnx")

    errors = export.export(loaded.model, inputs, output, kept)
    click.echo(
        f"Wrote {output}. Error against PyTorch: " + ", ".join(f"{n} {e:.1e}" for n, e in errors.items())
    )
    if loaded.image:
        recipe = yaml.safe_dump(dict(loaded.image), default_flow_style=True, sort_keys=False, width=200)
        click.echo(f"To serve pictures as this architecture was trained:\n  image: {recipe}", nl=False)


def _parse(text: str, default_name: str) -> "Input":
    from trtpool.build.export import BATCH, Input

    match = _INPUT.fullmatch(text.replace(" ", ""))
    if match is None:
        raise click.BadParameter(
            f"{text!r} is not like 1x3x224x224 or ids:1xlength=128:int64", param_hint="--input-shape"
        )
    sizes = re.findall(r"(?:^|[x,])(?:([A-Za-z_]+)=)?(\d+)", match["shape"])
    axes = {0: BATCH} | {axis: name for axis, (name, _) in enumerate(sizes) if name}
    shape = tuple(int(size) for _, size in sizes)
    return Input(match["name"] or default_name, shape, match["dtype"] or "float32", axes)

"""`trtpool inspect`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trtpool.backends.driver import visible_gpus
from trtpool.cli.options import existing_file
from trtpool.config.build import BuildConfig
from trtpool.errors import DeviceError
from trtpool.spec import TensorSpec


class _Summary(NamedTuple):
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    facts: dict[str, str]


@click.command("inspect")
@click.argument("model", type=existing_file)
@click.option(
    "--plugin", "plugins", multiple=True, type=existing_file, help="A plugin library that a plan needs."
)
@click.option("--device", default=0, type=click.IntRange(min=0), help="The GPU to load a plan on.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(model: Path, plugins: tuple[Path, ...], device: int, as_json: bool) -> None:
    """Show the inputs, outputs and shape ranges of an ONNX file or a TensorRT plan."""
    config = BuildConfig(path=model, plugins=plugins)
    inputs, outputs, facts = _plan(config, device) if config.is_plan else _onnx(config)
    if as_json:
        tensors = {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))}
        click.echo(json.dumps(facts | tensors, indent=2))
        return
    table = Table("", *(Column(name, overflow="fold") for name in ("name", "type", "shape")), box=None)
    for side, specs in (("input", inputs), ("output", outputs)):
        for spec in specs:
            table.add_row(side, Text(spec.name), spec.dtype, Text(spec.describe_shape()))
    Console().print(table)
    for name, fact in facts.items():
        click.echo(f"{name}: {fact}")


def _onnx(config: BuildConfig) -> _Summary:
    from trtpool.build import graph, onnx_file

    described, outline = graph.describe(config), onnx_file.load_outline(config.path)
    nodes = [node for body in onnx_file.graphs_in(outline.graph) for node in body.node]
    producer = f"{outline.producer_name} {outline.producer_version}".strip() or "an unnamed tool"
    facts = {
        "format": f"ONNX opset {onnx_file.opset_of(outline)}, {len(nodes)} nodes, from {producer}",
        "rows": f"may mix: {described.mixes_rows}" if described.mixes_rows else "no node mixes them",
    }
    if plugins := sorted({node.op_type for node in nodes if onnx_file.is_plugin(node)}):
        facts["plugins"] = ", ".join(plugins)
    return _Summary(described.inputs, described.outputs, facts)


def _plan(config: BuildConfig, number: int) -> _Summary:
    if number >= len(visible_gpus()):
        raise DeviceError(
            f"a plan can only be read on a GPU, and there is no GPU {number}; inspect its ONNX file"
        )
    from trtpool.backends.cuda import CudaDevice
    from trtpool.backends.tensorrt import TensorRTEngine

    with CudaDevice(number) as device, device.active():
        loaded = TensorRTEngine(config.path, plugins=config.plugins)
        engine: Any = loaded.engine
        facts = {
            "format": f"TensorRT plan, loaded by {loaded.backend} on {device.name}",
            "profiles": str(len(loaded.profiles)),
            "activations": f"{engine.device_memory_size_v2 / 2**20:.1f} MiB for each lane",
        }
        if loaded.on_host:
            facts["shape tensors"] = ", ".join(sorted(loaded.on_host))
        return _Summary(loaded.inputs, loaded.outputs, facts)

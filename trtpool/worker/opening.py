"""From a model's settings to its engine, on the CPU or on a GPU."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trtpool.backends.base import Engine
from trtpool.backends.driver import Gpu
from trtpool.config import ModelConfig
from trtpool.errors import ConfigError
from trtpool.spec import TensorSpec


class Opened(NamedTuple):
    engine: Engine
    inputs: tuple[TensorSpec, ...]
    """With their ranges."""
    outputs: tuple[TensorSpec, ...]
    doubt: str | None
    """Why its graph may mix rows."""
    sources: tuple[Path, ...]
    """The model's file, and its external weights."""


def open_cpu(config: ModelConfig, threads: int) -> Opened:
    from trtpool.backends.onnxruntime import OnnxEngine
    from trtpool.build.graph import describe_outline
    from trtpool.build.onnx_file import load_outline, weight_files_of
    from trtpool.build.shapes import with_ranges

    if config.is_plan:
        raise ConfigError(
            f"{config.path} is a TensorRT plan, which needs a GPU; on the CPU, serve the ONNX file"
        )
    outline = load_outline(config.path)
    graph = describe_outline(outline, config.path)
    weights = [config.path.parent / name for name in weight_files_of(outline)]
    del outline  # It holds the memory of the whole file.
    engine = OnnxEngine(config.path, threads)
    inputs = with_ranges(graph.inputs, config, required=False)
    return Opened(engine, inputs, engine.outputs, graph.mixes_rows, (config.path, *weights))


def open_gpu(config: ModelConfig, gpu: Gpu) -> Opened:
    from trtpool.backends.tensorrt import TensorRTEngine
    from trtpool.build.engines import engine_for

    cached = engine_for(config, gpu)
    engine = TensorRTEngine(cached.plan, cached.runtime_cache, config.plugins)
    graph = cached.graph
    dims = {spec.name: spec.dims for spec in graph.inputs + graph.outputs} if graph else {}
    inputs, outputs = (
        tuple(replace(spec, dims=dims.get(spec.name, ())) for spec in specs)
        for specs in (engine.inputs, engine.outputs)
    )
    doubt = graph.mixes_rows if graph else None
    if engine.on_host:
        doubt = f"the values of {sorted(engine.on_host)} are shapes, not rows"
    return Opened(engine, inputs, outputs, doubt, cached.sources)

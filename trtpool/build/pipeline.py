"""ONNX in, verified plan out: convert the precision, build, and compare with the original."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from trtpool.backends import flavour
from trtpool.backends.base import Engine, run
from trtpool.backends.driver import Gpu
from trtpool.backends.onnxruntime import OnnxEngine
from trtpool.backends.tensorrt import TensorRTEngine
from trtpool.build import accuracy, onnx_file, shapes
from trtpool.build.accuracy import Accuracy
from trtpool.build.compiler import Network
from trtpool.build.graph import Graph, describe
from trtpool.build.progress import Progress
from trtpool.build.samples import Samples, first_rows
from trtpool.config.model import ModelConfig
from trtpool.errors import BuildError, ConfigError, JobError
from trtpool.tensors import Tensors, convert

CALIBRATION_ROWS = 512
VERIFICATION_ROWS = 64


@dataclass(frozen=True)
class Built:
    plan: bytes
    graph: Graph
    accuracy: Accuracy | None
    """None where the model's own precision was kept."""


def build(config: ModelConfig, gpu: Gpu | None, progress: Progress | None = None) -> Built:
    """Call with the GPU's context current. No file is written, so a failed build leaves none."""
    progress = progress or Progress()
    if gpu:
        flavour.check_supports(gpu)
    progress.stage("Reading the model")
    graph = describe(config)
    if both := {spec.name for spec in graph.inputs} & {spec.name for spec in graph.outputs}:
        raise BuildError(
            f"{min(both)!r} is both an input and an output of {config.path}, but an engine's tensors need "
            "distinct names; drop that output, or pass it through an Identity node"
        )
    ranges = shapes.profile(graph.inputs, config)
    samples = Samples(config, graph.inputs, ranges)
    has_plugins = any(map(onnx_file.is_plugin, onnx_file.load_outline(config.path).graph.node))

    with TemporaryDirectory(prefix="trtpool-") as scratch:
        progress.stage(f"Converting to {config.precision}" if config.precision else "Parsing")
        converted, spared = _convert(config, samples, Path(scratch))
        network = Network(converted or config.path, config)
        batches = list(first_rows(samples, VERIFICATION_ROWS)) if converted else []
        actual = _run_onnx(converted, batches) if converted and not gpu and not has_plugins else []
    plan = network.build(ranges, gpu, progress)
    del network
    if not converted or not config.precision:
        return Built(plan, graph, None)

    progress.stage("Comparing with FP32")
    if gpu:
        actual = _run_plan(plan, config, batches)
    errors = {}
    if actual and has_plugins:  # ONNX Runtime cannot run TensorRT's plugins.
        original = Network(config.path, config).build(ranges, gpu, progress)
        errors = accuracy.worst_errors(actual, _run_plan(original, config, batches))
    elif actual:
        errors = accuracy.worst_errors(actual, _run_onnx(config.path, batches))
    tolerance = config.tolerance or accuracy.DEFAULT_TOLERANCE[config.precision]
    measured = Accuracy(errors, tolerance, samples.description, engine_ran=gpu is not None, spared=spared)
    accuracy.require(measured, config.path.name, config.precision)
    return Built(plan, graph, measured)


def _convert(config: ModelConfig, samples: Samples, folder: Path) -> tuple[Path | None, list[str]]:
    """The model in its reduced precision (None if there is nothing to convert), and the layers spared."""
    if config.precision not in ("fp16", "int8"):
        return None, []
    from trtpool.build import fp16, int8

    model, target = onnx_file.load(config.path), folder / "converted.onnx"
    already = "int8" if int8.is_quantized(model) else "fp16" if fp16.is_half(model) else None
    if already == config.precision:
        return None, []
    if already:
        raise BuildError(
            f"{config.path} is {already} already: drop `precision`, or start from the FP32 model"
        )
    if config.precision == "fp16":
        onnx_file.save(fp16.to_fp16(model, config.keep_fp32), target)
        return target, []
    if not config.samples:
        raise ConfigError(
            "int8 is calibrated on real inputs: give .npy, .npz or pictures as `samples` (--samples)"
        )
    return target, int8.write_int8(model, first_rows(samples, CALIBRATION_ROWS), config.keep_fp32, target)


def _run_onnx(path: Path, batches: list[Tensors]) -> list[Tensors]:
    return _run(OnnxEngine(path), batches)


def _run_plan(plan: bytes, config: ModelConfig, batches: list[Tensors]) -> list[Tensors]:
    with NamedTemporaryFile(prefix="trtpool-", suffix=".plan") as file:
        file.write(plan)
        file.flush()
        engine = TensorRTEngine(Path(file.name), plugins=config.plugins)
    with closing(engine):
        return _run(engine, batches)


def _run(engine: Engine, batches: list[Tensors]) -> list[Tensors]:
    lane = engine.open_lane()
    try:
        return [run(lane, {s.name: convert(batch[s.name], s) for s in engine.inputs}) for batch in batches]
    except JobError as error:
        raise BuildError(
            f"cannot verify the precision: {error}. Give `samples` (--samples) that fit"
        ) from None

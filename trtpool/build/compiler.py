"""TensorRT's ONNX parser and builder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtpool.backends import flavour
from trtpool.backends.driver import Gpu
from trtpool.build.cache import Entry, target_of
from trtpool.build.progress import Progress
from trtpool.config.build import BuildConfig, ShapeRange
from trtpool.errors import BuildError, ConfigError

_TIMINGS = "timing.cache"
_INT8_HINT = (
    "\nINT8 convolutions need `tensorrt`, or TensorRT-RTX 1.7 or later. "
    "Otherwise use fp16, or leave them out with `keep_fp32: [Conv]` (--keep-fp32 Conv)"
)


class Network:
    """A parsed model. The file is not needed once this is made."""

    def __init__(self, path: Path, config: BuildConfig) -> None:
        trt, log = flavour.library(), flavour.Log()
        flavour.load_plugins(config.plugins)
        self._config = config
        self._builder = trt.Builder(log.logger)
        self._network = flavour.create_network(self._builder)
        self._parser = trt.OnnxParser(self._network, log.logger)  # It owns the weights, so it must stay.
        if not self._parser.parse_from_file(str(path)):
            errors = [self._parser.get_error(index) for index in range(self._parser.num_errors)]
            reasons = "".join(dict.fromkeys(f"\n  {_explain(error)}" for error in errors[:5]))
            raise BuildError(
                f"{flavour.describe()} cannot parse {config.path}:{reasons or ' ' + log.reason()}"
            )

    def build(self, ranges: Mapping[str, ShapeRange], gpu: Gpu | None, progress: Progress) -> bytes:
        """A plan for `gpu`, whose context must be current; with None, for every GPU that RTX supports."""
        trt, log = flavour.library(), flavour.Log()
        settings = self._builder.create_builder_config()
        flavour.target_gpu(settings, gpu.capability if gpu else None)
        if settings.add_optimization_profile(self._profile(ranges)) < 0:
            raise BuildError(f"TensorRT refuses the shape ranges of {self._config.path}: {log.reason()}")
        if self._config.workspace is not None:
            settings.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(self._config.workspace))
        if self._config.precision == "fp32":
            settings.clear_flag(trt.BuilderFlag.TF32)  # TF32 multiplies with only FP16's ten bits.
        settings.progress_monitor = monitor = _monitor(progress)

        # The kernel timings of one build shorten the next, even for another model. RTX times nothing.
        timings = None if flavour.is_rtx() else Entry.keyed_on(timings=True, **target_of(gpu))
        if timings:
            known = (timings.folder / _TIMINGS).read_bytes() if timings.read() else b""
            timing_cache = settings.create_timing_cache(known) or settings.create_timing_cache(b"")
            settings.set_timing_cache(timing_cache, False)

        plan = self._builder.build_serialized_network(self._network, settings)
        del monitor
        if plan is None:
            hint = _INT8_HINT if self._config.precision == "int8" and flavour.is_rtx() else ""
            raise BuildError(f"{flavour.describe()} cannot build {self._config.path}: {log.reason()}{hint}")
        if timings:
            timings.write({"kind": "timings", **target_of(gpu)}, {_TIMINGS: bytes(timing_cache.serialize())})
        return bytes(plan)

    def _profile(self, ranges: Mapping[str, ShapeRange]) -> Any:
        profile = self._builder.create_optimization_profile()
        for tensor in map(self._network.get_input, range(self._network.num_inputs)):
            name = tensor.name
            if tensor.is_shape_tensor:
                if (bounds := self._config.shapes.get(name)) is None:
                    raise ConfigError(
                        f"the values of input {name!r} decide other tensors' shapes, so TensorRT needs their "
                        "range: give its smallest, usual and largest values under `shapes:` (or as "
                        "--min-shapes, --opt-shapes and --max-shapes)"
                    )
                profile.set_shape_input(name, bounds.min, bounds.opt, bounds.max)
            elif -1 in tuple(tensor.shape):
                profile.set_shape(name, ranges[name].min, ranges[name].opt, ranges[name].max)
        return profile


def _explain(error: Any) -> str:
    reason = error.desc().strip()
    if "Plugin not found" in reason:
        reason += " (if a plugin provides this operator, name its library with `plugins:` or --plugin)"
    return (
        f"{error.node_operator()} node {error.node_name()!r}: {reason}" if error.node_operator() else reason
    )


def _monitor(progress: Progress) -> Any:
    trt = flavour.library()

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc,name-defined]
        """Phases nest deeply and most last a moment, so only the outermost is shown."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.outermost = ""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.outermost = name
                progress.stage(name, steps)

        def step_complete(self, name: str, step: int) -> bool:
            if name == self.outermost:
                progress.completed(step + 1)
            return not progress.cancelled

        def phase_finish(self, name: str) -> None: ...

    return Monitor()

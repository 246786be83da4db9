"""Load one model on this worker's device, decide how it may be batched, and warm its lanes."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial

from trtpool import stamps
from trtpool.backends.base import Lane, run
from trtpool.backends.driver import Gpu
from trtpool.config import ModelConfig
from trtpool.errors import ConfigError, InputError, JobError
from trtpool.spec import ModelSpec, Shape, TensorSpec
from trtpool.worker import probe
from trtpool.worker.batcher import Batcher, Padding
from trtpool.worker.opening import open_cpu, open_gpu
from trtpool.worker.runner import Runner

GPU_ROUNDING = 0.2
"""FP16 kernels for different batch sizes have been seen to differ by 6% on untrained weights."""
CPU_ROUNDING = 0.01
CPU_EXACT_ROWS = 1024
"""Up to here the CPU runs a batch of any size unpadded. Every client is sent the list, so it must end."""


@dataclass(frozen=True)
class Verdict:
    """What the first workers found out about a model, so that their replacements need not."""

    merge: bool
    reason: str


class Model:
    def __init__(
        self,
        name: str,
        config: ModelConfig,
        gpu: Gpu | None,
        threads: int,
        urgent: bool,
        known: Verdict | None,
    ) -> None:
        """With `urgent`, the first lane outranks other models' extra lanes, which cannot crowd it out."""
        self._config, self._gpu = config, gpu
        opened = open_gpu(config, gpu) if gpu else open_cpu(config, threads)
        self._engine, inputs, outputs, doubt, sources = opened
        labels = config.postprocess.labels_file if config.postprocess else None
        self.stamps = stamps.take([*sources, *config.plugins, *filter(None, [labels])])
        self._has_stages = any((config.image, config.postprocess, config.before, config.after))
        self._spec = ModelSpec(name, inputs, outputs, self._engine.backend)
        self._padding: Padding | None = None
        self.runners: list[Runner] = []

        if has_rows := _has_rows(inputs):
            self._spec = replace(self._spec, batch_sizes=self._batch_sizes(), pad_lengths=self._pad_lengths())
        self.only_replays = bool(gpu and not self._has_stages and self._expected_shapes())
        """No batch decodes, compiles or calls a hook, any of which may need several cores."""
        lane = self._warm_lane(urgent)
        experiment, rounding = partial(run, lane), GPU_ROUNDING if gpu else CPU_ROUNDING
        if config.independent_rows and not has_rows:
            raise ConfigError("independent_rows: true: the inputs share no first axis to batch along")
        if config.independent_rows is not None:
            known = Verdict(config.independent_rows, "set by `independent_rows`")
        elif known is None:
            doubt = doubt if has_rows else "the inputs share no first axis"
            doubt = doubt or _separate_towers(inputs, outputs)
            doubt = doubt or probe.mixes_rows(experiment, self._spec, rounding)
            known = Verdict(not doubt, doubt or "a row's output does not depend on the other rows")
        self._spec = replace(self._spec, merge=known.merge, split=known.merge, verdict=known.reason)
        if config.pad:
            if not known.merge:
                raise ConfigError(f"pad: needs independent rows, but {known.reason}")
            self._padding = probe.find_padding(experiment, self._spec, config.pad, rounding)

        self.spec = self._spec
        """As callers see it."""
        if self._has_stages:
            from trtpool.worker.stages import public_spec

            self.spec = public_spec(config, self._spec)
        self._add_runner(lane)
        self._engine.save_kernels()

    def add_lane(self) -> None:
        self._add_runner(self._warm_lane(urgent=False))

    def save_kernels(self) -> None:
        self._engine.save_kernels()

    def _add_runner(self, lane: Lane) -> None:
        batcher, stages = Batcher(self._spec, lane, self._padding), None
        if self._has_stages:
            from trtpool.worker.stages import Stages

            stages = Stages(self._config, self._spec, lane, batcher.run_any, self._gpu is not None)
            stages.warm()
            self.stamps = stamps.take(stages.hook_files) | self.stamps
        self.runners.append(Runner(self.spec, lane, batcher, stages))

    def _batch_sizes(self) -> tuple[int, ...]:
        bounds = [(max(1, low[0]), high[0]) for low, high in self._spec.inputs[0].ranges]
        largest = min(max(high for _, high in bounds), self._config.max_batch or 2**31)
        largest = max(largest, min(low for low, _ in bounds))
        steps = _steps(largest, fine=not self._config.pad)
        if not self._gpu:
            steps += range(1, min(largest, CPU_EXACT_ROWS))
        sizes = {
            size for low, high in bounds for size in (low, high, *steps) if low <= size <= min(high, largest)
        }
        return tuple(sorted(sizes))

    def _pad_lengths(self) -> tuple[int, ...]:
        if not self._config.pad:
            return ()
        bounds = [(low[1], high[1]) for s in self._spec.inputs if s.is_paddable for low, high in s.ranges[:1]]
        if not bounds:
            raise ConfigError("pad: no input has a dynamic axis 1 to pad")
        shortest, longest = max(low for low, _ in bounds), min(high for _, high in bounds)
        lengths = self._config.pad.lengths or [
            n for n in _steps(longest, fine=False) if n >= max(32, shortest)
        ]
        if not all(shortest <= length <= longest for length in lengths):
            raise ConfigError(
                f"pad.lengths: {list(lengths)}: the model takes lengths from {shortest} to {longest}"
            )
        return tuple(sorted({*lengths, longest}))

    def _warm_lane(self, urgent: bool) -> Lane:
        lane = self._engine.open_lane(urgent)
        if self._gpu:
            inputs, expected = self._spec.inputs, self._expected_shapes()
            for shapes in expected or [probe.sample_shapes(inputs, None)]:
                with contextlib.suppress(InputError, JobError):  # Zeros need not be valid input.
                    lane.prepare(shapes)
                    for tensor in inputs:
                        lane.upload(tensor.name, [])
                    lane.execute(keep=bool(expected))
                    lane.fetch()
        return lane

    def _expected_shapes(self) -> list[dict[str, Shape]]:
        """Every shape that batches can have, largest first; none if there is no end to them."""
        spec, found = self._spec, []
        for profile in range(len(spec.inputs[0].ranges)):
            for rows in spec.batch_sizes if _has_rows(spec.inputs) else [None]:
                for length in spec.pad_lengths or [None]:
                    shapes = probe.sample_shapes(spec.inputs, rows, length, profile)
                    if all(
                        _is_settled(s, profile, rows, length) and s.fits(shapes[s.name], profile)
                        for s in spec.inputs
                    ):
                        found.append(shapes)
        return found[::-1]


def _is_settled(spec: TensorSpec, profile: int, rows: int | None, length: int | None) -> bool:
    first_free = 0 if rows is None else 2 if length and spec.is_paddable else 1
    low, high = spec.ranges[profile]
    return low[first_free:] == high[first_free:]


def _has_rows(inputs: tuple[TensorSpec, ...]) -> bool:
    """True if every input has a first axis, all with the same range, and no other axis is tied to it."""
    if not all(spec.shape and spec.shape[0] for spec in inputs):
        return False
    ranges = {tuple((low[0], high[0]) for low, high in spec.ranges) for spec in inputs}
    return len(ranges) == 1 and not any(set(spec.dims[:1]) & set(spec.dims[1:]) - {""} for spec in inputs)


def _separate_towers(inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> str | None:
    """Such as pictures and captions. Names alone say nothing: exporters give one axis several."""
    firsts = {spec.dims[0] for spec in inputs if spec.dims} - {""}
    counts = sorted(firsts & {dim for spec in outputs for dim in spec.dims})
    return f"the inputs have their own numbers of rows, {counts}" if len(counts) > 1 else None


def _steps(largest: int, fine: bool) -> list[int]:
    """1, 2, 4, 8, 16... and, if `fine`, 12, 24, 48... Each costs a CUDA graph, and saves padding."""
    powers = [1 << n for n in range(largest.bit_length())]
    halfway = [power * 3 // 2 for power in powers if fine and power >= 8]
    return [size for size in (*powers, *halfway) if size < largest] + [largest]

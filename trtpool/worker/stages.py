"""What happens around a model: the `before` hook, pictures, postprocessing and the `after` hook."""

import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trtpool.backends.base import Lane
from trtpool.config import ModelConfig
from trtpool.errors import ConfigError, InputError, JobError, PoolError
from trtpool.spec import PICTURES, ModelSpec, TensorSpec
from trtpool.tensors import MAX_NAME_BYTES, MAX_RANK, MAX_TENSORS, Array, Tensors, dtype_of, native
from trtpool.vision.decode import as_bgr, decode
from trtpool.vision.pictures import as_picture
from trtpool.vision.pipeline import GpuPipeline, Pipeline, make_task
from trtpool.vision.postprocess import Task
from trtpool.vision.recipe import Recipe

Result = Tensors | PoolError


class Job(NamedTuple):
    inputs: Tensors | list[Array]
    first_row: int = 0
    """This part's offset in its job, so that an error names the right picture."""


def public_spec(config: ModelConfig, spec: ModelSpec) -> ModelSpec:
    """From the engine's own spec to what callers see. Raises ConfigError for settings that do not fit."""
    recipe, task = _plan(config, spec)
    if recipe:
        spec = replace(spec, inputs=(TensorSpec(recipe.name, PICTURES, (-1,)),))
    elif config.before:
        spec = replace(spec, inputs=(), split=False)
    if task:
        region = (
            [TensorSpec("region", "float32", (-1, 4))] if recipe and task.config.task == "segment" else []
        )
        spec = replace(spec, outputs=(*task.outputs, *region))
    return replace(spec, outputs=(), split=False) if config.after else spec


def _plan(config: ModelConfig, spec: ModelSpec) -> tuple[Recipe | None, Task | None]:
    if config.image and len(spec.inputs) != 1:
        raise ConfigError(f"`image:` needs a model with one input, not {[i.name for i in spec.inputs]}")
    recipe = Recipe(config.image, spec.inputs[0]) if config.image else None
    return recipe, make_task(config.postprocess, spec, bool(recipe)) if config.postprocess else None


class Stages:
    """One per lane, built and called with the device active."""

    def __init__(
        self,
        config: ModelConfig,
        spec: ModelSpec,
        lane: Lane,
        run_tensors: Callable[[Sequence[Tensors]], list[Tensors]],
        gpu: bool,
    ) -> None:
        self._merge, self._run_tensors = spec.merge, run_tensors
        self._recipe, self._task = _plan(config, spec)
        self._before = _Hook(config.before) if config.before else None
        self._after = _Hook(config.after) if config.after else None
        self.hook_files = [hook.file for hook in (self._before, self._after) if hook and hook.file]
        self._outputs = public_spec(config.model_copy(update={"after": None}), spec).outputs
        kind = GpuPipeline if gpu else Pipeline
        self._pipeline = self._recipe and kind(self._recipe, self._task, spec, lane, bool(self._after))

    def warm(self) -> None:
        if self._pipeline:
            self._pipeline.warm()

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Each job's outputs, valid until the next call, or the error that is its alone."""
        prepared = [_attempt(self._prepare, job) for job in jobs] if self._before else jobs
        answers = iter(self._infer([job for job in prepared if not isinstance(job, PoolError)]))
        results = [job if isinstance(job, PoolError) else next(answers) for job in prepared]
        if not self._after:
            return results
        return [r if isinstance(r, PoolError) else _attempt(self._after.on_tensors, r) for r in results]

    def _prepare(self, job: Job) -> Job:
        """Hooks get copies: the originals are the client's memory, and a retry reads them again."""
        assert self._before
        if isinstance(job.inputs, dict):
            return Job(self._before.on_tensors({name: array.copy() for name, array in job.inputs.items()}))
        assert self._recipe
        pictures = []
        for row, picture in enumerate(job.inputs, job.first_row):
            try:
                pictures.append(self._before(as_bgr(decode(self._recipe.admit(picture))).copy(), _pixels))
            except PoolError as error:
                raise type(error)(f"picture {row}: {error}") from None
        return Job(pictures, job.first_row)

    def _infer(self, jobs: Sequence[Job]) -> list[Result]:
        if len(jobs) == 1 or (jobs and self._merge):
            try:
                return self._pictures(jobs) if self._pipeline else self._tensors(jobs)
            except (InputError, JobError) as error:
                if len(jobs) == 1:
                    return [error]
        # Alone, each job fails or succeeds on its own merits. The next one reuses the lane's buffers.
        alone = (self._infer([job])[0] for job in jobs)
        return [r if isinstance(r, PoolError) else {name: a.copy() for name, a in r.items()} for r in alone]

    def _tensors(self, jobs: Sequence[Job]) -> list[Result]:
        outputs = self._run_tensors([job.inputs for job in jobs if isinstance(job.inputs, dict)])
        return [self._task(tensors, None) if self._task else tensors for tensors in outputs]

    def _pictures(self, jobs: Sequence[Job]) -> list[Result]:
        assert self._pipeline
        pictures = [picture for job in jobs if isinstance(job.inputs, list) for picture in job.inputs]
        if not pictures:
            return [{spec.name: _no_rows(spec) for spec in self._outputs} for _ in jobs]
        answers, faults = self._pipeline.run(pictures)
        results: list[Result] = []
        end = 0
        for job in jobs:
            start, end = end, end + len(job.inputs)
            if faults and (bad := [row for row in range(start, end) if row in faults]):
                results.append(InputError(f"picture {bad[0] - start + job.first_row}: {faults[bad[0]]}"))
            else:
                results.append(
                    {name: a[start:end] for name, a in answers.items()} if self._merge else answers
                )
        return results


class _Hook:
    """A user's function. Whatever it raises or returns costs only the job it was given."""

    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self._function = pkgutil.resolve_name(name)
        except (Exception, SystemExit) as error:
            raise ConfigError(f"cannot import the hook {name}: {type(error).__name__}: {error}") from None
        if not callable(self._function):
            raise ConfigError(f"the hook {name} is not a function")
        self.file: str | None = getattr(sys.modules[name.partition(":")[0]], "__file__", None)

    def __call__[T](self, argument: object, check: Callable[[Any], T]) -> T:
        try:
            result = self._function(argument)
        except InputError as refusal:
            raise InputError(str(refusal)) from None
        except (Exception, SystemExit) as error:
            raise JobError(f"the hook {self._name} raised {type(error).__name__}: {error}") from None
        try:
            return check(result)
        except (TypeError, ValueError, RuntimeError) as error:
            raise JobError(f"the hook {self._name} returned something unusable: {error}") from None

    def on_tensors(self, tensors: Tensors) -> Tensors:
        return self(tensors, _named_arrays)


def _named_arrays(result: object) -> Tensors:
    if not isinstance(result, Mapping):
        raise TypeError(f"expected a dict of arrays by name, but got {type(result).__name__}")
    # Copied, because a hook may hand out the same buffer for the next job of the batch.
    arrays = {str(name): native(np.array(value, order="C")) for name, value in result.items()}
    if len(arrays) > MAX_TENSORS or any(
        len(name.encode()) > MAX_NAME_BYTES or array.ndim > MAX_RANK for name, array in arrays.items()
    ):
        raise ValueError(
            f"the limits are {MAX_TENSORS} arrays, {MAX_RANK} axes and names of {MAX_NAME_BYTES} bytes"
        )
    return arrays


def _pixels(result: object) -> Array:
    if not isinstance(result, np.ndarray):
        raise TypeError(f"expected an OpenCV array, but got {type(result).__name__}")
    return as_picture(result).copy()


def _no_rows(spec: TensorSpec) -> Array:
    return np.zeros([0, *(max(size, 0) for size in spec.shape[1:])], dtype_of(spec.dtype))


def _attempt[T](step: Callable[[Any], T], argument: object) -> T | PoolError:
    try:
        return step(argument)
    except (InputError, JobError) as error:
        return error

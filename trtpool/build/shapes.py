"""Turn `shapes:` and `max_batch` into the smallest, best and largest shape of every input."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trtpool.config.build import DEFAULT_MAX_BATCH, BuildConfig, ShapeRange
from trtpool.errors import ConfigError
from trtpool.spec import TensorSpec

UNLIMITED = 2**31 - 1

_TUNED_BATCH = 32
"""TensorRT picks its kernels for one size. A busy pool runs large batches, so that is where speed counts."""


class _Span(NamedTuple):
    low: int
    best: int
    high: int


def with_ranges(inputs: Sequence[TensorSpec], config: BuildConfig, required: bool) -> tuple[TensorSpec, ...]:
    """The inputs with their ranges. Unless `required`, a dimension that was given none is unlimited."""
    ranges = profile(inputs, config, required)
    return tuple(replace(spec, ranges=((ranges[spec.name].min, ranges[spec.name].max),)) for spec in inputs)


def profile(
    inputs: Sequence[TensorSpec], config: BuildConfig, required: bool = True
) -> dict[str, ShapeRange]:
    given = _given_spans(inputs, config)
    named = _spans_by_dimension_name(inputs, given)
    largest = config.max_batch or DEFAULT_MAX_BATCH
    given_batches = (given[spec.name][0] for spec in inputs if spec.name in given and spec.shape[0] < 0)
    batch = next(given_batches, _Span(1, min(largest, _TUNED_BATCH), largest))

    def span(spec: TensorSpec, axis: int) -> _Span:
        size, name = spec.shape[axis], _dimension_name(spec, axis)
        if size >= 0:
            return _Span(size, size, size)
        if name in named:
            return named[name]
        if axis == 0 or (name and any(name == _dimension_name(other, 0) for other in inputs)):
            return batch
        if required:
            raise _needs_range(spec, axis)
        return _Span(0, 1, UNLIMITED)

    ranges = {}
    for spec in inputs:
        spans = given.get(spec.name) or [span(spec, axis) for axis in range(len(spec.shape))]
        low, best, high = zip(*spans, strict=True) if spans else ((), (), ())
        ranges[spec.name] = ShapeRange(min=low, opt=best, max=high)
    return ranges


def bounds_values(spec: TensorSpec, bounds: ShapeRange) -> bool:
    """Whether `bounds` limit the input's values rather than its shape, as they do for a shape tensor."""
    could_be_shape = spec.dtype in ("int32", "int64") and len(spec.shape) <= 1
    return could_be_shape and len(bounds.min) == math.prod(spec.shape)


def _given_spans(inputs: Sequence[TensorSpec], config: BuildConfig) -> dict[str, list[_Span]]:
    specs = {spec.name: spec for spec in inputs}
    given = {}
    for name, bounds in config.shapes.items():
        if name not in specs:
            close = difflib.get_close_matches(name, specs, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ConfigError(f"shapes: {config.path.name} has no input {name!r}, only {list(specs)}{hint}")
        spec = specs[name]
        if bounds_values(spec, bounds):
            continue
        spans = list(map(_Span, bounds.min, bounds.opt, bounds.max))
        if len(spans) != len(spec.shape) or not (spec.fits(bounds.min, 0) and spec.fits(bounds.max, 0)):
            raise ConfigError(
                f"shapes: {bounds.min} to {bounds.max} does not fit input {name!r}, which is "
                f"{spec.describe_shape()}. To change a fixed dimension, export the model again"
            )
        if spans and spec.shape[0] < 0 and (largest := config.max_batch):
            low, best, high = spans[0]
            if not low <= largest <= high:
                raise ConfigError(f"max_batch is {largest}, but shapes gives {name!r} {low} to {high} rows")
            spans[0] = _Span(low, min(best, largest), largest)
        if spans:
            given[name] = spans
    return given


def _spans_by_dimension_name(inputs: Sequence[TensorSpec], given: dict[str, list[_Span]]) -> dict[str, _Span]:
    named: dict[str, _Span] = {}
    for spec in inputs:
        for name, span in zip(spec.dims, given.get(spec.name, ()), strict=False):
            if name and named.setdefault(name, span) != span:
                raise ConfigError(
                    f"shapes: the dimension {name!r} has (min, opt, max) {tuple(span)} in {spec.name!r} but "
                    f"{tuple(named[name])} elsewhere. Dimensions of one name need one range"
                )
    return named


def _dimension_name(spec: TensorSpec, axis: int) -> str:
    return spec.dims[axis] if axis < len(spec.dims) else ""


def _needs_range(spec: TensorSpec, axis: int) -> ConfigError:
    def example(rows: int, size: int) -> list[int]:
        return [fixed if fixed >= 0 else size if i else rows for i, fixed in enumerate(spec.shape)]

    name = _dimension_name(spec, axis)
    low, best, high = example(1, 32), example(_TUNED_BATCH, 256), example(DEFAULT_MAX_BATCH, 512)
    smallest, largest = (f"{spec.name}:{'x'.join(map(str, shape))}" for shape in (low, high))
    return ConfigError(
        f"axis {axis}{f' ({name!r})' if name else ''} of input {spec.name!r} {spec.describe_shape()} is "
        "dynamic, and TensorRT needs its range. For example,\n"
        f"  in a config: shapes: {{{spec.name}: {{min: {low}, opt: {best}, max: {high}}}}}\n"
        f"  for `trtpool build`: --min-shapes {smallest} --max-shapes {largest}"
    )

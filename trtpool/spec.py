"""What a model takes and gives, and the check that a job fits it."""

import bisect
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from trtpool.errors import InputError, UnknownModelError

Shape = tuple[int, ...]

BatchKey = tuple[str, int]
"""Jobs can share a batch if the first items are equal. The second is the length that `pad:` gives them."""

PICTURES = "pictures"
"""The dtype of an `image:` model's only input: a list of encoded or decoded pictures."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    """A NumPy name such as "float32" or "bfloat16", or PICTURES."""
    shape: Shape
    """-1 marks a dynamic dimension."""
    dims: tuple[str, ...] = ()
    """The name of each dimension, "" where it has none. Equal names mean equal sizes."""
    ranges: tuple[tuple[Shape, Shape], ...] = ()
    """An input's smallest and largest shape in each optimization profile. Empty means any size."""

    @property
    def is_paddable(self) -> bool:
        """Whether `pad:` applies to this input."""
        return self.shape[1:2] == (-1,)

    def fits(self, shape: Shape, profile: int, first_axis: int = 0) -> bool:
        if not self.ranges:
            return all(
                want in (-1, got)
                for want, got in zip(self.shape[first_axis:], shape[first_axis:], strict=True)
            )
        low, high = self.ranges[profile]
        return all(low[axis] <= shape[axis] <= high[axis] for axis in range(first_axis, len(shape)))

    def describe_shape(self) -> str:
        """For example "(1..64, 3, 224, 224)", or "(batch, 3)" where there are no limits."""
        if not self.ranges:
            names = self.dims or ("",) * len(self.shape)
            return _tuple(
                [name or "any" if size < 0 else size for size, name in zip(self.shape, names, strict=True)]
            )
        return " or ".join(
            _tuple([low if low == high else f"{low}..{high}" for low, high in zip(*bounds, strict=True)])
            for bounds in self.ranges
        )


@dataclass(frozen=True)
class ModelSpec:
    """A model as its callers see it, hooks and postprocessing included."""

    name: str
    inputs: tuple[TensorSpec, ...]
    """Empty when a `before` hook decides what is acceptable."""
    outputs: tuple[TensorSpec, ...]
    """Empty when an `after` hook decides."""
    backend: str = ""
    merge: bool = False
    """Jobs may share a batch."""
    split: bool = False
    """A job may be cut along its first axis, so it can have any number of rows."""
    verdict: str = ""
    """Why the rows are, or are not, taken to be independent."""
    batch_sizes: tuple[int, ...] = (1,)
    """The sizes that batches are padded to, ascending."""
    pad_lengths: tuple[int, ...] = ()
    """With `pad:`, the lengths that axis 1 is padded to, ascending."""

    @property
    def max_batch(self) -> int:
        return self.batch_sizes[-1]

    @property
    def takes_pictures(self) -> bool:
        return bool(self.inputs) and self.inputs[0].dtype == PICTURES

    def padded_length(self, length: int) -> int:
        lengths = self.pad_lengths
        return lengths[bisect.bisect_left(lengths, length)] if length <= lengths[-1] else length

    def batch_key(self, shapes: Mapping[str, Shape]) -> BatchKey:
        tails, length = {name: shape[1:] for name, shape in shapes.items()}, 0
        for spec in self.inputs if self.pad_lengths else ():
            if spec.is_paddable:
                length, tails[spec.name] = self.padded_length(tails[spec.name][0]), tails[spec.name][1:]
        return repr(sorted(tails.items())), length

    def check_names(self, names: Mapping[str, object]) -> None:
        expected = [spec.name for spec in self.inputs]
        if expected and set(names) != set(expected):
            raise InputError(f"model {self.name!r} takes the inputs {expected}, but got {list(names)}")

    def check_shapes(self, shapes: Mapping[str, Shape]) -> int:
        """Raise InputError unless the job fits. Returns the most such rows in a batch; 0 if run alone."""
        self.check_names(shapes)
        for spec in self.inputs:
            if len(shapes[spec.name]) != len(spec.shape):
                raise self._misfit(spec, shapes[spec.name])
        self._check_shared_dimensions(shapes)

        first_axis = 1 if self.merge else 0
        misfit, limits = None, []
        for profile in range(max([1, *(len(spec.ranges) for spec in self.inputs)])):
            unfit = [spec for spec in self.inputs if not spec.fits(shapes[spec.name], profile, first_axis)]
            if unfit:
                misfit = misfit or self._misfit(unfit[0], shapes[unfit[0].name])
            else:
                rows = (spec.ranges[profile][1][0] for spec in self.inputs if spec.ranges and self.merge)
                limits.append(min([self.max_batch, *rows]))
        if misfit and not limits:
            raise misfit
        return max(limits) if self.merge else 0

    def _check_shared_dimensions(self, shapes: Mapping[str, Shape]) -> None:
        first_use: dict[str, tuple[str, int]] = {}
        for spec in self.inputs:
            shape = shapes[spec.name]
            labels = [
                (f"dimension {dim!r}", size) for dim, size in zip(spec.dims, shape, strict=False) if dim
            ]
            if self.pad_lengths and spec.is_paddable:
                labels.append(("length", shape[1]))
            if self.merge:
                labels.append(("the number of rows, unless you set `independent_rows: false`", shape[0]))
            for label, size in labels:
                other, expected = first_use.setdefault(label, (spec.name, size))
                if size != expected:
                    raise InputError(
                        f"inputs {other!r} {shapes[other]} and {spec.name!r} {shape} must agree in {label}"
                    )

    def _misfit(self, spec: TensorSpec, shape: Shape) -> InputError:
        hint = "; add a batch axis with array[None]" if len(shape) == len(spec.shape) - 1 else ""
        has_limit = not self.merge and len(shape) == len(spec.shape) and spec.shape[:1] == (-1,)
        if has_limit and shape[0] > max((high[0] for _, high in spec.ranges), default=shape[0]):
            hint = f"; its jobs are not split ({self.verdict}), so raise the model's `max_batch`"
        return InputError(
            f"input {spec.name!r} of model {self.name!r} has shape {shape}, "
            f"but the model takes {spec.describe_shape()}{hint}"
        )

    def to_wire(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        tensors = {key: tuple(TensorSpec(**spec) for spec in fields[key]) for key in ("inputs", "outputs")}
        return cls(**{**fields, **tensors})


def find_model(specs: Mapping[str, ModelSpec], name: str | None) -> ModelSpec:
    """The name may be left out when there is only one."""
    if name is None and len(specs) == 1:
        return next(iter(specs.values()))
    if name is None or name not in specs:
        problem = "name one with model=" if name is None else f"there is no {name!r}"
        raise UnknownModelError(f"the pool serves the models {list(specs)}; {problem}")
    return specs[name]


def _tuple(items: list[int | str]) -> str:
    return f"({', '.join(map(str, items))})"

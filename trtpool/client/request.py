"""From what the caller passes to a checked request, and from a reply to arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtpool import payload
from trtpool.errors import InputError
from trtpool.spec import ModelSpec, Shape
from trtpool.tensors import (
    Array,
    Layout,
    Tensors,
    aligned,
    as_array,
    convert,
    dtype_of,
    layout_of,
    name_of,
    native,
    parse_layout,
)

MAX_REMEMBERED = 4096


@dataclass(slots=True)
class Plan:
    """What is worked out once for all jobs of one model and shape."""

    model: str
    layout: Layout
    result_bytes: int
    """A guess from the model's shapes, corrected by each result."""
    empty_result: Layout | None
    """Set for a job of no rows, which need not trouble the pool."""


@dataclass(slots=True)
class Request:
    plan: Plan
    content: Tensors | list[Array]
    nbytes: int
    is_kept: bool = False
    """The caller leaves its arrays alone until the job has ended."""

    def write(self, buffer: Any) -> None:
        if isinstance(self.content, list):
            payload.write_pictures(self.plan.layout, self.content, buffer)
        else:
            payload.write_tensors(self.plan.layout, self.content, buffer)

    @property
    def only_array(self) -> Array | None:
        if isinstance(self.content, dict) and len(self.content) == 1:
            return next(iter(self.content.values()))
        return None

    def to_bytes(self) -> bytes | bytearray:
        if (array := self.only_array) is not None:
            return array.tobytes()
        self.write(buffer := bytearray(self.nbytes))
        return buffer

    def to_frame(self) -> Array:
        """ZeroMQ may read it even after the job has failed, so it is never memory that could be unmapped."""
        if self.is_kept and (array := self.only_array) is not None and array.flags.c_contiguous:
            owner = array if array.base is None else array.base
            if isinstance(owner, np.ndarray) and owner.flags.owndata:
                return array.reshape(-1).view(np.uint8)
        self.write(frame := np.empty(self.nbytes, np.uint8))
        return frame


class Encoder:
    """Makes requests for one model."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._names = {tensor.name for tensor in spec.inputs}
        self._takes_pictures = spec.takes_pictures
        self._plans: dict[Any, Plan] = {}

    def encode(self, batch: Any) -> Request:
        if self._takes_pictures:
            return self._encode_pictures(batch)
        inputs = self.spec.inputs
        if not isinstance(batch, np.ndarray) and isinstance(batch, Mapping):
            batch = {str(name): value for name, value in batch.items()}
            if batch.keys() != self._names:
                self.spec.check_names(batch)
        elif len(inputs) > 1:
            raise InputError(
                f"model {self.spec.name!r} needs a dict with the inputs {[s.name for s in inputs]}"
            )
        else:
            batch = {inputs[0].name if inputs else "input": batch}

        if inputs:
            tensors = {spec.name: convert(as_array(spec.name, batch[spec.name]), spec) for spec in inputs}
            key: Any = tuple([array.shape for array in tensors.values()])
        else:
            tensors = {name: native(as_array(name, value)) for name, value in batch.items()}
            key = tuple([(name, name_of(array.dtype), array.shape) for name, array in tensors.items()])
        plan = self._plans.get(key)
        if plan is None:
            layout = Layout.of(tensors)
            plan = self._plan(key, layout, layout.shapes)
        return Request(plan, tensors, plan.layout.nbytes)

    def _encode_pictures(self, batch: Any) -> Request:
        from trtpool.vision.pictures import gather

        name = self.spec.inputs[0].name
        if isinstance(batch, Mapping):
            self.spec.check_names(batch)
            batch = batch[name]
        pictures = gather(batch)
        count = len(pictures)
        plan = self._plans.get(count) or self._plan(
            count, payload.picture_layout(name, count), {name: (count,)}
        )
        return Request(plan, pictures, payload.picture_bytes(plan.layout, pictures))

    def _plan(self, key: Any, layout: Layout, shapes: Mapping[str, Shape]) -> Plan:
        spec = self.spec
        spec.check_shapes(shapes)
        result = self._guess_result(shapes)
        has_no_rows = spec.split and next(iter(shapes.values()))[0] == 0
        nbytes = sum(aligned(math.prod(shape) * dtype_of(dtype).itemsize) for _, dtype, shape in result)
        if len(self._plans) >= MAX_REMEMBERED:
            self._plans.clear()
        self._plans[key] = Plan(spec.name, layout, nbytes, layout_of(result) if has_no_rows else None)
        return self._plans[key]

    def _guess_result(self, shapes: Mapping[str, Shape]) -> tuple[tuple[str, str, Shape], ...]:
        """Sizes that nothing tells are guessed as 0."""
        spec = self.spec
        named = {
            dim: size for s in spec.inputs for dim, size in zip(s.dims, shapes[s.name], strict=False) if dim
        }
        outputs = []
        for output in spec.outputs:
            dims = output.dims or ("",) * len(output.shape)
            shape = [
                size if size >= 0 else named.get(dim, 0) for size, dim in zip(output.shape, dims, strict=True)
            ]
            if spec.split:
                shape[:1] = next(iter(shapes.values()))[:1]
            outputs.append((output.name, output.dtype, tuple(shape)))
        return tuple(outputs)


def decode(wire: bytes, data: Any) -> Tensors:
    """A result that came in its message: as bytes, as a frame that is ours to keep, or in parts."""
    layout = parse_layout(wire)
    if type(data) is not tuple:
        return layout.views(bytearray(data) if type(data) is bytes or data.readonly else data)
    parts = [layout.with_rows(rows).views(part) for rows, part in data]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def snapshot(batch: Any) -> Any:
    """A copy that the caller's later writes do not reach."""
    if isinstance(batch, Mapping):
        return {name: snapshot(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [snapshot(item) for item in batch]
    if isinstance(batch, bytearray | memoryview):
        return bytes(batch)
    return np.asarray(batch).copy() if hasattr(batch, "__array__") else batch

"""Jobs to load a model with: made up to fit its inputs, or read from the user's file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trtpool.array_files import holds_arrays, read_arrays
from trtpool.build.samples import random_array
from trtpool.errors import InputError
from trtpool.spec import ModelSpec, Shape, TensorSpec
from trtpool.tensors import Array, Tensors

Batch = Array | Tensors | list[Array]

OPEN_SIZE = 128
"""For a dynamic dimension that the user has not chosen."""
MAX_JOB_BYTES = 1 << 30


def made_up(
    spec: ModelSpec,
    rows: int,
    shapes: Mapping[str, Sequence[int]],
    rng: np.random.Generator,
    open_size: int = OPEN_SIZE,
) -> Tensors | list[Array]:
    """`shapes` fixes whole inputs by name, and through their dimensions' names the other inputs too."""
    if spec.takes_pictures and shapes:
        raise InputError(f"model {spec.name!r} takes pictures: give one with --input, not a shape")
    if spec.takes_pictures:
        return [_jpeg(rng)] * rows
    if not spec.inputs:
        raise InputError(f"a `before` hook decides what model {spec.name!r} takes, so give an --input file")
    names = [tensor.name for tensor in spec.inputs]
    if unknown := set(shapes) - set(names):
        raise InputError(f"model {spec.name!r} has no input {unknown.pop()!r}; it takes {names}")
    named = {
        dim: size
        for tensor in spec.inputs
        for dim, size in zip(tensor.dims, shapes.get(tensor.name, ()), strict=False)
        if dim
    }
    chosen = {
        t.name: tuple(shapes.get(t.name) or _shape(spec, t, rows, named, open_size)) for t in spec.inputs
    }
    spec.check_shapes(chosen)
    if sum(4 * np.prod(shape, dtype=float) for shape in chosen.values()) > MAX_JOB_BYTES:
        raise InputError(
            f"inputs of shapes {chosen} are over the {MAX_JOB_BYTES >> 30} GiB that can be made up"
        )
    return {tensor.name: random_array(chosen[tensor.name], tensor.dtype, rng) for tensor in spec.inputs}


def _shape(spec: ModelSpec, tensor: TensorSpec, rows: int, named: Mapping[str, int], open_size: int) -> Shape:
    def size(axis: int) -> int:
        if tensor.dims and tensor.dims[axis] in named:
            return named[tensor.dims[axis]]
        if axis == 0 and (spec.merge or tensor.shape[0] < 0):
            return rows
        if tensor.shape[axis] >= 0:
            return tensor.shape[axis]
        if not tensor.ranges:
            return open_size
        low, high = tensor.ranges[0]
        return min(max(open_size, low[axis]), high[axis])

    return tuple(map(size, range(len(tensor.shape))))


def _jpeg(rng: np.random.Generator) -> Array:
    """500x375, with about as much detail, and so as many bytes, as a photo."""
    import cv2

    blotches = rng.integers(256, size=(36, 48, 3), dtype=np.uint8)
    return cv2.imencode(".jpg", cv2.resize(blotches, (500, 375)), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].ravel()


def from_file(spec: ModelSpec, file: Path, rows: int) -> Batch:
    """A picture is sent `rows` times in each job; NumPy data is one whole job."""
    if not holds_arrays(file):
        if not spec.takes_pictures:
            raise InputError(f"model {spec.name!r} has no `image:` section, so give a .npy or .npz file")
        return [np.fromfile(file, np.uint8)] * rows
    try:
        batch = read_arrays(file)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if spec.takes_pictures and isinstance(batch, np.ndarray):
        return list(batch) if batch.ndim == 4 else [batch] * rows
    return batch


def arrays_of(batch: Batch) -> Tensors:
    """By name, for describing a job."""
    if isinstance(batch, list):
        return {"pictures": np.broadcast_to(batch[0], (len(batch), *batch[0].shape))}
    return batch if isinstance(batch, dict) else {"input": batch}


def rows_of(batch: Batch) -> int:
    return next((len(array) for array in arrays_of(batch).values() if array.ndim), 1)

"""The batches that a model is calibrated and verified on: the user's samples, or else random values."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtpool.array_files import ARRAYS, read_arrays
from trtpool.build.shapes import bounds_values
from trtpool.config.build import ShapeRange
from trtpool.config.model import ModelConfig
from trtpool.errors import ConfigError, InputError
from trtpool.spec import ModelSpec, Shape, TensorSpec
from trtpool.tensors import Array, Tensors, convert, dtype_of

ROWS = 8
"""Per batch, where the model allows it. The FP32 reference runs on the CPU, so batches are small."""

_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def random_array(shape: Shape, dtype: str, rng: np.random.Generator) -> Array:
    """Values that most models accept: floats in [0, 1), bytes, and 0 or 1 for ids, masks and flags."""
    if "float" in dtype:
        return np.asarray(rng.random(shape, np.float32), dtype_of(dtype))
    if dtype == "uint8":
        return np.asarray(rng.integers(256, size=shape), np.uint8)
    values = np.asarray(rng.integers(2, size=shape), dtype_of(dtype))
    if values.ndim:
        values[..., :1] = 1  # So that no mask hides a whole row.
    return values


class Samples:
    """Iterates over batches that fit the engine. Files are read as they are needed."""

    def __init__(
        self, config: ModelConfig, inputs: Sequence[TensorSpec], ranges: Mapping[str, ShapeRange]
    ) -> None:
        self._config, self._ranges = config, ranges
        self._inputs = tuple(replace(s, ranges=((ranges[s.name].min, ranges[s.name].max),)) for s in inputs)
        batched = [ranges[spec.name] for spec in inputs if spec.shape and not self._bounded_values(spec)]
        self._fewest = max([1, *(bounds.min[0] for bounds in batched[:1])])
        self._rows = max(self._fewest, min([ROWS, *(bounds.max[0] for bounds in batched[:1])]))
        self.description = str(config.samples) if config.samples else "random inputs"

    def __iter__(self) -> Iterator[Tensors]:
        path = self._config.samples
        if path is None:
            yield self._random()
            return
        found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
        arrays = [file for file in found if file.suffix.lower() in ARRAYS]
        pictures = [file for file in found if file.suffix.lower() in _PICTURES]
        if bool(arrays) == bool(pictures):
            raise ConfigError(f"samples: {path} must be, or hold, either .npy and .npz files or pictures")
        if pictures:
            yield from self._from_pictures(pictures)
        for file in arrays:
            try:
                yield from self._batches(self._read(file))
            except InputError as error:
                raise ConfigError(f"samples: {file}: {error}") from None

    def _bounded_values(self, spec: TensorSpec) -> ShapeRange | None:
        bounds = self._config.shapes.get(spec.name)
        return bounds if bounds and bounds_values(spec, bounds) else None

    def _random(self) -> Tensors:
        rng, batch = np.random.default_rng(0), {}
        for spec in self._inputs:
            bounds = self._ranges[spec.name]
            if values := self._bounded_values(spec):
                batch[spec.name] = np.array(values.opt, spec.dtype).reshape(spec.shape)
            else:
                batch[spec.name] = random_array(self._small(spec, bounds), spec.dtype, rng)
        return batch

    def _small(self, spec: TensorSpec, bounds: ShapeRange) -> Shape:
        """The usual shape with few rows, wherever in the shape the batch size appears."""
        batch_names = {other.dims[0] for other in self._inputs if other.dims} - {""}
        return tuple(
            max(low, min(best, ROWS)) if axis == 0 or name in batch_names else best
            for axis, (name, low, best) in enumerate(zip(spec.dims, bounds.min, bounds.opt, strict=True))
        )

    def _read(self, file: Path) -> Tensors:
        array = read_arrays(file)
        if isinstance(array, dict):
            return array
        if len(self._inputs) > 1:
            raise InputError(
                f"the model takes {[s.name for s in self._inputs]}; save them by name with np.savez"
            )
        [spec] = self._inputs
        return {spec.name: array[None] if array.ndim == len(spec.shape) - 1 else array}

    def _batches(self, tensors: Tensors) -> Iterator[Tensors]:
        model = ModelSpec(self._config.path.name, self._inputs, ())
        model.check_names(tensors)
        with_rows = [s.name for s in self._inputs if tensors[s.name].ndim and not self._bounded_values(s)]
        total = len(tensors[with_rows[0]]) if with_rows else 1
        if total == 0:
            raise InputError("it has no rows")
        for start in range(0, total, self._rows):
            # A last batch that is too small for the engine is filled with the first rows again.
            rows = np.arange(start, max(min(start + self._rows, total), start + self._fewest)) % total
            cut = {name: tensors[name][rows] for name in with_rows if len(tensors[name]) == total}
            batch = {spec.name: convert(np.array((tensors | cut)[spec.name]), spec) for spec in self._inputs}
            model.check_shapes({name: array.shape for name, array in batch.items()})
            if any(np.isnan(array).any() for array in batch.values()):
                raise InputError("it holds NaN")
            yield batch

    def _from_pictures(self, files: list[Path]) -> Iterator[Tensors]:
        from trtpool.vision.preprocess import preprocess_files

        if self._config.image is None or len(self._inputs) > 1:
            raise ConfigError(
                "samples: pictures need a model with one input, and the preprocessing that it was trained "
                "with: an `image:` section, or --mean and --std"
            )
        [spec] = self._inputs
        # Folders are often sorted by class, and only the first samples are used.
        files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
        for batch in itertools.batched(files, self._rows, strict=False):
            pixels = preprocess_files(batch, self._config.image, spec)
            yield from self._batches({spec.name: pixels})


def first_rows(batches: Samples, limit: int) -> Iterator[Tensors]:
    """Whole batches, until they hold `limit` rows."""
    for batch in batches:
        yield batch
        limit -= rows_in(batch)
        if limit <= 0:
            return


def rows_in(batch: Tensors) -> int:
    return next((len(array) for array in batch.values() if array.ndim), 1)

"""Find out by experiment whether a model's rows may be merged, split and padded."""

from collections.abc import Callable, Mapping

import numpy as np

from trtpool.config.model import PadConfig
from trtpool.errors import ConfigError, InputError, JobError
from trtpool.spec import ModelSpec, Shape, TensorSpec
from trtpool.tensors import Array, Tensors, convert, dtype_of
from trtpool.worker.batcher import Padding

Run = Callable[[Tensors], Tensors]

SAMPLE_SIZE = 64
"""The size given to a dynamic dimension, where its range allows."""

_OTHER_ROWS: dict[str, Callable[[Array], Array]] = {
    "are zero": np.zeros_like,
    "are a thousand times larger": lambda rows: (
        np.ones_like(rows) if rows.dtype.kind in "biu" else rows * 1000
    ),
    "are negated": lambda rows: rows == 0 if rows.dtype.kind in "biu" else -rows,
}


def sample_shapes(
    inputs: tuple[TensorSpec, ...], rows: int | None, length: int | None = None, profile: int = 0
) -> dict[str, Shape]:
    shapes = {}
    for spec in inputs:
        shape = [min(max(SAMPLE_SIZE, low), high) for low, high in zip(*spec.ranges[profile], strict=True)]
        if rows is not None:
            shape[0] = rows
        if length is not None and spec.is_paddable:
            shape[1] = length
        shapes[spec.name] = tuple(shape)
    return shapes


def sample(inputs: tuple[TensorSpec, ...], shapes: Mapping[str, Shape]) -> Tensors:
    """Floats lie in 0..1. Integers are 0 or 1, which is valid as a token, an index and a mask."""
    random, tensors = np.random.default_rng(0), {}
    for spec in inputs:
        dtype, values = dtype_of(spec.dtype), random.random(shapes[spec.name], np.float32)
        tensors[spec.name] = np.asarray(values > 0.25 if dtype.kind in "biu" else values).astype(dtype)
    return tensors


def distance(got: Array, expected: Array) -> float:
    """Relative L2 error. It shrugs off the odd flipped argmax, which the largest difference would not."""
    if got.shape != expected.shape:
        return float("inf")
    a, b = (np.nan_to_num(array.astype(np.float64), posinf=1e30, neginf=-1e30) for array in (got, expected))
    return float(np.sqrt(np.square(a - b).sum() / max(np.square(b).sum(), 1e-30)))


def mixes_rows(run: Run, spec: ModelSpec, rounding: float) -> str | None:
    """How one row's output depends on the rest of its batch, or None if it does not.

    `rounding` is how far apart two kernels for the same sum may be.
    """
    low, high = (bound[0] for bound in spec.inputs[0].ranges[0])
    sizes = [size for size in spec.batch_sizes if low <= size <= high]
    if spec.max_batch > 1 and max(sizes, default=1) == 1:
        return "its first optimization profile has no second row to vary"
    few, more = (next((size for size in sizes if size > least), sizes[-1]) for least in (1, 2))
    other = next((size for size in sizes if size != few), few)
    length = spec.pad_lengths[0] if spec.pad_lengths else None
    inputs = sample(spec.inputs, sample_shapes(spec.inputs, more, length))
    try:
        reason = _depends_on_batch(run, _resized(inputs, few), other, rounding)
        return reason if reason or more == 1 else _depends_on_other_rows(run, inputs, rounding)
    except (InputError, JobError) as error:
        return f"the model does not run on sample rows, so they could not be tested ({error})"


def _depends_on_batch(run: Run, inputs: Tensors, other_size: int, rounding: float) -> str | None:
    """Move the same rows about, and repeat them in a batch of another size."""
    rows = len(next(iter(inputs.values())))
    reference, resized = run(inputs), run(_resized(inputs, other_size))
    for name in reference:
        if (reference[name].shape[:1], resized[name].shape[:1]) != ((rows,), (other_size,)):
            return f"the output {name!r} does not have one row per input row"
    if rows == 1:
        return None
    rolled = run({name: np.roll(x, 1, axis=0) for name, x in inputs.items()})
    if max(_row_distance(rolled, 1, reference, 0), _row_distance(rolled, 0, reference, -1)) > rounding / 10:
        return "a row's output depends on its place in the batch, or on the rows around it"
    if _row_distance(resized, 0, reference, 0) > rounding:
        return "a row's output depends on the size of the batch"
    return None


def _depends_on_other_rows(run: Run, inputs: Tensors, rounding: float) -> str | None:
    """Hold one row and change the rest. Both ends are held, as a model over time steps looks only one way."""
    reference, again = run(inputs), run(inputs)
    for held in (0, -1):
        noise = min(4 * _row_distance(again, held, reference, held), rounding) + 1e-7
        for how, vary in _OTHER_ROWS.items():
            varied = {name: vary(x).astype(x.dtype) for name, x in inputs.items()}
            for name, x in inputs.items():
                varied[name][held] = x[held]
            if _row_distance(run(varied), held, reference, held) > noise:
                return f"a row's output changes when the other rows {how}"
    return None


def _resized(inputs: Tensors, rows: int) -> Tensors:
    return {name: np.resize(x, (rows, *x.shape[1:])) for name, x in inputs.items()}


def _row_distance(got: Tensors, row: int, expected: Tensors, expected_row: int) -> float:
    return max(distance(got[name][[row]], array[[expected_row]]) for name, array in expected.items())


def find_padding(run: Run, spec: ModelSpec, config: PadConfig, rounding: float) -> Padding:
    """Learn which outputs to trim, and check that padding and trimming give the unpadded result."""
    padded_inputs = [tensor for tensor in spec.inputs if tensor.is_paddable]
    values = {tensor.name: config.values.get(tensor.name, 0) for tensor in padded_inputs}
    if unknown := set(config.values) - set(values):
        raise ConfigError(
            f"pad.values: {sorted(unknown)}: the inputs with a dynamic axis 1 are {list(values)}"
        )
    for tensor in padded_inputs:
        try:
            convert(np.array(values[tensor.name]), tensor)
        except InputError as error:
            raise ConfigError(f"pad.values: {error}") from None
    shortest = max(tensor.ranges[0][0][1] for tensor in padded_inputs)
    length = next((n for n in spec.pad_lengths if n >= 4 * shortest), spec.pad_lengths[-1])
    short = max(shortest, length // 4)

    inputs = sample(spec.inputs, sample_shapes(spec.inputs, spec.batch_sizes[0], short))
    trimmed = _compare_padded(run, inputs, values, length, rounding)
    # Zeros do not change a maximum of positive samples. A lone input is no mask, so it may be negative.
    if len(padded_inputs) == 1 and "float" in padded_inputs[0].dtype:
        _compare_padded(run, inputs | {name: -inputs[name] for name in values}, values, length, rounding)
    return Padding(values, trimmed)


def _compare_padded(
    run: Run, inputs: Tensors, values: Mapping[str, float], length: int, rounding: float
) -> frozenset[str]:
    """The outputs whose axis 1 grows with the padding. Raises ConfigError if anything else changes."""
    short, longer = inputs[next(iter(values))].shape[1], dict(inputs)
    for name, value in values.items():
        widths = [(0, length - short if axis == 1 else 0) for axis in range(inputs[name].ndim)]
        longer[name] = np.pad(inputs[name], widths, constant_values=value)
    plain, padded = run(inputs), run(longer)

    trimmed = frozenset(
        name for name in plain if (plain[name].shape[1:2], padded[name].shape[1:2]) == ((short,), (length,))
    )
    for name, expected in plain.items():
        got = padded[name][:, :short] if name in trimmed else padded[name]
        if got.shape != expected.shape:
            raise ConfigError(
                f"pad: padding takes the output {name!r} from {expected.shape} to {padded[name].shape}, "
                "but only an axis 1 of the inputs' length can be trimmed; remove `pad`"
            )
        if (error := distance(got, expected)) > rounding / 10:
            raise ConfigError(
                f"pad: padding with {values} changes the output {name!r} (relative error {error:.2g}); "
                "give the values that the model ignores under pad.values, or remove `pad`"
            )
    return trimmed

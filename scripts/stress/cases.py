"""The jobs of a stress run, each with the answer that the pool gave it alone, before any stress."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtpool import PoolClient
from trtpool.bench.inputs import Batch, from_file, made_up
from trtpool.build.accuracy import error_of
from trtpool.spec import ModelSpec
from trtpool.tensors import Array, Tensors

CASES_PER_MODEL = 31
OPEN_SIZES = (16, 64, 256)


@dataclass(frozen=True)
class Case:
    model: str
    batch: Batch
    answer: Tensors
    tolerance: float

    def accepts(self, outputs: Tensors) -> bool:
        return outputs.keys() == self.answer.keys() and all(
            _close(outputs[name], expected, self.tolerance) for name, expected in self.answer.items()
        )

    def explain(self, outputs: Tensors, others: Sequence["Case"]) -> str:
        """How an answer is wrong, which tells rounding from a mix-up or from a run that was cut short."""
        if any(other.accepts(outputs) for other in others):
            return "it is another job's answer"
        for name, expected in self.answer.items():
            if name in outputs and outputs[name].shape == expected.shape and expected.dtype.kind != "U":
                errors = _row_errors(outputs[name], expected)
                if bad := {row: f"{e:.1%}" for row, e in enumerate(errors) if not e <= self.tolerance}:
                    return f"{len(bad)} of the {len(errors)} rows of {name!r} are off: {bad}"[:300]
        return "its names, shapes or text differ"


def _close(actual: Array, expected: Array, tolerance: float) -> bool:
    if np.array_equal(actual, expected):
        return True
    if actual.shape != expected.shape or expected.dtype.kind == "U":
        return False
    return all(error <= tolerance for error in _row_errors(actual, expected))


def _row_errors(actual: Array, expected: Array) -> list[float]:
    """Row by row, or one wrong row would vanish in a large job."""
    rows = zip(actual, expected, strict=True) if expected.ndim > 1 else [(actual, expected)]
    return [error_of(got, wanted) for got, wanted in rows]


def collect(
    client: PoolClient,
    files: Sequence[Path],
    shapes: Mapping[str, Sequence[int]],
    tolerance: float,
    seed: int,
) -> list[Case]:
    rng, cases = np.random.default_rng(seed), []
    for spec in client.models().values():
        if files:
            batches = [from_file(spec, file, 1) for file in files]
        else:
            own = {tensor.name: shapes[tensor.name] for tensor in spec.inputs if tensor.name in shapes}
            batches = [_made_up(spec, number, own, rng) for number in range(CASES_PER_MODEL)]
        cases += [
            Case(spec.name, batch, client.infer(batch, model=spec.name), tolerance) for batch in batches
        ]
    return cases


def _made_up(
    spec: ModelSpec, number: int, shapes: Mapping[str, Sequence[int]], rng: np.random.Generator
) -> Batch:
    """Mostly small jobs that merge, and one so large that it must be split."""
    rows = int(rng.integers(1, 5)) if number else spec.max_batch + 3
    rows = rows if spec.split else min(rows, spec.max_batch)
    batch = made_up(spec, rows, shapes, rng, OPEN_SIZES[number % len(OPEN_SIZES)])
    if isinstance(batch, list):
        return batch
    # Many models answer all uniform noise alike, but not noise of different strengths and offsets.
    scale, offset = rng.uniform(0.5, 4), rng.uniform(-2, 1)
    return {
        name: np.asarray(a * scale + offset, a.dtype) if a.dtype.kind == "f" else a
        for name, a in batch.items()
    }


def look_alikes(cases: Sequence[Case]) -> int:
    """How many pairs of jobs could swap answers unnoticed."""
    return sum(one.accepts(other.answer) for one, other in itertools.combinations(cases, 2))

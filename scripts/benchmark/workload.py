"""The jobs of one row, and the check of each answer against ONNX Runtime's in FP32."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmark.samples import OUTPUT
from trtpool.tensors import Array, Tensors

PICTURES = "pictures"
CLASSES = "classes"
CHECKED_VALUES = 128
TOLERANCE = 0.1


def excerpt(output: Array) -> Array:
    """Values spread over each row. Checking all of them would load the clients more than the servers."""
    flat = output.reshape(len(output), -1)
    return flat[:, :: flat.shape[1] // CHECKED_VALUES | 1][:, :CHECKED_VALUES]


def save(file: Path, inputs: Sequence[Tensors], outputs: Sequence[Array]) -> None:
    """Store one-row samples with their reference outputs."""
    answers: dict[str, Any] = {"shapes": [output.shape[1:] for output in outputs]}
    if PICTURES in inputs[0]:
        answers["best"] = np.argsort(-np.concatenate(outputs))[:, :5]
    else:
        values = [excerpt(output)[0].copy() for output in outputs]
        answers |= {"values": values, "limits": np.array([_limit(one, values) for one in values])}
    if len(set(answers["shapes"])) == 1:  # Mapped, so that many processes share one copy.
        ((name, _),) = inputs[0].items()
        np.save(file.with_suffix(".npy"), np.concatenate([sample[name] for sample in inputs]))
        answers["input"] = name
    else:
        answers["jobs"] = inputs
    file.write_bytes(pickle.dumps(answers))


def _limit(one: Array, everyone: Sequence[Array]) -> float:
    """The squared distance allowed: small, and less than half the way to any other sample's answer."""
    others = [
        np.linalg.norm(one - other) for other in everyone if other is not one and len(other) == len(one)
    ]
    return float(min([TOLERANCE * np.linalg.norm(one), *(distance / 2 for distance in others)]) ** 2)


@dataclass(frozen=True)
class Workload:
    """Job number n has `rows` samples, from the nth on. It loads in the process that first uses it."""

    file: Path
    rows: int

    @cached_property
    def _answers(self) -> dict[str, Any]:
        return pickle.loads(self.file.read_bytes())

    @cached_property
    def _picks(self) -> list[Array]:
        count = len(self._answers["shapes"])
        return [np.arange(first, first + self.rows) % count for first in range(count)]

    @cached_property
    def jobs(self) -> list[Tensors]:
        if "jobs" in self._answers:
            return self._answers["jobs"]
        distinct = np.asarray(np.load(self.file.with_suffix(".npy"), mmap_mode="r"))
        tiled = distinct[np.arange(len(distinct) + self.rows - 1) % len(distinct)]
        return [{self._answers["input"]: tiled[first : first + self.rows]} for first in range(len(distinct))]

    def job(self, number: int) -> Tensors:
        return self.jobs[number % len(self.jobs)]

    @property
    def output(self) -> str:
        return CLASSES if "best" in self._answers else OUTPUT

    @property
    def output_rank(self) -> int:
        """Without the batch axis."""
        return len(self._answers["shapes"][0])

    @cached_property
    def output_bytes(self) -> int:
        """Room for any job's answer."""
        return 4 * self.rows * max(int(np.prod(shape)) for shape in self._answers["shapes"])

    @cached_property
    def _expected(self) -> list[tuple[tuple[int, ...], Array, Array]]:
        shapes, values, limits = (self._answers[key] for key in ("shapes", "values", "limits"))
        return [
            ((self.rows, *shapes[picks[0]]), np.stack([values[pick] for pick in picks]), limits[picks])
            for picks in self._picks
        ]

    def judge(self, number: int, outputs: Tensors) -> str | None:
        """What is wrong with the answer to this job, or None."""
        number %= len(self._picks)
        if "best" in self._answers:
            best = self._answers["best"][self._picks[number]]
            right = len(outputs[CLASSES]) == self.rows and (outputs[CLASSES][:, :1] == best).any(1).all()
            return None if right else "wrong label"
        shape, values, limits = self._expected[number]
        if outputs[OUTPUT].shape != shape:
            return f"wrong shape: {outputs[OUTPUT].shape} for {shape}"
        error = excerpt(outputs[OUTPUT]) - values
        worst = ((error * error).sum(1) / limits).max()
        # Rounding would be just over the limit, and another sample's answer at least twice over it.
        return None if worst <= 1 else f"wrong answer: {worst**0.5:.2g} times the error allowed"

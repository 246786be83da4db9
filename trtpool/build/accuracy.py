"""Measure how far a converted model's outputs are from the original's, and refuse it if they are too far."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtpool.errors import BuildError
from trtpool.tensors import Array, Tensors

DEFAULT_TOLERANCE = {"fp16": 0.05, "int8": 0.1}


@dataclass(frozen=True)
class Accuracy:
    errors: dict[str, float]
    """For each output, the `error_of` its worst batch."""
    tolerance: float
    samples: str
    engine_ran: bool
    spared: Sequence[str] = ()
    """The layers that INT8 would have harmed most."""

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {error:.2%}" for name, error in self.errors.items())
        measured = f"error against FP32 on {self.samples}: {errors} (tolerance {self.tolerance:.2%})"
        if self.spared:
            measured += f". Left in FP32, as INT8 harms them most: {', '.join(self.spared)}"
        if self.engine_ran:
            return f"the engine's {measured}"
        instead = f" In ONNX Runtime, the converted graph's {measured}" if errors else ""
        return f"the engine was NOT run, as no GPU was used.{instead}"


def error_of(actual: Array, expected: Array) -> float:
    """|actual - expected| / |expected| in the L2 norm; for integers and bool, the share that differ.

    NaN where `actual` is NaN or infinite but `expected` is not. Elements that the original itself
    leaves NaN or infinite are not compared.
    """
    if actual.shape != expected.shape:
        return float("inf")
    if expected.dtype.kind in "biu":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    known = np.isfinite(wanted)
    got, wanted = got[known], wanted[known]
    if not np.isfinite(got).all():
        return float("nan")
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1.0))


def worst_errors(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> dict[str, float]:
    for name in expected[0]:
        values = [batch[name].astype(np.float64) for batch in expected]
        if all(array.size and np.isnan(array).all() for array in values):
            raise BuildError(
                f"the original model gives only NaN for {name!r}; give it real `samples` (--samples)"
            )
    pairs = list(zip(actual, expected, strict=True))
    return {
        name: float(np.max([error_of(got[name], want[name]) for got, want in pairs])) for name in expected[0]
    }


def require(accuracy: Accuracy, model: str, precision: str) -> None:
    """Raise BuildError, naming the output and the ways out, unless every error is within the tolerance."""
    keep = "leave the nodes at fault in FP32 with `keep_fp32` (--keep-fp32)"
    for name, error in accuracy.errors.items():
        what = f"{model} in {precision}: on {accuracy.samples}, output {name!r}"
        if np.isnan(error):
            raise BuildError(f"{what} has NaN or infinity where FP32 has none. Drop `precision`, or {keep}")
        if error > accuracy.tolerance:
            miss = "has another shape than in FP32" if np.isinf(error) else f"is {error:.2%} off FP32"
            raise BuildError(
                f"{what} {miss}, and the tolerance is {accuracy.tolerance:.2%}. Check on real `samples` "
                f"(--samples), {keep}, or accept the error with a higher `tolerance` (--tolerance)"
            )

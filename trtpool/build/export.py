"""PyTorch to ONNX with a dynamic batch, checked against PyTorch's own output."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from torch.utils import _pytree as pytree

from trtpool.backends.base import run
from trtpool.backends.onnxruntime import OnnxEngine
from trtpool.build.accuracy import error_of
from trtpool.build.quiet import quietly
from trtpool.build.samples import random_array
from trtpool.errors import BuildError, EngineError, JobError
from trtpool.tensors import Tensors

jit: Any = torch.jit
"""Its functions are gone from PyTorch 2.16."""

OPSET = 18
TOLERANCE = 1e-3
BATCH = "batch"

_SIZE_HINT = "Check --input-shape; if the model's code fixes the batch size, add --fixed-batch"
_TRACED_ROWS = 2
"""PyTorch takes a dimension of size 1 for a constant."""


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    axes: Mapping[int, str] = field(default_factory=lambda: {0: BATCH})
    """The axes that may vary, with their names."""

    def with_fixed_batch(self) -> Self:
        return replace(self, axes={axis: name for axis, name in self.axes.items() if axis})


class _ByName(torch.nn.Module):
    """Gives a model's tensors one flat order, and drops the outputs that are not tensors or not wanted."""

    def __init__(self, model: torch.nn.Module, keywords: Sequence[str], wanted: Sequence[str]) -> None:
        super().__init__()
        self.model, self.keywords, self.wanted = model, keywords, wanted
        self.training = False  # Not eval(), which an exported program refuses.

    def named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        by_keyword = dict(zip(self.keywords, tensors, strict=False))
        result = self.model(**by_keyword) if by_keyword else self.model(*tensors)
        leaves = pytree.tree_leaves_with_path(result)
        outputs = {_output_name(path): leaf for path, leaf in leaves if torch.is_tensor(leaf)}
        if not outputs or not outputs.keys() >= set(self.wanted):
            raise BuildError(
                f"the model returns the tensors {list(outputs)}, not {list(self.wanted) or 'any'}"
            )
        return {name: outputs[name] for name in self.wanted or outputs}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*tensors).values())


def _output_name(path: Sequence[Any]) -> str:
    """A dict's keys and a named tuple's fields become names; positions become output_0 and so on."""
    steps = [str(step).strip("[].'") for step in path]
    return "_".join(steps if steps and not steps[0].isdigit() else ["output", *steps])


def export(
    model: torch.nn.Module, inputs: Sequence[Input], target: Path, outputs: Sequence[str] = ()
) -> dict[str, float]:
    """Write `target` only if it agrees with PyTorch. Returns each output's relative error."""
    names = [spec.name for spec in inputs]
    flat = _ByName(model, names if _takes_keywords(model, names) else (), outputs)
    traced, other = _examples(inputs, grow=0), _examples(inputs, grow=1)
    expected = [_run_torch(flat, batch) for batch in (traced, other)]
    try:
        with TemporaryDirectory(prefix=".trtpool-", dir=target.parent) as scratch:
            draft = Path(scratch, target.name)
            _write(flat, inputs, traced, list(expected[0]), draft)
            errors = _compare(draft, [traced, other], expected)
            for file in sorted(Path(scratch).iterdir(), reverse=True):  # External weights first.
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise BuildError(f"cannot write {target}: {error.strerror}") from None
    return errors


def _takes_keywords(model: torch.nn.Module, names: Sequence[str]) -> bool:
    if isinstance(model, torch.jit.ScriptModule):
        return False
    return inspect.signature(model.forward).parameters.keys() >= set(names)


def _examples(inputs: Sequence[Input], grow: int) -> Tensors:
    """With `grow`, every dynamic axis gets another size, which shows whether the export froze one."""
    rng, batch = np.random.default_rng(grow), {}
    for spec in inputs:
        shape = list(spec.shape)
        for axis, name in spec.axes.items():
            # Doubling keeps a size divisible by whatever stride or patch size it was divisible by.
            shape[axis] = _TRACED_ROWS + grow if name == BATCH else shape[axis] << grow
        batch[spec.name] = random_array(tuple(shape), spec.dtype, rng)
    return batch


def _run_torch(flat: _ByName, batch: Tensors) -> Tensors:
    try:
        with torch.no_grad():
            outputs = flat.named(*map(torch.tensor, batch.values()))
    except BuildError:
        raise
    except Exception as error:
        given = ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in batch.items())
        raise BuildError(f"the model fails in PyTorch on {given}: {error}. {_SIZE_HINT}") from None
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def _write(flat: _ByName, inputs: Sequence[Input], example: Tensors, outputs: list[str], path: Path) -> None:
    tensors, axes = tuple(map(torch.tensor, example.values())), {s.name: dict(s.axes) for s in inputs}
    write = partial(torch.onnx.export, input_names=list(example), output_names=outputs, opset_version=OPSET)
    try:
        with quietly(), torch.no_grad():
            if isinstance(flat.model, jit.ScriptModule):  # Only the older exporter reads TorchScript.
                traced = jit.trace(flat, tensors, check_trace=False)
                write(traced, tensors, path, dynamo=False, dynamic_axes=axes)
            else:
                write(flat, tensors, path, dynamic_shapes=(tuple(axes.values()),), external_data=False)
    except Exception as error:
        cause = str(error.__cause__ or error).strip()
        raise BuildError(f"PyTorch cannot export the model: {cause[:2000]}\n{_SIZE_HINT}") from None


def _compare(path: Path, batches: Sequence[Tensors], expected: Sequence[Tensors]) -> dict[str, float]:
    errors = dict.fromkeys(expected[0], 0.0)
    for batch, wanted in zip(batches, expected, strict=True):
        shapes = {name: array.shape for name, array in batch.items()}
        try:
            got = run(OnnxEngine(path).open_lane(), batch)
        except (EngineError, JobError) as error:
            raise BuildError(f"the export fails on {shapes}; {error}. {_SIZE_HINT}") from None
        for name in errors:
            miss = error_of(got[name], wanted[name])
            if not miss <= TOLERANCE:
                raise BuildError(
                    f"on {shapes}, the export's output {name!r} is {miss:.2%} off PyTorch's. The model may "
                    "draw random numbers, keep state, or branch in Python on values or sizes"
                )
            errors[name] = max(errors[name], miss)
    return errors

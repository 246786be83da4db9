"""Find the few layers that cause most of a quantized model's error, by quantizing one layer at a time.

No rule of thumb finds them: in timm's ResNet-50 they are neither the first layer nor the last.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from trtpool.backends.base import run
from trtpool.backends.onnxruntime import OnnxEngine
from trtpool.build.accuracy import error_of
from trtpool.tensors import Tensors

ONE_IN = 10
"""At most one layer in this many is given up, as each of them costs speed."""

_TIMES_ITS_SHARE = 2


def worst_layers(trial: Path, layers: Sequence[str], batch: Tensors) -> list[str]:
    """`trial` has a quantize and dequantize pair before every input of `layers`, their weights included."""
    model, probe = onnx.load(trial, load_external_data=False), trial.with_name("probe.onnx")

    def outputs(layer: str | None) -> Tensors:
        onnx.save(_quantizing_only(layer, model), probe)
        return run(OnnxEngine(probe).open_lane(), batch)

    exact = outputs(None)
    harm = {layer: _harm(outputs(layer), exact) for layer in layers}
    limit = _TIMES_ITS_SHARE * sum(harm.values()) / len(harm)
    worst = sorted(harm, key=harm.__getitem__, reverse=True)[: len(layers) // ONE_IN]
    return [layer for layer in worst if harm[layer] > limit]


def _harm(actual: Tensors, exact: Tensors) -> float:
    """Independent rounding errors add up in their squares. NaN or a changed shape counts as 100%."""
    errors = [error_of(actual[name], exact[name]) for name in exact]
    return float(np.square(np.fmin(errors, 1)).sum())


def _quantizing_only(layer: str | None, trial: ModelProto) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(trial)
    model.graph.ClearField("value_info")
    steps = [node for node in model.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    wanted = {name for node in model.graph.node if node.name == layer for name in node.input}
    wanted |= {step.input[0] for step in steps if step.output[0] in wanted}
    for step in steps:
        if step.output[0] not in wanted:
            step.op_type = "Identity"
            del step.input[1:], step.attribute[:]
    return model

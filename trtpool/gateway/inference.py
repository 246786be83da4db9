"""One inference request, whichever wire it came by: its checks, its job and its answer."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtpool.errors import InputError
from trtpool.gateway import codec
from trtpool.gateway.describe import max_batch_size
from trtpool.gateway.refusals import NO_SHARED_MEMORY, UnsupportedError
from trtpool.spec import ModelSpec
from trtpool.tensors import Array, Tensors, name_of

Parameters = Mapping[str, Any]

DEFAULT_PRIORITY_LEVEL = 2
LAST_PRIORITY_LEVEL = 100


class Output(NamedTuple):
    name: str
    datatype: str
    array: Array


class Inference:
    def __init__(
        self,
        model: ModelSpec,
        inputs: Sequence[codec.Input],
        outputs: Mapping[str, Parameters],
        parameters: Parameters,
    ) -> None:
        """Raises InputError for all that can be seen without the data. No `outputs` means all of them."""
        self.model = model
        self._check_inputs(inputs)
        self._classes = {}
        for name, settings in outputs.items():
            refuse_shared_memory(settings)
            self._classes[name] = _whole_number(settings, "classification")
        if outputs and model.outputs:
            self._check_outputs([spec.name for spec in model.outputs])

        self.timeout = _whole_number(parameters, "timeout") / 1e6 or None
        # Triton's levels count down to 1, the most urgent; the pool's count up from 0, the default.
        level = _whole_number(parameters, "priority") or DEFAULT_PRIORITY_LEVEL
        self.priority = DEFAULT_PRIORITY_LEVEL - min(level, LAST_PRIORITY_LEVEL)

    def job(self, tensors: Tensors) -> Tensors | list[bytes | Array]:
        """The decoded inputs in the form that the pool takes."""
        if self.model.takes_pictures:
            (pictures,) = tensors.values()
            return list(map(_picture_file, pictures.flat)) if pictures.dtype == object else list(pictures)
        return {name: codec.as_text(name, a) if a.dtype.hasobject else a for name, a in tensors.items()}

    def answer(self, results: Tensors) -> list[Output]:
        if self._classes:
            self._check_outputs(list(results))
            results = {
                name: self._classify(name, results[name], classes) if classes else results[name]
                for name, classes in self._classes.items()
            }
        return [Output(name, codec.datatype_of(name_of(a.dtype)), a) for name, a in results.items()]

    def _check_inputs(self, inputs: Sequence[codec.Input]) -> None:
        by_name = {tensor.name: tensor for tensor in inputs}
        if len(by_name) != len(inputs):
            raise InputError(f"the request names an input twice: {[tensor.name for tensor in inputs]}")
        self.model.check_names(by_name)
        for spec in self.model.inputs:
            tensor, expected = by_name[spec.name], codec.datatype_of(spec.dtype)
            if tensor.datatype == expected:
                continue
            if not self.model.takes_pictures:
                # PoolClient would convert it, but here the caller has stated a type, and it is wrong.
                raise InputError(f"{tensor} must be {expected} for model {self.model.name!r}")
            if tensor.datatype != "UINT8" or len(tensor.shape) != 4 or tensor.shape[0] > codec.MAX_STRINGS:
                raise InputError(f"{tensor} must be BYTES files, or UINT8 [pictures, height, width, BGR]")

    def _check_outputs(self, known: list[str]) -> None:
        for name in self._classes:
            if name not in known:
                raise InputError(f"model {self.model.name!r} has the outputs {known}, but not {name!r}")

    def _classify(self, name: str, scores: Array, classes: int) -> Array:
        """Triton's classification extension: the highest values of each row as "value:index"."""
        if scores.dtype.kind in "Ub" or not scores.size:
            raise InputError(f"output {name!r} holds no scores to classify")
        batched = max_batch_size(self.model) > 0
        rows = scores.reshape(len(scores) if batched else 1, -1)
        order = np.argsort(-rows.astype(np.float64), kind="stable")[:, :classes]
        form = "{}:{}" if scores.dtype.kind in "iu" else "{:f}:{}"
        best = np.take_along_axis(rows, order, 1).ravel().tolist()
        texts = np.array(list(map(form.format, best, order.flat)))
        return texts.reshape(order.shape) if batched else texts


def refuse_shared_memory(parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise UnsupportedError(NO_SHARED_MEMORY)


def _picture_file(item: bytes | str) -> bytes:
    """JSON cannot hold a file's bytes, so there they are base64.

    No str may go further: the client would take it for a path, and read the server's own files.
    """
    try:
        return base64.b64decode("".join(item.split()), validate=True) if isinstance(item, str) else item
    except ValueError:
        raise InputError("a picture in JSON must be the base64 form of its file") from None


def _whole_number(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise InputError(f"the parameter {key!r} must be a whole number from 0 up, not {value!r}")
    return value

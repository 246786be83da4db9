"""Put INT8 into an ONNX graph, as the quantize and dequantize pairs that TensorRT fuses into its kernels."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx import ModelProto, version_converter
from onnxruntime import quantization

from trtpool.build import onnx_file, sensitivity
from trtpool.build.overflow import named_by
from trtpool.build.quiet import quietly
from trtpool.errors import BuildError
from trtpool.tensors import Tensors

_WEIGHTED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_PER_CHANNEL_OPSET = 13
_OPTIONS = {
    # TensorRT takes only a zero point of 0, and biases in floating point.
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
    # It quantizes an output where the next layer asks for it, after fusing the activation.
    "OpTypesToExcludeOutputQuantization": _WEIGHTED,
    # Scaled to the very largest activation, the model would get worse with every further sample.
    "CalibPercentile": 99.999,
    "CalibTensorRangeSymmetric": True,
    "CalibStridedMinMax": 1,
}


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Gives the batches a range at a time: the calibrator holds every activation of a range in memory."""

    def __init__(self, batches: list[Tensors]) -> None:
        self._batches = batches
        self._range = iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._range = iter(self._batches[start_index:end_index])

    def get_next(self) -> Tensors | None:
        return next(self._range, None)


def is_quantized(model: ModelProto) -> bool:
    nodes = (node for graph in onnx_file.graphs_in(model.graph) for node in graph.node)
    return any(node.op_type == "DequantizeLinear" for node in nodes)


def write_int8(
    model: ModelProto, batches: Iterable[Tensors], keep_fp32: Sequence[str], target: Path
) -> list[str]:
    """Calibrate on `batches`, and save the quantized model. Files beside `target` are overwritten.

    Returns the layers that were spared, because INT8 harms them most.
    """
    kept = named_by(keep_fp32, model.graph.node)
    layers = [node.name for node in model.graph.node if node.op_type in _WEIGHTED and node.name not in kept]
    if not layers:
        raise BuildError(f"there is nothing to quantize: INT8 applies to {', '.join(_WEIGHTED)}")
    batches, source, trial = list(batches), target.with_name("source.onnx"), target.with_name("trial.onnx")
    spared = []
    try:
        if onnx_file.opset_of(model) < _PER_CHANNEL_OPSET:
            model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        onnx_file.save(model, source)
        if len(layers) >= sensitivity.ONE_IN:
            _quantize(source, trial, batches[:1], kept, AddQDQPairToWeight=True)
            spared = sensitivity.worst_layers(trial, layers, batches[0])
        _quantize(source, target, batches, kept.union(spared))
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise BuildError(f"ONNX Runtime cannot quantize the model: {error}") from None
    return spared


def _quantize(source: Path, target: Path, batches: list[Tensors], kept: set[str], **options: bool) -> None:
    with quietly():
        quantization.quantize_static(
            source,
            target,
            _Reader(batches),
            quant_format=quantization.QuantFormat.QDQ,
            calibrate_method=quantization.CalibrationMethod.Percentile,
            op_types_to_quantize=_WEIGHTED,
            nodes_to_exclude=sorted(kept),
            per_channel=True,
            use_external_data_format=True,
            extra_options=_OPTIONS | options,
        )

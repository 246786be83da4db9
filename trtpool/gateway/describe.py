"""Metadata, config and statistics, as the dicts that HTTP sends and gRPC fills its messages from."""

from typing import Any

from trtpool import __version__
from trtpool.gateway.codec import BYTES, datatype_of
from trtpool.spec import ModelSpec, TensorSpec

Json = dict[str, Any]

VERSION = "1"
"""A pool serves one version of each model."""

SERVER = {
    "name": "trtpool",
    "version": __version__,
    "extensions": ["binary_tensor_data", "classification", "model_configuration", "statistics"],
}

TRITON_STAGES = {
    "success": "total",
    "queue": "queue",
    "compute_input": "copy_in",
    "compute_infer": "compute",
    "compute_output": "copy_out",
}


def max_batch_size(model: ModelSpec) -> int:
    """Triton's setting: above 0, every tensor has a batch axis, which its `dims` leave out."""
    batched = model.merge and all(len(tensor.shape) > 1 for tensor in model.inputs + model.outputs)
    return model.max_batch if batched else 0


def metadata(model: ModelSpec) -> Json:
    def tensor(spec: TensorSpec) -> Json:
        return {"name": spec.name, "datatype": datatype_of(spec.dtype), "shape": _shape(model, spec)}

    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": _platform(model),
        "inputs": list(map(tensor, model.inputs)),
        "outputs": list(map(tensor, model.outputs)),
    }


def config(model: ModelSpec) -> Json:
    max_batch = max_batch_size(model)

    def tensor(spec: TensorSpec) -> Json:
        datatype = datatype_of(spec.dtype)
        return {
            "name": spec.name,
            "data_type": "TYPE_STRING" if datatype == BYTES else f"TYPE_{datatype}",
            "dims": _shape(model, spec)[1 if max_batch else 0 :],
        }

    batching = {"dynamic_batching": {"preferred_batch_size": list(model.batch_sizes)}} if max_batch else {}
    return {
        "name": model.name,
        "platform": _platform(model),
        "backend": _platform(model).partition("_")[0],
        "max_batch_size": max_batch,
        "input": list(map(tensor, model.inputs)),
        "output": list(map(tensor, model.outputs)),
        **batching,
    }


def statistics(name: str, counters: Json) -> Json:
    """From one model's part of the pool's status."""
    stages = {theirs: counters["stages"][ours] for theirs, ours in TRITON_STAGES.items()}
    durations = {key: _duration(stage["count"], stage["seconds"]) for key, stage in stages.items()}
    # The pool times neither failures nor each batch size, and has no response cache.
    untimed = ("compute_input", "compute_infer", "compute_output")
    return {
        "name": name,
        "version": VERSION,
        "last_inference": int((counters["last_job_at"] or 0) * 1000),
        "inference_count": counters["rows"],
        "execution_count": counters["batches"],
        "inference_stats": {
            **durations,
            "fail": _duration(sum(counters["jobs_failed"].values())),
            "cache_hit": _duration(0),
            "cache_miss": _duration(0),
        },
        "batch_stats": [
            {"batch_size": rows, **dict.fromkeys(untimed, _duration(count))}
            for rows, count in counters["batch_sizes"]
        ],
    }


def _duration(count: int, seconds: float = 0) -> Json:
    return {"count": count, "ns": round(seconds * 1e9)}


def _shape(model: ModelSpec, tensor: TensorSpec) -> list[int]:
    # A fixed-batch engine whose rows are independent takes any number of them.
    return [-1, *tensor.shape[1:]] if model.merge else list(tensor.shape)


def _platform(model: ModelSpec) -> str:
    return "tensorrt_plan" if "tensorrt" in model.backend.lower() else "onnxruntime_onnx"

"""NVIDIA's unmodified client, over both protocols, against a real pool."""

import json
import queue
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from scripts import compare_triton
from scripts.kserve.http_cases import extremes
from scripts.kserve.models import NUMBERS
from tests.gateway.serving import inputs, picture


def test_replies_are_equivalent_to_a_real_tritons(served):
    theirs = json.loads(Path(__file__).with_name("triton_replies.json").read_text())
    ours = compare_triton.replies(served.endpoints)
    assert ours.keys() == theirs.keys()
    different = [
        name for name in ours if compare_triton.verdict(name, theirs[name], ours[name]) == "DIFFERENT"
    ]
    assert {name: ours[name] for name in different} == {name: theirs[name] for name in different}


@pytest.mark.parametrize("datatype", NUMBERS)
def test_every_number_type_round_trips(triton_client, wire, datatype):
    x = np.tile(extremes(datatype), (3, 2))
    y = triton_client.infer(datatype, inputs(wire, x=x)).as_numpy("y")
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


@pytest.mark.parametrize("datatype", [name for name in NUMBERS if name not in ("FP16", "BF16")])
def test_every_number_type_round_trips_as_json(served, datatype):
    wire, x = tritonclient.http, extremes(datatype)
    tensor = wire.InferInput("x", x.shape, datatype).set_data_from_numpy(x, binary_data=False)
    with served.triton_client(wire) as client:
        result = client.infer(datatype, [tensor], outputs=[wire.InferRequestedOutput("y", binary_data=False)])
    np.testing.assert_array_equal(result.as_numpy("y"), x, strict=True)


def test_text_round_trips(triton_client, wire):
    x = np.array([["naïve 猫".encode()], [b""]], object)
    assert triton_client.infer("BYTES", inputs(wire, x=x)).as_numpy("y").tolist() == x.tolist()


@pytest.mark.parametrize("shape", [(32, 150528), (100, 5000), (1, 16385), (0, 4)])
def test_large_split_and_empty_tensors(triton_client, wire, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    result = triton_client.infer("FP32", inputs(wire, x=x), request_id="seven")
    np.testing.assert_array_equal(result.as_numpy("y"), x)


def test_two_large_inputs(triton_client, wire):
    a, b = np.random.default_rng(1).random((2, 5000, 4), np.float32)
    result = triton_client.infer("pair", inputs(wire, b=b, a=a))
    np.testing.assert_array_equal(result.as_numpy("gap"), a - b)
    np.testing.assert_array_equal(result.as_numpy("sum"), a + b)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests(triton_client, wire, algorithm):
    x = np.arange(400_000, dtype=np.int32).reshape(2, -1)
    option = "compression_algorithm" if wire is tritonclient.grpc else "request_compression_algorithm"
    result = triton_client.infer("INT32", inputs(wire, x=x), **{option: algorithm})
    np.testing.assert_array_equal(result.as_numpy("y"), x)


def test_concurrent_requests_each_get_their_own_answer(served):
    wire = tritonclient.http
    batches = [np.full((1 + n % 3, 20_000 if n % 2 else 8), n, np.int64) for n in range(60)]
    with served.triton_client(wire, concurrency=16) as client:
        pending = [client.async_infer("INT64", inputs(wire, x=x)) for x in batches]
        for x, request in zip(batches, pending, strict=True):
            np.testing.assert_array_equal(request.get_result().as_numpy("y"), x)


def test_pictures_as_files_and_as_pixels(triton_client, wire):
    files = np.array([[picture((0, 0, 255))], [picture((255, 0, 0), ".png")]], object)
    pixels = np.full((1, 200, 300, 3), (0, 255, 0), np.uint8)
    labels = [
        triton_client.infer("colour", inputs(wire, image=x)).as_numpy("labels") for x in (files, pixels)
    ]
    assert np.concatenate(labels).ravel().tolist() == [b"red", "blå".encode(), b"green"]


def test_a_stream_answers_in_order_and_survives_a_bad_request(served):
    wire, answers = tritonclient.grpc, queue.Queue()
    with served.triton_client(wire) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for n in range(200):
            x = np.array([[n]], np.float32 if n == 3 else np.int32)
            client.async_stream_infer("INT32", inputs(wire, x=x), request_id=str(n))
        received = [answers.get(timeout=20) for _ in range(200)]
    assert "must be INT32" in str(received.pop(3))
    expected = [(str(n), n) for n in range(200) if n != 3]
    assert [(r.get_response().id, r.as_numpy("y").item()) for r in received] == expected


def test_statistics_count_rows_and_requests(triton_client, wire):
    def counts() -> np.ndarray:
        as_json = {"as_json": True} if wire is tritonclient.grpc else {}
        (stats,) = triton_client.get_inference_statistics("INT16", **as_json)["model_stats"]
        return np.array(
            [stats.get("inference_count", 0), stats["inference_stats"]["success"].get("count", 0)], int
        )

    before = counts()
    triton_client.infer("INT16", inputs(wire, x=np.zeros((5, 2), np.int16)))
    assert (counts() - before).tolist() == [5, 1]


def test_server_metadata_and_index(triton_client, wire):
    if wire is tritonclient.grpc:
        server = triton_client.get_server_metadata(as_json=True)
        index = triton_client.get_model_repository_index(as_json=True)["models"]
    else:
        server, index = triton_client.get_server_metadata(), triton_client.get_model_repository_index()
    assert server["name"] == "trtpool"
    assert {"name": "pair", "version": "1", "state": "READY"} in index


@pytest.mark.parametrize(
    ("model", "value", "options", "statuses", "words"),
    [
        ("slow", -1, {}, ("500", "StatusCode.INTERNAL"), "slow_hooks:obey"),
        ("slow", 0.3, {"timeout": 50_000}, ("504", "StatusCode.DEADLINE_EXCEEDED"), ""),
        ("absent", 0, {}, ("404", "StatusCode.NOT_FOUND"), "'pair'"),
        ("FP16", 0, {}, ("400", "StatusCode.INVALID_ARGUMENT"), "must be FP16"),
    ],
)
def test_failures_have_a_status_and_a_cause(triton_client, wire, model, value, options, statuses, words):
    with pytest.raises(InferenceServerException, match=words or None) as failure:
        triton_client.infer(model, inputs(wire, x=np.array([[value]], np.float32)), **options)
    assert failure.value.status() in statuses


def test_shared_memory_is_refused_by_name(triton_client, wire):
    with pytest.raises(InferenceServerException, match="shared-memory extensions are not supported"):
        triton_client.register_system_shared_memory("region", "/region", 64)


def test_a_request_past_the_size_limit_is_refused_and_the_next_is_served(triton_client, wire):
    with pytest.raises(InferenceServerException) as failure:
        triton_client.infer("UINT8", inputs(wire, x=np.zeros((1, 33 << 20), np.uint8)))
    assert failure.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")
    assert triton_client.infer("UINT8", inputs(wire, x=np.ones((1, 1), np.uint8))).as_numpy("y") == 1

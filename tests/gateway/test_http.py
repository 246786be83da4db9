"""Plain HTTP callers: curl, hand-written JSON and Prometheus."""

import base64
import codecs
import gzip
import json
import random
import subprocess

import numpy as np
import pytest

from scripts.kserve import grpc_cases, http_cases
from tests.gateway.serving import all_models, picture, scrape, serving

COLOUR = "/v2/models/colour/infer"


def labels(body: bytes) -> list[str]:
    return next(output["data"] for output in json.loads(body)["outputs"] if output["name"] == "labels")


def as_json(*strings: str) -> bytes:
    return http_cases.infer("", [http_cases.tensor("image", "BYTES", [len(strings)], data=strings)]).body


@pytest.mark.parametrize("padding", [0, 2 << 20])  # curl waits for "100 Continue" before a large file
def test_curl_gets_labels_for_a_photo(served, tmp_path, padding):
    (tmp_path / "photo.jpg").write_bytes(picture((0, 0, 255)) + bytes(padding))
    command = ["curl", "-sSf", "--noproxy", "*", "--expect100-timeout", "60", "--data-binary", "@photo.jpg"]
    url = served.endpoints["http"] + COLOUR
    assert labels(subprocess.check_output([*command, url], cwd=tmp_path, timeout=20)) == ["red"]


def test_pictures_in_json_are_base64_with_any_line_ends_or_mark(served):
    body = as_json(base64.encodebytes(picture((0, 255, 0))).decode().replace("\n", "\r\n"))
    assert labels(served.request(COLOUR, codecs.BOM_UTF8 + b"\r\n" + body)[1]) == ["green"]


def test_a_form_upload_is_told_what_to_send_instead(served):
    form = b"--x\r\n\r\n" + picture((0, 255, 0)) + b"\r\n--x--\r\n"
    status, body = served.request(COLOUR, form, Content_Type="multipart/form-data; boundary=x")
    assert status == 400
    assert b"--data-binary" in body


def test_a_chunked_body(served):
    file = picture((0, 255, 0))
    assert labels(served.request(COLOUR, iter([file[:7], file[7:]]))[1]) == ["green"]


def test_a_string_is_never_taken_for_a_path(served, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(picture((0, 0, 255)))
    for body in (as_json(str(path)), bytes(path)):
        assert served.request(COLOUR, body)[0] == 400


def test_a_bad_picture_is_named(served):
    good = base64.b64encode(picture((0, 0, 255))).decode()
    status, body = served.request(COLOUR, as_json(good, "AAAA"))
    assert (status, json.loads(body)["error"][:9]) == (400, "picture 1")


def test_the_size_limit_counts_inflated_bytes(served):
    status, body = served.request(COLOUR, gzip.compress(bytes(33 << 20), 1), Content_Encoding="gzip")
    assert status == 413
    assert b"gateway.max_body" in body


@pytest.mark.parametrize(
    "case",
    [
        http_cases.Case("/v2/models/FP32/infer", b'{"inputs": [{"data": ' + b"[" * 100_000),
        http_cases.infer("FP32", [http_cases.tensor("x", shape=[1, 1 << 40], size=1 << 42)], b""),
        http_cases.infer("FP32", [http_cases.tensor("x", shape=[0, 1 << 62], data=[])]),
        http_cases.infer("BYTES", [http_cases.tensor("x", "BYTES", [1 << 30, 1], 4)], bytes(4)),
        http_cases.echo("BYTES", ["x" * 5000]),
        http_cases.echo("FP16", [1e6]),
        http_cases.echo("BF16", [1e39]),
        http_cases.echo("FP32", [10**400]),
    ],
    ids=range(8),
)
def test_absurd_sizes_and_values_are_refused(served, case):
    assert http_cases.send(served.endpoints["http"], case)["status"] in (400, 413)


@pytest.mark.parametrize(("name", "module"), [("http", http_cases), ("grpc", grpc_cases)])
def test_damaged_requests_are_never_the_servers_fault(served, name, module):
    rng = random.Random(0)
    cases = [case for label, case in module.cases() if case.body and "BYTES" not in label]
    statuses = set()
    for case in rng.choices(cases, k=400):
        body = bytearray(case.body)
        body[rng.randrange(len(body))] = rng.choice([*b'019-.,"[{', rng.randrange(256)])
        statuses.add(module.send(served.endpoints[name], case._replace(body=bytes(body)))["status"])
    assert statuses <= {200, 400, 404, 405, "OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED"}


def test_metrics_follow_the_whole_pool(served):
    before = scrape(served.request("/metrics")[1])
    for rows in (1, 3, 7):
        served.client.infer(np.zeros((rows, 2), np.uint16), model="UINT16")
    http_cases.send(
        served.endpoints["http"], http_cases.echo("FP32", [-1])._replace(path="/v2/models/slow/infer")
    )
    after = scrape(served.request("/metrics")[1])

    def gain(name: str, model: str = "UINT16", **labels: str) -> float:
        return after(name, model=model, version="1", **labels) - before(name, model=model, **labels)

    assert gain("nv_inference_request_success") == gain("nv_inference_exec_count") == 3
    assert gain("nv_inference_count") == gain("trtpool_batch_rows_sum") == 11
    assert [gain("trtpool_batch_rows_bucket", le=le) for le in ("1.0", "4.0", "+Inf")] == [1, 2, 3]
    assert gain("trtpool_stage_seconds_count", stage="total") == 3
    seconds = gain("trtpool_stage_seconds_sum", stage="total")
    assert gain("nv_inference_request_duration_us") == pytest.approx(seconds * 1e6, abs=2)
    assert gain("nv_inference_request_failure", "slow", reason="BACKEND") == 1
    assert (after("trtpool_ready"), after("trtpool_restarts_total"), after("trtpool_workers")) == (1, 0, 1)


@pytest.mark.gpu
def test_metrics_report_the_gpu(tmp_path):
    with serving(tmp_path, {"pair": all_models(tmp_path)["pair"]}, devices=[0]) as served:
        assert http_cases.send(served.endpoints["http"], http_cases.pair())["outputs"][1]["data"] == [
            2,
            5,
            3,
            4,
        ]
        value = scrape(served.request("/metrics")[1])
        uuid = served.client.status()["workers"][0]["gpu_uuid"]
    assert 0 < value("nv_gpu_memory_used_bytes", gpu_uuid=uuid) < value("nv_gpu_memory_total_bytes")
    assert 0 <= value("nv_gpu_utilization") <= 1

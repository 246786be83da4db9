"""One caller's connection to Triton, Mosec or trtpool's gateway. Each yields a function that runs a job."""

import contextlib
import importlib
import socket
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from scripts.benchmark.workload import Workload
from trtpool.tensors import Layout, Tensors, aligned, parse_layout

Infer = Callable[[Tensors], Tensors]

TRITON_TYPES = {"float32": "FP32", "int64": "INT64", "uint8": "UINT8"}
TIMEOUT = 30


def _describe(library: Any, job: Tensors) -> list[Any]:
    return [
        library.InferInput(name, array.shape, TRITON_TYPES[array.dtype.name]) for name, array in job.items()
    ]


@contextlib.contextmanager
def kserve(transport: str, address: str, model: str, workload: Workload) -> Iterator[Infer]:
    """Unmodified tritonclient, with binary tensors."""
    library = importlib.import_module(f"tritonclient.{transport}")

    def infer(job: Tensors) -> Tensors:
        inputs = _describe(library, job)
        for tensor, array in zip(inputs, job.values(), strict=True):
            tensor.set_data_from_numpy(array)
        return {workload.output: client.infer(model, inputs).as_numpy(workload.output)}

    with library.InferenceServerClient(address) as client:
        yield infer


@contextlib.contextmanager
def triton_shared_memory(address: str, model: str, workload: Workload) -> Iterator[Infer]:
    """Tensors go both ways in a region that is registered once. The answer is read in place."""
    from tritonclient import http, utils

    output_at = aligned(max(Layout.of(job).nbytes for job in workload.jobs))
    name = f"bench_{uuid.uuid4().hex}"
    region = SharedMemory(name, create=True, size=output_at + workload.output_bytes)
    wanted = http.InferRequestedOutput(workload.output)
    wanted.set_shared_memory(name, workload.output_bytes, output_at)

    def infer(job: Tensors) -> Tensors:
        layout, inputs = Layout.of(job), _describe(http, job)
        views = layout.views(region.buf)
        for tensor, field in zip(inputs, layout.fields, strict=True):
            views[field.name][...] = job[field.name]
            tensor.set_shared_memory(name, job[field.name].nbytes, field.offset)
        output = client.infer(model, inputs, outputs=[wanted]).get_output(workload.output)
        dtype = utils.triton_to_np_dtype(output["datatype"])
        return {workload.output: np.ndarray(output["shape"], dtype, region.buf, output_at)}

    with http.InferenceServerClient(address) as client:
        try:
            client.register_system_shared_memory(name, f"/{name}", region.size)
            yield infer
            client.unregister_system_shared_memory(name)
        finally:
            region.unlink()


def encode(tensors: Tensors) -> list[Any]:
    """Mosec leaves the format to its users. This one is read with no copy: a layout, then raw tensors."""
    layout = Layout.of(tensors)
    parts, end = [len(layout.wire).to_bytes(4) + layout.wire.ljust(aligned(4 + len(layout.wire)) - 4)], 0
    for field in layout.fields:
        data = np.ascontiguousarray(tensors[field.name]).data.cast("B")
        parts += [bytes(field.offset - end), data]
        end = field.offset + len(data)
    return parts


def decode(body: bytes | bytearray) -> Tensors:
    end = 4 + int.from_bytes(body[:4])
    return parse_layout(bytes(body[4:end])).views(body, aligned(end))


@contextlib.contextmanager
def mosec(address: str, model: str, workload: Workload) -> Iterator[Infer]:
    """HTTP on a kept-alive socket, by hand: every client library would copy the body and slow Mosec down."""
    host, port = address.split(":")

    def infer(job: Tensors) -> Tensors:
        body = encode(job)
        head = f"POST /{model} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {sum(map(len, body))}\r\n\r\n"
        parts = [head.encode(), *body]
        sent = connection.sendmsg(parts)
        for part in parts:
            if sent < len(part):
                connection.sendall(memoryview(part)[sent:])
            sent = max(0, sent - len(part))
        status, length = replies.readline(), 0
        while line := replies.readline().strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        reply = replies.read(length)
        if b" 200 " not in status:
            raise RuntimeError(f"{status!r} {reply[:200]!r}")
        return decode(reply)

    with (
        socket.create_connection((host, int(port)), TIMEOUT) as connection,
        connection.makefile("rb") as replies,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield infer


CLIENTS = {
    "http": partial(kserve, "http"),
    "grpc": partial(kserve, "grpc"),
    "shm": triton_shared_memory,
    "mosec": mosec,
}

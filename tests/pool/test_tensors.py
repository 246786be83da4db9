"""What callers send, and what they get back, on each device and over each transport."""

import asyncio
import gc
import os
import threading
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from tests.models import rows
from trtpool import AsyncPoolClient, InputError, JobError, PoolClient, UnknownModelError


@pytest.fixture(params=["ipc", "tcp"])
def address(request, zoo):
    with zoo.client() as client:
        return zoo.address if request.param == "ipc" else client.status()["listen"][0]


@pytest.fixture
def client(address):
    with PoolClient(address) as client:
        yield client


def tokens(count, length, seed=0):
    random = np.random.default_rng(seed)
    return {"ids": random.integers(1, 99, (count, length)), "mask": np.ones((count, length), np.int32)}


def skip_on_gpu(device):
    if device == "gpu":
        pytest.skip("TensorRT-RTX does not build this model")


@pytest.mark.parametrize("count", [8, 3, 1, 9, 1000, 5000])
def test_any_number_of_rows_comes_back_exactly(client, count):
    x = rows(count)
    assert_allclose(client.infer(x, model="affine")["y"], x * 2 + 1, atol=1e-6, strict=True)


def test_no_rows_give_empty_outputs(client):
    result = client.infer(tokens(0, 5), model="tokens")
    assert {name: array.shape for name, array in result.items()} == {"each": (0, 5), "total": (0,)}


@pytest.mark.parametrize("count", [1, 4, 7])
def test_fixed_batch_engines_are_padded_split_and_trimmed(client, count):
    x = rows(count, 3)
    assert_array_equal(client.infer(x, model="fixed")["y"], np.maximum(x, 0))
    x = rows(count, 6)
    result = client.infer(x, model="single")
    assert_array_equal(result["y"], -x)
    assert_allclose(result["total"], x.sum(1, keepdims=True), atol=1e-5)


def test_a_job_larger_than_dockers_dev_shm(client):
    x = rows(16, 3, 640, 640)
    assert_allclose(client.infer(x, model="mean")["y"], x.mean((2, 3)), atol=1e-4)
    assert_array_equal(client.infer(x, model="wide")["y"], -x)


def test_the_caller_may_overwrite_its_array_and_keep_its_results(client):
    x, futures = np.empty((2, 3, 200, 200), np.float32), []
    for value in range(40):
        x[:] = value
        futures.append(client.submit(x, model="wide"))
    results = [future.result()["y"] for future in futures]
    client.close()
    for value, y in enumerate(results):
        assert (y == -value).all()
        y += 1


def test_a_result_survives_in_a_forked_child(zoo):
    with zoo.client() as client:
        kept = client.infer(np.ones((2, 3, 200, 200), np.float32), model="wide")["y"]
        go, signal = os.pipe()
        if not (child := os.fork()):
            os.read(go, 1)
            fresh = client.infer(np.ones((1, 4)), model="affine")["y"]
            os._exit(0 if (kept == -1).all() and (fresh == 3).all() else 1)
        del kept
        for _ in range(5):
            client.infer(np.zeros((2, 3, 200, 200), np.float32), model="wide")
        os.write(signal, b"!")
        assert os.waitpid(child, 0)[1] == 0


def test_a_fork_shares_no_array_and_keeps_no_memory(zoo):
    with zoo.client() as client:
        x, places = np.ones((2, 3, 200, 200), np.float32), set()
        for _ in range(8):
            arrays = [client.infer(x, model="wide")["y"], client.buffer(5)]
            arrays[1][:] = -1
            places.add(arrays[0].ctypes.data)
            if not (child := os.fork()):
                is_intact = all((array == -1).all() for array in arrays)
                arrays[0][1] = arrays[1][1] = 7
                os._exit(not is_intact)
            arrays[0][0] = arrays[1][0] = 5
            assert os.waitpid(child, 0)[1] == 0
            assert all((array[1:] == -1).all() for array in arrays)
            del arrays
        assert len(places) <= 2


def test_a_client_can_be_sent_to_another_process(zoo):
    with zoo.client() as client, ProcessPoolExecutor(1, get_context("spawn")) as other:
        assert_array_equal(
            client.infer(x := rows(2), model="affine")["y"],
            other.submit(client.infer, x, model="affine").result()["y"],
        )


def test_a_buffer_is_filled_in_place(client):
    buffer = client.buffer((6, 3, 64, 64))
    buffer[:] = x = rows(6, 3, 64, 64)
    assert_array_equal(client.infer(buffer, model="wide")["y"], -x)
    future = client.submit(buffer[2:5], model="wide")
    del buffer
    gc.collect()
    client.buffer((6, 3, 64, 64))[:] = 0
    assert_array_equal(future.result()["y"], -x[2:5])


@pytest.mark.parametrize("model", ["rescale", "quantized", "by_size"])
def test_a_result_does_not_depend_on_what_else_is_queued(client, model, device):
    if model == "quantized":
        skip_on_gpu(device)
    assert not client.models()[model].merge
    small, large = np.abs(rows(2)), np.abs(rows(3)) * 200
    alone = client.infer(small, model=model)["y"]
    futures = [client.submit(x, model=model) for _ in range(100) for x in (small, large)]
    for future in futures[::2]:
        assert_array_equal(future.result()["y"], alone)


def test_float64_and_strided_arrays_are_converted(client):
    x = (rows(4, 4) - np.array([0.5])) / 0.5
    for view in (x, x.T, x[::-1], x.astype(">f4"), x.tolist()):
        assert_allclose(client.infer(view, model="affine")["y"], np.array(view) * 2 + 1, atol=1e-5)
    big = rows(4, 400, 300, 3).transpose(0, 3, 1, 2)
    assert_array_equal(client.infer(big, model="wide")["y"], -big)


def test_integers_are_widened_but_never_wrapped(client):
    job = tokens(2, 5)
    result = client.infer(
        {"mask": job["mask"].astype(np.int64), "ids": job["ids"].astype(np.int32)}, model="tokens"
    )
    assert_array_equal(result["each"], job["ids"])
    with pytest.raises(InputError, match=f"'mask'.*{2**40}"):
        client.infer({**job, "mask": np.full((2, 5), 2**40)}, model="tokens")


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        ("affine", np.zeros((1, 4), np.uint8), "`image:`"),
        ("affine", np.zeros(4), r"array\[None\]"),
        ("affine", np.full((1, 4), 1e300), "too large"),
        ("affine", [["a"] * 4], "takes float32"),
        ("affine", ["photo.jpg"], "`image:` section"),
        ("affine", b"JPEG bytes", "`image:` section"),
        ("tokens", {"ids": np.zeros((1, 4), int)}, r"\['ids', 'mask'\]"),
        ("tokens", {**tokens(1, 4), "extra": np.zeros(1)}, r"\['ids', 'mask'\]"),
        ("tokens", np.zeros((1, 4), int), "needs a dict"),
        ("tokens", tokens(1, 65), r"\(1\.\.8, 1\.\.64\)"),
        ("tokens", {"ids": np.ones((2, 8), int), "mask": np.ones((2, 7), int)}, r"\(2, 8\).*\(2, 7\)"),
        ("rescale", np.zeros((9, 4)), r"\(1\.\.8, 4\).*not split.*`max_batch`"),
    ],
)
def test_a_bad_job_is_refused_and_costs_its_neighbours_nothing(client, model, batch, message):
    good = tokens(2, 8)
    before = client.submit(good, model="tokens")
    with pytest.raises(InputError, match=message):
        client.submit(batch, model=model)
    for future in (before, client.submit(good, model="tokens")):
        assert_array_equal(future.result()["each"], good["ids"])


def test_a_job_that_the_model_rejects_fails_alone(client, device):
    skip_on_gpu(device)
    futures = [client.submit(np.array([7 if n == 50 else n % 3]), model="lookup") for n in range(100)]
    with pytest.raises(JobError, match="out of data bounds"):
        futures.pop(50).result()
    assert [f.result()["y"][0] for f in futures] == [10 + n % 3 * 10 for n in range(100) if n != 50]


def test_the_model_must_be_named_when_there_are_several(client):
    for name in (None, "afine"):
        with pytest.raises(UnknownModelError, match="'affine'"):
            client.infer(rows(1), model=name)


def test_outputs_sized_by_the_data(client, device):
    skip_on_gpu(device)
    assert client.infer(np.array([0.0, 1, 0, 2]), model="nonzero")["y"].tolist() == [[1, 3]]
    assert client.infer(np.zeros(4), model="nonzero")["y"].shape == (1, 0)


def test_bool_half_and_rounded_bfloat16(client):
    nearly = np.full((3, 2), 1.007, np.float32)  # Truncating gives 1.0.
    result = client.infer({"flag": np.eye(3, 2, dtype=bool), "half": nearly, "brain": nearly}, model="types")
    assert_array_equal(result["f"], ~np.eye(3, 2, dtype=bool), strict=True)
    assert_array_equal(result["h"], -nearly.astype(np.float16), strict=True)
    assert result["b"].dtype == bfloat16
    assert (result["b"] == 1.0078125).all()


def test_names_with_dots_or_only_digits(client):
    job = tokens(2, 3)
    assert_array_equal(
        client.infer({"input.1": job["ids"], 437: job["mask"]}, model="odd_names")["each"], job["ids"]
    )


@pytest.mark.parametrize("model", ["tokens", "padded"])
def test_varying_lengths_come_back_in_their_own_shapes(client, model):
    jobs = [tokens(1 + n % 11, 1 + n * 7 % 64, seed=n) for n in range(200)]
    for job, result in zip(jobs, client.map(jobs, model=model), strict=True):
        assert_array_equal(result["each"], job["ids"].astype(np.float32), strict=True)
        assert_array_equal(result["total"], job["ids"].sum(1))


def test_waiting_jobs_share_batches(zoo):
    with zoo.client() as client:
        before = client.status()["models"]["affine"]["batches"]
        wait([client.submit(rows(1), model="affine") for _ in range(2000)])
        assert client.status()["models"]["affine"]["batches"] - before < 2000


def test_map_is_lazy_ordered_and_gives_results_before_an_error(client):
    taken = []

    def batches():
        for n in range(100):
            taken.append(n)
            yield np.full((1, 4 if n < 50 else 5), n)

    results = client.map(batches(), model="affine", window=4)
    assert not taken
    for n in range(50):
        assert next(results)["y"][0, 0] == 2 * n + 1
        assert len(taken) <= n + 4
    with pytest.raises(InputError):
        next(results)


def test_threads_share_a_client(client):
    wrong = []

    def call(seed):
        for n in range(100):
            x = rows(1 + n % 3, 3, 8, 8 + n % 2 * 500, seed=seed)
            result = client.infer(x, model="wide") if n % 3 else client.submit(x, model="wide").result()
            wrong.append(not np.array_equal(result["y"], -x))

    threads = [threading.Thread(target=call, args=(seed,)) for seed in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 800


def test_a_callback_may_block_on_the_client(client):
    answers, done = [], threading.Event()

    def again(future):
        answers.append(client.infer(future.result()["y"], model="affine")["y"])
        done.set()

    client.submit(np.zeros((1, 4)), model="affine").add_done_callback(again)
    assert done.wait(30)
    assert (answers[0] == 3).all()


def test_the_asyncio_client(address):
    async def main():
        async with AsyncPoolClient(address) as client:
            x = np.zeros((1, 4), np.float32)
            early = client.submit(x, model="affine")
            x += 5
            assert ((await early)["y"] == 1).all()
            many = await asyncio.gather(*(client.infer(x + n, model="affine") for n in range(3000)))
            assert [result["y"][0, 0] for result in many] == [11 + 2 * n for n in range(3000)]
            mapped = [r["y"][0, 0] async for r in client.map((x + n for n in range(500)), model="affine")]
            assert mapped == [11 + 2 * n for n in range(500)]
            with pytest.raises(InputError):
                await client.infer(np.zeros((1, 5)), model="affine")
            assert (await client.status())["ready"]

    asyncio.run(main())

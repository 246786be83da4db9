"""Time-outs, cancelling, priorities and limits, and clients that die or dawdle."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import models
from tests.models import rows
from tests.pool.hooks import Act, job
from tests.pool.serving import PATIENCE, assert_right, environment, holder, hooked, segments, until
from trtpool import AsyncPoolClient, DeadlineError, InputError, OverloadedError, PoolClient, UnavailableError

LIMITS = {"job_bytes": 8 << 20, "client_jobs": 300, "client_bytes": 16 << 20, "clients": 12}


@pytest.fixture(scope="module")
def one_lane(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    entries = {"m": hooked(folder), "wide": models.entry(folder, "wide")}
    listen = ["ipc://pool.sock", "tcp://127.0.0.1:0"]
    return serve_for_module(models=entries, lanes=1, limits=LIMITS, listen=listen)


@pytest.fixture
def pool(one_lane):
    one_lane.notes()
    return one_lane


@pytest.fixture(params=["ipc", "tcp"])
def address(request, pool):
    return pool.address if request.param == "ipc" else pool.tcp


@pytest.fixture
def client(address):
    with PoolClient(address) as client:
        yield client


def queued(pool, count):
    until(lambda: pool.stats()["queued_jobs"] == count)


def test_jobs_that_time_out_or_are_cancelled_never_run(pool, client):
    held = pool.hold()
    late, unwanted, kept = (
        client.submit(job(Act.NOTE, tag), model="m", timeout=timeout)
        for tag, timeout in enumerate([0.05, None, 1e300])
    )
    assert unwanted.cancel()
    assert isinstance(late.exception(PATIENCE), DeadlineError)
    with pytest.raises(DeadlineError):
        client.infer(job(Act.NOTE, 3), model="m", timeout=0.05)
    queued(pool, 1)
    held.finish()
    kept.result(PATIENCE)
    assert pool.notes() == [2]


def test_the_memory_of_an_abandoned_job_is_not_reused_while_it_runs(pool, client):
    held = pool.hold(client, rows=20_000)
    assert held.future.cancel()
    x = np.ones((1, 3, 200, 200), np.float32)
    results = [client.infer(x, model="wide")["y"] for _ in range(4)]
    held.release()
    until(lambda: not pool.stats()["running_jobs"])
    assert all((y == -1).all() for y in results)


def test_priorities_and_turns(pool, client):
    held = pool.hold()
    futures = [pool.client.submit(job(Act.NOTE, 0, rows=8), model="m") for _ in range(30)]
    futures += [client.submit(job(Act.NOTE, n, rows=8), model="m", priority=n - 1) for n in (1, 2)]
    queued(pool, 32)
    held.finish()
    for future in futures:
        future.result(PATIENCE)
    order = pool.notes()
    assert order.index(2) <= 1
    assert order.index(1) <= 3


@pytest.mark.parametrize(("count", "size"), [(LIMITS["client_jobs"], 1), (2, 1 << 19)])
def test_a_full_client_waits_for_room_and_holds_up_nobody_else(pool, client, count, size):
    held, x = pool.hold(), rows(size)
    futures = [client.submit(x, model="m") for _ in range(count)]
    with pytest.raises(OverloadedError, match=r"limits\.client_jobs"):
        client.submit(x, model="m", timeout=0.05)
    assert (pool.client.infer(np.ones((1, 3, 2, 2)), model="wide")["y"] == -1).all()
    for future in futures:
        future.cancel()
    last = client.submit(x[:1], model="m")
    held.finish()
    assert_right(last, x[:1])


def test_threads_that_overtake_each_other_are_not_refused(client):
    sizes = [(8, 3, 290, 290), (1, 3, 2, 2), (8, 3, 200, 200), (2, 3, 100, 100)]

    def call(number):
        x = np.full(sizes[number % 4], number, np.float32)
        return (client.infer(x, model="wide")["y"] == -number).all()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(call, range(200)))


def test_bad_arguments_are_refused(client):
    with pytest.raises(InputError, match=r"limits\.job_bytes"):
        client.submit(np.zeros((1 << 20, 4), np.float32), model="m")
    for shape in (1 << 30, (-1, 4096), 2.5):
        with pytest.raises(InputError, match="buffer"):
            client.buffer(shape)
    for option in (
        {"timeout": -1},
        {"timeout": np.nan},
        {"timeout": "1"},
        {"priority": 101},
        {"priority": 0.5},
    ):
        with pytest.raises(InputError, match=next(iter(option))):
            client.submit(rows(1), model="m", **option)


def test_clients_past_the_limit_are_refused_until_one_leaves(pool):
    until(lambda: pool.client.status()["clients"] == 1)
    with contextlib.ExitStack() as cleanup:
        clients = [cleanup.enter_context(PoolClient(pool.address)) for _ in range(LIMITS["clients"])]
        for client in clients[1:]:
            client.status()
        for _ in range(100):  # The refusal races with the end of the client's own send.
            with pytest.raises(OverloadedError, match=r"limits\.clients"):
                clients[0].status()
        clients.pop().close()
        until(lambda: pool.client.status()["clients"] < LIMITS["clients"])
        assert clients[0].status()["ready"]


def start_client(address, body):
    head = "import sys, time, numpy\nfrom trtpool import PoolClient\nfrom tests.pool.hooks import Act, job\n"
    code = f"{head}client = PoolClient({address!r})\n{body}"
    return subprocess.Popen([sys.executable, "-c", code], env=environment(), stdout=subprocess.PIPE)


def test_a_killed_clients_jobs_and_memory_are_released(pool, address):
    pids = [pool.process.pid, *pool.workers()]
    until(lambda: pool.client.status()["clients"] == 1 and not any(map(segments, pids)))
    tag = 9000 + address.startswith("tcp")
    body = f"""
client.submit(job(Act.HOLD, {tag}, rows=5000), model="m")
for _ in range(5): client.submit(job(Act.NOTE, rows=5000), model="m")
time.sleep(100)"""
    with start_client(address, body) as process:
        try:
            holder(pool.folder, tag)
            queued(pool, 5)
        finally:
            process.kill()
    queued(pool, 0)
    assert all(map(segments, pids)), "the running job still needs its memory"
    (pool.folder / f"release-{tag}").touch()
    until(lambda: not any(map(segments, pids)), 10)
    assert pool.notes() == []
    assert pool.workers() == pids[1:]


@contextlib.contextmanager
def frozen_client(pool, address):
    """It has more results waiting than a socket holds. They must all be right once it thaws."""
    body = """
futures = [client.submit(numpy.full((500, 4), n), model="m") for n in range(100)]
print(all((future.result()["y"] == 2 * n + 1).all() for n, future in enumerate(futures)))"""
    held = pool.hold()
    with start_client(address, body) as process:
        try:
            queued(pool, 100)
            os.kill(process.pid, signal.SIGSTOP)
            held.finish()
            queued(pool, 0)
            yield
        finally:
            os.kill(process.pid, signal.SIGCONT)
        assert process.stdout.read() == b"True\n"


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(pool, address):
    with frozen_client(pool, address):
        assert_right(pool.client.submit(x := rows(1), model="m"), x)


def test_a_pool_that_shuts_down_waits_for_a_slow_reader(serve):
    pool = serve(lanes=1)
    with frozen_client(pool, pool.address):
        pool.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            pool.process.wait(1)
    assert pool.process.wait(PATIENCE) == 0


def test_replies_are_read_while_a_send_waits(pool):
    """Jobs just small enough to travel inline fill the socket in both directions."""
    x, done = rows(1, 3, 36, 36), threading.Event()

    def jobs():
        for _ in range(600):
            done.wait(0.001)
            yield x

    def work():
        with PoolClient(pool.address) as client:
            if all(np.array_equal(result["y"], -x) for result in client.map(jobs(), model="wide")):
                done.set()

    threading.Thread(target=work, daemon=True).start()
    assert done.wait(15)


def test_a_pause_in_map_does_not_time_out_finished_jobs(pool):
    held, x = pool.hold(), rows(1000)

    def jobs():
        yield from [x] * 100
        held.release()
        time.sleep(3.5)

    with PoolClient(pool.address) as client:
        assert len(list(client.map(jobs(), model="m", timeout=3))) == 100


def test_map_gives_its_results_before_the_error_of_its_source(pool):
    def jobs():
        yield from (np.full((1, 4), n) for n in range(10))
        held.release()
        raise OSError("the disk is gone")

    async def main():
        async with AsyncPoolClient(pool.address) as client:
            async for result in client.map(jobs(), model="m"):
                results.append(result)

    results = []
    for run in (lambda: results.extend(pool.client.map(jobs(), model="m")), lambda: asyncio.run(main())):
        held = pool.hold()
        results.clear()
        with pytest.raises(OSError, match="disk"):
            run()
        assert [result["y"][0, 0] for result in results] == [2 * n + 1 for n in range(10)]


def test_map_holds_back_no_result_from_a_slow_source(pool):
    taken = []

    def frames():
        for number in range(6):
            taken.append(number)
            done = pool.stats()["jobs_ok"]
            yield rows(1)
            until(lambda done=done: pool.stats()["jobs_ok"] > done)
            time.sleep(0.01)

    with PoolClient(pool.address) as client:
        assert all(len(taken) <= number + 2 for number, _ in enumerate(client.map(frames(), model="m")))


def test_a_forked_child_is_told_that_a_job_is_its_parents(pool):
    held = pool.hold()
    if not (child := os.fork()):
        try:
            held.future.result()
        finally:
            os._exit(not isinstance(sys.exception(), UnavailableError))
    assert os.waitpid(child, 0)[1] == 0
    held.finish()


def test_asyncio_time_outs_and_cancelling(pool, address):
    async def main():
        async with AsyncPoolClient(address) as client:
            with pytest.raises(DeadlineError):
                await client.infer(job(Act.NOTE), model="m", timeout=0.05)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.infer(job(Act.NOTE), model="m"), 0.05)
            await asyncio.to_thread(queued, pool, 0)

    held = pool.hold()
    asyncio.run(main())
    held.finish()
    assert pool.notes() == []


def test_closing_waits_for_jobs_unless_told_not_to(pool, address):
    async def main():
        async with AsyncPoolClient(address) as client:
            futures = [client.submit(np.full((1, 4), n), model="m") for n in range(400)]
        return [(await future)["y"][0, 0] for future in futures]

    assert asyncio.run(main()) == [2 * n + 1 for n in range(400)]
    with PoolClient(address) as client:
        future = client.submit(x := rows(5000), model="m")
    assert future.done()
    assert_right(future, x)

    held = pool.hold(client := PoolClient(address))
    client.close(wait=False)
    held.release()
    assert isinstance(held.future.exception(0), UnavailableError)
    with pytest.raises(UnavailableError, match="closed"):
        client.status()

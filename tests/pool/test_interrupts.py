"""Ctrl-C at every point of a call."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

from tests import models
from tests.models import rows
from tests.pool.serving import PATIENCE, run
from trtpool import PoolClient

X = rows(1, 3, 64, 64)


def let_another_thread_read(client):
    reading = threading.Event()

    def read():
        with client._session.reader._turn:
            reading.set()
            time.sleep(0.02)

    threading.Thread(target=read).start()
    reading.wait()


USES = {
    "follow": lambda client: client.submit(X).result(),
    "infer": lambda client: client.infer(X),
    "submit": lambda client: client.submit(X, timeout=PATIENCE).result(),
    "map": lambda client: list(client.map([X] * 3, window=2)),
    "buffer": lambda client: client.buffer(10),
    "status": lambda client: client.status(),
}


@pytest.fixture(scope="module")
def pool(serve_for_module, tmp_path_factory):
    return serve_for_module(models={"wide": models.entry(tmp_path_factory.mktemp("models"), "wide")})


def interrupted(use, client, point):
    """Python runs signal handlers as a function begins, and as a C function returns."""
    points, raised = itertools.count(), []

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            raised.append(True)
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        use(client)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(raised)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Raised in a finalizer.
@pytest.mark.parametrize("use", USES)
def test_a_client_serves_other_threads_and_closes_after_an_interrupt(pool, use):
    def go_on(client):
        assert client._session.reader._needed >= 0  # Or it would read only once a second.
        done = threading.Event()
        future = client.submit(X)
        future.add_done_callback(lambda _: done.set())  # Only the background thread can see to this.
        assert done.wait(10)
        assert_array_equal(future.result()["y"], -X)
        client.close()

    other = ThreadPoolExecutor(1)
    for point in itertools.count():
        client = PoolClient(pool.address)
        client.infer(X)
        if use == "follow":
            let_another_thread_read(client)
        was_interrupted = interrupted(USES[use], client, point)
        other.submit(go_on, client).result(20)
        if not was_interrupted:
            break
    assert point > 20


UNMAPS = """
import mmap, signal, sys, numpy as np, trtpool
signal.signal(signal.SIGALRM, signal.default_int_handler)
with trtpool.PoolClient(sys.argv[1]) as client:
    client.infer(np.ones((1, 4), "f"))
    memory = mmap.mmap(-1, 200 << 20)
    batch = np.ndarray((len(memory) // 16, 4), "f", memory)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        client.infer(batch)
    except KeyboardInterrupt:
        del batch
        memory.close()
    print(client.infer(np.ones((1, 4), "f"))["y"].sum())
"""


def test_a_batch_may_be_unmapped_once_infer_is_interrupted(serve):
    pool = serve(listen=["ipc://pool.sock", "tcp://127.0.0.1:0"])
    result = run(sys.executable, "-c", UNMAPS, pool.tcp)
    assert (result.returncode, result.stdout) == (0, "12.0\n"), result.stderr

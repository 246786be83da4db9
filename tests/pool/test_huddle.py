"""Which cores a worker's threads may use."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import models
from tests.pool.serving import assert_right
from trtpool.worker.huddle import STAY_SECONDS, Huddle

CORES = os.sched_getaffinity(0)


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_threads_gather_on_one_core_and_follow_the_kernel_to_another():
    huddle = Huddle()

    def cores(thread, joins, now):
        thread.submit(huddle.place, joins, now).result()
        return thread.submit(os.sched_getaffinity, 0).result()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        home = cores(first, True, 1)
        assert len(home) == 1
        assert cores(second, True, 1) == home
        assert cores(second, False, 1) == CORES
        assert cores(second, True, 1) == home

        later, other = 1 + 2 * STAY_SECONDS, {min(CORES - home)}
        assert cores(first, True, later) == CORES
        first.submit(os.sched_setaffinity, 0, other).result()
        assert cores(first, True, later) == cores(second, True, later) == other
    assert os.sched_getaffinity(0) == CORES


def test_a_hook_has_every_core_beside_a_model_with_short_batches(serve, devices, tmp_path):
    hooked = models.entry(tmp_path, "affine", after="tests.pool.hooks:count_cores")
    pool = serve(devices=devices, models={"plain": models.entry(tmp_path, "affine"), "hooked": hooked})
    x = models.rows(1)
    for _ in range(5):
        for _ in range(3):
            assert_right(pool.client.submit(x, model="plain"), x)
        assert pool.client.infer(x, model="hooked")["cores"].tolist() == [len(CORES)]

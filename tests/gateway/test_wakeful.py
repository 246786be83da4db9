"""A gateway's event loop polls for a lone caller, but not when it is idle or crowded."""

import asyncio
import selectors

import numpy as np
import pytest

from tests import models
from trtpool import Pool, spin
from trtpool.gateway.wakeful import WakefulClient


class Selector(selectors.EpollSelector):
    sleeps = 0

    def select(self, timeout=None):
        self.sleeps += timeout != 0
        return super().select(timeout)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    model = models.entry(tmp_path_factory.mktemp("wakeful"), "affine")
    with Pool({"devices": "cpu", "models": {"m": model}}) as pool:
        yield pool


@pytest.mark.parametrize(
    ("awake_seconds", "callers", "sleeps"), [(60, 1, False), (0.001, 1, True), (60, 4, True)]
)
def test_whether_the_loop_sleeps_after_a_job(pool, monkeypatch, awake_seconds, callers, sleeps):
    monkeypatch.setattr("trtpool.gateway.wakeful.CROWDED_SECONDS", 60)
    selector, x = Selector(), models.rows(1, 4)

    async def main():
        async with WakefulClient(pool.address) as client:
            for seconds, jobs in ((0, callers), (awake_seconds, 1)):
                monkeypatch.setattr(spin, "SECONDS", seconds)
                for result in await asyncio.gather(*(client.infer(x) for _ in range(jobs))):
                    np.testing.assert_array_equal(result["y"], 2 * x + 1)
            before = selector.sleeps
            await asyncio.sleep(0.3)
            return selector.sleeps > before

    assert asyncio.run(main(), loop_factory=lambda: asyncio.SelectorEventLoop(selector)) == sleeps

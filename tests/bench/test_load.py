import collections
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest

from trtpool.bench.load import MAX_REASONS, WARM_JOBS, Load
from trtpool.bench.pace import Pacer
from trtpool.errors import DeadlineError, InputError, JobError, PoolError


def scripted(jobs, meter):
    for job in jobs:
        meter.record(*job)


def test_only_good_jobs_that_end_in_the_window_count():
    inside = [(10 - ms / 1e3, 4, None, 10.0) for ms in range(1, 101)]
    outside = [(1.0, 4, None, 8.9), (1.0, 4, None, 11.0), (9.5, 4, "broken", 10.0)]
    with Load([partial(scripted, inside[:50] + outside), partial(scripted, inside[50:] + outside)]) as load:
        result = load.finish(9, 11)
    assert (result.jobs, result.jobs_per_s, result.rows_per_s) == (100, 50, 200)
    assert (result.p50_ms, result.p99_ms) == pytest.approx((50.5, 99.01))
    assert result.failures == {"broken": 2}


def test_endless_kinds_of_failure_take_bounded_room():
    with Load([partial(scripted, [(0.0, 1, f"JobError: {n}") for n in range(500)])]) as load:
        result = load.finish(0, 1)
    assert (len(result.failures), result.failures["JobError"]) == (MAX_REASONS + 1, 500 - MAX_REASONS)
    assert (result.jobs, result.p50_ms) == (0, None)


def refuse(meter):
    raise InputError("no such thing")


def slip(meter):
    return {}["typo"]


def die(meter):
    os._exit(3)


def hang(meter):
    time.sleep(60)


def hang_later(meter):
    scripted([(0.0, 1)] * WARM_JOBS, meter)
    hang(meter)


@pytest.mark.parametrize(
    ("driver", "error", "words"),
    [(refuse, InputError, "no such thing"), (slip, PoolError, "typo"), (die, PoolError, "died")],
)
def test_a_broken_driver_is_reported(driver, error, words):
    with pytest.raises(error, match=words), Load([driver]):
        pass


@pytest.mark.parametrize("driver", [hang, hang_later])
def test_a_stuck_driver_is_ended(driver):
    load = Load([driver], patience=1)
    with pytest.raises(DeadlineError), load:
        load.finish(0, 1)
    with pytest.raises(ProcessLookupError):
        os.kill(load.pids[0], 0)


class Notebook:
    """Runs until `jobs` have been sent."""

    def __init__(self, jobs):
        self.left, self.records = jobs, []

    @property
    def running(self):
        return self.left > 0

    def record(self, started, rows, failure):
        self.records.append((started, failure))


def test_closed_loop_holds_its_concurrency_and_accounts_for_every_job():
    notebook, out = Notebook(200), []

    def work(number):
        time.sleep(0.001)
        if number % 10 == 1:
            raise JobError("late")
        return number

    def submit(number):
        notebook.left -= 1
        if number % 10 == 0:
            raise InputError("early")
        out.append(number + 1 - len(notebook.records))
        return threads.submit(work, number)

    with ThreadPoolExecutor(16) as threads:
        Pacer(notebook, submit, 1, lambda number, result: "wrong" if result % 10 == 2 else None).closed_loop(
            5
        )
        outcomes = collections.Counter(failure for _, failure in notebook.records)
    assert outcomes == {None: 140, "InputError: early": 20, "JobError: late": 20, "wrong": 20}
    assert 1 < max(out) <= 5


def test_open_loop_times_jobs_from_when_they_were_due():
    notebook = Notebook(400)

    def submit(number):
        notebook.left -= 1
        time.sleep(0.5 if number == 0 else 0)
        future = Future()
        future.set_result(None)
        return future

    Pacer(notebook, submit, 1).open_loop(2000)
    due = [started for started, _ in notebook.records]
    assert due[-1] - due[0] == pytest.approx(0.2, rel=0.35)

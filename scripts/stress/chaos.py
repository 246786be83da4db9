"""Kill and freeze workers, break their CUDA contexts and kill clients, evenly over a number of jobs."""

import collections
import os
import random
import signal
import statistics
import time

from scripts.stress import faults
from scripts.stress.trial import Trial

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
CLIENT_KILL = "client kill"


def run(trial: Trial, jobs: int, plan: dict[str, int], hang: float) -> None:
    """`plan` has the number of faults of each kind. The run goes on until they and the jobs are done."""
    chance = random.Random(trial.options.seed)
    schedule = [kind for kind, count in plan.items() for _ in range(count)]
    chance.shuffle(schedule)
    recoveries = collections.defaultdict(list)
    trial.start_load()
    for index, kind in enumerate(schedule, 1):
        _reach(trial, jobs * index // (len(schedule) + 1))
        print(f"{kind} at job {trial.counts()['submitted']:,}", flush=True)
        if kind == CLIENT_KILL:
            victim = trial.start_client()
            trial.wait_for("a new client's first answer", victim.has_answers)
            time.sleep(chance.uniform(0, 0.05))
            trial.retire(victim, kill=True)
        else:
            recoveries[kind].append(_strike(trial, kind, chance, hang))
    _reach(trial, jobs)
    for kind, times in recoveries.items():
        print(f"{len(times)} x {kind}: the worker was back after {summary(times)}")
    print(f"{plan[CLIENT_KILL]} x {CLIENT_KILL}")


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s (median), {max(times):.2f} s at worst"


def _reach(trial: Trial, jobs: int) -> None:
    while (sent := trial.counts()["submitted"]) < jobs:
        trial.wait_for("any more jobs to end", lambda: trial.counts()["submitted"] > sent)
        trial.run_for(0.02)


def _strike(trial: Trial, kind: str, chance: random.Random, hang: float) -> float:
    """Returns the seconds until the pool has all its workers again."""
    trial.wait_for("all workers to be ready", lambda: trial.is_whole(trial.client.status()))
    trial.take_reading()
    before = trial.worker_pids()
    struck = time.monotonic()
    if kind == faults.ILLEGAL_ADDRESS:
        (trial.pool.folder / kind).touch()
    else:
        os.kill(chance.choice(sorted(before)), SIGNALS[kind])
    patience = hang + trial.options.patience
    trial.wait_for(f"a worker to come back after a {kind}", lambda: trial.has_replaced(before), patience)
    return time.monotonic() - struck

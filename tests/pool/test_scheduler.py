"""The scheduler alone, with time and workers played by the test."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from trtpool.errors import DeadlineError, JobError, PoolError, WorkerCrashError
from trtpool.supervisor.backlog import RESERVED_TURN
from trtpool.supervisor.jobs import Form, Job, Station
from trtpool.supervisor.scheduler import MAX_STRIKES, Scheduler

SIZES = {"split": (1, 2, 4, 8), "merged": (1, 2, 3, 4), "alone": (1,)}
KEYS = [("a", 0), ("b", 0), ("padded", 32), ("padded", 64)]
PICK = st.integers(0, 99)

_ids = itertools.count()


def make_job(model="split", rows=1, client=0, key=KEYS[0], now=0.0, deadline=None, priority=0):
    limit = 0 if model == "alone" else SIZES[model][-1]
    form = Form(model, key, rows if limit else 1, limit, split=model == "split")
    return Job(client, next(_ids), form, (), now, deadline, priority)


def make_station(credits=1):
    return Station(credits, dict.fromkeys(SIZES, credits))


def pick(items, number):
    return items[number % len(items)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler, self.now = Scheduler(SIZES), 0.0
        self.jobs, self.ended = [], set()
        self.held = []
        """(station, batch): the test's own ledger."""
        self.poison, self.excused = set(), set()
        self.lone_deaths = Counter()
        """For each job that has lost a worker, how often it was alone there."""

    @initialize(credits=st.lists(st.integers(1, 4), min_size=1, max_size=3))
    def start(self, credits):
        self.scheduler.stations += map(make_station, credits)

    @rule(
        model=st.sampled_from(list(SIZES)),
        rows=st.lists(st.integers(1, 20), min_size=1, max_size=4),
        client=st.integers(0, 2),
        key=st.sampled_from(KEYS),
        timeout=st.none() | st.sampled_from([0, 0.5, 3]),
        priority=st.integers(-1, 1),
        is_poison=st.integers(0, 7).map(lambda n: n == 7),
    )
    def submit(self, model, rows, client, key, timeout, priority, is_poison):
        for count in rows:
            deadline = None if timeout is None else self.now + timeout
            self.jobs.append(make_job(model, count, client, key, self.now, deadline, priority))
            self.scheduler.submit(self.jobs[-1])
        if is_poison:
            self.poison.add(self.jobs[-1])

    @rule(seconds=st.sampled_from([0, 0.01, 1]))
    def dispatch(self, seconds):
        self.now += seconds
        for station, batch in self.scheduler.dispatch(self.now):
            self.held.append((station, batch))
            forms = [part.job.form for part in batch.parts]
            assert station.open
            assert {(form.model, form.key[0]) for form in forms} == {(batch.model, forms[0].key[0])}
            assert batch.rows == sum(part.rows for part in batch.parts)
            assert batch.rows <= forms[0].limit or (len(forms) == 1 and not forms[0].split)
            for part in batch.parts:
                assert part.rows > 0
                assert part.job.form.split or part.rows == part.job.form.rows
                assert part.job.error is None
                assert (
                    part.job.deadline is None or part.job.deadline >= self.now or part.job in self.lone_deaths
                )

    @precondition(lambda self: self.held)
    @rule(which=PICK, failing=st.none() | PICK)
    def complete(self, which, failing):
        station, batch = pick(self.held, which)
        if any(part.job in self.poison for part in batch.parts):
            self.bury(station)
            return
        self.held.remove((station, batch))
        outcomes = [(part.job.id, part.first) for part in batch.parts]
        if failing is not None:
            outcomes[failing % len(outcomes)] = JobError()
            self.excused.add(pick(batch.parts, failing).job)
        self.scheduler.complete(station, batch, outcomes, self.now)

    @precondition(lambda self: self.jobs)
    @rule(which=PICK, error=st.sampled_from([PoolError, DeadlineError]))
    def cancel_or_time_out(self, which, error):
        job = pick(self.jobs, which)
        self.excused.add(job)
        self.scheduler.fail(job, error())

    @precondition(lambda self: self.scheduler.stations)
    @rule(which=PICK, is_reaped=st.booleans())
    def kill(self, which, is_reaped):
        station = pick(self.scheduler.stations, which)
        station.open = False
        if is_reaped:
            self.bury(station)

    def bury(self, station):
        parts = [part for owner, batch in self.held if owner is station for part in batch.parts]
        self.lone_deaths.update({part.job: int(len(parts) == 1) for part in parts})
        self.held = [(owner, batch) for owner, batch in self.held if owner is not station]
        self.scheduler.lose(station, "killed")

    @precondition(lambda self: len(self.scheduler.stations) < 3)
    @rule(credits=st.integers(1, 4))
    def replace_a_worker(self, credits):
        self.scheduler.stations.append(make_station(credits))

    @precondition(lambda self: any(job.results for job in self.scheduler.waiting()))
    @rule()
    def lose_every_worker_after_a_reload(self):
        for station in list(self.scheduler.stations):
            self.bury(station)
        self.jobs_end_once_and_only_when_no_worker_holds_them()
        old, self.scheduler = self.scheduler, Scheduler(SIZES)
        for job in sorted(old.evacuate(), key=lambda job: job.id):  # Ties come in no repeatable order.
            self.scheduler.submit(job)
            assert not job.results, "rows from the old model would be mixed with the new one's"
        assert old.is_idle
        self.replace_a_worker(2)

    @invariant()
    def jobs_end_once_and_only_when_no_worker_holds_them(self):
        running = {part.job for _, batch in self.held for part in batch.parts}
        while self.scheduler.finished:
            job = self.scheduler.finished.pop()
            assert job not in self.ended
            self.ended.add(job)
            self.check_ending(job)
        alive = running | self.scheduler.waiting()
        assert alive == set(self.jobs) - self.ended

    def check_ending(self, job):
        if job.error is None:
            done = [row for first, rows, _ in sorted(job.results) for row in range(first, first + rows)]
            assert done == list(range(job.form.rows))
            assert all(outcome == (job.id, first) for first, _, outcome in job.results)
        elif isinstance(job.error, WorkerCrashError):
            assert self.lone_deaths[job] >= MAX_STRIKES
        else:
            assert job in self.excused or (isinstance(job.error, DeadlineError) and job.deadline is not None)

    @invariant()
    def no_worker_gets_more_than_it_has_slots_and_lanes_for(self):
        for station in self.scheduler.stations:
            models = Counter(batch.model for owner, batch in self.held if owner is station)
            assert models.total() <= station.credits + len(SIZES) - 1
            assert all(count <= station.lanes[model] for model, count in models.items())

    def teardown(self):
        """Whatever has happened, working workers bring every job to its end."""
        for station in [station for station in self.scheduler.stations if not station.open]:
            self.bury(station)
        for _ in range(10_000):
            if not self.scheduler.stations:
                self.replace_a_worker(2)
            self.dispatch(0.01)
            if not self.held:
                break
            self.complete(0, None)
            self.jobs_end_once_and_only_when_no_worker_holds_them()
        self.jobs_end_once_and_only_when_no_worker_holds_them()
        assert self.scheduler.is_idle
        assert self.ended == set(self.jobs)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=200, stateful_step_count=50)


def batches_of(jobs, stations=1, credits=1):
    """Runs the jobs, oldest batch first. Returns (station, batch) in the order of their starts."""
    scheduler, started = Scheduler(SIZES), []
    scheduler.stations += [make_station(credits) for _ in range(stations)]
    for job in jobs:
        scheduler.submit(job)
    started += scheduler.dispatch(0.0)
    for station, batch in started:  # The list grows as it is read.
        scheduler.complete(station, batch, [None] * len(batch.parts), 0.0)
        started += scheduler.dispatch(0.0)
    assert len(scheduler.finished) == len(jobs)
    return started


def order_of(jobs):
    return [part.job for _, batch in batches_of(jobs) for part in batch.parts]


def test_a_greedy_client_cannot_starve_another():
    for model, key in itertools.product(SIZES, KEYS):
        greedy = [make_job(model, client="greedy") for _ in range(500)]
        modest = make_job(model, client="modest", key=key)
        order = order_of([*greedy, modest])
        assert order.index(modest) <= SIZES[model][-1]
        assert [job for job in order if job is not modest] == greedy


def test_one_huge_job_cannot_starve_a_small_one():
    small = make_job(client="modest")
    assert order_of([make_job(rows=5000, client="greedy"), small]).index(small) <= 2


def test_a_higher_priority_goes_first_and_a_lower_one_still_moves():
    low, high = ([make_job("alone", priority=priority) for _ in range(200)] for priority in (-1, 1))
    early = order_of([*low, *high])[: 10 * RESERVED_TURN]
    assert early[0] is high[0]
    assert 5 <= sum(job in low for job in early) <= 10


def test_a_saturated_model_leaves_room_for_another():
    scheduler = Scheduler(SIZES)
    scheduler.stations.append(make_station(4))
    scheduler.submit(make_job(rows=5000))
    assert list(scheduler.dispatch(0.0))
    scheduler.submit(make_job("alone"))
    assert [batch.model for _, batch in scheduler.dispatch(0.0)] == ["alone"]


def test_one_job_uses_every_worker():
    assert len({station for station, _ in batches_of([make_job(rows=64)], stations=4, credits=2)}) == 4

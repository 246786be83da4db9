"""A seat with real child processes, on a clock that the test moves."""

import time

import msgpack
import pytest

from tests.pool.serving import until
from trtpool import DeviceError, protocol
from trtpool.supervisor import children
from trtpool.supervisor.loop import Loop


def fail(channel):
    raise DeviceError("the GPU has fallen off the bus")


def dawdle(channel):
    time.sleep(1000)


def work(channel):
    channel.send_now(msgpack.packb((protocol.READY,)))
    time.sleep(1000)


class Seat(children.Seat):
    def __init__(self, main):
        self.loop, self.main = Loop(), main
        super().__init__(self.loop, "worker", "plain", start_seconds=500)

    def body(self):
        return self.main, ()

    def settle(self, now):
        """Stay at `now` until the child is ready or gone."""

        def step():
            self.loop.poll(0)
            self.tend(now)
            return self.state not in ("starting", "stopping")

        until(step)


@pytest.fixture
def seat():
    seat = Seat(fail)
    yield seat
    seat.stop(0)
    seat.kill("the test is over")
    seat.settle(0)


def test_failed_starts_back_off_and_retire_but_a_death_at_work_does_not(seat):
    now, pauses = 0.0, []
    for _ in range(children.RETIRE_AFTER_FAILURES):
        assert seat.state != "retired"
        seat.settle(began := now)
        while not seat.pid:
            seat.main = work if seat.state == "retired" else fail
            state, now = seat.state, now + 0.25
            seat.tend(now)
        pauses.append(now - began)
    assert (state, pauses) == ("retired", [0.25, 0.5, 1, 2, 60])
    assert isinstance(seat.error, DeviceError)

    seat.settle(now)
    assert (seat.state, seat.failures) == ("ready", 0)
    seat.kill("hung")
    seat.settle(now)
    assert (seat.state, seat.failures, str(seat.error)) == ("ready", 0, "hung")


def test_a_slow_start_is_given_its_time_and_no_more(seat):
    seat.main = dawdle
    for now in (0, 499):
        seat.tend(now)
        assert seat.state == "starting"
    seat.settle(500)
    assert "timeouts.start" in str(seat.error)

"""A CUDA stream whose calls are cheap even with many threads at work.

Queueing work takes a few microseconds. Bindings release the GIL around each such call, and getting it
back from another lane then costs ten times as much. `ctypes.PyDLL` makes the call and keeps the GIL.
"""

import ctypes
from ctypes import c_float, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from typing import Any

from trtpool.backends.base import Timing
from trtpool.backends.cuda import CudaDevice, check, cu

_SIGNATURES = {
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemHostGetFlags": (c_void_p, c_void_p),
    "cuMemsetD8Async": (c_void_p, c_ubyte, c_size_t, c_void_p),
    "cuStreamSetAttribute": (c_void_p, c_uint, c_void_p),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
}
_PRIORITY = int(cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PRIORITY)

STARTED, COPIED, COMPUTED = range(3)
BRIEF_SECONDS = 0.001
"""For a graph that computes for less than this, a change of priority costs more than it gains."""


@cache
def _driver() -> Any:
    driver = ctypes.PyDLL("libcuda.so.1")
    for name, arguments in _SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver


def _check(status: int) -> None:
    if status:
        check((cu.CUresult(status),))


class Stream:
    """It also times a batch: `mark` each of its first three moments, and `wait` marks the end."""

    def __init__(self, urgent: bool, siblings: list["Stream"]) -> None:
        """Unless it is urgent, it joins `siblings`: the ranked streams of one model."""
        normal, highest = check(cu.cuCtxGetStreamPriorityRange())
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(check(cu.cuStreamCreateWithPriority(flags, highest if urgent else normal)))
        self._marks = [int(check(cu.cuEventCreate(0))) for _ in range(4)]
        self._wakeup = int(check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)))
        self._device, self._waiting = CudaDevice.current, CudaDevice.current.waiting
        self._device.has_urgent_work |= urgent
        self._priorities = range(0) if urgent else range(highest + 1, normal + 1)
        self._priority = (c_int * 16)(normal)  # A CUstreamAttrValue.
        self._siblings, self._age, self._is_brief = siblings, 0, False
        if self._priorities:
            siblings.append(self)
        self._driver = _driver()
        self._milliseconds, self._flags = c_float(), c_uint()

    def copy(self, target: int, source: int, nbytes: int, host: int = 0) -> None:
        """`host` is whichever of the two addresses may not be page-locked, which makes a copy block."""
        if not nbytes:
            return
        if host and self._driver.cuMemHostGetFlags(ctypes.addressof(self._flags), host):
            check(cu.cuMemcpyAsync(target, source, nbytes, self.handle))
        else:
            _check(self._driver.cuMemcpyAsync(target, source, nbytes, self.handle))

    def zero(self, target: int, nbytes: int) -> None:
        if nbytes:
            _check(self._driver.cuMemsetD8Async(target, 0, nbytes, self.handle))

    def launch(self, graph: int) -> None:
        if self._priorities:
            self._take_turn()
        _check(self._driver.cuGraphLaunch(graph, self.handle))

    def _take_turn(self) -> None:
        """Each graph ranks below the one before it, and starts over at the top when the ranks run out.

        Graphs of equal rank end together, and the GPU then idles while all their callers prepare more.
        One that has been overtaken by a whole round of later ones is waited for.
        """
        self._device.turn = turn = self._device.turn + 1 if self._waiting else 0
        for other in self._siblings:
            other._age = 0 if other is self else other._age + 1
            if other._age > len(self._siblings) and other in self._waiting:
                _check(self._driver.cuStreamWaitEvent(self.handle, other._marks[COMPUTED], 0))
        priority = self._priorities[0 if self._is_brief else turn % len(self._priorities)]
        if priority != self._priority[0]:
            self._priority[0] = priority
            _check(self._driver.cuStreamSetAttribute(self.handle, _PRIORITY, self._priority))

    def mark(self, moment: int) -> None:
        _check(self._driver.cuEventRecord(self._marks[moment], self.handle))

    def before_download(self) -> None:
        """Streams share the GPU's copy queues: a copy waiting there for its model can delay urgent ones."""
        if self._waiting and self._device.has_urgent_work:
            self.wait()

    def wait(self) -> None:
        """A thread that sleeps here wakes late. A lone batch always spins, since the GPU would sit idle."""
        self.mark(-1)
        event = self._marks[-1]
        if self._waiting and not self._device.spins:
            _check(self._driver.cuEventRecord(event := self._wakeup, self.handle))
        self._waiting.add(self)
        try:
            check(cu.cuEventSynchronize(event))
        finally:
            self._waiting.discard(self)
        # A fault in another lane ends this one's work too. Results count only if the context outlived them.
        _check(self._driver.cuEventQuery(event))

    def timing(self) -> Timing:
        timing = Timing(self._seconds(STARTED), self._seconds(COPIED), self._seconds(COMPUTED))
        self._is_brief = timing.compute < BRIEF_SECONDS
        return timing

    def _seconds(self, stage: int) -> float:
        result = ctypes.addressof(self._milliseconds)
        failed = self._driver.cuEventElapsedTime(result, self._marks[stage], self._marks[stage + 1])
        return 0.0 if failed else self._milliseconds.value / 1000

"""CUDA graphs whose kernels run strictly one after the other.

From Hopper on, a kernel may be launched while the one before it still runs (programmatic dependent
launch), and must then itself wait for its inputs. With TensorRT-RTX that gives wrong answers once
another stream shares the GPU. In a graph, the early launch can be undone.
"""

from collections.abc import Callable
from typing import Any

from trtpool.backends.cuda import check, cu


def capture(stream: int, enqueue: Callable[[], bool]) -> int:
    """An executable graph of what `enqueue` puts on the stream; 0 if that cannot be captured."""
    check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    enqueued = enqueue()
    failed, graph = cu.cuStreamEndCapture(stream)
    if failed:
        return 0
    try:
        return int(check(cu.cuGraphInstantiate(_in_strict_order(graph), 0))) if enqueued else 0
    finally:
        cu.cuGraphDestroy(graph)


def _in_strict_order(graph: Any) -> Any:
    if count := check(cu.cuGraphGetEdges(graph, 0))[-1]:
        for before, after, edge in zip(*check(cu.cuGraphGetEdges(graph, count))[:3], strict=True):
            if edge.type:
                check(cu.cuGraphRemoveDependencies(graph, [before], [after], [edge], 1))
                check(cu.cuGraphAddDependencies(graph, [before], [after], None, 1))
    return graph

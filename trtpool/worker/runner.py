"""Turn the parts in a batch's message into arrays, run them, and word the outcome of each."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trtpool import errors, payload
from trtpool.backends.base import Lane, Timing
from trtpool.errors import DeviceError, InputError, JobError, PoolError
from trtpool.protocol import Block
from trtpool.spec import ModelSpec
from trtpool.tensors import Layout, Tensors, parse_layout
from trtpool.worker.batcher import Batcher
from trtpool.worker.memory import Segments

if TYPE_CHECKING:
    from trtpool.worker.stages import Stages

WirePart = tuple[bytes, bytes | Block, Block | None, int, int]
Outcome = tuple[bytes | None, Any]

MAX_INLINE_RESULT = 2**31


class Runner:
    """One lane of one model."""

    def __init__(self, spec: ModelSpec, lane: Lane, batcher: Batcher, stages: "Stages | None") -> None:
        self._spec, self._lane, self._batcher, self._stages = spec, lane, batcher, stages

    def run(self, parts: Sequence[WirePart], segments: Segments) -> tuple[Timing, list[Outcome]]:
        started = time.perf_counter()
        outcomes = self._run(parts, segments)
        if self._stages or outcomes[-1][0] is None:
            return Timing(0.0, time.perf_counter() - started, 0.0), outcomes
        return self._lane.timing(), outcomes

    def _run(self, parts: Sequence[WirePart], segments: Segments) -> list[Outcome]:
        outcomes: list[Outcome] = [(None, None)] * len(parts)

        def allocate(index: int, layout: Layout) -> Tensors:
            outcomes[index], arrays = self._place_result(parts[index], layout, segments)
            return arrays

        try:
            inputs = [self._read(part, segments) for part in parts]
            if self._stages is None:
                self._batcher.run(inputs, allocate)
                return outcomes
            from trtpool.worker.stages import Job

            results = self._stages.run([Job(job, part[3]) for job, part in zip(inputs, parts, strict=True)])
            for index, result in enumerate(results):
                if isinstance(result, PoolError):
                    outcomes[index] = None, errors.to_wire(result)
                else:
                    for name, array in allocate(index, Layout.of(result)).items():
                        array[...] = result[name]
            return outcomes
        except DeviceError:
            raise
        except PoolError as error:
            if len(parts) == 1:
                return [(None, errors.to_wire(error))]
            return [self._run([part], segments)[0] for part in parts]  # Only the job at fault may fail.

    def _read(self, part: WirePart, segments: Segments) -> Any:
        wire, data, _, first, rows = part
        layout = parse_layout(wire)
        buffer = data if isinstance(data, bytes) else segments.view(data)
        tensors = layout.views(buffer)
        if self._spec.split and rows != layout.fields[0].shape[0]:
            tensors = {name: array[first : first + rows] for name, array in tensors.items()}
        if self._spec.takes_pictures:
            return payload.read_pictures(tensors[layout.fields[0].name], buffer)
        return tensors

    def _place_result(self, part: WirePart, layout: Layout, segments: Segments) -> tuple[Outcome, Tensors]:
        """A result goes straight into its job's block if there is one that holds it, else into the reply."""
        wire, _, block, first, rows = part
        total = parse_layout(wire).fields[0].shape[0] if self._spec.split else rows
        whole = layout if rows == total else layout.with_rows(total)
        if block and whole.nbytes <= block[2]:
            arrays = whole.views(segments.view(block))
            if rows != total:
                arrays = {name: array[first : first + rows] for name, array in arrays.items()}
            return (whole.wire, None), arrays
        if whole.nbytes > MAX_INLINE_RESULT:
            kind = InputError if self._spec.split else JobError
            raise kind(
                f"the result would take {whole.nbytes} bytes, more than {MAX_INLINE_RESULT}; send fewer rows"
            )
        data = bytearray(layout.nbytes)
        return (whole.wire, data), layout.views(data)

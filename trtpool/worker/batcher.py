"""Run several jobs' tensors as one batch on one lane, and hand each job its own rows."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtpool.backends.base import Lane
from trtpool.errors import JobError
from trtpool.spec import ModelSpec, Shape
from trtpool.tensors import Array, Layout, Tensors, as_array, convert, layout_of

Allocate = Callable[[int, Layout], Tensors]
"""Given a job's place in the batch and the layout of its result, returns the arrays to fill."""


@dataclass(frozen=True)
class Padding:
    """How `pad:` lengthens axis 1."""

    values: dict[str, float]
    """The inputs to pad, and with what."""
    trimmed: frozenset[str]
    """The outputs whose axis 1 follows the inputs' length."""


class Batcher:
    def __init__(self, spec: ModelSpec, lane: Lane, padding: Padding | None = None) -> None:
        self._spec, self._lane, self._padding = spec, lane, padding
        self._dtypes = {output.name: output.dtype for output in spec.outputs}
        self._profiles = range(max(len(tensor.ranges) for tensor in spec.inputs))

    def run(self, jobs: Sequence[Tensors], allocate: Allocate) -> None:
        """The jobs are already checked, and fit one batch together."""
        if self._spec.merge:
            self._run_rows(jobs, allocate)
            return
        for index, job in enumerate(jobs):
            shapes = self._launch({name: array.shape for name, array in job.items()}, [job])
            layout = layout_of(tuple((name, self._dtypes[name], shape) for name, shape in shapes.items()))
            self._lane.deliver({name: [(0, array)] for name, array in allocate(index, layout).items()})

    def _run_rows(self, jobs: Sequence[Tensors], allocate: Allocate) -> None:
        lead = next(iter(self._padding.values if self._padding else jobs[0]))
        sizes = [job[lead].shape[: 2 if self._padding else 1] for job in jobs]
        rows = sum([size[0] for size in sizes])
        if self._padding:
            jobs = [self._pad(jobs, rows, max([size[1] for size in sizes]), self._padding)]
        batch, inputs = self._padded_shapes(jobs[0], rows)
        shapes = self._launch(inputs, jobs)
        if strays := [name for name, shape in shapes.items() if shape[:1] != (batch,)]:
            self._lane.fetch()
            raise JobError(
                f"the outputs {strays} do not have one row per input row; set `independent_rows: false`"
            )

        layouts = {size: self._result_layout(shapes, size) for size in set(sizes)}
        targets: dict[str, list[tuple[int, Array]]] = {name: [] for name in shapes}
        row = 0
        for index, size in enumerate(sizes):
            for name, array in allocate(index, layouts[size]).items():
                targets[name].append((row, array))
            row += size[0]
        self._lane.deliver(targets)

    def _launch(self, shapes: Mapping[str, Shape], jobs: Sequence[Tensors]) -> Mapping[str, Shape]:
        self._lane.prepare(shapes)
        for name in shapes:
            self._lane.upload(name, [job[name] for job in jobs])
        return self._lane.execute()

    def _padded_shapes(self, job: Tensors, rows: int) -> tuple[int, dict[str, Shape]]:
        sizes = self._spec.batch_sizes
        for size in sizes[bisect.bisect_left(sizes, rows) :]:
            shapes = {name: (size, *array.shape[1:]) for name, array in job.items()}
            if len(self._profiles) < 2 or any(
                all(tensor.fits(shapes[tensor.name], profile) for tensor in self._spec.inputs)
                for profile in self._profiles
            ):
                return size, shapes
        raise JobError(f"no optimization profile takes {rows} rows of these shapes")

    def _pad(self, jobs: Sequence[Tensors], rows: int, longest: int, padding: Padding) -> Tensors:
        length = self._spec.padded_length(longest)
        merged = {}
        for name, first in jobs[0].items():
            if name not in padding.values:
                merged[name] = np.concatenate([job[name] for job in jobs])
                continue
            merged[name] = padded = np.full(
                (rows, length, *first.shape[2:]), padding.values[name], first.dtype
            )
            row = 0
            for job in jobs:
                array = job[name]
                padded[row : row + len(array), : array.shape[1]] = array
                row += len(array)
        return merged

    def _result_layout(self, shapes: Mapping[str, Shape], size: Shape) -> Layout:
        trimmed = self._padding.trimmed if self._padding else ()
        fields = []
        for name, shape in shapes.items():
            own = size if name in trimmed else size[:1]
            fields.append((name, self._dtypes[name], own + shape[len(own) :]))
        return layout_of(tuple(fields))

    def run_any(self, jobs: Sequence[Tensors]) -> list[Tensors]:
        """For tensors that nobody has checked, such as a hook's: of any types, shapes and numbers of rows."""
        groups: dict[tuple[int, object], list[tuple[int, Tensors]]] = {}
        pieces: list[list[Tensors]] = [[] for _ in jobs]
        for index, job in enumerate(jobs):
            self._spec.check_names(job)
            job = {
                s.name: np.asarray(convert(as_array(s.name, job[s.name]), s), order="C")
                for s in self._spec.inputs
            }
            shapes = {name: array.shape for name, array in job.items()}
            limit = self._spec.check_shapes(shapes)
            groups.setdefault((limit, self._spec.batch_key(shapes)), []).append((index, job))

        for (limit, _), members in groups.items():
            for batch in _chunks(members, limit) if limit else [members]:

                def allocate(place: int, layout: Layout, batch: list[tuple[int, Tensors]] = batch) -> Tensors:
                    pieces[batch[place][0]].append(result := layout.views(bytearray(layout.nbytes)))
                    return result

                self.run([job for _, job in batch], allocate)
        return [
            own[0] if len(own) == 1 else {n: np.concatenate([p[n] for p in own]) for n in own[0]}
            for own in pieces
        ]


def _chunks(members: list[tuple[int, Tensors]], limit: int) -> Iterator[list[tuple[int, Tensors]]]:
    """The same rows, in batches of at most `limit`."""
    batch: list[tuple[int, Tensors]] = []
    room = limit
    for index, job in members:
        start, rows = 0, len(next(iter(job.values())))
        while True:
            end = min(rows, start + room)
            batch.append((index, {name: array[start:end] for name, array in job.items()}))
            room, start = room - (end - start), end
            if not room:
                yield batch
                batch, room = [], limit
            if start == rows:
                break
    if batch:
        yield batch

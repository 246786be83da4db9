"""The scheduler's vocabulary: jobs, their parts, and batches."""

from dataclasses import dataclass, field
from typing import Any

from trtpool.errors import PoolError
from trtpool.spec import BatchKey


@dataclass(slots=True, frozen=True)
class Form:
    """What the scheduler needs to know about jobs of one model and shape."""

    model: str
    key: BatchKey
    rows: int
    limit: int
    """The most rows in one batch; 0 if such jobs run alone."""
    split: bool = False


@dataclass(slots=True, eq=False)
class Job:
    client: Any
    id: int
    form: Form
    request: tuple[Any, ...]
    """(layout, payload, block for the result), which only a worker looks into."""
    arrived: float
    deadline: float | None = None
    priority: int = 0
    nbytes: int = 0
    scheduler: Any = None
    started: float = 0.0
    out: int = 0
    """How many of its parts are with workers. Its memory is in use until this is 0."""
    rows_done: int = 0
    results: list[tuple[int, int, Any]] = field(default_factory=list)
    """(first row, rows, what the worker said) for each finished part."""
    error: PoolError | None = None


@dataclass(slots=True, eq=False)
class Part:
    """Consecutive rows of a job; usually all of them."""

    job: Job
    first: int
    rows: int
    strikes: float = 0.0
    """Workers lost while running nothing but this part."""


@dataclass(slots=True, eq=False)
class Batch:
    model: str
    parts: list[Part]
    rows: int
    started: float


@dataclass(slots=True, eq=False)
class Station:
    """A ready worker, as a ledger of what it holds."""

    credits: int
    """Batches it may hold, beyond the one that every model is always allowed."""
    lanes: dict[str, int]
    """Batches it may hold of each model."""
    batches: list[Batch] = field(default_factory=list)
    open: bool = True
    """False once the worker is known to be dying: it keeps what it holds, but gets no more."""

    def running(self, model: str) -> list[Batch]:
        return [batch for batch in self.batches if batch.model == model]

"""What the supervisor tells a new worker, and what both derive from it."""

from dataclasses import dataclass
from pathlib import Path

from trtpool.backends.driver import Gpu
from trtpool.config import PoolConfig
from trtpool.worker.model import Verdict

GPU_LANES = 4
CPU_LANES = 2


@dataclass(frozen=True)
class Orders:
    number: int
    config: PoolConfig
    gpu: Gpu | None
    threads: int
    verdicts: dict[str, Verdict]
    folder: Path
    """Where the sockets are."""

    @property
    def credits(self) -> int:
        return self.config.lanes or (GPU_LANES if self.gpu else CPU_LANES)

    @property
    def slots(self) -> int:
        """The most batches the worker can hold: its credits all on one model, and one for each other."""
        return self.credits + len(self.config.models) - 1

    def slot_path(self, slot: int) -> Path:
        return self.folder / f"{self.number}.{slot}"


def sink_address(folder: Path) -> str:
    return f"ipc://{folder}/sink"

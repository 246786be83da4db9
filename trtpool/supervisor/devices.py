"""Which devices the `devices:` setting means on this machine."""

import os
from collections.abc import Sequence

from trtpool.backends.driver import Gpu
from trtpool.errors import ConfigError


def choose_devices(wanted: str | Sequence[int], visible: Sequence[Gpu]) -> Sequence[Gpu | None]:
    """None stands for the CPU."""
    if isinstance(wanted, str):
        return visible if wanted == "auto" and visible else [None]
    if all(number < len(visible) for number in wanted):
        return [visible[number] for number in wanted]
    if not visible:
        raise ConfigError(
            f"devices: {list(wanted)}: no GPU is visible; run `trtpool doctor`, or use `devices: cpu`"
        )
    choices = ", ".join(f"{gpu.number} ({gpu.name})" for gpu in visible)
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    note = f"; CUDA_VISIBLE_DEVICES={mask} renumbers them from 0" if mask else ""
    raise ConfigError(f"devices: {list(wanted)}: the visible GPUs are {choices}{note}")

"""How a build reports its progress, and how Ctrl-C stops it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console


class Progress:
    """Hears how a build is going, and ignores it."""

    cancelled = False
    """Set this to stop the builder at its next step."""

    def stage(self, description: str, steps: int | None = None) -> None: ...

    def completed(self, steps: int) -> None: ...


class _Bar(Progress):
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display
        self._task = display.add_task("Starting", total=None)

    def stage(self, description: str, steps: int | None = None) -> None:
        self._display.remove_task(self._task)
        self._task = self._display.add_task(description, total=steps)

    def completed(self, steps: int) -> None:
        self._display.update(self._task, completed=steps)

    def interrupt(self, *signal_and_frame: object) -> None:
        self.cancelled = True  # TensorRT swallows an exception that is raised inside one of its callbacks.
        raise KeyboardInterrupt


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """For the main thread. It draws only on a terminal."""
    console = Console(stderr=True)
    columns = rich.progress.TextColumn("{task.description}", markup=False), rich.progress.BarColumn()
    with rich.progress.Progress(
        *columns,
        rich.progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as display:
        bar = _Bar(display)
        previous = signal.signal(signal.SIGINT, bar.interrupt)
        try:
            yield bar
        finally:
            signal.signal(signal.SIGINT, previous)
            if bar.cancelled:
                raise KeyboardInterrupt

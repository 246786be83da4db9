"""Tell cheaply whether the files that a model was loaded from have changed since."""

import os
from collections.abc import Iterable, Mapping

Stamp = tuple[int, int] | None
Stamps = dict[bytes, Stamp]
"""By path, in bytes: a message cannot hold every name as text."""


def take(paths: Iterable[str | os.PathLike[str]]) -> Stamps:
    return {path: _stamp(path) for path in map(os.fsencode, paths)}


def first_changed(stamps: Mapping[bytes, Stamp]) -> str | None:
    return next((os.fsdecode(path) for path, stamp in stamps.items() if _stamp(path) != stamp), None)


def _stamp(path: bytes) -> Stamp:
    try:
        info = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return info.st_mtime_ns, info.st_size

"""Write a job's tensors or pictures into one buffer, and read pictures back."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from trtpool import linux
from trtpool.errors import InputError
from trtpool.tensors import Array, Layout, Tensors, aligned, layout_of

PARALLEL_BYTES = 4 << 20
"""One core copies about 9 GB/s, less than one GPU takes in. From this size on, several share a copy."""
_COPIERS = min(4, linux.usable_cores())
_PICTURE_COLUMNS = 4


def write_tensors(layout: Layout, tensors: Tensors, buffer: Any) -> None:
    _copy_all([(view, tensors[name]) for name, view in layout.views(buffer).items()], layout.nbytes)


def picture_layout(name: str, count: int) -> Layout:
    """Pictures follow a table of (offset, height, width, channels); a file is (offset, bytes, 0, 0)."""
    return layout_of(((name, "int64", (count, _PICTURE_COLUMNS)),))


def picture_bytes(layout: Layout, pictures: Sequence[Array]) -> int:
    return aligned(layout.nbytes) + sum([aligned(picture.nbytes) for picture in pictures])


def write_pictures(layout: Layout, pictures: Sequence[Array], buffer: Any) -> None:
    table, pairs, offset = [], [], aligned(layout.nbytes)
    for picture in pictures:
        table.append((offset, *picture.shape, 0, 0)[:_PICTURE_COLUMNS])
        pairs.append((np.ndarray(picture.shape, np.uint8, buffer, offset), picture))
        offset += aligned(picture.nbytes)
    np.ndarray(layout.fields[0].shape, np.int64, buffer)[:] = table
    _copy_all(pairs, offset)


def read_pictures(table: Array, buffer: Any) -> list[Array]:
    pictures = []
    for offset, *shape in table.tolist():
        try:
            if min(offset, *shape) < 0:
                raise ValueError
            pictures.append(np.ndarray(shape if shape[2] else shape[:1], np.uint8, buffer, offset))
        except (TypeError, ValueError):
            raise InputError("a picture lies outside its job") from None
    return pictures


def write_bytes(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Each pair is a buffer, and the bytes for it."""
    arrays = [(np.frombuffer(buffer, np.uint8), np.frombuffer(data, np.uint8)) for buffer, data in pairs]
    _copy_all(arrays, sum([len(data) for _, data in arrays]))


def _copy_all(pairs: list[tuple[Array, Array]], nbytes: int) -> None:
    if nbytes < PARALLEL_BYTES or _COPIERS == 1:
        _copy_each(pairs)
        return
    pieces = [piece for target, source in pairs for piece in _cut(target, source)]
    helpers = [_copiers(os.getpid()).submit(_copy_each, pieces[n::_COPIERS]) for n in range(1, _COPIERS)]
    try:
        _copy_each(pieces[::_COPIERS])
    finally:
        for helper in helpers:
            helper.result()


def _cut(target: Array, source: Array) -> list[tuple[Array, Array]]:
    if target.nbytes < PARALLEL_BYTES // _COPIERS:
        return [(target, source)]
    if source.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    step = -(-len(target) // _COPIERS)
    return [
        (target[start : start + step], source[start : start + step]) for start in range(0, len(target), step)
    ]


def _copy_each(pairs: list[tuple[Array, Array]]) -> None:
    for target, source in pairs:
        target[...] = source


@cache
def _copiers(pid: int) -> ThreadPoolExecutor:
    """One pool per process id, since threads do not survive a fork."""
    return ThreadPoolExecutor(_COPIERS - 1, "trtpool-copy")

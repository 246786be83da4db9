"""The protocol's tensors, as raw bytes or as lists of values, to and from NumPy."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from trtpool.errors import InputError
from trtpool.gateway.refusals import TooLargeError
from trtpool.spec import Shape
from trtpool.tensors import MAX_RANK, MAX_TEXT_LENGTH, Array, dtype_of

BYTES = "BYTES"
MAX_STRINGS = 1 << 14
"""Strings are handled one by one in Python, and each is padded to the longest."""

_NUMBERS = {
    "BOOL": "bool",
    **{f"{kind}{bits}".upper(): f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}
_DATATYPES = {name: datatype for datatype, name in _NUMBERS.items()}
_DTYPES = {datatype: dtype_of(name) for datatype, name in _NUMBERS.items()}


def datatype_of(type_name: str) -> str:
    """The protocol's name for one of the pool's types. Text and pictures are BYTES."""
    return _DATATYPES.get(type_name, BYTES)


class Input:
    """A tensor that a request declares, checked before any of its data is read."""

    __slots__ = ("count", "datatype", "dtype", "name", "shape")

    def __init__(self, name: str, datatype: str, shape: Shape) -> None:
        if datatype != BYTES and datatype not in _DTYPES:
            raise InputError(f"input {name!r} has the datatype {datatype!r}; use one of {[*_DTYPES, BYTES]}")
        if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
            raise InputError(f"input {name!r} has the impossible shape {list(shape[: MAX_RANK + 1])}")
        self.name, self.datatype, self.shape = name, datatype, shape
        self.count = math.prod(shape)
        self.dtype = _DTYPES.get(datatype) or np.dtype(object)
        if datatype == BYTES and self.count > MAX_STRINGS:
            raise TooLargeError(f"input {name!r} has {self.count} strings; the limit is {MAX_STRINGS}")

    def check_size(self, nbytes: int) -> None:
        if self.datatype != BYTES and nbytes != (needed := self.count * self.dtype.itemsize):
            raise InputError(f"{self} takes {needed} bytes, but {nbytes} were sent")

    def from_bytes(self, data: bytes | memoryview) -> Array:
        """Numbers are a view of `data`. BYTES become an array of bytes objects."""
        if self.datatype == BYTES:
            return self.from_values(self._split_strings(data))
        self.check_size(len(data))
        return np.ndarray(self.shape, self.dtype, data)

    def from_values(self, values: Sequence[Any]) -> Array:
        """From a flat or nested list. NumPy alone would turn 1.5 into 1, and "1" or None into a float."""
        while (types := set(map(type, values))) == {list}:
            values = list(chain.from_iterable(values))
        if wrong := types - _VALUE_TYPES.get(self.dtype.kind, {int, float}):
            value = next(value for value in values if type(value) in wrong)
            raise InputError(f"{self} cannot hold the value {value!r:.40}")
        if len(values) != self.count:
            raise InputError(f"{self} takes {self.count} values, but {len(values)} were sent")
        try:
            with np.errstate(over="raise"):
                # Straight from Python, too large a value would become a bfloat16 infinity with no error.
                array = np.array(values, np.float32 if self.datatype == "BF16" else self.dtype)
                return array.astype(self.dtype, copy=False).reshape(self.shape)
        except (OverflowError, FloatingPointError):
            raise InputError(f"{self} was sent a value outside its range") from None

    def _split_strings(self, data: bytes | memoryview) -> list[bytes]:
        strings, end = [], 0
        for _ in range(self.count):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            strings.append(bytes(data[start:end]))
        if end != len(data):
            raise InputError(f"{self} takes {self.count} strings, each after its 4-byte little-endian length")
        return strings

    def __str__(self) -> str:
        return f"input {self.name!r} ({self.datatype} {list(self.shape)})"


_VALUE_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {bytes, str}}


def as_text(name: str, strings: Array) -> Array:
    """An array of bytes or str objects as the pool's text type."""
    try:
        texts = [item if type(item) is str else item.decode() for item in strings.flat]
    except UnicodeDecodeError:
        raise InputError(f"input {name!r} must be UTF-8 text: only an `image:` model takes files") from None
    if max(map(len, texts), default=0) > MAX_TEXT_LENGTH:
        raise TooLargeError(f"input {name!r} has a string of more than {MAX_TEXT_LENGTH} characters")
    return np.array(texts, str).reshape(strings.shape)


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.kind == "U":
        strings = [text.encode() for text in to_values(array)]
        return b"".join([len(string).to_bytes(4, "little") + string for string in strings])
    return array.ravel().view(np.uint8).data


def to_values(array: Array) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    return values

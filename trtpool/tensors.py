"""Arrays: their types, safe conversion between types, and how several lie in one buffer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from trtpool.errors import InputError, ProtocolError
from trtpool.spec import Shape, TensorSpec

Array = NDArray[Any]
Tensors = dict[str, Array]

ALIGNMENT = 64
MAX_TENSORS = 1024
MAX_RANK = 16
MAX_NAME_BYTES = 1024
MAX_TEXT_LENGTH = 4096

_BFLOAT16 = np.dtype(bfloat16)
_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES = {name: np.dtype(name) for name in _NUMBERS.split()} | {"bfloat16": _BFLOAT16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}  # dtype.name takes microseconds


def dtype_of(name: str) -> np.dtype[Any]:
    """The dtype for a name from `name_of`. Never one that holds Python objects."""
    if name in _DTYPES:
        return _DTYPES[name]
    if name[:1] == "U" and name[1:].isdecimal() and 0 < int(name[1:]) <= MAX_TEXT_LENGTH:
        return np.dtype(name)
    raise InputError(
        f"the type {name!r} is not supported; use one of {', '.join(_DTYPES)}, "
        f"or str of up to {MAX_TEXT_LENGTH} characters"
    )


def name_of(dtype: np.dtype[Any]) -> str:
    """Numbers have their NumPy name; text of up to 12 characters is "U12"."""
    return _NAMES.get(dtype) or (f"U{max(1, dtype.itemsize // 4)}" if dtype.kind == "U" else dtype.name)


def _kind(dtype: np.dtype[Any]) -> str:
    return "f" if dtype == _BFLOAT16 else dtype.kind


def as_array(name: str, value: object) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None


def native(array: Array) -> Array:
    """In a type that a layout can name: this machine's byte order, and NumPy's own text for pandas's."""
    if array.dtype.hasobject and all(isinstance(item, str) for item in array.flat):
        array = np.array(array.tolist(), str).reshape(array.shape)
    return array.astype(dtype_of(name_of(array.dtype)), copy=False)


def convert(array: Array, spec: TensorSpec) -> Array:
    """The array in the input's type. Floats may be rounded; any other change of value is refused."""
    wanted = dtype_of(spec.dtype)
    if array.dtype == wanted:
        return array
    refusal = f"input {spec.name!r} takes {spec.dtype}, but got {array.dtype}"
    source, target = _kind(array.dtype), _kind(wanted)
    if source in "SU":
        raise InputError(
            f"{refusal}, which is text or bytes. To send pictures or their paths, give the model an "
            "`image:` section"
        )
    if source not in "biuf":
        raise InputError(refusal)
    if target == "f":
        if array.dtype == np.uint8:
            raise InputError(
                f"{refusal}. If these are pixels, give the model an `image:` section to scale and "
                "normalise them; otherwise convert them with astype()"
            )
        try:
            with np.errstate(over="raise"):
                return array.astype(wanted)
        except FloatingPointError:
            raise InputError(f"{refusal} with values too large for it") from None
    with np.errstate(invalid="ignore"):
        converted = array.astype(wanted)
    changed = converted != array
    if changed.any():
        raise InputError(f"{refusal} with the value {array[changed][0]}, which it cannot hold")
    return converted


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    offset: int


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """Where named tensors lie in one buffer.

    Messages carry `wire`. Jobs tend to repeat their shapes, so each process parses a layout once
    and from then on finds it by those bytes.
    """

    fields: tuple[Field, ...]
    nbytes: int
    wire: bytes

    @staticmethod
    def of(tensors: Mapping[str, Array]) -> "Layout":
        return layout_of(tuple([(name, name_of(a.dtype), a.shape) for name, a in tensors.items()]))

    @property
    def shapes(self) -> dict[str, Shape]:
        return {field.name: field.shape for field in self.fields}

    def views(self, buffer: Any, offset: int = 0) -> Tensors:
        return {f.name: np.ndarray(f.shape, f.dtype, buffer, offset + f.offset) for f in self.fields}

    def with_rows(self, rows: int) -> "Layout":
        return _with_rows(self, rows)


Description = tuple[tuple[str, str, Shape], ...]


@lru_cache(4096)
def layout_of(tensors: Description) -> Layout:
    """The layout of tensors given as (name, type, shape)."""
    fields, end = [], 0
    for name, type_name, shape in tensors:
        field = Field(name, dtype_of(type_name), shape, aligned(end))
        fields.append(field)
        end = field.offset + math.prod(shape) * field.dtype.itemsize
    return Layout(tuple(fields), end, msgpack.packb(tensors))


@lru_cache(4096)
def _with_rows(layout: Layout, rows: int) -> Layout:
    return layout_of(tuple((f.name, name_of(f.dtype), (rows, *f.shape[1:])) for f in layout.fields))


@lru_cache(4096)
def parse_layout(wire: bytes) -> Layout:
    """The layout that a peer sent, checked."""
    try:
        tensors = msgpack.unpackb(wire, use_list=False, max_array_len=MAX_TENSORS, max_str_len=MAX_NAME_BYTES)
        valid = all(type(name) is type(dtype) is str and _is_shape(shape) for name, dtype, shape in tensors)
        if valid and len({name for name, _, _ in tensors}) == len(tensors):
            return layout_of(tensors)
    except InputError:
        raise
    except (TypeError, ValueError):
        pass
    raise ProtocolError("a job's tensors must be described as a list of distinct [name, type, shape]")


def _is_shape(shape: Iterable[object]) -> bool:
    if type(shape) is not tuple or len(shape) > MAX_RANK:
        return False
    return all(type(size) is int and size >= 0 for size in shape) and math.prod(filter(None, shape)) < 2**48

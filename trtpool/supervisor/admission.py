"""Check a job against its model, from its header alone. Clients check too, but are not trusted to."""

from collections.abc import Mapping

from trtpool.errors import InputError, ProtocolError
from trtpool.payload import picture_layout
from trtpool.spec import ModelSpec, find_model
from trtpool.supervisor.jobs import Form
from trtpool.tensors import Layout, name_of, parse_layout

MAX_REMEMBERED = 4096
MAX_ROWS = 1 << 24


class Forms:
    def __init__(self, specs: Mapping[str, ModelSpec]) -> None:
        self._specs = specs
        self._known: dict[tuple[str, bytes], tuple[Form, int]] = {}

    def get(self, model: str, wire: bytes, nbytes: int) -> Form:
        """The form of a job with this layout and a payload of `nbytes`."""
        known = self._known.get((model, wire))
        if known is None:
            if len(self._known) >= MAX_REMEMBERED:
                self._known.clear()
            layout = parse_layout(wire)
            known = self._known[model, wire] = _form(find_model(self._specs, model), layout), layout.nbytes
        if nbytes < known[1]:
            raise ProtocolError(f"a job's tensors take {known[1]} bytes, but it brought {nbytes}")
        return known[0]


def _form(spec: ModelSpec, layout: Layout) -> Form:
    shapes = layout.shapes
    spec.check_names(shapes)
    first = layout.fields[0].shape if layout.fields else ()
    rows = first[0] if first and spec.merge else 1
    if spec.takes_pictures:
        if not first or layout.wire != picture_layout(spec.inputs[0].name, first[0]).wire:
            raise InputError(f"model {spec.name!r} takes pictures, not tensors")
        shapes = {spec.inputs[0].name: first[:1]}
    else:
        dtypes = {field.name: name_of(field.dtype) for field in layout.fields}
        for tensor in spec.inputs:
            if dtypes[tensor.name] != tensor.dtype:
                raise InputError(f"input {tensor.name!r} takes {tensor.dtype}, but got {dtypes[tensor.name]}")
    limit = spec.check_shapes(shapes)
    if not spec.split:
        rows = max(rows, 1)
    if not 0 < rows <= MAX_ROWS:
        raise InputError(f"a job needs from 1 to {MAX_ROWS} rows, but this one has {rows}")
    return Form(spec.name, spec.batch_key(shapes), rows, limit, spec.split)

"""A pool as a stage of a Ray Data pipeline."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from os import PathLike

from trtpool.config import load_config
from trtpool.errors import InputError, UnknownModelError
from trtpool.ray.actor import start_pool
from trtpool.tensors import Array, Tensors


class PoolPredictor:
    """For `Dataset.map_batches`: each actor starts one pool, and adds the model's outputs as columns.

    `columns` maps an input's name to its column where the two differ. The model's input columns are
    dropped unless `keep_inputs` is set, because they are usually far larger than the answers.
    """

    def __init__(
        self,
        config: str | PathLike[str],
        model: str | None = None,
        columns: Mapping[str, str] | None = None,
        keep_inputs: bool = False,
    ) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        settings = load_config(config)
        names = list(settings.models)
        if model not in names and (model or len(names) > 1):
            raise UnknownModelError(f"model= must be one of {names}, not {model!r}")
        name = model or names[0]
        pool = resources.enter_context(
            start_pool(settings.model_copy(update={"models": {name: settings.models[name]}}))
        )
        self._client = resources.enter_context(pool.client())
        self._model = self._client.models()[name]
        self._columns = {spec.name: spec.name for spec in self._model.inputs} | dict(columns or {})
        self._keep_inputs = keep_inputs

    def __call__(self, batch: Tensors) -> Tensors:
        columns = self._columns or {name: name for name in batch}  # a `before` hook may want any of them
        if missing := [column for column in columns.values() if column not in batch]:
            raise InputError(
                f"the dataset has the columns {list(batch)}, but not {missing}; "
                "say which to use with columns={input: column}"
            )
        inputs = {name: batch[column] for name, column in columns.items()}
        if self._model.takes_pictures:
            (pictures,) = inputs.values()
            results = self._client.infer(list(pictures))
        else:
            results = self._client.infer({name: _as_tensor(column) for name, column in inputs.items()})
        dropped = () if self._keep_inputs else columns.values()
        return {name: column for name, column in batch.items() if name not in dropped} | results


def _as_tensor(column: Array) -> object:
    """Ray gives text, and Parquet's lists of numbers, as arrays of Python objects."""
    return column.tolist() if column.dtype.hasobject else column

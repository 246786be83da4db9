"""Read the .npy and .npz files that users give as jobs and samples."""

from pathlib import Path

import numpy as np

from trtpool.errors import InputError
from trtpool.tensors import Array, Tensors

ARRAYS = {".npy", ".npz"}


def holds_arrays(file: Path) -> bool:
    return file.suffix.lower() in ARRAYS


def read_arrays(file: Path) -> Array | Tensors:
    """A .npy file's array, mapped so that only what is used is read; or a .npz file's arrays by name."""
    try:
        if file.suffix.lower() == ".npy":
            return np.asarray(np.lib.format.open_memmap(file, "r"))
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    except Exception as error:  # NumPy passes on whatever zipfile, zlib or the tokenizer raise.
        raise InputError(f"cannot read it as NumPy data: {error}") from None

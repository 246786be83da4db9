"""Print, as JSON, the names in the TensorRT bindings that were installed into the folder given.

It needs only the standard library, so that it runs on whichever Python the bindings were built for.
"""

import ctypes
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

Names = dict[str, list[str]]
"""The members of each class, and under "" those of the module."""

CALLBACKS = "callback"
"""Methods that TensorRT calls on our subclasses. Some exist only as text in the bindings."""


def installed_names() -> Names:
    return _names_of(importlib.import_module("tensorrt_rtx"))


def _load(extension: Path) -> ModuleType:
    _link_without_libraries(extension)
    spec = importlib.util.spec_from_file_location("tensorrt", extension)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _names_of(module: ModuleType) -> Names:
    binary = Path(sys.modules.get(module.Builder.__module__, module).__file__).read_bytes()
    words = {word.decode() for word in re.findall(rb"\0([a-z_]{3,})(?=\0)", binary)}
    names = {"": [*dir(module), "__version__", "__name__"], CALLBACKS: [*words, *dir(module.ILogger)]}
    for name, value in vars(module).items():
        if isinstance(value, type):
            names[name] = dir(value)
            names |= {
                f"{name}.{key}": dir(inner) for key, inner in vars(value).items() if isinstance(inner, type)
            }
    return names


def _link_without_libraries(extension: Path) -> None:
    """Give the linker placeholders for the libraries that it wants. Listing names calls nothing in them."""
    binary = extension.read_bytes()
    functions = set(re.findall(rb"\0(\w+_INTERNAL|get\w*PluginRegistry|getNv\w+|initLib\w+)(?=\0)", binary))
    code = b"".join(b"void %s(void) { __builtin_trap(); }" % name for name in functions)
    with tempfile.TemporaryDirectory() as scratch:
        for name in set(re.findall(rb"libnv\w+\.so\.\d+", binary)):
            library = Path(scratch, name.decode())
            command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
            subprocess.run(command, input=code, check=True)
            ctypes.CDLL(library)


if __name__ == "__main__":
    print(json.dumps(_names_of(_load(Path(sys.argv[1], "tensorrt_bindings/tensorrt.so")))))

"""Check every TensorRT name that trtpool uses against the bindings of TensorRT 10, 11 and RTX.

TensorRT's own libraries are large and need a GPU, but its bindings are small and list their names:

    pip install --no-deps --target trt10 'tensorrt-cu13-bindings==10.*'
    pip install --no-deps --target trt11 'tensorrt-cu13-bindings==11.*'
    python scripts/check_tensorrt_names.py trt10 trt11

The installed TensorRT-RTX is always checked. This shows that the names exist, not that the calls work.
"""

import ast
import ctypes
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

Names = dict[str, list[str]]
"""The members of each class, and under "" those of the module."""

SOURCE = Path(__file__).resolve().parents[1] / "trtpool"

# TensorRT's objects have no static types, so they are known by the names of the variables that hold them.
CLASSES = {
    "builder": ["Builder"],
    "config": ["IBuilderConfig", "IRuntimeConfig"],
    "context": ["IExecutionContext"],
    "engine": ["ICudaEngine"],
    "error": ["ParserError"],
    "kernels": ["IRuntimeCache"],
    "network": ["INetworkDefinition"],
    "parser": ["OnnxParser"],
    "profile": ["IOptimizationProfile"],
    "runtime": ["Runtime"],
    "settings": ["IBuilderConfig"],
    "tensor": ["ITensor"],
    "timing_cache": ["ITimingCache"],
}
CALLBACKS = "callback"
"""Methods that TensorRT calls on our subclasses. Some exist only as text in the bindings."""

# The code reaches these only after asking `is_rtx()`.
TENSORRT_ONLY = re.compile(r"init_libnvinfer_plugins")
RTX_ONLY = re.compile(
    r"[cC]ompute_?[cC]apabilit|runtime_cache|runtime_config|^kernels\.|Specialization|_strategy$"
)


def names_in(folder: Path) -> Names:
    """Read in a new process, since two versions of the bindings cannot share one."""
    command = [sys.executable, __file__, "--list", str(folder)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _list_names(folder: Path) -> Names:
    if extension := next(folder.glob("tensorrt_bindings/tensorrt.so"), None):
        _link_without_libraries(extension)
        spec = importlib.util.spec_from_file_location("tensorrt", extension)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.insert(0, str(folder))
        module = importlib.import_module("tensorrt_rtx")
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


def uses(source: Path) -> Iterator[tuple[str, str, str]]:
    """(place, receiver, name) of each attribute and override in the modules that use TensorRT."""
    for file in sorted(source.rglob("*.py")):
        text = file.read_text()
        if not re.search(r"flavour\.library\(|def library\(|loaded\.engine", text):
            continue
        for node in ast.walk(ast.parse(text)):
            place = f"{file.relative_to(source)}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Attribute):
                yield place, _receiver(node.value), node.attr
            elif isinstance(node, ast.ClassDef) and node.bases and _receiver(node.bases[0])[:4] == "trt.":
                yield from (
                    (place, CALLBACKS, item.name) for item in node.body if isinstance(item, ast.FunctionDef)
                )


def _receiver(node: ast.expr) -> str:
    """ "trt.A.B" for a path from the module; otherwise the variable's or attribute's own name."""
    text = re.sub(r"^(flavour\.)?library\(\)", "trt", ast.unparse(node))
    return text if re.fullmatch(r"trt(\.\w+)*", text) else text.rpartition(".")[2].lstrip("_")


def _own_names(source: Path) -> set[str]:
    """What trtpool defines itself: `config` and `engine` also name objects of its own."""
    names = set()
    for node in (node for file in source.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and _receiver(node.value) == "self"
        ):
            names.add(node.attr)
    return names


def _has(names: Names, receiver: str, name: str) -> bool:
    if receiver.split(".")[0] == "trt":
        owners = [receiver[4:]]
    else:
        owners = [CALLBACKS] if receiver == CALLBACKS else CLASSES.get(receiver, names.keys() - {CALLBACKS})
    return any(name in names.get(owner, ()) for owner in owners)


def check(bindings: dict[str, Names], source: Path = SOURCE) -> tuple[set[str], list[str]]:
    """The names that were checked, and a line for each one that some bindings lack."""
    own = _own_names(source) | set(dir(OSError))
    checked, missing = set(), set()
    for place, receiver, name in uses(source):
        having = {label for label, names in bindings.items() if _has(names, receiver, name)}
        if receiver in CLASSES:
            if name in own and not having:
                continue
        elif receiver.split(".")[0] not in ("trt", CALLBACKS) and not (having and "_" in name.strip("_")):
            continue
        checked.add(used := f"{receiver}.{name}")
        for label in bindings.keys() - having:
            is_rtx = "ComputeCapability" in bindings[label]
            if not (TENSORRT_ONLY if is_rtx else RTX_ONLY).search(used):
                missing.add(f"{place}: {label} has no {used}")
    return checked, sorted(missing)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--list", "listed", type=Path, hidden=True)
def main(folders: tuple[Path, ...], listed: Path | None) -> None:
    if listed:
        print(json.dumps(_list_names(listed)))
        return
    bindings = {"the installed RTX": names_in(SOURCE)}
    for folder in folders:
        bindings[next(folder.glob("*bindings*.dist-info")).stem] = names_in(folder)
    checked, missing = check(bindings)
    print(
        *missing,
        f"{len(checked)} names checked against {', '.join(bindings)}: {len(missing)} missing",
        sep="\n",
    )
    sys.exit(bool(missing))


if __name__ == "__main__":
    main()

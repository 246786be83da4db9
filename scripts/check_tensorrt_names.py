"""Check every TensorRT name that trtpool uses against the bindings of TensorRT 10, 11 and RTX.

TensorRT's own libraries are large and need a GPU, but its bindings are small and list their names:

    python3.13 -m pip install --no-deps --target trt10 'tensorrt-cu13-bindings==10.*'
    python3.13 scripts/list_tensorrt_names.py trt10 > trt10.json
    python -m scripts.check_tensorrt_names trt10.json

The installed TensorRT-RTX is always checked. This shows that the names exist, not that the calls work.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import click

from scripts.list_tensorrt_names import CALLBACKS, Names, installed_names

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

# The code reaches these only after asking `is_rtx()`.
TENSORRT_ONLY = re.compile(r"init_libnvinfer_plugins")
RTX_ONLY = re.compile(
    r"[cC]ompute_?[cC]apabilit|runtime_cache|runtime_config|^kernels\.|Specialization|_strategy$"
)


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
@click.argument("lists", nargs=-1, type=click.File())
def main(lists: tuple[TextIO, ...]) -> None:
    bindings = {"the installed RTX": installed_names()} | {file.name: json.load(file) for file in lists}
    checked, missing = check(bindings)
    print(
        *missing,
        f"{len(checked)} names checked against {', '.join(bindings)}: {len(missing)} missing",
        sep="\n",
    )
    sys.exit(bool(missing))


if __name__ == "__main__":
    main()

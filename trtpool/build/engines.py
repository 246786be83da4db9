"""The engine for a model: a ready plan, or an ONNX file built once and then found in the cache."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trtpool.backends.driver import Gpu
from trtpool.build.cache import Entry, digest, target_of
from trtpool.build.graph import Graph
from trtpool.config.model import ModelConfig
from trtpool.errors import BuildError

log = logging.getLogger(__name__)

_PLAN = "engine.plan"
_RUNTIME_CACHE = "runtime.cache"


@dataclass(frozen=True)
class CachedEngine:
    plan: Path
    runtime_cache: Path
    """Where to keep the kernels that TensorRT-RTX compiles. The file may not exist yet."""
    graph: Graph | None
    """None for a ready plan."""
    built: bool
    """This call built the plan."""
    sources: tuple[Path, ...]
    """The model's file, and its external weights."""


def engine_for(config: ModelConfig, gpu: Gpu | None) -> CachedEngine:
    """Call with the GPU's context current. A cache hit imports neither ONNX nor ONNX Runtime."""
    if config.is_plan:
        entry = Entry.keyed_on(plan=digest(config.path), **target_of(gpu))
        if entry.read() is None:
            entry.write({"kind": "kernels", "source": str(config.path), **target_of(gpu)})
        return CachedEngine(
            config.path, entry.folder / _RUNTIME_CACHE, None, built=False, sources=(config.path,)
        )

    sources = _model_digests(config.path)
    entry, built = _entry(config, gpu, sources), False
    if (record := entry.read()) is None:
        with entry.locked():
            if (record := entry.read()) is None:  # Unless another worker built it while this one waited.
                record, built = _build_into(entry, config, gpu), True
    graph = Graph.from_json(record["graph"])
    return CachedEngine(entry.folder / _PLAN, entry.folder / _RUNTIME_CACHE, graph, built, tuple(sources))


def entry_for(config: ModelConfig, gpu: Gpu | None) -> Entry:
    """Files count by their content, so a moved or copied model is a hit and an edited one never is."""
    return _entry(config, gpu, _model_digests(config.path))


def _entry(config: ModelConfig, gpu: Gpu | None, sources: dict[Path, str]) -> Entry:
    return Entry.keyed_on(
        model=list(sources.values()),
        options=config.model_dump(
            mode="json", include={"precision", "max_batch", "shapes", "workspace", "tolerance", "keep_fp32"}
        ),
        plugins=[digest(plugin) for plugin in config.plugins],
        samples=config.samples and digest(config.samples),
        recipe=config.samples and config.image and config.image.model_dump(mode="json"),
        **target_of(gpu),
    )


def _model_digests(path: Path) -> dict[Path, str]:
    """The ONNX file's and its external weights'. Their names take a parse to find, so are cached too."""
    own = digest(path)
    index = Entry.keyed_on(external_files_of=own)
    if (record := index.read()) is None:
        from trtpool.build.onnx_file import external_files

        record = {"kind": "index", "source": str(path), "external": external_files(path)}
        index.write(record)
    return {path: own} | {path.parent / name: digest(path.parent / name) for name in record["external"]}


def _build_into(entry: Entry, config: ModelConfig, gpu: Gpu | None) -> dict[str, Any]:
    from trtpool.build.pipeline import build

    log.info("building an engine from %s; later starts will find it in the cache", config.path)
    result = build(config, gpu)
    if entry_for(config, gpu) != entry:
        raise BuildError(f"{config.path} changed while its engine was being built; start again")
    if result.accuracy:
        log.info("%s: %s", config.path.name, result.accuracy)
    record = {"kind": "engine", "source": str(config.path), **target_of(gpu)}
    record |= {"precision": config.precision, "graph": asdict(result.graph)}
    entry.write(record, {_PLAN: result.plan})
    return record

"""The engine cache on disk: one folder an entry, named by a hash of everything that went into it.

An entry exists once its record does. The record is written last, and every file is renamed into
place, so a reader needs no lock and a killed writer leaves nothing that looks whole.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import platformdirs

from trtpool.backends import flavour
from trtpool.backends.driver import Gpu
from trtpool.errors import EngineError

FORMAT = 1
"""Raise this when the layout of an entry changes, or when the same settings give another engine."""

_KEY_LENGTH = 32


def folder() -> Path:
    return (
        Path(os.environ.get("TRTPOOL_CACHE") or platformdirs.user_cache_path("trtpool"))
        .expanduser()
        .absolute()
    )


@dataclass(frozen=True)
class Entry:
    folder: Path

    @classmethod
    def keyed_on(cls, **parts: object) -> Self:
        key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:_KEY_LENGTH]
        return cls(folder() / f"format-{FORMAT}" / key)

    def read(self) -> dict[str, Any] | None:
        """The record, or None if the entry is absent or damaged."""
        try:
            record: dict[str, Any] = json.loads((self.folder / "record.json").read_bytes())
            whole = all((self.folder / name).stat().st_size == size for name, size in record["files"].items())
        except (OSError, ValueError, KeyError):
            return None
        return record if whole else None

    def write(self, record: Mapping[str, Any], files: Mapping[str, bytes] | None = None) -> None:
        files = files or {}
        sizes = {name: len(content) for name, content in files.items()}
        with _writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                write_atomically(self.folder / name, content)
            write_atomically(self.folder / "record.json", json.dumps({**record, "files": sizes}).encode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from making this entry. The lock ends with its holder, however that ends."""
        from filelock import FileLock  # It imports asyncio, which a cache hit should not wait for.

        lock = FileLock(self.folder.with_suffix(".lock"))
        with _writing():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def remove(self) -> None:
        with self.locked(), _writing(), suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.folder.iterdir())


def target_of(gpu: Gpu | None) -> dict[str, Any]:
    """What a plan is tied to. GPUs of one kind share their engines."""
    return {"library": flavour.describe(), "gpu": gpu and gpu.name, "capability": gpu and gpu.capability}


def entries() -> list[Entry]:
    """Entries of every format, oldest first. Other files in the cache's folder are not ours to touch."""
    found = folder().glob("format-[0-9]*/" + "[0-9a-f]" * _KEY_LENGTH)
    return [Entry(path) for path in sorted(found, key=lambda path: path.stat().st_mtime)]


def digest(path: Path) -> str:
    """A hash of a file's content, or of the names and contents of the files in a folder."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        listing = [(str(file.relative_to(path)), digest(file)) for file in files]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise EngineError(f"cannot read {path}: {error.strerror}") from None


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineError(
            f"cannot write to the engine cache {folder()}: {error.strerror}. "
            "Set TRTPOOL_CACHE to a folder that this user can write to"
        ) from None

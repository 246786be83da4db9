"""Class names, from the files that models come with."""

import json
from pathlib import Path

import yaml

from trtpool.errors import ConfigError

MAX_LABELS = 1_000_000
MAX_LABEL_LENGTH = 256


def read_labels(path: Path) -> tuple[str, ...]:
    """One name a line; or JSON or YAML holding a list, a mapping by number, `id2label` or `names`."""
    try:
        text, kind = path.read_text("utf-8-sig"), path.suffix.lower()
        if kind not in (".json", ".yaml", ".yml"):
            names = [line.strip() for line in text.rstrip().split("\n")]
        else:
            # BaseLoader leaves every value as text: a class named "no" or "007" stays so.
            names = _listed(json.loads(text) if kind == ".json" else yaml.load(text, yaml.BaseLoader))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read labels from {path}: {error}") from None
    if not any(names) or max(map(len, names)) > MAX_LABEL_LENGTH:
        raise ConfigError(f"{path} must list class names of up to {MAX_LABEL_LENGTH} characters, one a line")
    return tuple(names)


def _listed(data: object) -> list[str]:
    if isinstance(data, dict):
        data = data.get("id2label", data.get("names", data))
    if isinstance(data, dict):
        by_number = {int(number): name for number, name in data.items()}
        if not all(0 <= number < MAX_LABELS for number in by_number):
            raise ValueError(f"class numbers must be from 0 to {MAX_LABELS:,}")
        data = [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]
    if not isinstance(data, list) or not all(isinstance(name, str | int) for name in data):
        raise ValueError("expected a list of names, or a mapping from class number to name")
    return [str(name) for name in data]

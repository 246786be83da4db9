"""Read a config file, and word each mistake as key, value and fix."""

import difflib
import reprlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trtpool.config.base import Section
from trtpool.config.model import HOOK_PATTERN
from trtpool.config.pool import NAME_PATTERN, PoolConfig
from trtpool.errors import ConfigError

_PATTERNS = {
    HOOK_PATTERN: "name a hook as module:function",
    NAME_PATTERN: "a model's name has letters, digits and _, and after the first of those also . and -",
}


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys, and read names such as 010 and `no` as 8 and False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if (text := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {text!r} appears twice", problem_mark=key.start_mark
                )
            seen.add(text)
            labels = value.value if text == "labels" and isinstance(value, yaml.SequenceNode) else []
            for name in (key, *labels):
                if isinstance(name, yaml.ScalarNode) and name.value != "<<":  # That key merges a mapping.
                    name.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def load_config(path: str | PathLike[str]) -> PoolConfig:
    file = Path(path).absolute()
    try:
        with file.open("rb") as stream:
            data = yaml.load(stream, _Loader)
    except Exception as error:  # PyYAML lets ValueError and others through, for a date such as 2026-13-01.
        raise ConfigError(f"cannot read {file}: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{file} needs a `models:` section, such as models: {{net: {{path: net.onnx}}}}")
    folder = file.parent / str(data.get("folder", ""))
    return parse(PoolConfig, {**data, "folder": folder}, folder, source=str(file))


def parse[S: Section](
    section: type[S], data: Mapping[str, Any], folder: Path, source: str = "the settings"
) -> S:
    """Check `data`, taking relative paths from `folder`. Raises ConfigError listing every mistake."""
    try:
        return section.model_validate(data, context={"folder": folder})
    except ValidationError as invalid:
        mistakes = "".join(f"\n  {_explain(error)}" for error in invalid.errors())
        raise ConfigError(f"cannot use {source}:{mistakes}") from None


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    fix = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"{key}: this key is required"
    if error["type"] in ("model_type", "dict_type"):
        fix = "this needs `key: value` lines indented below it"
    elif error["type"] == "tuple_type":
        fix = "this needs a list in square brackets"
    elif error["type"] == "string_pattern_mismatch":
        fix = _PATTERNS.get(error["ctx"]["pattern"], fix)
    elif error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(error["loc"][-1]), _known_keys(Section), n=1)
        fix = (
            f"unknown key; did you mean {close[0]!r}?"
            if close and close[0] != error["loc"][-1]
            else "unknown key here; remove it"
        )
    return f"{key}: {reprlib.repr(error['input'])}: {fix}" if key else fix


def _known_keys(section: type[Section]) -> set[str]:
    return set(section.model_fields).union(*map(_known_keys, section.__subclasses__()))

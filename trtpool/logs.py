"""One line per event, plain or as JSON."""

import json
import logging
from datetime import UTC, datetime

log = logging.getLogger("trtpool")


class _Formatter(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._json = style == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        text = super().format(record)
        if self._json:
            return json.dumps(
                {"time": time, "level": record.levelname, "process": record.processName, "message": text}
            )
        return f"{time} {record.levelname} {record.processName}: {printable(text)}"


def printable(text: str) -> str:
    """Escapes line breaks and terminal codes, so that a client's text cannot pose as a line of ours."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def configure(style: str, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style))
    logging.basicConfig(handlers=[handler], force=True)
    log.setLevel(level)

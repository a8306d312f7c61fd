"""The package's logger. It writes to stderr, so that a script's stdout stays its own."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("tpu_compat")
_said: set[str] = set()


class _StderrHandler(logging.Handler):
    """Looks stderr up at each line, because progress bars and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else record.levelname.lower() + ": "
        print(f"tpu_compat: {level}{record.getMessage()}", file=sys.stderr, flush=True)


def once(message: str, level: int = logging.INFO) -> None:
    """Log `message` unless this process has logged it before."""
    if message not in _said:
        _said.add(message)
        logger.log(level, message)


logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False

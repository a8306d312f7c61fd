"""The package's logger. It writes to stderr, so that a script's stdout stays its own."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

logger = logging.getLogger("tpu_compat")
_said: set[str] = set()
# Where the lines go while stderr itself goes to a file.
terminal: TextIO | None = None


class _StderrHandler(logging.Handler):
    """Looks stderr up at each line, because progress bars and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else record.levelname.lower() + ": "
        print(f"tpu_compat: {level}{record.getMessage()}", file=terminal or sys.stderr, flush=True)


def once(message: str, level: int = logging.INFO) -> None:
    """Log `message` unless this process has logged it before."""
    if message not in _said:
        _said.add(message)
        logger.log(level, message)


def about(seconds: float) -> str:
    """An estimate of a time, for a line of progress."""
    return f"about {seconds:.0f} s" if seconds < 100 else f"about {seconds / 60:.0f} min"


logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False

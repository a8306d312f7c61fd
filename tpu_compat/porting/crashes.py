"""Tells a fault of the compiler from a refusal, and keeps what a bug report needs."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tpu_compat.errors import CompilerCrashError, ConversionError, TpuCompatError, brief
from tpu_compat.keeping import guard

_PARTICULAR = ("model", "train", "inputs", "serving")


class WrittenCodeError(ConversionError):
    """The port's own code raised. Its line is marked in the draft."""


def marked(error: Exception, draft: Path) -> WrittenCodeError | None:
    """If written code raised it, put a comment above the last line that was the project's own."""
    frames = traceback.extract_tb(error.__traceback__)
    written = [each for each in frames if Path(each.filename).parent == draft]
    own = [each for each in written if Path(each.filename).stem in _PARTICULAR] or written
    if not own:
        return None
    path, at = Path(own[-1].filename), (own[-1].lineno or 1) - 1
    lines = path.read_text("utf-8").splitlines()
    indent, why = re.match(" *", lines[at]), " ".join(brief(error).split())
    lines.insert(at, f"{indent[0] if indent else ''}# FIXME: this fails with {why}")
    with guard.paused():
        path.write_text("\n".join([*lines, ""]), "utf-8")
    return WrittenCodeError(f"the written code fails at {path.name}:{at + 2} with {why}")


@contextlib.contextmanager
def reported(draft: Path) -> Iterator[None]:
    """Around the writing of `draft`. Written code that fails raises WrittenCodeError."""
    try:
        yield
    except (TpuCompatError, OSError, MemoryError):
        raise
    except Exception as error:
        if failure := marked(error, draft):
            raise failure from error
        if isinstance(error, tf.errors.NotFoundError | tf.errors.DataLossError):
            raise  # a file that the original reads
        with guard.paused():
            kept = Path(tempfile.mkdtemp(prefix="tpu-compat-crash-"))
            shutil.copytree(draft, kept / "draft")
            (kept / "traceback.txt").write_text("".join(traceback.format_exception(error)), "utf-8")
        raise CompilerCrashError(
            f"The compiler crashed with {brief(error)}. That is a bug in tpu_compat. For a report, "
            f"its traceback and its draft are kept in {kept}. The draft may hold your data."
        ) from error

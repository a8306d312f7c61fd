"""Tells a fault of the compiler from a refusal, and keeps what a bug report needs."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tpu_compat.errors import CompilerCrashError, ConversionError, TpuCompatError, brief
from tpu_compat.keeping import guard


@contextlib.contextmanager
def reported(draft: Path) -> Iterator[None]:
    """Around the writing of `draft`. Written code that fails is a refusal, with its line."""
    try:
        yield
    except (TpuCompatError, OSError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if written := [each for each in frames if Path(each.filename).parent == draft]:
            where = f"{Path(written[-1].filename).name}:{written[-1].lineno}"
            raise ConversionError(
                f"The written code fails at {where} (`{written[-1].line}`) with {brief(error)}"
            ) from error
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

"""Hides TensorFlow's start-up lines, its notices that TF1 is deprecated, and a script's own logging.

--verbose shows them. Nothing here imports TensorFlow, or has it look for GPUs, before the command
itself does.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import os
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_compat import cache, internals, log, patching
from tpu_compat.types import Op

# A record of TensorFlow's C++ log, with the lines that may follow it.
_START_UP = re.compile(
    rb"^(WARNING: All log messages before absl::InitializeLog.*"
    rb"|(I\d{4} |[\d-]+ [\d:.]+: I ).*(\nTo enable the following instructions.*)?"
    rb"|.*(failed call to cuInit: .*(\(303\)|NO_DEVICE)|Unable to register cu\w+ factory"
    rb"|computation placer already registered|Input of GeneratorDatasetOp::Dataset will not be).*"
    rb"(\n=== Source Location Trace.*(\n\S+\.cc:\d+)*\n?)?)\n",
    re.MULTILINE,
)
_KERAS_NOTICE = r"(?s)`[\w.]+` (is deprecated|will be removed)"
_LAST_LINES = 15
_on = False


def begin(verbose: bool) -> None:
    global _on
    _on = not verbose
    if verbose:
        log.logger.setLevel(logging.DEBUG)
        return
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
        patching.permanent_item(os.environ, "TF_CPP_MIN_LOG_LEVEL", "1")
    logging.getLogger("tensorflow").addFilter(_is_no_notice)
    warnings.filterwarnings("ignore", _KERAS_NOTICE, UserWarning)


def load_tensorflow() -> None:
    from tpu_compat.frontend.install import ensure_installed

    with starting_up():
        ensure_installed()
    if _on:
        _attach()


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """Some lines heed no log level. All else that goes to stderr meanwhile is shown afterwards."""
    if not _on:
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_START_UP.sub(b"", held.read()))


@contextlib.contextmanager
def logging_to_a_file(port: Path) -> Iterator[None]:
    """All but our own lines. The file is in the cache, since a port's folder gets shared."""
    path = cache.entry("logs") / f"{port.name}-{zlib.crc32(os.fsencode(port)):08x}.log"
    file = None
    if _on and sys.stderr is sys.__stderr__:
        with contextlib.suppress(OSError):  # without a cache, it is all shown
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            file = path.open("w+", errors="replace")
    if file is None:
        yield
        return
    log.logger.info(f"what the script prints goes to {path}. --verbose shows it here")
    sys.stderr.flush()
    with file, os.fdopen(os.dup(1), "w") as stdout, os.fdopen(os.dup(2), "w") as stderr:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
        try:
            with patching.scoped(log, "terminal", stderr):
                yield
        except Exception:  # a script that gives up has usually said why
            sys.stderr.flush()
            with path.open(errors="replace") as said:
                stderr.writelines(collections.deque(said, _LAST_LINES))
            raise
        finally:
            for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                stream.flush()
            os.dup2(stdout.fileno(), 1), os.dup2(stderr.fileno(), 2)


@functools.cache
def _attach() -> None:
    for owner, name in internals.eager.noisy_starts():
        _filter_first_call(owner, name)
    internals.graphs.watch_new_ops(("PrintV2",), _keep_visible)


def _filter_first_call(owner: type, name: str) -> None:
    method, calls = getattr(owner, name), itertools.count()

    @functools.wraps(method)
    def filtered(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if next(calls) else starting_up():
            return method(*args, **kwargs)

    patching.permanent(owner, name, filtered)


def _keep_visible(op: Op) -> None:
    """A script's tf.print to the info log would be hidden along with TensorFlow's own lines."""
    if op.get_attr("output_stream") == b"log(info)":
        internals.graphs.set_text(op, "output_stream", b"stderr")


def _is_no_notice(record: logging.LogRecord) -> bool:
    """By the template, which the script's own messages do not share."""
    template = str(record.msg)
    return not (template.startswith("From %s: ") and "deprecated" in template)

"""Points from an op back to the line of the user's code that built it.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from traceback import FrameSummary

import tensorflow as tf

from tpu_compat import checkout
from tpu_compat.errors import without_stack
from tpu_compat.types import Graph, Op

_LIBRARIES = re.compile(
    r"[/\\](tensorflow(_core)?|tensorflow_estimator|tf_keras|keras|tf_slim|tensorboard|absl)[/\\]"
    r"|^<|([/\\]six|runpy|contextlib|functools)\.py$|tpu-compat$"
)


def users_frames(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    """The stack frames that are neither TensorFlow's nor ours."""
    return [frame for frame in frames if is_users_file(frame.filename)]


def is_users_file(path: str) -> bool:
    folders = tuple(folder + os.sep for folder in checkout.FOLDERS)
    return not _LIBRARIES.search(path) and not path.startswith(folders)


def origin(op: Op) -> str | None:
    """`file:line` of the innermost of the user's frames."""
    frames = users_frames(op.traceback or ())
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None


def find_op(graph: Graph, rebuilt_name: str) -> Op | None:
    """The source of a replayed op, whose name has gained the scopes of loops and replicas."""
    parts = rebuilt_name.split("/")
    for start in range(len(parts)):
        for end in range(len(parts), start, -1):
            with contextlib.suppress(KeyError, ValueError):
                return graph.get_operation_by_name("/".join(parts[start:end]))
    return None


@contextlib.contextmanager
def blaming(graph: Graph) -> Iterator[None]:
    """Add the user's file and line to an op's error at run time."""
    try:
        yield
    except tf.errors.OpError as error:
        named = re.search(r"\{\{node ([^}]+)\}\}|Detected at node '?([^\s']+)", error.message)
        op = named and find_op(graph, named.group(1) or named.group(2))
        where = op and origin(op)
        if not op or not where:
            raise
        cause = without_stack(error.message)  # for a replayed op, the stack is ours
        raise type(error)(None, None, f"{cause}\nThe op {op.name} was built at {where}") from None

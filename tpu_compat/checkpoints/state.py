"""The `checkpoint` file of a model_dir, and the ways in which people name a checkpoint."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from numpy.typing import ArrayLike

from tpu_compat import internals, log, scopes
from tpu_compat.errors import CheckpointError
from tpu_compat.types import StrPath, Tensor

_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
# Before TF 0.12, and with write_version=1, a checkpoint is one table file, or one for each shard.
_TABLE_END = bytes.fromhex("57fb808b247547db")
_SHARD = re.compile(r"-(\d{5}|\?{5})(?=-of-\d{5}$)")


def read_state(folder: StrPath, latest_filename: str | None = None) -> Any:
    """Like tf.train.get_checkpoint_state, for a folder that may have been moved or edited.

    A listed checkpoint that lies in `folder` itself is taken from there, whatever its stored path
    says. An unreadable file is an error: TensorFlow would start the training afresh.
    """
    folder = os.fsdecode(folder)
    path = os.path.join(folder, latest_filename or "checkpoint")
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            text = file.read().decode("utf-8-sig")
        state = text_format.Parse(text, internals.checkpoint_state.CheckpointState())
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
        return None
    except (UnicodeError, text_format.ParseError) as error:
        raise CheckpointError(_unreadable(path, str(error))) from None
    if not state.model_checkpoint_path:
        raise CheckpointError(_unreadable(path, "it names no checkpoint"))
    state.model_checkpoint_path = _relocate(folder, state.model_checkpoint_path)
    listed = state.all_model_checkpoint_paths
    listed[:] = [_relocate(folder, prefix) for prefix in listed]
    return state


def write_state(folder: str, prefixes: Sequence[str]) -> None:
    """Replace the `checkpoint` file in one step. The last of `prefixes` is the newest."""
    inside = os.path.join(folder, "")
    names = [prefix.removeprefix(inside) for prefix in prefixes]
    state = internals.checkpoint_state.CheckpointState(
        model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
    )
    draft = os.path.join(folder, "checkpoint.tmp")
    with tf.io.gfile.GFile(draft, "w") as file:
        file.write(text_format.MessageToString(state))
    tf.io.gfile.rename(draft, os.path.join(folder, "checkpoint"), overwrite=True)


def latest(folder: str) -> str | None:
    """The newest checkpoint of a model_dir, or None if it has never had one."""
    state = read_state(folder)
    if state is not None and not exists(state.model_checkpoint_path):
        raise damaged(state.model_checkpoint_path, "its .index file is missing")
    return state and state.model_checkpoint_path


def locate(checkpoint: StrPath) -> str:
    """The prefix of a checkpoint given as a folder, a prefix, or one of its files."""
    given = tf.compat.as_str(os.fspath(checkpoint))
    prefix = _PART.sub("", given)
    if prefix == given and not tf.io.gfile.exists(prefix + ".index"):
        prefix = _SHARD.sub("-?????", given)
    if exists(prefix):
        return prefix
    if os.path.basename(given) == "checkpoint" and not tf.io.gfile.isdir(given):
        given = os.path.dirname(given) or "."
    if not tf.io.gfile.isdir(given):
        raise CheckpointError(
            f"There is no checkpoint at {given!r}: {prefix}.index does not exist, and nor does a "
            "whole single-file checkpoint. Give a model_dir, or a prefix such as "
            "model_dir/model.ckpt-1000."
        )
    if newest := latest(given):
        return newest
    prefixes = prefixes_in(given) or prefixes_in(os.path.join(given, "variables"))
    if len(prefixes) == 1:
        return prefixes[0]
    raise CheckpointError(
        f"{given!r} has no `checkpoint` file and holds {len(prefixes)} checkpoints"
        + (f". Name one by its prefix, such as {prefixes[-1]}." if prefixes else ". Train first.")
    )


def to_restore(given: StrPath | None, model_dir: str) -> str | None:
    """The checkpoint that evaluate or predict uses."""
    prefix = locate(given) if given else latest(model_dir)
    if prefix is None:
        log.logger.warning(f"{model_dir} has no checkpoint, so initial values are used.")
    return prefix


def shapes(prefix: str) -> dict[str, list[int]]:
    with _reading(prefix) as reader:
        return reader.get_variable_to_shape_map()


def dtypes(prefix: str) -> dict[str, tf.DType]:
    with _reading(prefix) as reader:
        return reader.get_variable_to_dtype_map()


def read(prefix: str, names: Iterable[str]) -> dict[str, np.ndarray]:
    with _reading(prefix) as reader:
        names = list(names)
        if missing := [name for name in names if not reader.has_tensor(name)]:
            raise CheckpointError(f"{prefix} has no variable {missing[0]!r}.")
        return {name: reader.get_tensor(name) for name in names}


def write(prefix: str, values: Mapping[str, ArrayLike | Tensor]) -> None:
    with scopes.eager():
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=[tf.convert_to_tensor(value) for value in values.values()],
        )


def global_step(prefix: str | None) -> int:
    """The step that a checkpoint holds; 0 for no checkpoint, or one without a step."""
    if prefix is None or "global_step" not in shapes(prefix):
        return 0
    return int(read(prefix, ["global_step"])["global_step"])


def exists(prefix: str) -> bool:
    return tf.io.gfile.exists(prefix + ".index") or _is_table(index_of(prefix))


def index_of(prefix: str) -> str:
    """The file that lists a checkpoint's tensors. In the single-file format it also holds them."""
    single = _SHARD.sub("-00000", prefix)
    is_single = not tf.io.gfile.exists(prefix + ".index") and tf.io.gfile.exists(single)
    return single if is_single else prefix + ".index"


def fingerprint(prefix: str) -> object:
    """Changes when a checkpoint is written again under the same name."""
    if not index_of(prefix).endswith(".index"):
        return [tf.io.gfile.stat(path).mtime_nsec for path in files_of(prefix)]
    with tf.io.gfile.GFile(index_of(prefix), "rb") as index:  # it has each tensor's checksum
        return index.read()


def files_of(prefix: str) -> list[str]:
    """A checkpoint's files. Listing avoids glob, to which brackets in a path are special."""
    folder, name = os.path.split(prefix)
    if not tf.io.gfile.isdir(folder or "."):
        return []
    entries = tf.io.gfile.listdir(folder or ".")
    paths = [
        os.path.join(folder, entry)
        for entry in sorted(entries)
        if name in (_PART.sub("", entry), _SHARD.sub("-?????", entry))
    ]
    return [path for path in paths if not tf.io.gfile.isdir(path)]


def prefixes_in(folder: str) -> list[str]:
    """The checkpoints that lie in a folder, lowest step first."""
    entries = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    names = [entry.removesuffix(".index") for entry in entries if entry.endswith(".index")]
    if not names:
        tables = (entry for entry in entries if _is_table(os.path.join(folder, entry)))
        names = sorted({_SHARD.sub("-?????", entry) for entry in tables})
    names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    return [os.path.join(folder, name) for name in names]


def damage(prefix: str) -> str | None:
    """Read a whole checkpoint. Returns what is wrong with it, if anything."""
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if dtype != tf.variant:
                reader.get_tensor(name)
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        return str(getattr(error, "message", error)).splitlines()[0]
    return None


def damaged(prefix: str, problem: str) -> CheckpointError:
    """The error for a broken checkpoint, naming the newest one that still reads whole."""
    folder = os.path.dirname(prefix)
    others = (other for other in reversed(prefixes_in(folder)) if other != prefix)
    good = next((other for other in others if not damage(other)), None)
    if good:
        way_on = (
            f"The newest good one is {good}. To go on from there, make it the model_checkpoint_path "
            f"in {os.path.join(folder, 'checkpoint')}."
        )
    else:
        way_on = "No other checkpoint beside it is whole: restore it from a copy."
    return CheckpointError(f"The checkpoint {prefix} is truncated or damaged ({problem}). {way_on}")


@contextlib.contextmanager
def _reading(prefix: str) -> Iterator[Any]:
    try:
        yield tf.compat.v1.train.NewCheckpointReader(prefix)
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise damaged(prefix, damage(prefix) or str(error)) from None


def _is_table(path: str) -> bool:
    if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
        return False
    with tf.io.gfile.GFile(path, "rb") as file:
        file.seek(max(0, file.size() - len(_TABLE_END)))
        return file.read() == _TABLE_END


def _relocate(folder: str, stored: str) -> str:
    here = os.path.join(folder, re.split(r"[/\\]", stored)[-1])
    absolute = os.path.isabs(stored) or "://" in stored
    listed = stored if absolute else os.path.join(folder, stored)
    return here if exists(here) and (absolute or not exists(listed)) else listed


def _unreadable(path: str, why: str) -> str:
    return (
        f"Cannot read {path}: {why}. It should be UTF-8 text with a line such as "
        'model_checkpoint_path: "model.ckpt-1000". Mend it, or delete it to start afresh.'
    )

"""The `checkpoint` file of a model_dir, and the ways in which people name a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from numpy.typing import ArrayLike

from tpu_compat import internals, log, scopes, storage
from tpu_compat.errors import CheckpointError
from tpu_compat.types import StrPath, Tensor

_MAX_STATE_BYTES = 16 << 20
_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
# Before TF 0.12, and with write_version=1, a checkpoint is one table file, or one for each shard.
_TABLE_END = bytes.fromhex("57fb808b247547db")
_SHARD = re.compile(r"-(\d{5}|\?{5})(?=-of-\d{5}$)")


def read_state(folder: StrPath, latest_filename: str | None = None) -> Any:
    """Like tf.train.get_checkpoint_state, for a folder that may have been moved or edited.

    A listed checkpoint that lies in `folder` itself is taken from there, whatever its stored path
    says. An unreadable file is an error: TensorFlow would start the training afresh.
    """
    read = functools.partial(_read_once, os.fsdecode(folder), latest_filename)
    if storage.is_remote(os.fsdecode(folder)):  # where a file that has just grown is read cut off
        return storage.retrying(lambda: storage.retrying(read), (CheckpointError,))
    return storage.retrying(read)


def poll_state(folder: StrPath, latest_filename: str | None = None) -> Any:
    """As read_state, but None for a file that cannot be read now, which pollers rely on."""
    try:
        return _read_once(os.fsdecode(folder), latest_filename)
    except (CheckpointError, tf.errors.OpError) as error:
        log.once(f"no checkpoint for now. {getattr(error, 'message', error)}", logging.WARNING)
        return None


def write_state(folder: str, prefixes: Sequence[str], scratch: str | None = None) -> None:
    """Replace the `checkpoint` file in one step, from a draft in the folder `scratch`.

    The last of `prefixes` is the newest.
    """
    inside = os.path.join(folder, "")
    names = [prefix.removeprefix(inside) for prefix in prefixes]
    state = internals.checkpoint_state.CheckpointState(
        model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
    )
    text = text_format.MessageToString(state)
    storage.write_text(os.path.join(folder, "checkpoint"), text, scratch)


def latest(folder: str) -> str | None:
    """The newest checkpoint of a model_dir, or None if it has never had one."""
    state = read_state(folder)
    if state is not None and not storage.retrying(lambda: exists(state.model_checkpoint_path)):
        raise damaged(state.model_checkpoint_path, "its .index file is missing")
    return state and state.model_checkpoint_path


def trained(model_dir: str) -> str | None:
    """The weights that a model_dir holds, even without a `checkpoint` file. None if it has none."""
    return latest(model_dir) or (locate(model_dir) if prefixes_in(model_dir) else None)


def listed(folder: str) -> list[str]:
    """The checkpoints in the `checkpoint` file that exist, oldest first."""
    state = read_state(folder)
    there = _presence(folder)
    return [
        prefix for prefix in (state.all_model_checkpoint_paths if state else ()) if there(prefix)
    ]


def locate(checkpoint: StrPath) -> str:
    """The prefix of a checkpoint given as a folder, a prefix, or one of its files."""
    given = tf.compat.as_str(os.fspath(checkpoint))
    storage.require_file_system(given)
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
    storage.require_file_system(prefix)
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
    except storage.TRANSIENT:
        raise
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
        yield storage.retrying(lambda: tf.compat.v1.train.NewCheckpointReader(prefix))
    except storage.TRANSIENT:
        raise
    except (tf.errors.OpError, IndexError, RuntimeError) as error:
        raise damaged(prefix, damage(prefix) or str(error)) from None


def _is_table(path: str) -> bool:
    if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
        return False
    with tf.io.gfile.GFile(path, "rb") as file:
        file.seek(max(0, file.size() - len(_TABLE_END)))
        return file.read() == _TABLE_END


def _read_once(folder: str, latest_filename: str | None) -> Any:
    storage.require_file_system(folder)
    path = os.path.join(folder, latest_filename or "checkpoint")
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            if file.size() > _MAX_STATE_BYTES:
                raise ValueError(f"it exceeds the limit of {_MAX_STATE_BYTES >> 20} MiB")
            text = file.read().decode("utf-8-sig")
        state = text_format.Parse(text, internals.checkpoint_state.CheckpointState())
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
        return None
    except (ValueError, text_format.ParseError) as error:
        raise CheckpointError(_unreadable(path, str(error)[:200])) from None
    if not state.model_checkpoint_path:
        raise CheckpointError(_unreadable(path, "it names no checkpoint"))
    there = _presence(folder)
    state.model_checkpoint_path = _relocate(folder, state.model_checkpoint_path, there)
    paths = state.all_model_checkpoint_paths
    paths[:] = [_relocate(folder, prefix, there) for prefix in paths]
    return state


def _presence(folder: str) -> Callable[[str], bool]:
    """As exists(), with one listing for all the checkpoints in `folder`."""
    entries = functools.cache(lambda: set(tf.io.gfile.listdir(folder or ".")))
    inside = os.path.join(folder, "")
    return lambda prefix: prefix.removeprefix(inside) + ".index" in entries() or exists(prefix)


def _relocate(folder: str, stored: str, there: Callable[[str], bool]) -> str:
    here = os.path.join(folder, re.split(r"[/\\]", stored)[-1])
    absolute = os.path.isabs(stored) or storage.is_remote(stored)
    named = stored if absolute else os.path.join(folder, stored)
    return here if named == here or (there(here) and (absolute or not there(named))) else named


def _unreadable(path: str, why: str) -> str:
    return (
        f"Cannot read {path}: {why}. It should be UTF-8 text with a line such as "
        'model_checkpoint_path: "model.ckpt-1000". Mend it, or delete it to start afresh.'
    )

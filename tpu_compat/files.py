"""Reads the JSON files that users hand us: params and mappings."""

from __future__ import annotations

import json
import os
from typing import Any

import tensorflow as tf

from tpu_compat import storage
from tpu_compat.errors import InputFileError
from tpu_compat.types import StrPath

MAX_JSON_BYTES = 16 << 20


def read_json_object(path: StrPath) -> dict[str, Any]:
    path = tf.compat.as_str(os.fspath(path))
    storage.require_file_system(str(path))
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            if file.size() > MAX_JSON_BYTES:
                raise InputFileError(
                    f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON "
                    "file. Check that it is the right file."
                )
            content = json.loads(file.read(MAX_JSON_BYTES), object_pairs_hook=_without_repeats)
    except tf.errors.OpError as error:
        raise InputFileError(f"Cannot read {path}: {error.message}") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, InputFileError):
            raise
        raise InputFileError(
            f"{path} is not valid JSON: {error}. Mend it, and save it as UTF-8."
        ) from None
    if not isinstance(content, dict):
        raise InputFileError(
            f"{path} must hold a JSON object, and holds a {type(content).__name__}."
        )
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two different values")
    return entries

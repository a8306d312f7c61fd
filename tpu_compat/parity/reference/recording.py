"""The recording format: what a reference run did, as one stream that can be a file or a pipe.

After a first line that names the format and its version, each message is a line of JSON followed
by the raw little-endian bytes of its arrays, and from version 2 on by a CRC-32 of both. Nothing in
it is executed or unpickled.

This module also runs on Python 3.7, for the recorder.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import stat
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tpu_compat.errors import InputFileError

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Message

VERSION = 2
MAX_MESSAGE_BYTES = 16 << 20
MAX_ARRAY_BYTES = 16 << 30
_MAGIC = b"tpu-compat recording "
_ARRAY = "$array"
_MOST_AXES = 32
_REQUIRED: dict[str, dict[str, type]] = {
    "start": {"tensorflow": str},
    "phase": {"mode": str, "facts": dict, "variables": dict},
    "step": {"replicas": list, "variables": dict},
    "large step": {"replicas": list, "variables": dict},
    "initialisers": {"origins": dict, "variables": dict},
    "late step": {"replicas": list, "variables": dict, "counters": dict},
    "late failure": {"step": int, "why": str},
    "variables": {"variables": dict, "initial": dict, "origins": dict},
    "state": {"variables": dict},
    "trial": {"key": str, "given": list, "results": list, "gradients": dict, "after": dict},
    "run": {"key": str, "sources": list},
    "result": {"metrics": dict},
    "skipped": {"mode": str, "why": str},
}


class Writer:
    """A sink that writes each message to a file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(_MAGIC + b"%d\n" % VERSION)

    def __call__(self, message: Message) -> None:
        blobs: list[Any] = []
        checksum = 0
        for blob in [json.dumps(_encode(message, blobs)).encode() + b"\n", *blobs]:
            self._file.write(blob)
            checksum = zlib.crc32(blob, checksum)
        self._file.write(checksum.to_bytes(4, "little"))
        self._file.flush()


def read(file: BinaryIO, name: str) -> Iterator[Message]:
    """Yield a recording's messages, one in memory at a time."""
    first = file.readline(64)
    if not first.startswith(_MAGIC):
        raise InputFileError(
            f"{name} is not a recording. Make one with `tpu-compat parity --record FILE SCRIPT`."
        )
    versions = {_MAGIC + b"%d\n" % version: version for version in range(1, VERSION + 1)}
    if first not in versions:
        if first.endswith(b"\r\n"):
            raise _broken(name, "its line ends were changed, as a text-mode transfer does")
        version = first[len(_MAGIC) :].decode(errors="replace").strip()
        raise InputFileError(
            f"{name} has format version {version}, and this tpu_compat reads up to version "
            f"{VERSION}. Upgrade tpu_compat."
        )
    while True:
        line = file.readline(MAX_MESSAGE_BYTES + 1)
        if len(line) > MAX_MESSAGE_BYTES:
            raise _broken(name, f"a message exceeds the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        try:
            if not line.endswith(b"\n"):
                raise EOFError
            source = _Source(file, zlib.crc32(line))
            message = _decode(json.loads(line), source)
            checksum = source.checksum
            if versions[first] > 1 and source.take(4) != checksum.to_bytes(4, "little"):
                raise ValueError("a message does not match its checksum")
            kind = message["kind"]
            _check_form(message)
        except EOFError:
            raise _broken(name, "it ends early") from None
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise _broken(name, str(error)[:200]) from None
        yield message
        if kind == "end":
            return


def _check_form(message: Any) -> None:
    for key, kind in _REQUIRED.get(message["kind"], {}).items():
        if not isinstance(message.get(key), kind):
            raise ValueError(f"a {message['kind']} message has no {key}")


def _encode(value: Any, blobs: list[Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _encode(item, blobs) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_encode(item, blobs) for item in value]
    if not isinstance(value, (np.ndarray, np.generic, bytes)):
        return value
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.kind == "O":
        blobs.append(np.array([len(text) for text in array.flat], "<i8").tobytes())
        blobs.append(b"".join(array.flat))
        return {_ARRAY: ["bytes", array.shape]}
    name = array.dtype.name
    stored = "<f4" if name == "bfloat16" else array.dtype.newbyteorder("<")
    blobs.append(np.ravel(array.astype(stored, copy=False)).view(np.uint8))
    return {_ARRAY: [name, array.shape]}


def _decode(value: Any, file: _Source) -> Any:
    if isinstance(value, list):
        return [_decode(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY not in value:
        return {key: _decode(item, file) for key, item in value.items()}
    name, shape = value[_ARRAY]
    count = 1
    if not isinstance(name, str) or len(shape) > _MOST_AXES:
        raise ValueError("an array has no valid type and shape")
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError(f"an array has the shape {shape}")
        count *= size
    if name == "bytes":
        lengths = np.frombuffer(file.take(8 * count), "<i8")
        return np.array([file.take(int(n)) for n in lengths], object).reshape(shape)
    if not re.fullmatch(r"bool|(u?int|b?float|complex)\d+", name):
        raise ValueError(f"it holds an array of type {name}")
    dtype = np.dtype("float32" if name == "bfloat16" else name).newbyteorder("<")
    array = np.frombuffer(file.take(count * dtype.itemsize), dtype).reshape(shape)
    return array.astype(name, copy=False)


@dataclasses.dataclass
class _Source:
    """The bytes of one message's arrays."""

    file: BinaryIO
    checksum: int  # of what has been read

    def take(self, size: int) -> bytes:
        if not 0 <= size <= MAX_ARRAY_BYTES:
            raise ValueError(f"an array exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB")
        if size > 1 << 20:
            status = os.fstat(self.file.fileno())
            if stat.S_ISREG(status.st_mode) and size > status.st_size:
                raise EOFError
        data = self.file.read(size)
        if len(data) < size:
            raise EOFError
        self.checksum = zlib.crc32(data, self.checksum)
        return data


def _broken(name: str, why: str) -> InputFileError:
    return InputFileError(f"The recording {name} is damaged: {why}. Copy or record it again.")

"""The single files that commands write. Each replaces only an earlier one of its kind."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tpu_compat.errors import InputFileError

_BEGINNINGS = {
    "json": rb'\{\s*"format_version"',
    "html": rb"(?s)<!doctype html>.*<title>Parity: ",
    "record": rb"tpu-compat recording ",
}


def prepare(option: str, path: str) -> None:
    """Refuse at once what `--option path` must not write to."""
    if os.path.isdir(path):
        raise InputFileError(f"--{option} names the file to write, and {path} is a folder.")
    if os.path.isfile(path) and not os.path.abspath(path).startswith("/dev/"):
        with open(path, "rb") as file:
            start = file.read(400)
        if start and not re.match(_BEGINNINGS[option], start):
            raise InputFileError(
                f"--{option} names the file to write, and {path} is not one that it wrote. Name a new file."
            )
    Path(path).parent.mkdir(parents=True, exist_ok=True)

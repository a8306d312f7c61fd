"""The folder that a port goes into. Only what a port wrote is ever replaced there."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tpu_compat import log
from tpu_compat.errors import InputFileError, abbreviate
from tpu_compat.types import StrPath

CHECKPOINT = "checkpoint"
DATA = ("arrays.npz", "data.json", "data")
# Lists the files that were written, each with its SHA-256.
MANIFEST, _FORMAT_VERSION = ".port.json", 1
_ALWAYS = (
    *("model.py", "inputs.py", "train.py", "parity.py", "mapping.json", "README.md"),
    *(f"{CHECKPOINT}/training.{part}" for part in ("index", "data-00000-of-00001")),
    f"{CHECKPOINT}/model.weights.h5",
)
_OTHERS = (
    "loop.py",
    "serving.py",
    "layers.py",
    "helpers.py",
    "extra_ops.py",
    "vocabularies.py",
    "requirements.txt",
    f"{CHECKPOINT}/tf1_names.json",
    *DATA,
)


def checked_folder(out: StrPath, overwrite: bool, option: str) -> Path:
    if "://" in str(out):
        raise InputFileError(f"A port is source code, so {out} must be a local folder.")
    folder = Path(out).resolve()
    if folder.exists() and not folder.is_dir():
        raise InputFileError(f"{out} is a file. Name a folder for the port.")
    if folder.is_dir() and any(folder.iterdir()) and not overwrite:
        raise InputFileError(f"{out} has files in it. Name a new folder, or pass {option}.")
    if (folder / CHECKPOINT).is_file():
        raise InputFileError(
            f"{out} is a model_dir, whose checkpoints would be lost. Name another."
        )
    _require_room(folder, _ALWAYS)
    return folder


def replace(folder: Path, draft: Path) -> None:
    """Files that were edited since they were written go into a new folder inside it."""
    new = [
        n
        for each in sorted(draft.rglob("*"))
        if each.is_file() and _is_ours(n := each.relative_to(draft).as_posix())
    ]
    _require_room(folder, new)
    old = _written(folder)
    edited = [name for name, digest in old.items() if _digest(folder / name) != digest]
    manifest = {"format_version": _FORMAT_VERSION, "files": {n: _digest(draft / n) for n in new}}
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
    folder.mkdir(parents=True, exist_ok=True)
    # Copying may fail or take long, so it comes first. What follows is only renaming.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".incoming-") as staged:
        for name in [*new, MANIFEST]:
            _copy(draft / name, Path(staged, name))
        if edited:
            copies = next(
                p for n in itertools.count(1) if not (p := folder / f"edited-{n}").exists()
            )
            for name in edited:
                _copy(folder / name, copies / name)
            log.logger.warning(f"{abbreviate(edited)} may hold your edits, and went into {copies}")
        for name in [*new, MANIFEST]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(staged, name), folder / name)
    for name in old.keys() - {*new}:
        (folder / name).unlink()
        with contextlib.suppress(OSError):  # only the folders that are empty by now go
            os.removedirs((folder / name).parent)


def _written(folder: Path) -> dict[str, str]:
    """The files of an earlier port. The first release kept no list, so all of its count as edited."""
    try:
        listed = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        mark = folder / "parity.py"
        is_port = mark.is_file() and b"tpu_compat.import_port(" in mark.read_bytes()
        listed = dict.fromkeys([*_ALWAYS, *DATA] * is_port, "")
    return {n: digest for n, digest in listed.items() if _is_ours(n) and (folder / n).is_file()}


def _is_ours(name: str) -> bool:
    """Whether a port can have a file of that name."""
    return name in (*_ALWAYS, *_OTHERS) or (
        name.startswith(("data/", f"{CHECKPOINT}/training/")) and ".." not in name.split("/")
    )


def _require_room(folder: Path, names: Iterable[str]) -> None:
    own = _written(folder)
    if others := [name for name in names if os.path.lexists(folder / name) and name not in own]:
        raise InputFileError(
            f"{folder} holds {abbreviate(others)}, which no port wrote, and this one would replace. "
            "Name another folder."
        )


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)

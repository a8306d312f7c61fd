"""The folder that a port goes into."""

from __future__ import annotations

import shutil
from pathlib import Path

from tpu_compat.errors import InputFileError
from tpu_compat.types import StrPath

CHECKPOINT = "checkpoint"
DATA = ("arrays.npz", "data.json")
# All that a port may hold. Overwriting replaces these, and leaves other files alone.
_OWN = (
    "model.py",
    "inputs.py",
    "train.py",
    "parity.py",
    "mapping.json",
    "README.md",
    CHECKPOINT,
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
    return folder


def replace(folder: Path, draft: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in _OWN:
        old = folder / name
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
        old.unlink(missing_ok=True)
        if (draft / name).exists():
            shutil.move(draft / name, old)

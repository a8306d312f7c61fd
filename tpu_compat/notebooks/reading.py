"""Reads the code cells of an .ipynb file."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
from pathlib import Path

from tpu_compat.errors import InputFileError, brief

_KINDS = ("code", "markdown", "raw")


class NotReadError(InputFileError):
    """The notebook may be sound, but this installation cannot read its code."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """A code cell. Its number counts all cells from 1, text cells too."""

    number: int
    text: str
    may_raise: bool = False  # it has the tag `raises-exception`

    @property
    def blank_lines(self) -> int:
        """How many it begins with. IPython drops them, and so would miscount all others."""
        return self.text[: len(self.text) - len(self.text.lstrip())].count("\n")


def is_notebook(path: Path) -> bool:
    """One under another name counts too: Python would take its JSON for a program that does nothing."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".ipynb":
        return True
    return bool(re.match(rb'(\xef\xbb\xbf)?\s*\{.*"nbformat"\s*:', path.read_bytes(), re.S))


def code_cells(path: Path) -> list[Cell]:
    """A notebook's code cells that are not empty, in order. Raises InputFileError."""
    if not all(map(importlib.util.find_spec, ("nbformat", "IPython"))):
        raise NotReadError(
            f"{path} is a notebook, which needs nbformat and IPython. Install them with "
            "`pip install 'tpu_compat[notebooks]'`."
        )
    import nbformat

    try:
        # Unlike nbformat.reads, this does not complain of the metadata that Colab and others add.
        stored = nbformat.reader.reads(path.read_bytes())
        about = stored.get("metadata", {})
        language = (
            about.get("kernelspec", {}).get("language")
            or about.get("language_info", {}).get("name")
            or about.get("language")
            or {"ir": "R"}.get(about.get("kernelspec", {}).get("name"), "python")
        )
        is_python = "python" in language.lower()
        cells: list[Cell] = []
        for number, cell in enumerate(nbformat.convert(stored, 4).cells, 1):
            tags = cell.get("metadata", {}).get("tags", ())
            if cell.cell_type not in _KINDS:
                raise ValueError(f"cell {number} is of the unknown type {cell.cell_type!r}")
            if cell.cell_type == "code" and cell.source.strip() and "skip-execution" not in tags:
                text = _without_title(re.sub(r"\r\n?", "\n", cell.source))
                cells.append(Cell(number, text, "raises-exception" in tags))
    except (
        OSError,
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        RecursionError,
        nbformat.ValidationError,
    ) as error:
        raise InputFileError(
            f"{path} cannot be read as a notebook ({brief(error)}). Download the .ipynb file "
            "itself again, or save it anew from Jupyter, as UTF-8."
        ) from None
    if not is_python:
        raise NotReadError(
            f"{path} is a notebook in {language}. Only Python can be run or checked."
        )
    return cells


def _without_title(text: str) -> str:
    """Colab allows comments, such as `#@title`, above a cell magic."""
    return re.sub(r"\A(?:[ \t]*(?:#.*)?\n)+(?=%%)", lambda found: "\n" * found[0].count("\n"), text)

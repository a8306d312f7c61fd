"""What `check` has to say about one place in a project."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

# How a script comes to a line: always, on some paths, or by no import statement.
CERTAIN, POSSIBLE, UNREACHED = "certain", "possible", "unreached"


class Problem(NamedTuple):
    """What is wrong with a name or a call, wherever it stands."""

    # "error": fails when reached. "warning": works in part, or is guarded. "note": differs from
    # TF 1.15 or NumPy 1 for rare values only, which no reading of the source can tell.
    severity: str
    message: str
    raises: type[Exception] = AttributeError  # in an import statement, this stands for ImportError


class Flaw(NamedTuple):
    """A problem at its place in a file's syntax tree."""

    line: int
    column: int
    name: str
    problem: Problem
    guarded: bool = False


@dataclasses.dataclass(frozen=True)
class Finding:
    """One line of a project that will not work, or only in part."""

    file: str
    line: int  # in a notebook, within its cell
    severity: str
    name: str
    message: str
    cell: int | None = None
    reach: str | None = None  # only where a script was named

    @property
    def place(self) -> str:
        return (
            f"{self.file}:cell {self.cell}:{self.line}" if self.cell else f"{self.file}:{self.line}"
        )

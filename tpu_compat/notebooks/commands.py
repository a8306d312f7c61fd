"""What becomes of a notebook's shell commands, and of its `%tensorflow_version`."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Sequence

# Where a command begins, with the variables that are set for it.
_START = r"(?P<start>(?:^|[;&|(])[ \t]*(?:\w+=\S*[ \t]+)*)"
_PYTHON = r"(?:\S*/)?python[\d.]*"
_INSTALL = re.compile(
    rf"{_START}(?P<command>(?:sudo +(?:-\S+ +)*)?(?:\S+ +(?:-\w+ +)*-m *|uv +)?"
    r"(?:\S*/)?(?:pip[\d.]*|conda|mamba|apt|apt-get)"
    r" +(?:-\S+ +)*(?:install|uninstall|remove|update|upgrade)\b"
    r"""(?:"[^"]*"|'[^']*'|\\\n|[<>]&|&>|[^;&|)\n])*)""",
    re.M,
)
_SCRIPT = re.compile(
    rf"""{_START}{_PYTHON}(?: +-u)?(?=(?:[ \t]|\\\n)+"""
    r"""(?:-m +(?!pip\b|venv\b)|(?!\S*\bsetup\.py)\S+\.py["']?(?:\s|$)))""",
    re.M,
)


def installs(command: str) -> list[str]:
    """The parts of a shell command that would change the installed packages."""
    return [found["command"].strip() for found in _INSTALL.finditer(command)]


def without_installs(command: str) -> str:
    return _INSTALL.sub(r"\g<start>true ", command)


def runs_a_script(command: str) -> bool:
    return bool(_SCRIPT.search(command))


def under_tpu_compat(command: str, options: Sequence[str] = ()) -> str:
    """`python train.py` becomes `tpu-compat run train.py`."""
    runner = shlex.join([sys.executable, "-u", "-m", "tpu_compat", "run", *options])
    return _SCRIPT.sub(lambda found: found["start"] + runner, command)


def dialect_of(version: str) -> str | None:
    """For the argument of %tensorflow_version, such as `1.x` or `1.15`."""
    found = re.fullmatch(r"\s*([12])(\.(x|\d+))*\s*(#.*)?", version, re.I)
    return f"tf{found[1]}" if found else None

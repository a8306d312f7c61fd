"""Makes and finds the environment with a real TensorFlow 1.15, for `parity --tf1`."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tpu_compat import cache, log
from tpu_compat.errors import SetupError

VERSION = "1.15.5"
_ENTRY = "tf1"
# A later protobuf refuses TensorFlow 1.15's generated code.
_PACKAGES = (f"tensorflow=={VERSION}", "protobuf<3.21")
_CONDAS = ("micromamba", "mamba", "conda")


def python() -> Path:
    """The environment's interpreter."""
    path = _interpreter(cache.entry(_ENTRY))
    if not path.exists():
        raise SetupError(
            f"There is no TensorFlow {VERSION} environment at {cache.entry(_ENTRY)}. Make it with "
            "`tpu-compat setup --tf1`, or name your own with --legacy-python."
        )
    return path


def how_to_add_packages() -> str:
    pins = " ".join(map(shlex.quote, _PACKAGES))
    return (
        "Add your project's other packages with\n"
        f"    {shlex.quote(str(python()))} -m pip install {pins} PACKAGE ..."
    )


def is_ready() -> bool:
    return _tensorflow_of(_interpreter(cache.entry(_ENTRY))) == VERSION


def make() -> None:
    """One whose Python still works is mended in place, since it may hold the user's packages."""
    if _is_python_37(str(_interpreter(cache.entry(_ENTRY)))) and cache.entry(_ENTRY).is_symlink():
        return _install_into(cache.entry(_ENTRY))
    with cache.making(_ENTRY) as folder:
        _make_python(folder)
        _install_into(folder)


def _install_into(folder: Path) -> None:
    pip = [str(_interpreter(folder)), "-m", "pip", "install", "--quiet"]
    log.logger.info(f"installing TensorFlow {VERSION}")
    # The pip that comes with Python 3.7 may be too old for the wheels.
    if not (_succeeds([*pip, "--upgrade", "pip"]) and _succeeds([*pip, *_PACKAGES])):
        machine = platform.machine()
        advice = (
            "Check the network and pip's settings, and run again."
            if machine == "x86_64"
            else f"It was published for x86-64 only, and this machine is {machine}. Record the "
            "reference on another with `parity --tf1 --record`, and use --against here."
        )
        raise SetupError(
            f"pip could not install TensorFlow {VERSION}; its error is above. {advice}"
        )
    if (found := _tensorflow_of(_interpreter(folder))) != VERSION:
        raise SetupError(
            f"The environment cannot load TensorFlow {VERSION} ({found}). Make one by "
            "hand, and name it with `parity --legacy-python`."
        )


def _make_python(folder: Path) -> None:
    failed = []
    for command in _ways_to_make(str(folder)):
        log.logger.info(f"making a Python 3.7 environment with {command[0]}")
        if _succeeds(command) and _is_python_37(str(_interpreter(folder))):
            return
        failed.append(command[0])
        shutil.rmtree(folder, ignore_errors=True)
    cause = (
        f"{', '.join(failed)} could not make an environment with it; the errors are above"
        if failed
        else "there is none on the path or in pyenv"
    )
    raise SetupError(
        f"TensorFlow {VERSION} needs Python 3.7, and {cause}. Install Python 3.7 with its venv "
        "module, or conda or micromamba, which can fetch it, and run again. Current uv cannot."
    )


def _ways_to_make(folder: str) -> Iterator[list[str]]:
    """Commands that make an environment with pip. Those that need no download come first."""
    on_path = (shutil.which(name) for name in ("python3.7", "python3", "python"))
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    in_pyenv = sorted(pyenv.glob("versions/3.7*/bin/python"), reverse=True)
    for path in dict.fromkeys(map(str, filter(None, [*on_path, *in_pyenv]))):
        if _is_python_37(path):  # pyenv's shim of that name fails unless 3.7 is selected
            yield [path, "-m", "venv", folder]
    if uv := shutil.which("uv"):
        yield [uv, "venv", "--quiet", "--no-project", "--seed", "--python", "3.7", folder]
    for conda in filter(None, map(shutil.which, _CONDAS)):
        source = ["--override-channels", "--channel", "conda-forge"]
        packages = ["python=3.7", "pip"]
        yield [conda, "create", "--yes", "--quiet", "--prefix", folder, *source, *packages]


def _interpreter(folder: Path) -> Path:
    return folder / "bin" / "python"


def _is_python_37(interpreter: str) -> bool:
    return _answer(interpreter, "import sys; print(*sys.version_info[:2])") == "3 7"


def _tensorflow_of(interpreter: Path) -> str:
    return _answer(str(interpreter), "import tensorflow; print(tensorflow.__version__)")


def _answer(interpreter: str, program: str) -> str:
    """The last line that a program prints, or of its error."""
    try:
        done = subprocess.run(
            [interpreter, "-I", "-c", program], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return str(error)
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return lines[-1] if lines else f"exit status {done.returncode}"


def _succeeds(command: list[str]) -> bool:
    # pip would take packages that it sees elsewhere for installed.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    environment["PYTHONNOUSERSITE"] = "1"
    try:
        return not subprocess.run(command, env=environment, stdin=subprocess.DEVNULL).returncode
    except OSError as error:
        log.logger.warning(str(error))
        return False

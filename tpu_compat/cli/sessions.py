"""What `parity` and `port` share for a program that drives a Session of its own."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tpu_compat import log, scripts
from tpu_compat.cli import quiet, script
from tpu_compat.errors import ComparisonError, InputFileError
from tpu_compat.keeping import guard
from tpu_compat.parity.elsewhere import Elsewhere

_ESTIMATORS_ONLY = {
    "checkpoint": "Have the script itself restore the checkpoint",
    "start_step": "Later steps are compared without it",
    "params": "Pass the script's own flags",
    "jit": "Nothing of it is compiled by XLA",
}


def or_as_session_program(command: Callable[[], int], arguments: argparse.Namespace) -> int:
    """A script that turns out to be one has built its graph by then, and so needs a new process."""
    if arguments.at:
        return command()
    quiet.load_tensorflow()
    from tpu_compat.parity.sessions import detection

    program = script.invocation(arguments)
    try:
        with detection.stopping_session_programs():
            return command()
    except detection.SessionProgram:
        log.logger.info("this is a Session program, so it starts again, with `--at run`")
    name, *words = arguments.words
    return _in_new_process([name, "--at", scripts.RUN, *words], program)


def _in_new_process(
    words: list[str], program: scripts.Invocation, stdout: int | None = None
) -> int:
    # With -m, the working folder would come first on the path, and may hide a module that we import.
    start = (
        "import sys; del sys.path[0]; from tpu_compat.cli.main import main; "
        "sys.path.insert(0, ''); sys.exit(main())"
    )
    command = [sys.executable, "-c", start, *words]
    return subprocess.run(
        command, cwd=program.folder, env=program.environment, stdout=stdout
    ).returncode


def refuse_other_options(arguments: argparse.Namespace) -> None:
    for option, advice in _ESTIMATORS_ONLY.items():
        if getattr(arguments, option, None) is not None:
            flag = f"--{option}".replace("_", "-")
            raise InputFileError(f"{flag} has no effect on a Session program. {advice}.")


def is_elsewhere(arguments: argparse.Namespace) -> bool:
    return bool(arguments.tf1 or getattr(arguments, "legacy_python", None))


def record(arguments: argparse.Namespace, path: str) -> None:
    """Unless it runs elsewhere, this uses up the process for the script."""
    with open(path, "wb") as file:
        if is_elsewhere(arguments):
            old = Elsewhere(getattr(arguments, "legacy_python", None), script.invocation(arguments))
            with old.recording(steps=arguments.steps) as pipe:
                shutil.copyfileobj(pipe, file)
            return
        with leaving_no_trace(path):
            from tpu_compat import devices
            from tpu_compat.parity.reference.recording import Writer
            from tpu_compat.parity.sessions import recorder

            with devices.full_float32():
                recorder.record(lambda: script.run(arguments), arguments.steps, Writer(file))


@contextlib.contextmanager
def recorded(arguments: argparse.Namespace, runs_again: bool) -> Iterator[Path]:
    """Yields the reference's recording. `runs_again`: this process has yet to run the script."""
    if getattr(arguments, "against", None):
        yield Path(arguments.against)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "recording")
        if is_elsewhere(arguments) or not runs_again:
            record(arguments, path)
        else:
            given = {name: getattr(arguments, name) for name in ("at", "steps", "api", "replicas")}
            options = [f"--{name}={value}" for name, value in given.items() if value]
            program = script.invocation(arguments)
            words = ["parity", f"--record={path}", *options, *program.argv]
            if _in_new_process(words, program, subprocess.DEVNULL):
                raise ComparisonError("The reference failed; its error is above.")
        yield Path(path)


@contextlib.contextmanager
def leaving_no_trace(spared: str) -> Iterator[None]:
    """What the script writes comes of a training that is cut short, and its next run must not find it."""
    with script.protected():
        try:
            yield
        finally:
            guard.leave_no_trace(spared)


def run_silently(arguments: argparse.Namespace) -> None:
    """It prints the reference's numbers, which have been shown already."""
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        script.run(arguments)

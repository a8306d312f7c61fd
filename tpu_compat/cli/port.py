"""`tpu-compat port`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_compat import masking
from tpu_compat.cli import quiet, redrafts, script, sessions
from tpu_compat.errors import InputFileError
from tpu_compat.parity import real_tf1
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.scripts import RUN

if TYPE_CHECKING:
    from tpu_compat.porting.job import Port

PROVEN, UNPROVEN, NOT_WRITTEN = 0, 1, 2


def main(arguments: argparse.Namespace) -> int:
    try:
        folder = _checked(arguments)
        return sessions.or_as_session_program(lambda: _run(arguments, folder), arguments)
    except Exception as error:
        script.report(error)
        print("tpu_compat: nothing was written.", file=sys.stderr)
        return NOT_WRITTEN


def _run(arguments: argparse.Namespace, folder: Path) -> int:
    shown = arguments.out
    # The script's own output would get mixed into the report.
    with contextlib.redirect_stdout(sys.stderr), quiet.logging_to_a_file(folder):
        result = _port(arguments, folder)
    from tpu_compat.porting.folders import DATA

    if result.report is not None:
        print(result.report.summary())
    for each in result.declined if arguments.verbose else ():
        print(each)
    for each in result.leftovers:
        print(f"Left for a person: {each}")
    if held := [name for name in DATA if (result.folder / name).exists()]:
        print(
            f"It holds data of yours that the script had in memory, read or prepared: {', '.join(held)}."
        )
    if result.flags:
        print(f"Its train.py takes {', '.join(f'--{name}' for name in result.flags)}.")
    print(f"Wrote {shown}. {result.verdict()}")
    return PROVEN if result.ok else UNPROVEN


def _checked(arguments: argparse.Namespace) -> Path:
    from tpu_compat.porting.folders import checked_folder

    folder = checked_folder(arguments.out, arguments.overwrite, "--overwrite")
    if arguments.tf1 and arguments.replicas:
        raise InputFileError("--replicas has no effect with --tf1. Drop one of them.")
    if arguments.tf1:
        real_tf1.python()
    if not arguments.module and Path(arguments.script[0]).resolve().parent == folder:
        raise InputFileError(f"{arguments.out} holds the script itself. Name another folder.")
    return folder


def _port(arguments: argparse.Namespace, folder: Path) -> Port:
    program = script.invocation(arguments)
    words, old = program.argv, Elsewhere(None, program) if arguments.tf1 else None
    given = {name: getattr(arguments, name) for name in ("checkpoint", "at", "replicas")}
    given["params"] = arguments.params and json.dumps(arguments.params)
    options = [word for name, value in given.items() if value for word in (f"--{name}", str(value))]
    again = ["--port", os.path.join(arguments.out, "parity.py"), *["--tf1"] * arguments.tf1]
    command = shlex.join(masking.masked(["tpu-compat", "parity", *again, *options, *words]))

    quiet.load_tensorflow()
    from tpu_compat.porting import api

    origin, steps = (
        os.path.basename(words[bool(arguments.module)]),
        arguments.steps or api.DEFAULT_STEPS,
    )
    if arguments.target == "jax":
        api.require_jax()
    if arguments.at == RUN and arguments.target == "jax":
        raise InputFileError(
            "This is a Session program, and only an Estimator's can be ported for JAX. Use the "
            "TensorFlow target, by leaving out --target jax."
        )
    if arguments.at == RUN:
        arguments.steps = steps
        return _port_runs(arguments, folder, origin, command)
    with script.protected(), contextlib.closing(redrafts.Drafter(arguments, program)) as drafter:
        anew = None if arguments.no_flags else drafter.draft
        job = api.Job(
            lambda: script.run(arguments),
            script.directions(arguments),
            steps,
            origin,
            command,
            old,
            anew,
            arguments.target == "jax",
        )
        return api.run(job, folder)


def _port_runs(arguments: argparse.Namespace, folder: Path, origin: str, command: str) -> Port:
    from tpu_compat.porting.sessions import api

    sessions.refuse_other_options(arguments)
    with sessions.recorded(arguments, runs_again=True) as recording, script.protected():
        job = api.Job(
            lambda: sessions.run_silently(arguments), recording, origin, command, arguments.out
        )
        return api.run(job, folder)

"""`tpu-compat check`: what will not run and why, or whether it compiles and fits on a TPU."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tpu_compat.cli import script
from tpu_compat.errors import InputFileError, TpuCompatError
from tpu_compat.scripts import Request

if TYPE_CHECKING:
    from tpu_compat.tpu_check.verdict import TpuVerdict

FORMAT_VERSION = 1


class _Result(NamedTuple):
    """What a check found, for the terminal and for the JSON report."""

    ok: bool
    lines: list[str]
    content: dict[str, Any]


def main(arguments: argparse.Namespace) -> int:
    """Exit 0 if all is well, 1 if not, and 2 if the check could not be made."""
    ok, lines, content = _for_tpu(arguments) if arguments.tpu else _read_project(arguments)
    document = json.dumps({"format_version": FORMAT_VERSION, "ok": ok, **content}, indent=1)
    print(document if arguments.json == "-" else "\n".join(lines))
    if arguments.json not in (None, "-"):
        Path(arguments.json).parent.mkdir(parents=True, exist_ok=True)
        Path(arguments.json).write_text(document + "\n", "utf-8")
    return 0 if ok else 1


def _read_project(arguments: argparse.Namespace) -> _Result:
    if arguments.module:
        raise InputFileError("check reads files. Give the module's path in place of -m.")
    for path in arguments.script:
        if not os.path.exists(path):
            raise InputFileError(f"There is no file or folder at {path!r}. Options come before it.")
    from tpu_compat.frontend.install import ensure_installed

    ensure_installed()
    from tpu_compat.tf1 import audit

    files = [file for path in arguments.script for file in audit.python_files(Path(path))]
    if not files:
        raise InputFileError(f"There is no Python file in {', '.join(arguments.script)}.")
    found = [each for file in files for each in audit.audit(file, arguments.api, notes=True)]
    findings = [each for each in found if each.severity != "note"]
    # A note would apply to many lines, so it is given at the first.
    first: dict[str, audit.Finding] = {}
    for each in found:
        if each.severity == "note":
            first.setdefault(each.message.rpartition(": ")[2], each)
    notes = list(first.values())
    errors = sum(finding.severity == "error" for finding in findings)
    lines = [f"{f.file}:{f.line}: {f.severity}: {f.message}" for f in [*findings, *notes]]
    lines.append(f"{len(files)} files read: {errors} errors, {len(findings) - errors} warnings.")
    return _Result(
        not errors,
        lines,
        {
            "files": len(files),
            "findings": [*map(dataclasses.asdict, findings)],
            "notes": [*map(dataclasses.asdict, notes)],
        },
    )


def _for_tpu(arguments: argparse.Namespace) -> _Result:
    from tpu_compat.tpu_check import compiler
    from tpu_compat.tpu_check.topologies import Topology

    topology = Topology.parse(arguments.tpu)
    compiler.require_extra()
    os.environ.update(compiler.OFFLINE)
    arguments.replicas = topology.cores  # so that the script's resolver stays offline

    def judge(request: Request) -> TpuVerdict:
        from tpu_compat.tpu_check import verdict

        with verdict.traced(request.estimator, request.input_fn, request.mode, topology.cores) as (
            run,
            step,
        ):
            return verdict.judge(step, topology, run.captured.graph)

    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = script.intercept(arguments, judge)
    except TpuCompatError:
        raise
    except Exception as error:
        script.report(error)
        raise InputFileError("The script failed before its step could be compiled.") from None
    return _Result(
        result.ok, [result.summary, *(f"  {op}" for op in result.ops)], dataclasses.asdict(result)
    )

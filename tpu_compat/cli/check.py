"""`tpu-compat check`: what will not run and why, or whether it compiles and fits on a TPU."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tpu_compat.cli import outputs, quiet, script
from tpu_compat.errors import InputFileError, TpuCompatError
from tpu_compat.launch.script import cells_of
from tpu_compat.scripts import Request

if TYPE_CHECKING:
    from tpu_compat.tf1.audit import Finding
    from tpu_compat.tpu_check.verdict import TpuVerdict

FORMAT_VERSION = 1


class _Result(NamedTuple):
    """What a check found, for the terminal and for the JSON report."""

    ok: bool
    lines: list[str]
    content: dict[str, Any]


def main(arguments: argparse.Namespace) -> int:
    """Exit 0 if all is well, 1 if not, and 2 if the check could not be made."""
    if arguments.json not in (None, "-"):
        outputs.prepare("json", arguments.json)
    ok, lines, content = _for_tpu(arguments) if arguments.tpu else _read_project(arguments)
    document = json.dumps({"format_version": FORMAT_VERSION, "ok": ok, **content}, indent=1)
    print(document if arguments.json == "-" else "\n".join(lines))
    if arguments.json not in (None, "-"):
        Path(arguments.json).write_text(document + "\n", "utf-8")
    return 0 if ok else 1


def _read_project(arguments: argparse.Namespace) -> _Result:
    if arguments.module:
        raise InputFileError("check reads files. Give the module's path in place of -m.")
    paths = [Path(path) for path in arguments.script]
    for path in paths:
        if not path.exists():
            raise InputFileError(
                f"There is no file or folder at {str(path)!r}. Options come before it."
            )
        cells_of(path)  # a notebook that was named must be readable
    if arguments.entry is not None and not os.path.isfile(arguments.entry):
        raise InputFileError(f"--entry: there is no script at {arguments.entry!r}. Name its file.")
    quiet.load_tensorflow()
    from tpu_compat.tf1 import audit

    files = list(dict.fromkeys(file for path in paths for file in audit.python_files(path)))
    folders = [path for path in paths if path.is_dir()]
    if paths and not files:
        raise InputFileError(f"There is no Python file in {', '.join(arguments.script)}.")
    if arguments.entry:
        found, count = audit.audit_script(Path(arguments.entry), files, folders, arguments.api)
    else:
        found, count = audit.audit_files(files, folders, arguments.api), len(files)
    findings = [each for each in found if each.severity != "note"]
    # A note would apply to many lines, so it is given at the first.
    first: dict[str, Finding] = {}
    for each in found:
        if each.severity == "note":
            first.setdefault(each.message.rpartition(": ")[2], each)
    notes = list(first.values())
    errors = [each for each in findings if each.severity == "error"]
    summary = f"{count} file{'s' * (count != 1)} read: {len(errors)} errors, {len(findings) - len(errors)} warnings."
    content = {"files": count, "findings": _records(findings), "notes": _records(notes)}
    if not arguments.entry:
        return _Result(not errors, [*map(_line, [*findings, *notes]), summary], content)
    stopping = sum(each.reach == audit.CERTAIN for each in errors)
    return _Result(
        all(each.reach == audit.UNREACHED for each in errors),
        [
            *_by_reach([*findings, *notes], arguments.entry),
            f"{summary} {stopping} of the errors will stop {arguments.entry}.",
        ],
        {"entry": arguments.entry, **content},
    )


def _by_reach(findings: list[Finding], entry: str) -> Iterator[str]:
    from tpu_compat.tf1 import audit

    headings = {
        audit.CERTAIN: f"On the path that {entry} always takes, in the order that it meets them:",
        audit.POSSIBLE: "In files that it imports, on paths that it may never take:",
        audit.UNREACHED: "In files that none of its import statements leads to:",
    }
    for reach, heading in headings.items():
        if lines := [_line(each) for each in findings if each.reach == reach]:
            yield from [heading, *lines, ""]


def _line(finding: Finding) -> str:
    return f"{finding.place}: {finding.severity}: {finding.message}"


def _records(findings: list[Finding]) -> list[dict[str, Any]]:
    records = map(dataclasses.asdict, findings)
    return [{key: value for key, value in each.items() if value is not None} for each in records]


def _for_tpu(arguments: argparse.Namespace) -> _Result:
    from tpu_compat.tpu_check import compiler
    from tpu_compat.tpu_check.topologies import Topology

    if arguments.entry is not None:
        raise InputFileError("--entry has no effect with --tpu, which runs the script. Drop it.")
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

"""`tpu-compat parity`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import re
import runpy
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tpu_compat import masking
from tpu_compat.cli import outputs, quiet, script, sessions
from tpu_compat.errors import InputFileError
from tpu_compat.keeping import guard
from tpu_compat.parity import real_tf1
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.scripts import RUN, Invocation, Request

if TYPE_CHECKING:
    from tpu_compat.parity.on_jax.remote import JaxPort
    from tpu_compat.parity.reference.messages import Sink
    from tpu_compat.parity.report import Report
    from tpu_compat.task.definition import Task

SAME, DIFFERENT, NO_RESULT = 0, 1, 2
_DEFAULT_STEPS = 20


def main(arguments: argparse.Namespace) -> int:
    try:
        _check(arguments)
        arguments.steps = arguments.steps or _DEFAULT_STEPS
        return sessions.or_as_session_program(lambda: _run(arguments), arguments)
    except Exception as error:
        script.report(error)
        print("tpu_compat: could not compare.", file=sys.stderr)
        return NO_RESULT


def _run(arguments: argparse.Namespace) -> int:
    if arguments.at == RUN:
        sessions.refuse_other_options(arguments)
    # The script's own output would get mixed into the report.
    with contextlib.redirect_stdout(sys.stderr):
        if arguments.record:
            _record(arguments)
        else:
            report = _compare_runs(arguments) if arguments.at == RUN else _compare(arguments)
    if arguments.record:
        print(f"Recorded the reference in {arguments.record}.")
        print("It holds the model's weights, and the batches of your data that were read.")
        return SAME
    _show(report, arguments)
    return SAME if report.ok else DIFFERENT if report.first_difference else NO_RESULT


def _check(arguments: argparse.Namespace) -> None:
    """Refuse at once what would otherwise be ignored, or fail after a long run."""
    clashes = {
        "against": ("steps", "checkpoint", "start_step", "legacy_python", "tf1"),
        "record": ("json", "html", "jit", "port"),
        "legacy_python": ("replicas",),
        "tf1": ("replicas",),
    }
    arguments.tf1 = arguments.tf1 or None
    for option, others in clashes.items():
        for other in others:
            if getattr(arguments, option) and getattr(arguments, other) is not None:
                names = [f"--{name}".replace("_", "-") for name in (other, option)]
                raise InputFileError(f"{names[0]} has no effect with {names[1]}. Drop one of them.")
    for option in ("json", "html", "record"):
        if getattr(arguments, option):
            outputs.prepare(option, getattr(arguments, option))
    if arguments.against and not os.path.isfile(arguments.against):
        raise InputFileError(
            f"There is no recording at {arguments.against}. Make one with --record."
        )
    if arguments.tf1:
        real_tf1.python()
    if arguments.legacy_python and not shutil.which(arguments.legacy_python):
        raise InputFileError(
            f"--legacy-python: {arguments.legacy_python} is not a program that can run."
        )
    if arguments.port:
        path, _, name = arguments.port.partition(".py:")
        arguments.port = Path(path + ".py" * bool(name)).resolve(), name or "port"
        if not arguments.port[0].is_file():
            raise InputFileError(f"--port: there is no file at {arguments.port[0]}.")
    if arguments.port and _says(arguments.port[0], "SESSION_PROGRAM"):
        arguments.at = arguments.at or RUN
        if arguments.at != RUN:
            raise InputFileError(
                "That port is of a Session program, which has no such call. Drop --at."
            )
    elif arguments.port and arguments.at == RUN:
        raise InputFileError("For a Session program, --port takes the parity.py that `port` wrote.")
    # The script may change the working folder.
    for option in ("json", "html", "record", "against"):
        if getattr(arguments, option):
            setattr(arguments, option, os.path.abspath(getattr(arguments, option)))


def _compare(arguments: argparse.Namespace) -> Report:
    program = script.invocation(arguments)

    def compare(request: Request) -> Report:
        from tpu_compat.frontend.dispatch import options_of
        from tpu_compat.parity import wiring
        from tpu_compat.parity.api import comparison_with
        from tpu_compat.parity.judge.comparison import Comparison
        from tpu_compat.task.definition import Task

        options = options_of(request.estimator)
        checkpoint = None if arguments.against else script.checkpoint_for(request, arguments)
        with contextlib.ExitStack() as stack:
            if arguments.port:
                config = {
                    "model_dir": stack.enter_context(tempfile.TemporaryDirectory()),
                    "tf_random_seed": request.estimator.config.tf_random_seed,
                }
                original, port = _load_port(request, *arguments.port)
                own = port if isinstance(port, Task) else None
                if arguments.jit is not None and not own:
                    raise InputFileError("--jit has no effect on a port for JAX. Drop it.")
                one_input_fn = own and own.input_fn is original.input_fn and not arguments.against
                keeps_model = bool(own and own.keeps("model"))
                modern = dataclasses.replace(options, backend="modern")
                comparison = comparison_with(
                    port, modern, None, keeps_model, True, config, bool(one_input_fn)
                )
            else:
                hooks = request.arguments["hooks"] or ()
                candidates = wiring.graph_candidates(
                    request.estimator, request.input_fn, options, hooks, request.mode
                )
                comparison = Comparison(
                    candidates, None, wiring.shares_streams(options), False, not arguments.against
                )
            stack.callback(comparison.close)
            if arguments.against:
                wiring.play(arguments.against, comparison)
            elif arguments.legacy_python or arguments.tf1:
                at_call = dataclasses.replace(program, at=arguments.at)
                with _recording_elsewhere(arguments, at_call, checkpoint) as pipe:
                    wiring.play(pipe, comparison)
            else:
                _run_reference(request, arguments, comparison)
        report = comparison.report()
        report.script = shlex.join(masking.masked(program.argv))
        report.checkpoint = checkpoint or ""
        return report

    if arguments.port and _says(arguments.port[0], "WHOLE_SCRIPT"):
        return _with_its_folder(arguments, compare)
    return script.intercept(arguments, compare)


def _compare_runs(arguments: argparse.Namespace) -> Report:
    program = script.invocation(arguments)
    with sessions.recorded(arguments, runs_again=not arguments.port) as path:
        quiet.load_tensorflow()
        from tpu_compat.parity.sessions import recorder, script_side

        if arguments.port:
            from tpu_compat.porting.sessions import proof

            report = proof.compare(path, arguments.port[0].parent)
        else:
            with sessions.leaving_no_trace(str(path)), recorder.opened(path) as messages:
                report = script_side.compare(lambda: sessions.run_silently(arguments), messages)
    report.script = shlex.join(masking.masked(program.argv))
    return report


def _says(path: Path, mark: str) -> bool:
    """Ports of Tasks, those written by hand and those of the first release have no such line."""
    return bool(re.search(rb"^%b = True\b" % mark.encode(), path.read_bytes(), re.MULTILINE))


def _with_its_folder(arguments: argparse.Namespace, compare: Callable[[Request], Report]) -> Report:
    quiet.load_tensorflow()
    from tpu_compat.porting import job
    from tpu_compat.porting.folder_proof import judging

    directions = script.directions(arguments)
    with (
        script.protected(),
        job.rehearsed(lambda: script.run(arguments), directions) as (original, scratch),
    ):
        arguments.at = original.leading.kind
        with original.as_at_its_calls():
            report = compare(original.request)
        guard.leave_no_trace(str(scratch))
        if not report.first_difference:
            judging.judge(original, arguments.port[0].parent, report)
    return report


def _load_port(request: Request, path: Path, name: str) -> tuple[Task, Task | JaxPort]:
    """The original, and its port."""
    from tpu_compat import scopes
    from tpu_compat.parity.on_jax.remote import JaxPort
    from tpu_compat.task.definition import Task
    from tpu_compat.task.requests import task_of
    from tpu_compat.tf1.dialect import import_hook

    original = task_of(request)
    import_hook.expect_port(path)
    sys.path.insert(0, str(path.parent))
    with scopes.eager(), scopes.tf2_behavior():
        scope = runpy.run_path(str(path), run_name=f"port_{path.stem}")
        if not callable(scope.get(name)):
            raise InputFileError(
                f"{path} has no function {name}. Define `def {name}(original):`, which returns the "
                "ported Task, or name another as FILE.py:NAME."
            )
        port = scope[name](original)
    if not isinstance(port, Task | JaxPort):
        raise InputFileError(
            f"{name}() must return a Task, as original.replace does, got {port!r}."
        )
    return original, port


def _record(arguments: argparse.Namespace) -> None:
    # Not in its own folder, which the script may clear.
    with tempfile.TemporaryDirectory() as scratch:
        draft = os.path.join(scratch, "recording")
        (sessions.record if arguments.at == RUN else _record_estimator)(arguments, draft)
        quiet.load_tensorflow()
        from tpu_compat import storage

        with storage.replacing(arguments.record) as copy:
            shutil.copyfile(draft, copy)


def _record_estimator(arguments: argparse.Namespace, path: str) -> None:
    with open(path, "wb") as file:
        if arguments.legacy_python or arguments.tf1:
            program = script.invocation(arguments)
            with guard.guarding(), _recording_elsewhere(arguments, program) as pipe:
                shutil.copyfileobj(pipe, file)
        else:
            from tpu_compat.parity.reference.recording import Writer

            script.intercept(
                arguments, lambda request: _run_reference(request, arguments, Writer(file))
            )


def _run_reference(request: Request, arguments: argparse.Namespace, sink: Sink) -> None:
    from tpu_compat.frontend.dispatch import options_of
    from tpu_compat.parity import wiring
    from tpu_compat.parity.reference.plan import Plan

    estimator, checkpoint = request.estimator, script.checkpoint_for(request, arguments)
    for_a_port = bool(arguments.port or arguments.record)
    plan = Plan.for_request(request, arguments.steps, checkpoint, arguments.start_step, for_a_port)
    wiring.record_on_legacy(estimator, request.input_fn, plan, options_of(estimator), sink)


def _recording_elsewhere(
    arguments: argparse.Namespace, program: Invocation, checkpoint: str | None = None
) -> contextlib.AbstractContextManager[BinaryIO]:
    if arguments.checkpoint:
        from tpu_compat.checkpoints import state

        checkpoint = state.locate(arguments.checkpoint)
    return Elsewhere(arguments.legacy_python, program).recording(
        steps=arguments.steps, checkpoint=checkpoint, start_step=arguments.start_step
    )


def _show(report: Report, arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from tpu_compat.parity.report import terminal

    Console(width=terminal.WIDTH).print(terminal.renderable(report), soft_wrap=True)
    if arguments.json:
        Path(arguments.json).write_text(report.to_json() + "\n", "utf-8")
    if arguments.html:
        Path(arguments.html).write_text(report.to_html(), "utf-8")

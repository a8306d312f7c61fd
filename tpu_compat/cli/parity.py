"""`tpu-compat parity`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import tpu_compat
from tpu_compat.cli import script
from tpu_compat.errors import ComparisonError, InputFileError
from tpu_compat.notebooks import as_python
from tpu_compat.parity import real_tf1
from tpu_compat.scripts import Request

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Sink
    from tpu_compat.parity.report import Report
    from tpu_compat.task.definition import Task

SAME, DIFFERENT, NO_RESULT = 0, 1, 2
_DEFAULT_STEPS = 20


def main(arguments: argparse.Namespace) -> int:
    try:
        _check(arguments)
        arguments.steps = arguments.steps or _DEFAULT_STEPS
        # The script's own output would get mixed into the report.
        with contextlib.redirect_stdout(sys.stderr):
            if arguments.record:
                _record(arguments)
            else:
                report = _compare(arguments)
        if arguments.record:
            print(f"Recorded the reference in {arguments.record}.")
            return SAME
        _show(report, arguments)
    except Exception as error:
        script.report(error)
        print("tpu_compat: could not compare.", file=sys.stderr)
        return NO_RESULT
    return SAME if report.ok else DIFFERENT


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
    for path in filter(None, (arguments.json, arguments.html, arguments.record)):
        if os.path.isdir(path):
            raise InputFileError(f"{path} is a folder. Name a file to write.")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    if arguments.against and not os.path.isfile(arguments.against):
        raise InputFileError(
            f"There is no recording at {arguments.against}. Make one with --record."
        )
    if arguments.tf1:
        arguments.legacy_python = str(real_tf1.python())
    if arguments.legacy_python and not shutil.which(arguments.legacy_python):
        raise InputFileError(
            f"--legacy-python: {arguments.legacy_python} is not a program that can run."
        )
    if arguments.legacy_python and arguments.at == "export":
        raise InputFileError("--at export has no input for another interpreter. Use --at predict.")
    if arguments.port:
        path, _, name = arguments.port.partition(".py:")
        arguments.port = Path(path + ".py" * bool(name)).resolve(), name or "port"
        if not arguments.port[0].is_file():
            raise InputFileError(f"--port: there is no file at {arguments.port[0]}.")
    # The script may change the working folder.
    for option in ("json", "html", "record", "against"):
        if getattr(arguments, option):
            setattr(arguments, option, os.path.abspath(getattr(arguments, option)))


def _compare(arguments: argparse.Namespace) -> Report:
    folder, environment = os.getcwd(), dict(os.environ)

    def compare(request: Request) -> Report:
        from tpu_compat.frontend.dispatch import options_of
        from tpu_compat.parity import wiring
        from tpu_compat.parity.api import comparison_with
        from tpu_compat.parity.judge.comparison import Comparison

        options = options_of(request.estimator)
        with contextlib.ExitStack() as stack:
            if arguments.port:
                config = {
                    "model_dir": stack.enter_context(tempfile.TemporaryDirectory()),
                    "tf_random_seed": request.estimator.config.tf_random_seed,
                }
                port = _load_port(request, *arguments.port)
                modern = dataclasses.replace(options, backend="modern")
                comparison = comparison_with(port, modern, None, port.keeps("model"), True, config)
            else:
                hooks = request.arguments["hooks"] or ()
                candidates = wiring.graph_candidates(
                    request.estimator, request.input_fn, options, hooks, request.mode
                )
                comparison = Comparison(candidates, same_graph=wiring.shares_streams(options))
            stack.callback(comparison.close)
            if arguments.against:
                wiring.play(arguments.against, comparison)
            elif arguments.legacy_python:
                with _recording_elsewhere(arguments, folder, environment) as pipe:
                    wiring.play(pipe, comparison)
            else:
                _run_reference(request, arguments, comparison)
        report = comparison.report()
        report.script = shlex.join([*["-m"] * bool(arguments.module), *words])
        report.checkpoint = "" if arguments.against else _checkpoint(request, arguments) or ""
        return report

    words = [*(arguments.module or ()), *arguments.script]
    return script.intercept(arguments, compare)


def _load_port(request: Request, path: Path, name: str) -> Task:
    from tpu_compat import scopes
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
    if not isinstance(port, Task):
        raise InputFileError(
            f"{name}() must return a Task, as original.replace does, got {port!r}."
        )
    return port


def _checkpoint(request: Request, arguments: argparse.Namespace) -> str | None:
    from tpu_compat.checkpoints import state

    given = arguments.checkpoint or request.arguments.get("checkpoint_path")
    return state.locate(given) if given else state.latest(request.estimator.model_dir)


def _record(arguments: argparse.Namespace) -> None:
    draft = arguments.record + ".part"
    try:
        with open(draft, "wb") as file:
            if arguments.legacy_python:
                with _recording_elsewhere(arguments, os.getcwd(), dict(os.environ)) as pipe:
                    shutil.copyfileobj(pipe, file)
            else:
                from tpu_compat.parity.reference.recording import Writer

                script.intercept(
                    arguments, lambda request: _run_reference(request, arguments, Writer(file))
                )
        os.replace(draft, arguments.record)
    finally:
        Path(draft).unlink(missing_ok=True)


def _run_reference(request: Request, arguments: argparse.Namespace, sink: Sink) -> None:
    from tpu_compat.frontend.dispatch import options_of
    from tpu_compat.parity import wiring
    from tpu_compat.parity.reference import recorder

    estimator, checkpoint = request.estimator, _checkpoint(request, arguments)
    for_a_port = bool(arguments.port or arguments.record)
    plan = recorder.Plan.for_request(
        request, arguments.steps, checkpoint, arguments.start_step, for_a_port
    )
    wiring.record_on_legacy(estimator, request.input_fn, plan, options_of(estimator), sink)


@contextlib.contextmanager
def _recording_elsewhere(
    arguments: argparse.Namespace, folder: str, environment: dict[str, str]
) -> Iterator[BinaryIO]:
    """Start the recorder in the old interpreter. Yields a pipe, so that nothing piles up on disk."""
    words = ["--steps", str(arguments.steps)]
    if arguments.checkpoint:
        from tpu_compat.checkpoints import state

        words += ["--checkpoint", state.locate(arguments.checkpoint)]
    if arguments.start_step is not None:
        words += ["--start-step", str(arguments.start_step)]
    words += ["--at", arguments.at] if arguments.at else []
    words += ["--params", json.dumps(arguments.params)] if arguments.params else []
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as links:
        words += _program(arguments, folder, Path(links))
        # This package alone: our site-packages would shadow the old environment's own.
        Path(links, "tpu_compat").symlink_to(Path(tpu_compat.__file__).parent)
        path = os.pathsep.join(filter(None, [links, environment.get("PYTHONPATH")]))
        # Whatever has imported TensorFlow 2 hands this on, and it makes 1.15 behave as 2 does.
        environment = {k: v for k, v in environment.items() if k != "TF2_BEHAVIOR"}
        command = [arguments.legacy_python, "-B", "-m", "tpu_compat.parity.old_environment"]
        child = subprocess.Popen(
            [*command, "--out", f"/dev/fd/{writer}", *words],
            cwd=folder,
            env={**environment, "PYTHONPATH": path},
            stdout=sys.stderr,
            pass_fds=[writer],
        )
        os.close(writer)
        try:
            with open(reader, "rb") as pipe:
                yield pipe
            failed = child.wait()
        except InputFileError:
            failed = True
        finally:
            child.kill()
            child.wait()
    if failed:
        advice = f" {real_tf1.how_to_add_packages()}" if arguments.tf1 else ""
        raise ComparisonError(
            f"The reference failed under {arguments.legacy_python}; its error is above.{advice}"
        )


def _program(arguments: argparse.Namespace, folder: str, scratch: Path) -> list[str]:
    """What the old interpreter runs. It has no IPython, so a notebook becomes a script."""
    if arguments.module:
        return ["-m", *arguments.module, *arguments.script]
    path = Path(folder, arguments.script[0])
    if not (cells := script.cells_of(path)):
        return arguments.script
    flat = scratch / "notebook-cells.py"
    flat.write_text(as_python.script(cells, path), "utf-8")
    return [str(flat), *arguments.script[1:]]


def _show(report: Report, arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from tpu_compat.parity.report import terminal

    Console().print(terminal.renderable(report), soft_wrap=True)
    if arguments.json:
        Path(arguments.json).write_text(report.to_json() + "\n", "utf-8")
    if arguments.html:
        Path(arguments.html).write_text(report.to_html(), "utf-8")

"""Runs the reference in another interpreter, such as a real TF 1.15's, and reads its recording."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import tpu_compat
from tpu_compat.errors import ComparisonError, InputFileError
from tpu_compat.keeping import guard
from tpu_compat.notebooks import as_python, reading
from tpu_compat.parity import real_tf1
from tpu_compat.scripts import Invocation


@dataclasses.dataclass(frozen=True)
class Elsewhere:
    """An interpreter, and what it is to run: a script, or a model_fn and input_fn by their names."""

    python: str | None  # None for the one that `setup --tf1` made
    program: Invocation
    functions: Mapping[str, Any] | None = None
    as_task: bool = False  # without the script's model_dir and number of steps

    def at(self, call: str) -> Elsewhere:
        """The same, for a script's first call of that kind. A Task keeps its own."""
        return (
            self
            if self.as_task
            else dataclasses.replace(self, program=dataclasses.replace(self.program, at=call))
        )

    @contextlib.contextmanager
    def recording(self, **options: object) -> Iterator[BinaryIO]:
        """Start the recorder with its flags. Yields a pipe, so that nothing piles up on disk."""
        python, program = self.python or str(real_tf1.python()), self.program
        if program.at == "export":
            raise InputFileError(
                "--at export has no input for another interpreter. Use --at predict."
            )
        for name, value in (("params", program.params), ("functions", self.functions)):
            options[name] = _as_json(value) if value else None
        given = {"at": program.at, "as_task": self.as_task or None, **options}
        words = [f"--{k.replace('_', '-')}={v}" for k, v in given.items() if v is not None]
        reader, writer = os.pipe()
        with tempfile.TemporaryDirectory() as links:
            words += _runnable(program, Path(links))
            # This package alone: our site-packages would shadow the old environment's own.
            Path(links, "tpu_compat").symlink_to(Path(tpu_compat.__file__).parent)
            path = os.pathsep.join(filter(None, [links, program.environment.get("PYTHONPATH")]))
            # Whatever has imported TensorFlow 2 hands this on, and it makes 1.15 behave as 2 does.
            environment = {k: v for k, v in program.environment.items() if k != "TF2_BEHAVIOR"}
            if guard.VARIABLE in os.environ:
                environment[guard.VARIABLE] = os.environ[guard.VARIABLE]
            command = [python, "-B", "-m", "tpu_compat.parity.old_environment"]
            child = subprocess.Popen(
                [*command, "--out", f"/dev/fd/{writer}", *words],
                cwd=program.folder,
                env={**environment, "PYTHONPATH": path},
                stdout=2,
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
            advice = "" if self.python else f" {real_tf1.how_to_add_packages()}"
            raise ComparisonError(
                f"The reference failed under {python}; its error is above.{advice}"
            )


def on_tf1(task: tpu_compat.Task, replicas: int | None) -> Elsewhere:
    """How TF 1.15 gets at a Task's TF1 code, which cannot be sent to it."""
    if replicas not in (None, 1):
        raise ValueError("TF 1.15 runs the reference on one CPU. Drop replicas= or tf1=True.")
    if not all(map(task.keeps, ("model", "loss", "optimizer"))) or task.metrics is not None:
        raise TypeError("With tf1=True, all parts of the reference must be its model_fn's own.")
    real_tf1.python()
    from tpu_compat.task import requests  # which loads TensorFlow

    if task in requests.INVOCATIONS:
        return Elsewhere(None, requests.INVOCATIONS[task], as_task=True)
    functions = {
        "model_fn": _located(task.model_fn),
        "input_fn": _located(task.input_fn),
        "params": task.user_params(),
        "batch_size": task.batch_size,
    }
    return Elsewhere(None, Invocation([]), functions, as_task=True)


def _located(function: Any) -> Sequence[str]:
    """The file and the name under which another interpreter finds it."""
    name, scope = getattr(function, "__name__", ""), getattr(function, "__globals__", {})
    if scope.get(name) is not function or not os.path.isfile(scope.get("__file__") or ""):
        raise TypeError(
            f"TF 1.15 runs in a process of its own, which cannot find {function!r:.80}. Define it "
            "at the top level of a file, or pass the Task just as Task.from_script gives it."
        )
    return [os.path.abspath(scope["__file__"]), scope["__name__"], name]


def _as_json(value: Mapping[str, Any]) -> str:
    try:
        return json.dumps(value)
    except TypeError as error:
        raise TypeError(
            f"TF 1.15 gets its params as JSON, and {error}. Make the Task with Task.from_script."
        ) from None


def _runnable(program: Invocation, scratch: Path) -> Sequence[str]:
    """What the old interpreter runs. It has no IPython, so a notebook becomes a script."""
    target, *words = program.argv or [""]
    path = Path(program.folder, target)
    if target in ("", "-m") or not reading.is_notebook(path):
        return program.argv
    flat = scratch / "notebook-cells.py"
    flat.write_text(as_python.script(reading.code_cells(path), path), "utf-8")
    return [str(flat), *words]

"""This side of the process in which a port for JAX is judged."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tpu_compat
from tpu_compat import log
from tpu_compat.errors import ComparisonError, UnsupportedError
from tpu_compat.parity.reference import recording
from tpu_compat.parity.reference.late import Turn
from tpu_compat.parity.reference.messages import Message
from tpu_compat.parity.report import Difference, Report, Stage
from tpu_compat.types import StrPath

_SERVER = f"{__package__}.server"


def require_jax() -> None:
    if missing := [name for name in ("jax", "orbax") if not importlib.util.find_spec(name)]:
        raise UnsupportedError(
            f"A port for JAX needs {' and '.join(missing)}. Run: pip install 'tpu_compat[jax]'"
        )


def environment(backend: str) -> dict[str, str]:
    """For a process that runs a port. JAX would look for a TPU, and so for a cloud's metadata."""
    kept = {k: v for k, v in os.environ.items() if k not in ("TF_USE_LEGACY_KERAS", "TF_CONFIG")}
    return kept | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}


class JaxProcess:
    """It takes messages as a recording holds them, and answers some with a line of JSON."""

    def __init__(self, folder: StrPath, replicas: int | None, module: str = _SERVER) -> None:
        require_jax()
        self._scratch, self._log = tempfile.TemporaryDirectory(), tempfile.TemporaryFile()
        Path(self._scratch.name, "tpu_compat").symlink_to(Path(tpu_compat.__file__).parent)
        job = {
            "folder": str(folder),
            "replicas": replicas or 1,
            "path": [*map(os.path.abspath, sys.path)],
        }
        # The project's own modules must not hide any of those that are imported first.
        start = f"import sys; sys.path[0] = sys.path[1]; import {module} as m; m.main()"
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-c", start, json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment("jax") | {"PYTHONPATH": self._scratch.name},
        )
        self._write = recording.Writer(self._process.stdin)  # type: ignore[arg-type]

    def send(self, message: Any) -> None:
        try:
            self._write(message)
        except BrokenPipeError:
            self.answer()

    def answer(self) -> Any:
        """Raises ComparisonError if it has failed."""
        assert self._process.stdout
        if line := self._process.stdout.readline():
            answer = json.loads(line)
        else:
            last = (self._said().strip().splitlines() or ["nothing"])[-1][:300]
            answer = {
                "error": f"JAX's process ended with status {self._process.wait()}, after: {last}"
            }
        if "error" in answer:
            raise ComparisonError(answer["error"])
        return answer["result"]

    def _said(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        if not self._log.closed:
            self._process.kill()
            with self._scratch, self._log, contextlib.suppress(BrokenPipeError), self._process:
                log.logger.debug(self._said())


@dataclasses.dataclass(frozen=True)
class JaxPort:
    """A folder that `port --target jax` wrote, as the candidate of `compare`."""

    folder: StrPath
    process: JaxProcess | None = dataclasses.field(default=None, repr=False)  # if it runs already


class RemoteComparison:
    """A Comparison in that process."""

    def __init__(self, port: JaxPort, replicas: int | None) -> None:
        self._process = port.process or JaxProcess(port.folder, replicas)
        self._report: Report | None = None

    def __call__(self, message: Message) -> list[Turn] | None:
        self._process.send(message)
        if message["kind"] == "end":
            found = self._process.answer()
            first = found["first_difference"]
            stages = {name: Stage(**each) for name, each in found["stages"].items()}
            self._report = Report(
                **found | {"stages": stages, "first_difference": first and Difference(**first)}
            )
        return (
            [Turn(*each) for each in self._process.answer()] if message["kind"] == "late" else None
        )

    def report(self) -> Report:
        if self._report is None:
            raise ComparisonError(
                "Nothing could be compared: the reference did not run to its end."
            )
        return self._report

    def close(self) -> None:
        self._process.close()

"""Ports a script again with other settings, each time in a fresh process.

A server imports TensorFlow once, and forks for each request. Requests and answers are lines of JSON.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_compat import log
from tpu_compat.cli import quiet, script
from tpu_compat.keeping import guard
from tpu_compat.scripts import Invocation

_PASSED_ON = ("command", "api", "module", "script", "replicas", "checkpoint", "at", "params")


class Drafter:
    """The server starts at the first request, as the command itself was started."""

    def __init__(self, arguments: argparse.Namespace, program: Invocation) -> None:
        self._arguments, self._program = (
            {name: getattr(arguments, name) for name in _PASSED_ON},
            program,
        )
        self._server: subprocess.Popen[str] | None = None

    def draft(self, wanted: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """None if the script or the compiler fails with these settings."""
        if self._server is None:
            # Each run has a guard of its own, which undoes its changes as it ends.
            environment = {
                k: v for k, v in self._program.environment.items() if k != guard.VARIABLE
            }
            # The script's folder is first on the path by now, and may hide a module that we import.
            start = f"import sys; sys.path[:] = {[sys.path[1], *sys.path[1:]]!r}; import {__name__} as m; m.serve()"
            self._server = subprocess.Popen(
                [sys.executable, "-B", "-c", start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._program.folder,
                env=environment,
                text=True,
            )
        assert self._server.stdin and self._server.stdout
        print(json.dumps([self._arguments, wanted]), file=self._server.stdin, flush=True)
        answer = json.loads(self._server.stdout.readline() or '"the server has ended"')
        if isinstance(answer, str):
            log.logger.debug(f"with {wanted['changes']}: {answer}")
        return answer if isinstance(answer, dict) else None

    def close(self) -> None:
        if self._server:
            self._server.communicate()


def serve() -> None:
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    quiet.begin(verbose=False)
    quiet.load_tensorflow()
    from tpu_compat.porting import redrafting
    from tpu_compat.porting.emit import modules

    modules.definitions_of("loop", False), modules.reserved()  # each fork then has them
    gc.freeze()

    def answer(arguments: argparse.Namespace, wanted: Mapping[str, Any]) -> object:
        try:
            with script.protected():
                return redrafting.redraft(
                    lambda: script.run(arguments), script.directions(arguments), wanted
                )
        except BaseException:
            return traceback.format_exc()

    for line in requests:
        given, wanted = json.loads(line)
        file = Path(wanted["folder"], "answer.json")
        if not os.fork():
            try:
                file.write_text(json.dumps(answer(argparse.Namespace(**given), wanted)), "utf-8")
            finally:
                os._exit(0)
        os.wait()
        print(
            file.read_text("utf-8") if file.exists() else '"it was killed"',
            file=answers,
            flush=True,
        )

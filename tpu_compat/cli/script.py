"""What the commands share: running the script that they were given, and reporting an error."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from tpu_compat import options, scripts
from tpu_compat.cli import quiet
from tpu_compat.errors import InputFileError, NoEstimatorError, TpuCompatError
from tpu_compat.launch import script
from tpu_compat.scripts import Request

if TYPE_CHECKING:
    from tpu_compat.porting.rehearsal.calls import Directions

_Result = TypeVar("_Result")
_FLAGS = {
    r"\boutputs='(\w+)'": r"--outputs \1",
    r"\boutputs=|^outputs(?= names)": "--outputs",
    r"\binference_only=True": "--inference-only",
    r"give it with predict_input_fn=": "use --at predict or --at export, or change it with --params",
}


def run(arguments: argparse.Namespace) -> None:
    found = script.Script(invocation(arguments).argv)
    _take_options(arguments)
    from tpu_compat import devices

    if replicas := options.process_defaults.get("replicas"):
        devices.reserve(replicas)
    if (
        arguments.command == "run"
        and "TF_CONFIG" in os.environ
        and (chosen := options.Options().resolved()).backend == "modern"
    ):
        from tpu_compat.modern import cluster

        cluster.from_environment(chosen)  # must come before the first TensorFlow operation
    if arguments.command in ("parity", "port"):
        scripts.seed_python()
    if found.cells:
        _pin_paths(arguments)
    found.run(arguments.api)


def _pin_paths(arguments: argparse.Namespace) -> None:
    """The options' paths keep their meaning when the working folder changes."""
    for option in ("out", "checkpoint", "json"):
        path = getattr(arguments, option, None)
        if path and path != "-" and "://" not in path:
            setattr(arguments, option, os.path.abspath(path))


def intercept(
    arguments: argparse.Namespace,
    handle: Callable[[Request], _Result],
    otherwise: Callable[[], _Result] | None = None,
) -> _Result:
    """Run the script up to its first call, or the one of `--at`, and return `handle(request)`."""
    with protected():
        return script.intercept(lambda: run(arguments), invocation(arguments), handle, otherwise)


def directions(arguments: argparse.Namespace) -> Directions:
    """For a command that rehearses the whole script."""
    from tpu_compat.porting.rehearsal.calls import Directions

    given = arguments.checkpoint
    checkpoint = given if not given or "://" in given else os.path.abspath(given)
    return Directions(checkpoint, arguments.at, arguments.params)


def checkpoint_for(request: Request, arguments: argparse.Namespace) -> str | None:
    """The weights that a command starts from: --checkpoint, the call's own, or the model_dir's."""
    from tpu_compat.checkpoints import state

    given = arguments.checkpoint or request.arguments.get("checkpoint_path")
    return state.locate(given) if given else state.trained(request.estimator.model_dir)


@contextlib.contextmanager
def protected() -> Iterator[None]:
    """The guard for running a script under a command that only reads."""
    quiet.load_tensorflow()
    from tpu_compat.keeping import guard, watching
    from tpu_compat.parity.sessions.detection import SessionProgram

    with watching.protected():
        try:
            yield
        except (SessionProgram, NoEstimatorError):
            guard.leave_no_trace(os.devnull)  # it starts again, and must not resume from this run
            raise


def invocation(arguments: argparse.Namespace) -> scripts.Invocation:
    """How the script was started. Ask before it runs."""
    words = [*["-m"] * bool(arguments.module), *(arguments.module or ()), *arguments.script]
    at, params = (getattr(arguments, name, None) for name in ("at", "params"))
    return scripts.Invocation(words, at, params)


def with_flags(message: str) -> str:
    """Advice that names Python's keywords, for someone on the command line."""
    for keyword, flag in _FLAGS.items():
        message = re.sub(keyword, flag, message)
    return message


def report(error: BaseException) -> None:
    """Print an error. For ours, the only frames shown are the user's."""
    if not isinstance(error, TpuCompatError):
        traceback.print_exception(error)
        return
    if "tensorflow" in sys.modules:
        from tpu_compat.graph.blame import users_frames

        frames = users_frames(traceback.extract_tb(error.__traceback__))
        sys.stderr.writelines(traceback.format_list(frames))
    print(f"tpu_compat: error: {with_flags(str(error))}", file=sys.stderr)


def _take_options(arguments: argparse.Namespace) -> None:
    given = {
        "backend": getattr(arguments, "backend", None),
        "replicas": getattr(arguments, "replicas", None),
        "jit": {"on": True, "off": False, "auto": "auto"}.get(getattr(arguments, "jit", "")),
        "reuse_model": getattr(arguments, "reuse_model", None) or None,
    }
    options.process_defaults.update({k: v for k, v in given.items() if v is not None})
    try:
        options.Options().resolved()
    except ValueError as error:
        raise InputFileError(str(error)) from None
    quiet.load_tensorflow()

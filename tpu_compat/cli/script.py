"""Runs the user's script as `python` would, with TF1's names in place."""

from __future__ import annotations

import argparse
import contextlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tpu_compat import options, scripts
from tpu_compat.cli import quiet
from tpu_compat.errors import InputFileError, TpuCompatError
from tpu_compat.keeping import guard
from tpu_compat.notebooks import reading
from tpu_compat.scripts import Request
from tpu_compat.types import StrPath

if TYPE_CHECKING:
    from tpu_compat.task.definition import Task

_Result = TypeVar("_Result")
_FLAGS = {
    r"\boutputs='(\w+)'": r"--outputs \1",
    r"\boutputs=|^outputs(?= names)": "--outputs",
    r"\binference_only=True": "--inference-only",
    r"give it with predict_input_fn=": "use --at predict or --at export, or change it with --params",
}
_scripts_flags: set[str] = set()


def run(arguments: argparse.Namespace) -> None:
    by_module = bool(arguments.module)
    target, *words = (arguments.module or []) + arguments.script
    if not by_module and not os.path.exists(target):
        raise InputFileError(f"There is no script at {target!r}. To run a module, use -m {target}.")
    cells = None if by_module else cells_of(Path(target))
    _take_options(arguments)
    # TensorFlow is loaded before the project's folder joins the path, where a file might shadow
    # one of TensorFlow's own imports.
    from tpu_compat import devices, storage
    from tpu_compat.tf1.dialect import import_hook, imports, surroundings
    from tpu_compat.tf1.names import keras_sessions, removed_python_names

    removed_python_names.restore_python_names()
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
    if cells:
        from tpu_compat.cli import notebook

        _pin_paths(arguments)
        scripts.prepare_process(target, words, by_module)
        notebook.run(Path(target), cells, arguments.api or "auto")
        return
    scripts.prepare_process(target, words, by_module)
    file = _locate(target) if by_module else target
    if file:
        import_hook.follow(surroundings.Project([Path(file).resolve()], imports.search_path()))
    entry = {"__name__": "__main__", "__file__": file}
    import_hook.adopt(entry, arguments.api)
    if arguments.command != "from_script":
        entry = {"__name__": "__main__", "__file__": file or _module_file(target)}
        import_hook.choose_execution_mode(entry, owns_process=True)
    with storage.advising_on_schemes(), keras_sessions.advising():
        scripts.run_as_main(target, by_module)


def cells_of(path: Path) -> list[reading.Cell] | None:
    """None if it is no notebook."""
    if not reading.is_notebook(path):
        return None
    if not (cells := reading.code_cells(path)):
        raise InputFileError(f"{path} has no code cell to run. Check that it is the right file.")
    return cells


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
    entries = getattr(arguments, "params", None)

    def arm(interceptor: Callable[[Request], None]) -> None:
        scripts.watch.interceptor = interceptor

    def with_params(request: Request) -> _Result:
        if entries:
            _require_params(request)
            scripts.add_params(request.estimator, entries)
        guard.script_has_stopped(request.estimator.model_dir)
        if config := request.estimator.config.session_config:
            from tpu_compat import devices

            devices.configure(config)  # its CPU devices cannot be added after the first operation
        return handle(request)

    at = getattr(arguments, "at", None)
    # A Task goes on reading what its script wrote, so that cannot be undone.
    with contextlib.nullcontext() if arguments.command == "from_script" else protected():
        return scripts.first_request(lambda: run(arguments), arm, with_params, at, otherwise)


def protected() -> contextlib.AbstractContextManager[None]:
    """For running a script under a command that only reads."""
    quiet.load_tensorflow()
    from tpu_compat.keeping import watching

    return watching.protected()


def invocation(arguments: argparse.Namespace) -> scripts.Invocation:
    """Ask before the script runs."""
    words = [*["-m"] * bool(arguments.module), *(arguments.module or ()), *arguments.script]
    return scripts.Invocation(words, arguments.at, arguments.params)


def _require_params(request: Request) -> None:
    from tpu_compat import internals

    functions = (request.estimator._model_fn, request.input_fn)
    if not any("params" in internals.function_utils.fn_args(each) for each in functions):
        raise InputFileError("The script's model_fn takes no params, so there are none to add to.")


def task_from(
    argv: Sequence[StrPath], at: str | None, params: Mapping[str, Any] | None, caller: Path
) -> Task:
    """Task.from_script. The caller's process keeps its arguments, and goes on executing eagerly."""
    import tensorflow.compat.v1 as tf
    from absl import flags

    from tpu_compat import scopes
    from tpu_compat.frontend.install import ensure_installed
    from tpu_compat.task import requests
    from tpu_compat.tf1.dialect import import_hook

    if isinstance(argv, str | os.PathLike) or not argv:
        raise TypeError(f"argv must be a list, such as ['train.py', '--steps=10'], got {argv!r}.")
    if at not in (None, *scripts.CALLS):
        raise ValueError(f"at must be one of {', '.join(scripts.CALLS)}, got {at!r}.")
    words = [os.fspath(word) for word in argv]
    module, script = (words[1:], []) if words[0] == "-m" else (None, words)
    arguments = argparse.Namespace(
        command="from_script", api="auto", module=module, script=script, at=at, params=params
    )
    started = invocation(arguments)
    ensure_installed()
    import_hook.expect_port(caller)
    for name in _scripts_flags & set(flags.FLAGS):
        flags.FLAGS[name].unparse()  # or the last script's values would stay
    known, own_argv, own_path = set(flags.FLAGS), sys.argv, sys.path[0]
    try:
        with scopes.building(tf.Graph()):
            task = intercept(arguments, requests.task_of)
        requests.INVOCATIONS[task] = started
        return task
    finally:
        _scripts_flags.update(set(flags.FLAGS) - known)
        # Its folder stays on the path, for the imports inside its functions.
        sys.argv, folder, sys.path[0] = own_argv, sys.path[0], own_path
        sys.path += [folder] * (folder not in sys.path)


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


def _locate(module: str) -> str | None:
    """The file that `python -m` runs. Its packages are not imported, since they may build ops."""
    top, *parts = module.split(".")
    spec = importlib.util.find_spec(top) if top else None
    for part in [*parts, "__main__"]:
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.machinery.PathFinder.find_spec(
                part, list(spec.submodule_search_locations)
            )
        elif part != "__main__":
            return None
    return spec.origin if spec else None


def _module_file(module: str) -> str | None:
    """For a module that exists only once its package has run."""
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise InputFileError(f"There is no module {module!r}. Install it, or add it to PYTHONPATH.")
    return spec.origin

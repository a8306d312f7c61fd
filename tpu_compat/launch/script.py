"""Runs the user's script as `python` would, or stops it at a call of its estimator."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tpu_compat import scripts
from tpu_compat.errors import InputFileError
from tpu_compat.keeping import guard
from tpu_compat.notebooks import reading
from tpu_compat.scripts import Invocation, Request
from tpu_compat.types import Estimator, InputFn, StrPath

if TYPE_CHECKING:
    from tpu_compat.task.definition import Task

_Result = TypeVar("_Result")
_scripts_flags: set[str] = set()


class Script:
    """A script, a notebook, or "-m" and a module, with its arguments. Finding it loads nothing."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._by_module = by_module = argv[0] == "-m"
        self._target, *self._words = argv[by_module:]
        target = self._target
        if not by_module and not os.path.exists(target):
            raise InputFileError(
                f"There is no script at {target!r}. To run a module, use -m {target}."
            )
        self.cells = None if by_module else cells_of(Path(target))

    def run(self, api: str = "auto", owns_process: bool = True) -> None:
        """Run it to its end. Unless it `owns_process`, the process goes on executing eagerly."""
        # TensorFlow is loaded before the project's folder joins the path, where a file might shadow
        # one of TensorFlow's own imports.
        from tpu_compat import storage
        from tpu_compat.tf1.dialect import import_hook, imports, surroundings
        from tpu_compat.tf1.names import keras_sessions, removed_python_names

        removed_python_names.restore_python_names()
        target, by_module = self._target, self._by_module
        if self.cells:
            from tpu_compat.launch import notebook

            scripts.prepare_process(target, self._words, by_module)
            return notebook.run(Path(target), self.cells, api)
        scripts.prepare_process(target, self._words, by_module)
        file = _locate(target) if by_module else target
        if file:
            import_hook.follow(surroundings.Project([Path(file).resolve()], imports.search_path()))
        import_hook.adopt({"__name__": "__main__", "__file__": file}, api)
        if owns_process:
            entry = {"__name__": "__main__", "__file__": file or _module_file(target)}
            import_hook.choose_execution_mode(entry, owns_process=True)
        with storage.advising_on_schemes(), keras_sessions.advising():
            scripts.run_as_main(target, by_module)


def cells_of(path: Path) -> list[reading.Cell] | None:
    """A notebook's code cells, or None for any other file."""
    if not reading.is_notebook(path):
        return None
    if not (cells := reading.code_cells(path)):
        raise InputFileError(f"{path} has no code cell to run. Check that it is the right file.")
    return cells


def intercept(
    run: Callable[[], None],
    wanted: Invocation,
    handle: Callable[[Request], _Result],
    otherwise: Callable[[], _Result] | None = None,
) -> _Result:
    """Run a script up to its first call, or the one of `wanted.at`, and return `handle(request)`."""

    def arm(interceptor: Callable[[Request], None]) -> None:
        scripts.watch.interceptor = interceptor

    def with_params(request: Request) -> _Result:
        if wanted.params:
            require_params(request.estimator, request.input_fn)
            scripts.add_params(request.estimator, wanted.params)
        guard.script_has_stopped(request.estimator.model_dir)
        if config := request.estimator.config.session_config:
            from tpu_compat import devices

            devices.configure(config)  # its CPU devices cannot be added after the first operation
        return handle(request)

    return scripts.first_request(run, arm, with_params, wanted.at, otherwise)


def require_params(estimator: Estimator, input_fn: InputFn) -> None:
    from tpu_compat import internals

    functions = (estimator._model_fn, input_fn)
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

    if isinstance(argv, str | os.PathLike) or list(argv) in ([], ["-m"]):
        raise TypeError(f"argv must be a list, such as ['train.py', '--steps=10'], got {argv!r}.")
    if at not in (None, *scripts.CALLS):
        raise ValueError(f"at must be one of {', '.join(scripts.CALLS)}, got {at!r}.")
    started = Invocation([os.fspath(word) for word in argv], at, params)
    script = Script(started.argv)
    ensure_installed()
    import_hook.expect_port(caller)
    for name in _scripts_flags & set(flags.FLAGS):
        flags.FLAGS[name].unparse()  # or the last script's values would stay
    known, own_argv, own_path = set(flags.FLAGS), sys.argv, sys.path[0]
    try:
        with scopes.building(tf.Graph()):
            # No guard undoes what the script writes, since its Task goes on reading that.
            task = intercept(
                lambda: script.run(owns_process=False), started, requests.task_for_a_user
            )
        requests.INVOCATIONS[task] = started
        return task
    finally:
        _scripts_flags.update(set(flags.FLAGS) - known)
        # Its folder stays on the path, for the imports inside its functions.
        sys.argv, folder, sys.path[0] = own_argv, sys.path[0], own_path
        sys.path += [folder] * (folder not in sys.path)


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

"""Runs the user's script as `python` would, with TF1's names in place."""

from __future__ import annotations

import argparse
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tpu_compat import options, scripts
from tpu_compat.cli import quiet
from tpu_compat.errors import InputFileError, TpuCompatError
from tpu_compat.notebooks import reading
from tpu_compat.scripts import Request

_Result = TypeVar("_Result")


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
    from tpu_compat.tf1.names import removed_python_names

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
    if cells:
        from tpu_compat.cli import notebook

        _pin_paths(arguments)
        scripts.prepare_process(target, words, by_module)
        notebook.run(Path(target), cells, arguments.api)
        return
    scripts.prepare_process(target, words, by_module)
    file = _locate(target) if by_module else target
    if file:
        import_hook.follow(surroundings.Project([Path(file).resolve()], imports.search_path()))
    import_hook.adopt({"__name__": "__main__", "__file__": file}, arguments.api)
    entry = {"__name__": "__main__", "__file__": file or _module_file(target)}
    import_hook.choose_execution_mode(entry, owns_process=True)
    with storage.advising_on_schemes():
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


def intercept(arguments: argparse.Namespace, handle: Callable[[Request], _Result]) -> _Result:
    """Run the script up to its first train, evaluate or predict, and return `handle(request)`."""

    def arm(interceptor: Callable[[Request], None]) -> None:
        scripts.watch.interceptor = interceptor

    return scripts.first_request(lambda: run(arguments), arm, handle)


def report(error: BaseException) -> None:
    """Print an error. For ours, the only frames shown are the user's."""
    if not isinstance(error, TpuCompatError):
        traceback.print_exception(error)
        return
    if "tensorflow" in sys.modules:
        from tpu_compat.graph.blame import users_frames

        frames = users_frames(traceback.extract_tb(error.__traceback__))
        sys.stderr.writelines(traceback.format_list(frames))
    print(f"tpu_compat: error: {error}", file=sys.stderr)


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

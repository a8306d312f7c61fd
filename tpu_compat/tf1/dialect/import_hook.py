"""Gives each importing module the TensorFlow dialect that it was written in."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import log, patching
from tpu_compat.tf1.dialect import detect, imports, probes, surroundings
from tpu_compat.tf1.dialect.proxies import Tf1Proxy, UndecidedProxy
from tpu_compat.tf1.dialect.scanner import ScannedFile, read, scan
from tpu_compat.tf1.names import lookup, numpy_calls

# These are written against the installed TensorFlow, and keep it.
EXEMPT = {
    "keras",
    "tensorboard",
    "tensorflow",
    "tensorflow_estimator",
    "tf_keras",
    "tf_slim",
    "tpu_compat",
}
_SESSIONS = {"Session", "InteractiveSession", "MonitoredSession", "MonitoredTrainingSession"}
_TF1 = Tf1Proxy()
_plain_import = builtins.__import__
_plain_getitem, _plain_iter = tf.TensorShape.__getitem__, tf.TensorShape.__iter__


@dataclasses.dataclass
class _ModuleDialect:
    """What was decided for one module. It lies in that module's globals, under _DIALECT."""

    tensorflow: types.ModuleType | None = None  # what `import tensorflow` gives there
    dimensions: bool | None = None  # whether shape[0] is a Dimension there
    follows_1_15: bool | None = None  # whether calls from there behave as they did in TF 1.15


_DIALECT = "__tensorflow_dialect__"
_FROM_WHEEL = "__from_tensorflow_1_15__"


@dataclasses.dataclass
class _Cells:
    """A notebook's globals, which have no file to show their dialect."""

    scope: dict[str, Any]
    name: str
    source: ScannedFile
    verdict: detect.DialectVerdict


@dataclasses.dataclass
class _Project:
    """The code that `api=` speaks for, whatever its own evidence says."""

    api: str = "auto"
    root: Path | None = None
    script: dict[str, Any] | None = None  # the globals of __main__
    around_script: surroundings.Project | None = None
    cells: _Cells | None = None
    ports: set[Path] = dataclasses.field(default_factory=set)
    used_by_ports: set[Path] = dataclasses.field(default_factory=set)
    announced: set[tuple[str, str | None]] = dataclasses.field(default_factory=set)

    def holds(self, path: Path | None) -> bool:
        if path is None or self.root is None or not path.is_relative_to(self.root):
            return path is None
        return "site-packages" not in path.relative_to(self.root).parts


_project = _Project()


def adopt(entry: dict[str, Any], api: str) -> None:
    """Start choosing dialects, for modules yet to be imported and for those already loaded.

    Args:
      entry: the globals of the script, or of the module that called install().
      api: "auto", "tf1" or "tf2".
    """
    first = builtins.__import__ is not _import
    if not first and api in ("auto", _project.api):
        _rebind(entry)
    else:
        path = _path_of(entry)
        _project.api = api
        _project.root = path and (imports.package_root(path) or path.parent)
        _has_dimensions.cache_clear()
        if first:
            patching.permanent(builtins, "__import__", _import)
            _serve_dimensions()
        for scope in [*_loaded_modules(), entry]:
            _rebind(scope, afresh=True)


def adopt_cells(
    scope: dict[str, Any],
    name: str = "this notebook",
    source: ScannedFile | None = None,
    api: str = "auto",
) -> None:
    """Like adopt(), for a notebook's globals. In a live kernel the `source` is not known."""
    if _cells_of(scope):
        return
    verdict = detect.DialectVerdict(None, "`%tensorflow_version 1.x` or `2.x` has not run")
    if source is not None:
        verdict, project = surroundings.judge_cells(source, imports.search_path())
        follow(project)
    _project.cells = _Cells(scope, name, source or ScannedFile(), verdict)
    adopt(scope, api)
    _project.root = _project.root or Path.cwd()


def choose_for_cells(dialect: str, reason: str) -> str | None:
    """Set the dialect of the notebook and its helpers. Returns the one that holds: `api` may differ."""
    cells = _project.cells
    assert cells is not None
    cells.verdict = detect.DialectVerdict(dialect, reason)
    follow(surroundings.Project([], [], cells.verdict))
    _rebind(cells.scope, afresh=True)
    return _verdict(cells.scope).dialect


def _cells_of(scope: dict[str, Any]) -> _Cells | None:
    return _project.cells if _project.cells and _project.cells.scope is scope else None


def follow(project: surroundings.Project) -> None:
    """From now on, the user's modules that show no dialect have this project's."""
    _project.around_script = project
    _has_dimensions.cache_clear()


def expect_port(path: Path, is_certain: bool = False) -> None:
    """A port's `import keras` means Keras 3, and so TF2, although the project around it is TF1."""
    path = path.resolve()
    if is_certain or "keras" in read(path).imports:
        _project.ports.add(path)
    _project.used_by_ports.update(imports.reachable([path], [path.parent, *imports.search_path()]))


def _project_around(path: Path) -> surroundings.Project | None:
    """A helper that only the port uses does not take the original's dialect."""
    project = _project.around_script
    if project and path in _project.used_by_ports and path not in project.modules:
        return None
    return project


def treat_as_tf1(scope: dict[str, Any], around_import: Callable[..., Any]) -> None:
    """For a module of Google's 1.15 wheel, which is TF1 although its name is TensorFlow's."""
    _serve_dimensions()
    scope[_DIALECT] = _ModuleDialect(_TF1, dimensions=True, follows_1_15=True)
    scope[_FROM_WHEEL] = True
    # The process may have asked for tf.contrib alone, and left its other imports as they were.
    scope["__builtins__"] = {
        **vars(builtins),
        "__import__": functools.partial(around_import, _import),
    }


def is_exempt(scope: dict[str, Any]) -> bool:
    return _package_of(scope) in EXEMPT


@functools.cache
def _serve_dimensions() -> None:
    patching.permanent(tf.TensorShape, "__getitem__", _shape_item)
    patching.permanent(tf.TensorShape, "__iter__", _shape_iter)


def choose_execution_mode(entry: dict[str, Any], owns_process: bool) -> None:
    """Start a TF1 script in graph mode, as TF1 did.

    A script that imports tpu_compat may go on to use Keras models, so it stays eager unless it
    opens a Session. `owns_process` says that the script runs under the command line.
    """
    if entry.get("__name__") != "__main__":
        return
    _project.script = entry
    source = _source_of(entry)
    uses = list(source.under("tensorflow"))
    opens_session = any(use.path.rpartition(".")[2] in _SESSIONS for use in uses)
    unedited = owns_process and "tpu_compat" not in source.imports
    if any(map(detect.is_plain, uses)):
        wanted = (opens_session or unedited) and _verdict(entry).dialect == "tf1"
    elif uses:
        wanted = opens_session and owns_process
    else:  # it only starts the modules that do the work
        dialect, project = _verdict(entry).dialect, _project.around_script
        launcher = dialect is None and project is not None and project.launches_tf1()
        wanted = unedited and (dialect == "tf1" or launcher)
    if wanted:
        tf.compat.v1.disable_eager_execution()


def is_tf2(scope: dict[str, Any]) -> bool:
    """Whether a module is known to be written for the installed TensorFlow."""
    if str(scope.get("__name__")).startswith("tensorflow.contrib."):
        return False
    return _package_of(scope) in EXEMPT or _verdict(scope).dialect == "tf2"


def follows_1_15(scope: dict[str, Any]) -> bool | None:
    """Whether a module's calls behave as in TF 1.15. None if it uses neither TensorFlow nor Keras."""
    decided = scope.get(_DIALECT)
    if decided is None:
        return False if _knows_tensorflow(str(scope.get("__file__")), _package_of(scope)) else None
    if decided.follows_1_15 is None:
        dialect = _verdict(scope).dialect
        decided.follows_1_15 = detect.follows_1_15(_source_of(scope), dialect)
        if decided.follows_1_15 and dialect is None:
            verdict = detect.DialectVerdict("tf1", "it keeps to what tf.compat.v1 had in 1.15")
            _announce(scope, os.path.basename(str(scope.get("__file__", "this code"))), verdict)
    return decided.follows_1_15


@functools.cache
def _knows_tensorflow(file: str, package: str) -> bool:
    if package in sys.stdlib_module_names:
        return False
    return not read(Path(file)).imports.isdisjoint({"tensorflow", *detect.RECENT})


def _loaded_modules() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and name.partition(".")[0] not in EXEMPT:
            yield vars(module)


def _rebind(scope: dict[str, Any], afresh: bool = False) -> None:
    """Serve a module that imported TensorFlow before install()."""
    earlier = tf
    if afresh and (decided := scope.get(_DIALECT)):
        earlier, decided.tensorflow = decided.tensorflow or tf, None
        decided.follows_1_15 = decided.dimensions = None
    for name, value in list(scope.items()):
        if value is tf or value is earlier:
            scope[name] = _proxy_for(scope)
        elif value is tf.compat.v1:
            _note_dimensions(scope)
        elif value is np and _cells_of(scope) and _calls_old_numpy(scope):
            scope[name] = numpy_calls.OLD_NUMPY


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    top, _, rest = name.partition(".")
    if top == "numpy" and not (level or rest) and globals and _calls_old_numpy(globals):
        _plain_import(name, globals, locals, fromlist, level)
        return numpy_calls.OLD_NUMPY
    if level or top != "tensorflow" or not globals or _package_of(globals) in EXEMPT:
        return _plain_import(name, globals, locals, fromlist, level)
    if fromlist and (keras := _private_keras(name, fromlist, lambda: _proxy_for(globals))):
        return keras
    first = rest.partition(".")[0]
    if first in detect.NEUTRAL or first == "contrib":
        module = _plain_import(name, globals, locals, fromlist, level)
        _note_dimensions(globals)
        if fromlist and (answers := _old_answers(globals, name, fromlist)):
            return probes.answering(module, name, answers)
        # `import tensorflow.contrib.slim` may be the statement that binds `tensorflow`.
        return _proxy_for(globals) if not fromlist and first == "contrib" else module
    proxy = _proxy_for(globals)
    member = detect.lookup(proxy, rest.split(".")) if rest and proxy is not tf else proxy
    if proxy is tf or not isinstance(member, types.ModuleType):
        return _plain_import(name, globals, locals, fromlist, level)
    for wanted in fromlist or ():
        if wanted != "*" and not hasattr(member, wanted):
            _plain_import(name, globals, locals, [wanted], level)
    return member if fromlist else proxy


def _old_answers(scope: dict[str, Any], name: str, members: Any) -> dict[str, dict[str, Any]]:
    wanted = {name, *(f"{name}.{member}" for member in members)} if "*" not in members else set()
    return {
        path: answers[path]
        for answers, judged in (
            (probes.FOR_THE_SCRIPT, _project.script),
            (probes.FOR_THE_MODULE, scope),
        )
        for path in wanted & answers.keys()
        if judged and detect.follows_1_15(_source_of(judged), _verdict(judged).dialect)
    }


def _calls_old_numpy(scope: dict[str, Any]) -> bool:
    """Libraries that have nothing to do with TensorFlow are kept up to date, as it is itself."""
    if cells := _cells_of(scope):
        is_old = cells.source.uses or cells.verdict.dialect == "tf1"
        return bool(is_old) and "numba" not in cells.source.imports
    if _package_of(scope) in EXEMPT or not (path := _path_of(scope)):
        return False
    if imports.is_installed(path):
        root = imports.package_root(path)
        if not (
            root
            and any("tensorflow" in read(f).imports for f in surroundings.tensorflow_files(root))
        ):
            return False
    source = read(path)
    called = {use.path.removeprefix("numpy.") for use in source.under("numpy")}
    # Numba compiles only the functions that it knows.
    return "numba" not in source.imports and not called.isdisjoint(numpy_calls.FUNCTIONS)


def _private_keras(name: str, members: Any, proxy: Callable[[], Any]) -> types.ModuleType | None:
    """tensorflow.python.keras was Keras itself. What is left of it is a stale, partial copy."""
    if name == "tensorflow.python" and tuple(members) == ("keras",):
        return types.SimpleNamespace(keras=proxy().keras)  # type: ignore[return-value]
    if not f"{name}.".startswith("tensorflow.python.keras.") or "*" in members:
        return None
    module = types.ModuleType(name)
    for member in members:
        parts = [*name.split(".")[3:], member]
        value = detect.lookup(proxy().keras, parts)
        for home in ("tf_keras.src", "tensorflow.python.keras"):
            if value is detect.MISSING:
                with contextlib.suppress(AttributeError):
                    value = lookup.load(".".join([home, *parts]))
        if value is not detect.MISSING:
            setattr(module, member, value)
    return module


def _proxy_for(scope: dict[str, Any]) -> types.ModuleType:
    if _package_of(scope) in EXEMPT:
        return tf
    decided = scope.setdefault(_DIALECT, _ModuleDialect())
    if decided.tensorflow is None:
        verdict = _verdict(scope)
        named = _cells_of(scope) or _path_of(scope)
        owner = named.name if named else scope.get("__name__", "this code")
        _announce(scope, owner, verdict)
        if verdict.dialect is None:
            decided.tensorflow = UndecidedProxy(_TF1, tf, owner, verdict.reason)
        else:
            decided.tensorflow = _TF1 if verdict.dialect == "tf1" else tf
        decided.dimensions = verdict.dialect == "tf1" or bool(_source_of(scope).dimension_line)
    return decided.tensorflow


def _verdict(scope: dict[str, Any]) -> detect.DialectVerdict:
    path = _path_of(scope)
    if cells := _cells_of(scope):
        verdict = cells.verdict
    elif path:
        verdict = surroundings.judge_file(path, _project_around(path))
        if path in _project.ports and not (verdict.dialect or verdict.conflicting):
            verdict = detect.DialectVerdict("tf2", "it is a port to Keras")
    else:
        verdict = detect.judge(_source_of(scope))
    if _project.api != "auto" and (_project.holds(path) or verdict.dialect is None):
        return detect.DialectVerdict(_project.api, "as --api says")
    return verdict


def _announce(scope: dict[str, Any], owner: str, verdict: detect.DialectVerdict) -> None:
    """One line for each package and dialect, so that a large project does not flood the log."""
    key = (_package_of(scope), verdict.dialect)
    name = owner if scope.get("__name__") == "__main__" else scope.get("__name__")
    if verdict.dialect:
        message = f"{name} runs as {verdict.dialect.upper()} ({verdict.reason})"
    else:
        message = f"{name} may be TF1 or TF2 ({verdict.reason}); calls that differ will be refused"
    (log.logger.debug if key in _project.announced else log.logger.info)(message)
    _project.announced.add(key)


def _note_dimensions(scope: dict[str, Any]) -> None:
    decided = scope.setdefault(_DIALECT, _ModuleDialect())
    if decided.dimensions is None:
        decided.dimensions = bool(_source_of(scope).dimension_line) or _has_dimensions(
            scope.get("__file__"), scope.get("__name__")
        )


@functools.cache
def _has_dimensions(file: str | None, name: str | None) -> bool:
    """For a module without a plain `import tensorflow`, which may date from either era.

    It gets Dimensions if it reads `.value`, or is part of a TF1 project.
    """
    scope = {"__file__": file, "__name__": name}
    package, path = _package_of(scope), _path_of(scope)
    if path is None or package in EXEMPT or package in sys.stdlib_module_names:
        return False
    source = read(path)
    if source.dimension_line or source.imports & detect.RECENT:
        return bool(source.dimension_line)
    if _project.api != "auto" and _project.holds(path):
        return _project.api == "tf1"
    project = _project_around(path)
    # A library that keeps to tf.compat may work under both, so it follows the script.
    if imports.is_installed(path) and not (project and project.verdict.dialect == "tf1"):
        return False
    if any(source.under("tensorflow.compat.v2")):
        return False
    return surroundings.judge_file(path, project).dialect == "tf1"


def _package_of(scope: dict[str, Any]) -> str:
    if _FROM_WHEEL in scope:
        return "tensorflow.contrib"
    return str(scope.get("__package__") or scope.get("__name__", "")).partition(".")[0]


def _path_of(scope: dict[str, Any]) -> Path | None:
    file = scope.get("__file__")
    return Path(file).resolve() if isinstance(file, str) and Path(file).is_file() else None


def _source_of(scope: dict[str, Any]) -> ScannedFile:
    if cells := _cells_of(scope):
        return cells.source
    if path := _path_of(scope):
        return read(path)
    if scope.get("__name__") == "__main__" and sys.argv[:1] == ["-c"]:
        return scan(sys.orig_argv[len(sys.orig_argv) - len(sys.argv)])
    return ScannedFile()


def _wants_dimensions(caller: types.FrameType) -> bool:
    scope = caller.f_globals
    if (decided := scope.get(_DIALECT)) is not None:
        return decided.dimensions
    return _has_dimensions(scope.get("__file__"), scope.get("__name__"))


def _shape_item(shape: tf.TensorShape, key: Any) -> Any:
    item = _plain_getitem(shape, key)
    if isinstance(key, slice) or not _wants_dimensions(sys._getframe(1)):
        return item
    return tf.compat.v1.Dimension(item)


def _shape_iter(shape: tf.TensorShape) -> Iterator[Any]:
    items = _plain_iter(shape)
    wanted = _wants_dimensions(sys._getframe(1))
    return map(tf.compat.v1.Dimension, items) if wanted else items

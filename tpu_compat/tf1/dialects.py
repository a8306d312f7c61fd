"""Gives each importing module the TensorFlow dialect that it was written in."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from tpu_compat import log
from tpu_compat.tf1 import evidence, names
from tpu_compat.tf1.source import Source, scan
from tpu_compat.tf1.views import Tf1View, UndecidedView

# These are written against the installed TensorFlow, and keep it.
_EXEMPT = {
    "keras",
    "tensorboard",
    "tensorflow",
    "tensorflow_estimator",
    "tf_keras",
    "tf_slim",
    "tpu_compat",
}
_SESSIONS = {"Session", "InteractiveSession", "MonitoredSession", "MonitoredTrainingSession"}
_VIEW, _DIMENSIONS = "__tpu_compat_view__", "__tpu_compat_dimensions__"
_TF1 = Tf1View()
_plain_import = builtins.__import__
_plain_getitem, _plain_iter = tf.TensorShape.__getitem__, tf.TensorShape.__iter__


@dataclasses.dataclass
class _Project:
    """The code that `api=` speaks for, whatever its own evidence says."""

    api: str = "auto"
    root: Path | None = None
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
        _project.root = path and (evidence.package_root(path) or path.parent)
        builtins.__import__ = _import  # type: ignore[assignment]
        tf.TensorShape.__getitem__, tf.TensorShape.__iter__ = _shape_item, _shape_iter
        for scope in [*_loaded_modules(), entry]:
            _rebind(scope, afresh=True)


def choose_execution_mode(entry: dict[str, Any], owns_process: bool) -> None:
    """Start a TF1 script in graph mode, as TF1 did.

    A script that imports tpu_compat may go on to use Keras models, so it stays eager unless it
    opens a Session. `owns_process` says that the script runs under the command line.
    """
    source = _source_of(entry)
    uses = [use.path for use in source.under("tensorflow")]
    if entry.get("__name__") != "__main__" or not uses:
        return
    opens_session = any(path.rpartition(".")[2] in _SESSIONS for path in uses)
    if any(map(evidence.is_plain, source.under("tensorflow"))):
        unedited = owns_process and "tpu_compat" not in source.imports
        wanted = _verdict(entry).dialect == "tf1" and (opens_session or unedited)
    else:
        wanted = opens_session and owns_process
    if wanted:
        tf.compat.v1.disable_eager_execution()


def _loaded_modules() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and name.partition(".")[0] not in _EXEMPT:
            yield vars(module)


def _rebind(scope: dict[str, Any], afresh: bool = False) -> None:
    """Serve a module that imported TensorFlow before install()."""
    earlier = scope.pop(_VIEW, tf) if afresh else tf
    for name, value in list(scope.items()):
        if value is tf or value is earlier:
            scope[name] = _view_for(scope)
        elif value is tf.compat.v1:
            _note_dimensions(scope)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    top, _, rest = name.partition(".")
    if level or top != "tensorflow" or not globals or _package_of(globals) in _EXEMPT:
        return _plain_import(name, globals, locals, fromlist, level)
    if fromlist and (keras := _private_keras(name, fromlist, lambda: _view_for(globals))):
        return keras
    first = rest.partition(".")[0]
    if first in evidence.NEUTRAL or first == "contrib":
        module = _plain_import(name, globals, locals, fromlist, level)
        _note_dimensions(globals)
        # `import tensorflow.contrib.slim` may be the statement that binds `tensorflow`.
        return _view_for(globals) if not fromlist and first == "contrib" else module
    view = _view_for(globals)
    member = evidence.lookup(view, rest.split(".")) if rest and view is not tf else view
    if view is tf or not isinstance(member, types.ModuleType):
        return _plain_import(name, globals, locals, fromlist, level)
    for wanted in fromlist or ():
        if wanted != "*" and not hasattr(member, wanted):
            _plain_import(name, globals, locals, [wanted], level)
    return member if fromlist else view


def _private_keras(name: str, members: Any, view: Callable[[], Any]) -> types.ModuleType | None:
    """tensorflow.python.keras was Keras itself. What is left of it is a stale, partial copy."""
    if name == "tensorflow.python" and tuple(members) == ("keras",):
        return types.SimpleNamespace(keras=view().keras)  # type: ignore[return-value]
    if not f"{name}.".startswith("tensorflow.python.keras.") or "*" in members:
        return None
    found = types.ModuleType(name)
    for member in members:
        parts = [*name.split(".")[3:], member]
        value = evidence.lookup(view().keras, parts)
        for home in ("tf_keras.src", "tensorflow.python.keras"):
            if value is evidence.MISSING:
                with contextlib.suppress(AttributeError):
                    value = names.load(".".join([home, *parts]))
        if value is not evidence.MISSING:
            setattr(found, member, value)
    return found


def _view_for(scope: dict[str, Any]) -> Any:
    if _package_of(scope) in _EXEMPT:
        return tf
    if _VIEW not in scope:
        verdict = _verdict(scope)
        path = _path_of(scope)
        owner = path.name if path else scope.get("__name__", "this code")
        _announce(scope, owner, verdict)
        if verdict.dialect is None:
            scope[_VIEW] = UndecidedView(_TF1, tf, owner, verdict.reason)
        else:
            scope[_VIEW] = _TF1 if verdict.dialect == "tf1" else tf
        scope[_DIMENSIONS] = verdict.dialect == "tf1" or bool(_source_of(scope).dimension_line)
    return scope[_VIEW]


def _verdict(scope: dict[str, Any]) -> evidence.Verdict:
    path = _path_of(scope)
    found = evidence.judge_file(path) if path else evidence.judge(_source_of(scope))
    if _project.api != "auto" and (_project.holds(path) or found.dialect is None):
        return evidence.Verdict(_project.api, "as --api says")
    return found


def _announce(scope: dict[str, Any], owner: str, verdict: evidence.Verdict) -> None:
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
    """A tf.compat.v1 module may date from either era: it gets Dimensions if it reads `.value`."""
    if _DIMENSIONS not in scope:
        scope[_DIMENSIONS] = bool(_source_of(scope).dimension_line)


def _package_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__package__") or scope.get("__name__", "")).partition(".")[0]


def _path_of(scope: dict[str, Any]) -> Path | None:
    file = scope.get("__file__")
    return Path(file).resolve() if isinstance(file, str) and Path(file).is_file() else None


def _source_of(scope: dict[str, Any]) -> Source:
    if path := _path_of(scope):
        return evidence.read(path)
    if scope.get("__name__") == "__main__" and sys.argv[:1] == ["-c"]:
        return scan(sys.orig_argv[len(sys.orig_argv) - len(sys.argv)])
    return Source()


def _shape_item(shape: Any, key: Any) -> Any:
    item = _plain_getitem(shape, key)
    if isinstance(key, slice) or not sys._getframe(1).f_globals.get(_DIMENSIONS):
        return item
    return tf.compat.v1.Dimension(item)


def _shape_iter(shape: Any) -> Iterator[Any]:
    items = _plain_iter(shape)
    wanted = sys._getframe(1).f_globals.get(_DIMENSIONS)
    return map(tf.compat.v1.Dimension, items) if wanted else items

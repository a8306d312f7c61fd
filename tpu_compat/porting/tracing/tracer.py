"""Records a Trace, through Python's own tracing hook."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals, patching
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.tracing import public_names, statements
from tpu_compat.porting.tracing.authorship import is_installed, is_of_a_package
from tpu_compat.porting.tracing.numbers import Numbers
from tpu_compat.porting.tracing.records import Body, Call, Trace, key_of
from tpu_compat.porting.tracing.statements import Statement
from tpu_compat.types import Op

_LIBRARIES = frozenset(
    "absl gast google keras ml_dtypes numpy opt_einsum optree pandas scipy six tensorflow "
    "tensorboard tensorflow_core tensorflow_estimator termcolor tf_keras tf_slim tpu_compat tree wrapt".split()
) | frozenset(sys.stdlib_module_names)
# Slim's networks are models like any project's.
_MODELS = re.compile(r"slim\.nets\.")
# A method of one of these names does its class's work.
_STANDS_FOR_CLASS = {"__call__", "__init__", "_build", "build", "call", "forward"}
AUTOGRAPH = "__autograph_generated"
# After this many lines without a new op, the project is reading data, and names do not matter.
_IDLE_LINES = 5000
_MOST_KEYS = 1000  # a larger dict is data
_PROJECT, _MAPPED, _SET_SHAPE = "project", "structured_function.wrapper_helper", "tensor.set_shape"


class _Running:
    """One of the project's functions, while it runs."""

    def __init__(self, frame: Any, scope: Scope, lines: dict[int, Statement]) -> None:
        self.frame, self.function, self.lines = frame, scope, lines
        self.numbers = Numbers(frame, scope)
        self.passes: list[tuple[Statement, Scope]] = []
        self.statement: Statement | None = None
        self.foreseen: object = None
        self.place: Place | None = None

    @property
    def scope(self) -> Scope:
        return self.passes[-1][1] if self.passes else self.function


class Tracer:
    """`watched` names the library functions to record besides the public ones: `module.function`."""

    def __init__(self, watched: Collection[str], of_modules: bool = False) -> None:
        """`of_modules`: follow the statements outside any function too, where a script builds."""
        self._of_modules, self.is_paused = of_modules, False
        self.trace = Trace(Scope("model_fn", "", 0, None))
        self._watched, self._public = watched, public_names.by_code()
        # By identity, since hashing a code object goes through all of it, at each call.
        self._kinds: dict[int, str] = {}
        self._known: list[types.CodeType] = []
        self._lines: dict[str, dict[int, Statement]] = {}
        self._running: list[_Running] = []
        self._call: Call | None = None
        self._idle = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            internals.graphs.showing_new_ops(self._note_op),
            internals.graphs.with_untraced_checks(),
            patching.tracing_hook(self._on_call),
        ):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For this thread, if it is the one that is watched."""
        if sys.gettrace() != self._on_call:
            yield
            return
        with patching.tracing_hook(None), patching.scoped(self, "is_paused", True):
            yield

    @contextlib.contextmanager
    def call(self, name: str, arguments: dict[str, Any], opaque: bool = False) -> Iterator[Call]:
        """Record a call that is intercepted. Of an `opaque` one, only the ops are noted."""
        call = self._open(name, arguments)
        try:
            with patching.tracing_hook(None) if opaque else contextlib.nullcontext():
                yield call
        finally:
            self._close(call)

    def _open(self, name: str, arguments: dict[str, Any]) -> Call:
        graph = tf.get_default_graph()
        self._call = Call(name, arguments, self._call, self._place(), graph, len(self.trace.ops))
        return self._call

    def _close(self, call: Call) -> None:
        call.end, self._call = len(self.trace.ops), call.parent

    def _note_op(self, op: Op) -> None:
        if self.is_paused:
            return
        trace, self._idle = self.trace, 0
        trace.times[op], trace.calls[op], trace.places[op] = (
            len(trace.ops),
            self._call,
            self._place(),
        )
        trace.ops.append(op)

    def _place(self) -> Place:
        if not self._running:
            return Place(self.trace.root, "", 0)
        running = self._running[-1]
        if running.place is None:
            statement, frame = running.statement, running.frame
            line = statement.node.lineno if statement else frame.f_lineno
            line *= AUTOGRAPH not in frame.f_code.co_filename
            running.place = Place(running.scope, _file_of(frame), line)
            running.numbers.describe(running.place, statement.expressions if statement else [])
        return running.place

    def _on_call(self, frame: Any, event: str, _: object) -> Callable[..., Any] | None:
        code = frame.f_code
        if (kind := self._kinds.get(id(code))) == "":
            return None
        if code.co_name == "<module>" and is_installed(code.co_filename):
            return self._pass_over(frame)
        if kind is None:
            kind = self._kinds[id(code)] = self._kind_of(frame)
            self._known.append(code)
        if not kind:
            return None
        if kind is _PROJECT:
            return self._enter(frame)
        frame.f_trace_lines = False
        call = self._open(kind, {k: _frozen(v) for k, v in frame.f_locals.items()})
        call.public = self._public.get(frame.f_code)
        if kind.endswith(".__init__"):
            self.trace.made.setdefault(id(call.arguments["self"]), call)
        before = call.arguments["self"].shape if kind == _SET_SHAPE else None

        def on_return(frame: Any, event: str, result: object) -> Callable[..., Any]:
            if event == "return":
                call.result, call.final = _frozen(result), dict(frame.f_locals)
                self._close(call)
                if kind == _MAPPED and result is not None:
                    self._note_mapped(call)
                elif kind == _SET_SHAPE and tf2.is_symbolic_tensor(
                    tensor := call.arguments["self"]
                ):
                    if tensor.shape != before:
                        self.trace.shaped[key_of(tensor)] = call
                elif call.public and isinstance(result, types.FunctionType):
                    self.trace.factories[result] = call
            return on_return

        return on_return

    def _pass_over(self, frame: Any) -> Callable[..., Any]:
        """Importing a library builds nothing, and would take many times as long."""

        def on_return(frame: Any, event: str, _: object) -> Callable[..., Any]:
            if event == "return":
                sys.settrace(self._on_call)
            return on_return

        frame.f_trace_lines = False
        sys.settrace(lambda *_: None)
        return on_return

    def _note_mapped(self, call: Call) -> None:
        function = internals.datasets.mapped_function(call.final["self"])
        body = Body(call.graph, tuple(call.final["nested_args"]), call.result, name_of(function))
        for outer in call.chain():
            outer.mapped.append((function, body))

    def _kind_of(self, frame: Any) -> str:
        code, module = frame.f_code, str(frame.f_globals.get("__name__", ""))
        if code.co_flags & inspect.CO_GENERATOR:
            return ""
        if code.co_name == "<module>" and not (self._of_modules and "tf" in code.co_names):
            return ""
        if is_projects(frame.f_globals):
            return _PROJECT
        name = f"{module.rpartition('.')[2]}.{code.co_name.removeprefix('tf__')}"
        return name if name in (*self._watched, _MAPPED, _SET_SHAPE) or code in self._public else ""

    def _enter(self, frame: Any) -> Callable[..., Any] | None:
        if self._idle > _IDLE_LINES and self._running and not _may_build(frame):
            return None
        code, arguments = frame.f_code, dict(frame.f_locals)
        caller = self._place() if self._running else None
        outer = self._running[-1].scope if self._running else self.trace.root
        name, converted = code.co_name, AUTOGRAPH in code.co_filename
        if name.startswith("<") or (converted and not name.startswith("tf__")):
            scope = outer
        else:
            name = name.removeprefix("tf__")
            if name in _STANDS_FOR_CLASS and "self" in arguments:
                name = type(arguments["self"]).__name__
            scope = Scope(name, _file_of(frame), code.co_firstlineno, outer)
            scope.owner = type(arguments["self"]).__name__ if "self" in arguments else ""
            scope.called_at = caller.line if caller else 0
        if code.co_filename not in self._lines:
            self._lines[code.co_filename] = statements.by_line(code.co_filename)
        running = _Running(frame, scope, self._lines[code.co_filename])
        own = {k: v for k, v in arguments.items() if k not in code.co_freevars}
        running.numbers.take_arguments(own, caller)
        scope.parameters = scope.parameters or [*own]
        for argument, value in own.items():
            self._name(value, scope, argument)
        self._running.append(running)
        return self._on_event

    def _on_event(self, frame: Any, event: str, _: object) -> Callable[..., Any]:
        running = self._running[-1]
        if event == "return":
            self._finish(running)
            self._running.pop()
        elif event == "line":
            statement = running.lines.get(frame.f_lineno)
            if statement is not running.statement or statement is None:
                self._idle += 1
                self._finish(running)
                self._begin(running, statement)
        return self._on_event

    def _begin(self, running: _Running, statement: Statement | None) -> None:
        running.statement, running.place, running.foreseen = statement, None, None
        if statement is None or running.frame.f_code.co_name.startswith("<"):
            return
        while running.passes and running.passes[-1][0] not in statement.loops:
            running.passes.pop()
        if self._idle > _IDLE_LINES:
            return
        for loop in statement.loops[len(running.passes) :]:
            function = running.function
            scope = Scope(function.name, function.file, loop.node.lineno, running.scope, True)
            header = Place(scope, "", 0)
            running.numbers.describe(header, loop.expressions)
            whole = [each.source for each in header.mentions if not each.is_part]
            scope.passes = whole[0] if len(whole) == 1 else None
            running.passes.append((loop, scope))
            values = running.frame.f_locals
            for name in loop.carried:
                self._name(values.get(name), scope, name)
        running.foreseen = running.numbers.foresee(statement.node)

    def _finish(self, running: _Running) -> None:
        """The statement is over, so its targets hold their new values."""
        statement = running.statement
        if not statement or not statement.targets or self._idle > _IDLE_LINES:
            return
        values = running.frame.f_locals
        foreseen = running.foreseen if len(statement.targets) == 1 else None
        for target in statement.targets:
            if isinstance(target, ast.Name):
                value = values.get(target.id)
                counted = None if isinstance(statement.node, ast.For) else value
                time = len(self.trace.ops)
                running.numbers.assigned(target.id, counted, foreseen, running.scope, time)
                self._name(value, running.scope, target.id)
            elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
                value = inspect.getattr_static(values.get(target.value.id), target.attr, None)
                self._name(value, running.scope, target.attr)

    def _name(self, value: object, scope: Scope, name: str) -> None:
        if type(value) is dict and len(value) <= _MOST_KEYS:
            for key, each in value.items():
                if isinstance(key, str) and tf2.is_symbolic_tensor(each):
                    self.trace.keys.setdefault(key_of(each), (scope, key))
        elif isinstance(value, tf2.data.Dataset):
            value = internals.datasets.variant_of(value)
        elif isinstance(value, internals.lookup_ops.LookupInterface):
            value = value.resource_handle
        elif isinstance(value, tf2.Variable) and self._of_modules:
            value = getattr(value, "handle", None)
        elif isinstance(value, tf.TensorArray):
            value = value.flow
        elif isinstance(value, tf.SparseTensor | tf.IndexedSlices):
            value = value.values
        if tf2.is_symbolic_tensor(value) and not name.startswith("retval_"):  # which is AutoGraph's
            self.trace.names.setdefault(key_of(value), []).append((scope, name))


def is_projects(module: dict[str, Any]) -> bool:
    """An installed package counts if it builds models, as BERT's does."""
    name, file = str(module.get("__name__", "")), module.get("__file__")
    if name.partition(".")[0] in _LIBRARIES:
        return bool(_MODELS.search(name))
    if file and is_of_a_package(file):
        return not module.keys().isdisjoint(("tf", "tensorflow", "slim", "snt", "ops"))
    return bool(file) or name == "__main__"


def name_of(function: object) -> str:
    """What the author called it, if it is the author's and has a name."""
    name = getattr(function, "__name__", "")
    return (
        name.strip("_")
        if name.isidentifier() and is_projects(getattr(function, "__globals__", {}))
        else ""
    )


def _frozen(value: object) -> object:
    """A function may go on to change the list or dict that it was given, and so may its caller."""
    return copy.copy(value) if type(value) in (list, dict) else value


def _may_build(frame: Any) -> bool:
    """tf.is_tensor would run the `__getattr__` of an object that is still being made."""
    kinds = tf.Tensor, tf2.Variable, tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices
    return "tf" in frame.f_code.co_names or any(
        isinstance(value, kinds) for value in frame.f_locals.values()
    )


def _file_of(frame: Any) -> str:
    """AutoGraph runs a rewritten copy, which keeps the original's globals."""
    file = frame.f_code.co_filename
    return os.path.basename(frame.f_globals.get("__file__", "") if AUTOGRAPH in file else file)

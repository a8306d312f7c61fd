"""Follows a script along the statements that it runs whatever its flags and data may be.

A branch is taken only if its condition is known, and a loop never. Calls are followed into the
project's own functions, and through app.run and an Estimator. A flaw that is met on the way stops
the script, unless a `try` catches it. The walk then goes on as if it were mended.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tpu_compat.tf1.audit import values
from tpu_compat.tf1.audit.findings import Flaw
from tpu_compat.tf1.audit.modules import Importer
from tpu_compat.tf1.audit.sources import Source
from tpu_compat.tf1.audit.values import (
    Class,
    Constant,
    Foreign,
    Function,
    Instance,
    Module,
    Scope,
    Value,
)

_EXITS = {Foreign("sys.exit"), Foreign("exit"), Foreign("quit")}
_MAX_CALL_DEPTH = 25


@dataclasses.dataclass
class _Return(Exception):
    """Nothing more of this function, or this module, is certain to run."""

    value: Value = None


@dataclasses.dataclass
class _Caught(Exception):
    """On its way to the `try` that handles it."""

    statement: ast.Try
    handler: ast.ExceptHandler


class CertainPath:
    """One walk from a script. `met` has each flaw that the script comes to, in order."""

    def __init__(self, load: Callable[[Path], Source], importer: Importer) -> None:
        self.met: dict[tuple[Path, Flaw], Source] = {}
        self._load, self._importer = load, importer
        self._tries: list[ast.Try] = []
        self._results: dict[tuple[object, ...], Value] = {}
        self._depth = 0
        self._main = Module()

    def run(self, script: Path) -> None:
        self._run_module(script, self._main, "__main__")

    def _run_module(self, path: Path, module: Module, name: str = "imported") -> None:
        source = self._load(path)
        module.names["__name__"] = Constant(name)
        self._meet(source, [flaw for flaw in source.flaws if flaw.name == "syntax"])
        with contextlib.suppress(_Return):
            self._block(source.tree.body, Scope(source, ChainMap(module.names)))

    def _meet(self, source: Source, flaws: Iterable[Flaw]) -> None:
        for flaw in flaws:
            if flaw.problem.severity == "error":
                for statement in reversed(self._tries):
                    handlers = (h for h in statement.handlers if _catches(h, flaw.problem.raises))
                    if (handler := next(handlers, None)) and not _gives_up(handler):
                        raise _Caught(statement, handler)
            self.met.setdefault((source.path, flaw._replace(guarded=False)), source)

    def _reach(self, node: ast.expr | ast.alias, scope: Scope) -> None:
        place = node.lineno, node.col_offset
        here = (flaw for flaw in scope.source.flaws if flaw[:2] == place)
        self._meet(scope.source, [flaw for flaw in here if flaw.problem.severity == "error"])

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self._statement(statement, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, scope)
        elif isinstance(node, ast.If):
            known = values.truth(self._value(node.test, scope))
            if known is None:
                self._pass_over([*node.body, *node.orelse], scope)
            else:
                self._block(node.body if known else node.orelse, scope)
        elif isinstance(node, ast.Try):
            self._try(node, scope)
        elif isinstance(node, ast.With):
            self._with(node, scope)
        elif isinstance(node, ast.FunctionDef):
            self._values([*node.decorator_list, *node.args.defaults], scope)
            scope.names[node.name] = Function(node, scope)
        elif isinstance(node, ast.ClassDef):
            self._class(node, scope)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            value = self._value(node.value, scope)
            self._pass_over([node], scope)
            for target in getattr(node, "targets", ()):
                if isinstance(target, ast.Name):
                    scope.names[target.id] = value
                elif isinstance(target, ast.Attribute):
                    if isinstance(owner := self._value(target.value, scope), Module):
                        owner.names[target.attr] = value
        elif isinstance(node, ast.Return):
            raise _Return(self._value(node.value, scope))
        elif isinstance(node, ast.Raise):
            raise _Return
        elif isinstance(node, ast.Expr):
            self._value(node.value, scope)
        else:
            self._value(getattr(node, "iter", None) or getattr(node, "test", None), scope)
            self._pass_over([node], scope)

    def _pass_over(self, nodes: Sequence[ast.AST], scope: Scope) -> None:
        """Skip statements that may or may not run: what they bind is unknown, and they may return."""
        for node in nodes:
            scope.names.update(dict.fromkeys(values.bound_by(node)))
        if any(isinstance(each, ast.Return) for node in nodes for each in values.own_nodes(node)):
            raise _Return

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            self._reach(alias, scope)
            flaws = self._importer.bind(node, alias, scope, self._run_module)
            self._meet(scope.source, flaws)

    def _try(self, node: ast.Try, scope: Scope) -> None:
        self._tries.append(node)
        try:
            try:
                self._block(node.body, scope)
            finally:
                self._tries.pop()
        except _Caught as caught:
            if caught.statement is not node:
                raise
            self._block(caught.handler.body, scope)
        else:
            # Imports that showed no flaw succeed. Of anything else we cannot tell.
            if all(map(_is_import_or_literal, node.body)):
                self._block(node.orelse, scope)
            else:
                self._pass_over([*node.handlers, *node.orelse], scope)
        self._block(node.finalbody, scope)

    def _with(self, node: ast.With, scope: Scope) -> None:
        managers = self._values([item.context_expr for item in node.items], scope)
        self._pass_over(node.items, scope)
        swallows = any(
            isinstance(each, Foreign) and each.path.endswith(("suppress()", "raises()"))
            for each in managers
        )
        (self._pass_over if swallows else self._block)(node.body, scope)

    def _class(self, node: ast.ClassDef, scope: Scope) -> None:
        self._values(node.decorator_list, scope)
        methods: dict[str, Function] = {}
        for base in reversed(self._values(node.bases, scope)):
            methods.update(base.methods if isinstance(base, Class) else {})
        inside = Scope(scope.source, scope.names.new_child())
        self._block(node.body, inside)
        for name, value in inside.names.maps[0].items():
            methods.pop(name, None)
            if isinstance(value, Function) and not getattr(value.node, "decorator_list", ()):
                methods[name] = Function(value.node, scope)
        scope.names[node.name] = Class(methods)

    def _values(self, nodes: Iterable[ast.expr], scope: Scope) -> list[Value]:
        return [self._value(node, scope) for node in nodes]

    def _value(self, node: ast.expr | None, scope: Scope) -> Value:
        if node is None:
            return None
        if isinstance(node, ast.Constant):
            return Constant(node.value)
        if isinstance(node, ast.Lambda):
            return Function(node, scope)
        if isinstance(node, ast.Name):
            self._reach(node, scope)
            return scope.names.get(node.id, Foreign(node.id))
        if isinstance(node, ast.Attribute):
            return values.attribute(self._value(node.value, scope), node.attr)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        if isinstance(node, ast.IfExp):
            known = values.truth(self._value(node.test, scope))
            return (
                None if known is None else self._value(node.body if known else node.orelse, scope)
            )
        if isinstance(node, ast.BoolOp):
            self._value(node.values[0], scope)
            return None
        if generators := getattr(node, "generators", None):
            self._value(generators[0].iter, scope)
            return None
        children = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return _folded(node, self._values(children, scope))

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        callee = self._value(node.func, scope)
        self._reach(node, scope)
        args = self._values(node.args, scope)
        named = {each.arg: self._value(each.value, scope) for each in node.keywords}
        if isinstance(callee, Function):
            unpacks = any(isinstance(each, ast.Starred) for each in node.args)
            return self._enter(callee, [] if unpacks else args, named)
        if isinstance(callee, Class):
            self._enter(values.attribute(Instance(callee), "__init__"))
            return Instance(callee)
        if not isinstance(callee, Foreign):
            return None
        if callee in _EXITS:
            raise _Return
        first = args[0] if args else None
        if callee.path.endswith("app.run"):
            self._enter(first or named.get("main") or self._main.names.get("main"))
        elif callee.path.endswith("Estimator"):
            self._enter(first or named.get("model_fn"))
        elif callee.path.endswith(("Estimator().train", "Estimator().evaluate", ".TrainSpec")):
            self._enter(first or named.get("input_fn"))
        return Foreign(f"{callee.path}()")

    def _enter(
        self,
        function: Value,
        args: Sequence[Value] = (),
        named: dict[str | None, Value] | None = None,
    ) -> Value:
        if not isinstance(function, Function) or self._depth == _MAX_CALL_DEPTH:
            return None
        node = function.node
        body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        parameters = [each.arg for each in [*node.args.posonlyargs, *node.args.args]]
        given = dict(zip(parameters, [function.owner, *args] if function.owner else args))
        given.update({key: value for key, value in (named or {}).items() if key in parameters})  # type: ignore[misc]
        # Literals are left out, so that a function is walked once and not once for each of them.
        given = {
            key: value for key, value in given.items() if isinstance(value, Function | Instance)
        }
        key = (function, *given.items(), *self._tries)
        if key in self._results:
            return self._results[key]
        self._results[key] = None  # for a call from within itself
        inside = [each for statement in body for each in values.own_nodes(statement)]
        if any(isinstance(each, ast.Yield | ast.YieldFrom) for each in inside):
            return None
        every = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        names = function.scope.names.new_child({**dict.fromkeys(every), **given})
        for statement in inside:
            if isinstance(statement, ast.Global):
                names.maps[-1].update(dict.fromkeys(statement.names))
        self._depth += 1
        try:
            self._block(body, Scope(function.scope.source, names))
        except _Return as end:
            self._results[key] = end.value
        except _Caught:
            del self._results[key]
            raise
        finally:
            self._depth -= 1
        return self._results[key]


def _folded(node: ast.expr, operands: list[Value]) -> Value:
    """`not flag`, and `__name__ == "__main__"`."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        known = values.truth(operands[0])
        return None if known is None else Constant(not known)
    if isinstance(node, ast.Compare) and all(isinstance(each, Constant) for each in operands):
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            return Constant((operands[0] == operands[1]) == isinstance(node.ops[0], ast.Eq))
    return None


def _is_import_or_literal(node: ast.stmt) -> bool:
    is_literal = isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    return is_literal or isinstance(node, ast.Import | ast.ImportFrom)


def _catches(handler: ast.ExceptHandler, raised: type[Exception]) -> bool:
    if handler.type is None:
        return True
    raised = ModuleNotFoundError if raised is ImportError else raised
    named = (getattr(each, "id", "") for each in ast.walk(handler.type))
    classes = (getattr(builtins, name, None) for name in named)
    return any(isinstance(each, type) and issubclass(raised, each) for each in classes)


def _gives_up(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    return isinstance(last, ast.Raise) or ast.unparse(last).startswith(("sys.exit(", "exit("))

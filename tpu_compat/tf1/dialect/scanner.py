"""Finds the TensorFlow names that a Python file uses, without running it."""

from __future__ import annotations

import ast
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Use:
    """One mention of an imported name, spelled in full: `tensorflow.nn.dropout`."""

    path: str
    line: int
    call: ast.Call | None = None
    guarded: bool = False  # under a try or a version test, so it may never be reached
    imported: bool = False  # in an import statement. A relative path keeps its leading dots.
    in_function: bool = False
    column: int = 0


@dataclasses.dataclass
class ScannedFile:
    """What one file imports and uses."""

    uses: list[Use] = dataclasses.field(default_factory=list)
    imports: set[str] = dataclasses.field(default_factory=set)  # top-level module names
    # Lines with idioms that no dotted name reveals.
    dimension_line: int | None = None
    iterator_line: int | None = None
    methods: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # with their lines
    place: Callable[[int], str] = "line {}".format  # a notebook's lines lie in cells

    def under(self, prefix: str) -> Iterator[Use]:
        return (use for use in self.uses if f"{use.path}.".startswith(f"{prefix}."))


_scanned: dict[Path, ScannedFile] = {}


def parse(text: str | bytes) -> ast.Module:
    """Raises SyntaxError or ValueError for a file that Python cannot parse."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gives these itself when it runs the file
        return ast.parse(text)


def scan(text: str | bytes | ast.Module) -> ScannedFile:
    tree = text if isinstance(text, ast.Module) else parse(text)
    scanner = _Scanner(tree)
    scanner.visit(tree)
    return scanner.source


def read(path: Path, tree: ast.Module | None = None) -> ScannedFile:
    """Each file is scanned once. One that cannot be read uses nothing."""
    if path not in _scanned:
        try:
            _scanned[path] = scan(tree or path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            _scanned[path] = ScannedFile()
    return _scanned[path]


class _Scanner(ast.NodeVisitor):
    """Fills a ScannedFile, following aliases such as `slim = tf.contrib.slim`."""

    def __init__(self, tree: ast.AST) -> None:
        self.source = ScannedFile()
        self._guarded = self._in_function = False
        self._aliases: dict[str, str] = {}
        self._dimensions: set[str] = set()
        nodes = list(ast.walk(tree))
        for node in nodes:
            self._note_import(node)
        # A handler's name is for the release on which the import above it fails.
        handlers = (node for node in nodes if isinstance(node, ast.ExceptHandler))
        fallbacks = {each for handler in handlers for each in handler.body}
        imported = dict(self._aliases)
        for node in nodes:
            if not (node in fallbacks and imported.keys() & _assigned(node)):
                self._note_assignment(node)

    def _note_import(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self._aliases[alias.asname or top] = alias.name if alias.asname else top
                self.source.imports.add(top)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            self.source.imports.add(node.module.partition(".")[0])
            for alias in node.names:
                self._aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"

    def _note_assignment(self, node: ast.AST) -> None:
        """Follow `slim = tf.contrib.slim`, and remember names that hold a dimension."""
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            pairs = [(target, value)]
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                pairs = list(zip(target.elts, value.elts))
            for target, value in pairs:
                path = self._path(value)
                if isinstance(target, ast.Name) and path and path.startswith("tensorflow"):
                    self._aliases[target.id] = path
                elif self._is_shape(value) or self._is_dimension(value):
                    self._dimensions.update(_names(target))
        elif isinstance(node, ast.For | ast.comprehension) and self._is_shape(node.iter):
            self._dimensions.update(_names(node.target))

    def _is_shape(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript):
            return isinstance(node.slice, ast.Slice) and self._is_shape(node.value)
        if isinstance(node, ast.Call):
            called = getattr(node.func, "attr", "")
            return called == "get_shape" or called.startswith("with_rank")
        if isinstance(node, ast.Name):
            return node.id in self._dimensions or node.id.endswith("shape")
        return isinstance(node, ast.Attribute) and node.attr == "shape"

    def _is_dimension(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._dimensions
        return isinstance(node, ast.Subscript) and self._is_shape(node.value)

    def _path(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := self._path(node.value)):
            return f"{owner}.{node.attr}"
        return None

    def _add(self, path: str, node: ast.expr | ast.alias) -> None:
        call, imported = node if isinstance(node, ast.Call) else None, isinstance(node, ast.alias)
        self.source.uses.append(
            Use(
                path, node.lineno, call, self._guarded, imported, self._in_function, node.col_offset
            )
        )

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._add(alias.name, alias)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            self._add(imported_name(node, alias), alias)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> None:
        for child in [*getattr(node, "decorator_list", ()), node.args]:
            self.visit(child)
        outer = self._in_function, self._aliases
        # A parameter hides an import of the same name, such as `layers`.
        hidden = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} - {"tf"}
        self._in_function = True
        self._aliases = {name: path for name, path in self._aliases.items() if name not in hidden}
        for child in node.body if isinstance(node.body, list) else [node.body]:
            self.visit(child)
        self._in_function, self._aliases = outer

    visit_Lambda = visit_FunctionDef

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if path := self._path(node):
            self._add(path, node)
            return
        if not self._guarded and node.attr == "value" and self._is_dimension(node.value):
            self.source.dimension_line = self.source.dimension_line or node.lineno
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        if path := self._path(node.func):
            self._add(path, node)
        else:
            method = getattr(node.func, "attr", "")
            if method:
                self.source.methods.append((method, node.lineno))
            if method in ("make_one_shot_iterator", "make_initializable_iterator"):
                self.source.iterator_line = self.source.iterator_line or node.lineno
            self.visit(node.func)
        for argument in [*node.args, *node.keywords]:
            self.visit(argument)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        if self._in_function:  # from here on, the name means what this function gave it
            for name in (each.id for each in node.targets if isinstance(each, ast.Name)):
                path = self._path(node.value)
                if path and path.startswith("tensorflow"):
                    self._aliases[name] = path
                elif name != "tf":
                    self._aliases.pop(name, None)

    def visit_Try(self, node: ast.Try) -> None:
        caught = " ".join(ast.unparse(h.type) if h.type else "Import" for h in node.handlers)
        self._visit_guarded(node, any(word in caught for word in ("Import", "Module", "Attribute")))

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        test = ast.unparse(node.test).lower()
        self._visit_guarded(node, any(word in test for word in ("version", "hasattr(tf", "tf2")))

    visit_IfExp = visit_If

    def _visit_guarded(self, node: ast.AST, guards: bool) -> None:
        outer, self._guarded = self._guarded, self._guarded or guards
        self.generic_visit(node)
        self._guarded = outer


def imported_name(node: ast.ImportFrom, alias: ast.alias) -> str:
    parts = [node.module, alias.name != "*" and alias.name]
    return "." * node.level + ".".join(part for part in parts if part)


def _names(target: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]


def _assigned(node: ast.AST) -> set[str]:
    return {name for target in getattr(node, "targets", ()) for name in _names(target)}

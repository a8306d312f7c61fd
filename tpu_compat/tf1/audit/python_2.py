"""Finds what only Python 2 had, in a file that Python 3 can parse."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from tpu_compat.tf1.audit.findings import Flaw, Problem

# Each old name, and what to write now.
_BUILTINS = {
    "StandardError": "Exception",
    "apply": "function(*args)",
    "basestring": "str",
    "buffer": "memoryview",
    "cmp": "(a > b) - (a < b)",
    "execfile": "runpy.run_path",
    "file": "open",
    "intern": "sys.intern",
    "long": "int",
    "raw_input": "input",
    "reduce": "functools.reduce",
    "reload": "importlib.reload",
    "unichr": "chr",
    "unicode": "str",
    "xrange": "range",
}
MODULES = {
    "BaseHTTPServer": "http.server",
    "ConfigParser": "configparser",
    "HTMLParser": "html.parser",
    "Queue": "queue",
    "SimpleHTTPServer": "http.server",
    "SocketServer": "socketserver",
    "StringIO": "io",
    "Tkinter": "tkinter",
    "__builtin__": "builtins",
    "cPickle": "pickle",
    "cStringIO": "io",
    "commands": "subprocess",
    "cookielib": "http.cookiejar",
    "copy_reg": "copyreg",
    "httplib": "http.client",
    "md5": "hashlib",
    "sets": "the built-in set",
    "thread": "threading",
    "urllib2": "urllib.request",
    "urlparse": "urllib.parse",
}
_MEMBERS = {
    **{f"itertools.i{name}": name for name in ("filter", "map", "zip")},
    "itertools.ifilterfalse": "itertools.filterfalse",
    "itertools.izip_longest": "itertools.zip_longest",
    "os.getcwdu": "os.getcwd",
    **{f"string.{name}": f"string.ascii_{name}" for name in ("letters", "lowercase", "uppercase")},
    "string.maketrans": "str.maketrans",
    "sys.maxint": "sys.maxsize",
    "sys.setdefaultencoding": "nothing: UTF-8 is the default",
    **{f"urllib.{name}": f"urllib.request.{name}" for name in ("urlopen", "urlretrieve")},
    **{f"urllib.{name}": f"urllib.parse.{name}" for name in ("quote", "unquote", "urlencode")},
}
_METHODS = {
    "has_key": "`key in mapping`",
    **{f"{old}{new}": new for old in ("iter", "view") for new in ("items", "keys", "values")},
}
_VERSION_TEST = re.compile(r"(?i)py(thon)?_?[23]|version|hasattr")


def advice(name: str, successor: str) -> str:
    return f"{name} is Python 2's. Use {successor}."


def flaws(tree: ast.Module, is_own_module: Callable[[str], bool]) -> list[Flaw]:
    finder = _Finder(tree, is_own_module)
    finder.visit(tree)
    return finder.flaws


class _Finder(ast.NodeVisitor):
    """Passes over code that asks for Python's version first, or catches the error."""

    def __init__(self, tree: ast.Module, is_own_module: Callable[[str], bool]) -> None:
        self.flaws: list[Flaw] = []
        self._is_own_module = is_own_module
        self._caught = ""
        self._bound: set[str] = set()
        self._imported: set[str] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.alias):
                self._imported.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                self._bound.add(node.id)
            elif isinstance(node, ast.arg):
                self._bound.add(node.arg)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
                self._bound.add(node.name or "")

    def _add(
        self, node: ast.expr | ast.alias, name: str, successor: str, raises: type[Exception]
    ) -> None:
        if raises.__name__ not in self._caught and "bare" not in self._caught:
            # A star import may bring a name of its own.
            unsure = raises is NameError and "*" in self._imported
            problem = Problem("warning" if unsure else "error", advice(name, successor), raises)
            self.flaws.append(Flaw(node.lineno, node.col_offset, name, problem))

    def visit_Name(self, node: ast.Name) -> None:
        if node.id in _BUILTINS and node.id not in self._bound and node.id not in self._imported:
            self._add(node, node.id, _BUILTINS[node.id], NameError)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        owner = getattr(node.value, "id", None)
        if owner in self._imported:  # six.iteritems is sound
            if (name := f"{owner}.{node.attr}") in _MEMBERS and owner not in self._bound:
                self._add(node, name, _MEMBERS[name], AttributeError)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        method = getattr(node.func, "attr", "")
        # A dict's take no argument but has_key's key. Those of six and its like take the dict.
        if method in _METHODS and len(node.args) == (method == "has_key"):
            if method not in self._bound:
                self._add(node, f"dict.{method}", _METHODS[method], AttributeError)
        self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._check_module(alias, alias.name)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names if not node.level else ():
            if (name := f"{node.module}.{alias.name}") in _MEMBERS:
                self._add(alias, name, _MEMBERS[name], ImportError)
            self._check_module(alias, str(node.module))

    def _check_module(self, alias: ast.alias, name: str) -> None:
        if name in MODULES and not self._is_own_module(name):
            self._add(alias, name, MODULES[name], ImportError)

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        if not _asks_version(node):
            self.generic_visit(node)

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        if not _VERSION_TEST.search(ast.unparse(node.values[0])):
            self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        for statement in node.body:
            self.visit(statement)
            if isinstance(statement, ast.If) and _asks_version(statement):
                if isinstance(statement.body[-1], ast.Return):
                    break  # the rest is for the other version

    def visit_Try(self, node: ast.Try) -> None:
        outer = self._caught
        for handler in node.handlers:
            self._caught += ast.unparse(handler.type) if handler.type else "bare"
        # Around a whole program, `except:` is no sign that its author thought of Python 3.
        if len(node.body) > 3:
            self._caught = outer
        self._caught = self._caught.replace("ModuleNotFound", "Import")
        for statement in node.body:
            self.visit(statement)
        self._caught = outer
        # A handler is where the other version's names are tried.
        for statement in [*node.orelse, *node.finalbody]:
            self.visit(statement)


def _asks_version(node: ast.If | ast.IfExp) -> bool:
    return bool(_VERSION_TEST.search(ast.unparse(node.test)))

"""A notebook's cells as one Python module: to read, or to run where there is no IPython."""

from __future__ import annotations

import ast
import bisect
import dataclasses
import re
import shlex
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_compat.notebooks import commands
from tpu_compat.notebooks.reading import Cell

# These run the Python that follows them.
_WRAPPERS = {"time", "timeit", "capture", "prun"}
# These change nothing that a model computes.
_COSMETIC = set(
    "aimport autoreload conda config load_ext ls matplotlib pinfo pinfo2 pip pwd reload_ext "
    "tensorboard tensorflow_version html markdown javascript".split()
)


class Magic(NamedTuple):
    """A line or cell that is IPython's and not Python. `!command` has the name "system"."""

    name: str
    argument: str
    body: str
    line: int


@dataclasses.dataclass
class Program:
    """The cells, one after the other. Lines are counted through all of them."""

    cells: Sequence[Cell]
    tree: ast.Module = dataclasses.field(default_factory=lambda: ast.Module([], []))
    magics: list[Magic] = dataclasses.field(default_factory=list)
    errors: list[tuple[int, str]] = dataclasses.field(default_factory=list)  # line and cause
    written: list[ast.stmt] = dataclasses.field(default_factory=list)  # by %%writefile, as Python
    starts: list[int] = dataclasses.field(default_factory=list)  # the lines before each cell

    def locate(self, line: int) -> tuple[int, int]:
        """A cell's number, and the line within it."""
        index = max(bisect.bisect_left(self.starts, line) - 1, 0)
        return self.cells[index].number, line - self.starts[index]

    def place(self, line: int) -> str:
        number, within = self.locate(line)
        return f"line {within} of cell {number}"

    @property
    def dialect(self) -> str | None:
        """What its first %tensorflow_version says."""
        asked = (each.argument for each in self.magics if each.name == "tensorflow_version")
        return next(filter(None, map(commands.dialect_of, asked)), None)


def program(cells: Sequence[Cell]) -> Program:
    whole, start = Program(cells), 0
    bound: set[str] = set()
    for cell in cells:
        whole.starts.append(start)
        statements = _Unwrapper(whole).statements(_spelt_out(cell.text, bound), start)
        whole.tree.body += statements
        bound.update(*(_bound_by(node) for each in statements for node in ast.walk(each)))
        start += cell.text.count("\n") + 1
    return whole


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id] * isinstance(node.ctx, ast.Store)
    return [getattr(node, "asname", None) or getattr(node, "name", None) or ""]


def _spelt_out(text: str, bound: Collection[str]) -> str:
    """In a cell of one line, IPython supplies the `%` of a magic that no variable hides."""
    from IPython.core import alias, magics
    from IPython.core.splitinput import LineInfo

    known = {name for name, _ in alias.default_aliases()} | {"tensorflow_version"}
    for name in dir(magics):
        known.update((getattr(getattr(magics, name), "magics", None) or {}).get("line", ()))
    line = LineInfo(text.strip())
    is_bare = line.ifun in known and line.ifun not in bound and not line.esc
    if "\n" in text.strip() or not is_bare or line.the_rest.startswith(("=", ",")):
        return text
    return text.replace(line.ifun, f"%{line.ifun}", 1)


class _Unwrapper(ast.NodeTransformer):
    """Lists the magics, and puts in place of `%%time` and its like the code that they run."""

    def __init__(self, whole: Program) -> None:
        self._whole = whole

    def statements(self, text: str, start: int) -> list[ast.stmt]:
        from IPython.core.inputtransformer2 import TransformerManager

        first = start + Cell(0, text).blank_lines
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(TransformerManager().transform_cell(_joined(text)))
        except (SyntaxError, ValueError) as error:
            line = min(first + (getattr(error, "lineno", 1) or 1), start + text.count("\n") + 1)
            self._whole.errors.append((line, str(getattr(error, "msg", error))))
            return []
        return self.visit(ast.increment_lineno(tree, first)).body

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        magic = _magic(node.value)
        if magic is None:
            return node
        if magic.name in _WRAPPERS and magic.body:
            return self.statements(magic.body, magic.line) or node
        if magic.name == "time":
            return self.statements(magic.argument, magic.line - 1) or node
        self._whole.magics.append(magic)
        if magic.name == "writefile" and magic.argument.strip().endswith(".py"):
            aside = _Unwrapper(Program([]))  # a part that is appended need not parse alone
            self._whole.written += aside.statements(magic.body, magic.line)
        return node


def _joined(text: str) -> str:
    """Put a continued command on one line, as IPython would, but keep the later lines' numbers."""

    def join(found: re.Match[str]) -> str:
        return found[0].replace("\\\n", " ") + "\n" * found[0].count("\n")

    return re.sub(r"^[ \t]*[!%](?:.*\\\n)+.*", join, text, flags=re.M)


def _magic(node: ast.AST) -> Magic | None:
    """IPython turns each into a call of a method of get_ipython()."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    words = [each.value for each in node.args if isinstance(each, ast.Constant)]
    if ast.unparse(node.func.value) != "get_ipython()" or len(words) != len(node.args):
        return None
    if node.func.attr not in ("run_line_magic", "run_cell_magic"):
        words.insert(0, node.func.attr)
    name, argument, body = [*map(str, words), "", "", ""][:3]
    return Magic(name, argument, body, node.lineno)


def script(cells: Sequence[Cell], path: Path) -> str:
    """A script that does what the cells do. It stops at a magic that only IPython can run."""
    whole = program(cells)
    folder = str(path.resolve().parent)
    parts = [
        f"import os, sys\nos.chdir({folder!r})\nsys.path[:1] = [{folder!r}, '']\ndisplay = print",
        "os.environ.setdefault('MPLBACKEND', 'agg')",
    ]
    rewriter = _WithoutIPython(whole)
    by_cell: dict[int, list[str]] = {}
    broken = whole.errors[0][0] if whole.errors else None
    for statement in whole.tree.body:
        if broken and statement.lineno > broken:
            break
        by_cell.setdefault(whole.locate(statement.lineno)[0], []).extend(
            [f"# {whole.place(statement.lineno)}", ast.unparse(rewriter.visit(statement))]
        )
    for cell in cells:
        text = "\n".join(by_cell.get(cell.number, ()))
        if text and cell.may_raise:
            caught = ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])
            text = ast.unparse(ast.Try(ast.parse(text).body, [caught], [], []))
        parts.append(text)
    if broken:
        parts.append(_stop(f"Python cannot read {whole.place(broken)}: {whole.errors[0][1]}"))
    return "\n".join(parts) + "\n"


class _WithoutIPython(ast.NodeTransformer):
    """Writes the common magics in plain Python."""

    def __init__(self, whole: Program) -> None:
        self._whole = whole

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        # Any cell may begin with one, and a script has only one beginning.
        return ast.Pass() if node.module == "__future__" else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        magic = _magic(node)
        if magic is None:
            return self.generic_visit(node)
        refusal = _stop(
            f"The {magic.name!r} command on {self._whole.place(magic.line)} needs IPython, which "
            "the reference's environment does not use. Write that line in plain Python."
        )
        return ast.parse(_in_python(magic) or refusal, mode="eval").body


def _in_python(magic: Magic) -> str | None:
    name, argument, body, _ = magic
    argument = argument.strip()
    if name in _COSMETIC:
        return "None"
    if name in ("cat", "cp", "mv", "rm", "rmdir", "mkdir"):  # IPython's aliases
        name, argument = "system", f"{name} {argument}"
    if name in ("system", "bash", "sh"):
        argument = commands.without_installs(body or argument)
    if not body and re.search(r"[${]", argument):
        return None  # IPython fills in Python's variables
    os = "__import__('os')"
    if name == "bash":
        return f"__import__('subprocess').run(['bash', '-c', {argument!r}], check=True)"
    if name in ("system", "sh"):
        return f"{os}.system({argument!r})"
    if name == "env" and len(pair := re.split(r"\s*=\s*|\s+", argument, maxsplit=1)) == 2:
        return f"{os}.environ.update([{tuple(pair)!r}])"
    if name in ("cd", "writefile") and argument and not argument.startswith("-"):
        place = f"{os}.path.expanduser({' '.join(shlex.split(argument))!r})"
        write = f"__import__('pathlib').Path({place}).write_text({body!r}, 'utf-8')"
        return f"{os}.chdir({place})" if name == "cd" else write
    return None


def _stop(message: str) -> str:
    return f"__import__('sys').exit({message!r})"

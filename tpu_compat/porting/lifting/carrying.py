"""Carries a Python function over into the port, with what it refers to."""

from __future__ import annotations

import ast
import contextlib
import copy
import dis
import functools
import inspect
import logging
import os
import pathlib
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf2
from absl import flags

from tpu_compat.errors import ConversionError
from tpu_compat.porting.ir import constants, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.shared import SharedState, refusal
from tpu_compat.porting.tracing import authorship, statements
from tpu_compat.porting.tracing.authorship import AuthorsSource
from tpu_compat.porting.tracing.tracer import AUTOGRAPH

# Data that is longer than this when written out goes into a file.
_LONGEST = 400
_MOST_IN_JSON = 64  # numbers of an array. A larger one goes into arrays.npz
_OPENS = re.compile(r"(open|GFile|Path|path\.join|listdir|load|loadtxt|genfromtxt|read_csv)$")
# What each module of a port imports anyway, if it uses it.
_OWN_IMPORTS = {
    "numpy": "np",
    **{name: name for name in "functools glob itertools json math os sys time".split()},
}
_ADVICE = (
    "Move it to a module's top level, where the port can import it, or have it use plain data."
)


class Carrier:
    """Adds definitions to `shared.carried`, each after those that it uses."""

    def __init__(self, shared: SharedState, authors: AuthorsSource, place: Place) -> None:
        self._shared, self._authors, self._place = shared, authors, place

    def expression(self, function: Any, hint: str) -> ir.Expr:
        """A partial's arguments stand where it is used, so that settings can reach them."""
        if not isinstance(function, functools.partial):
            return ir.Name(self.callable(function, hint))
        inner, args = self.expression(function.func, hint), map(self._argument, function.args)
        keywords = tuple((name, self._argument(each)) for name, each in function.keywords.items())
        return ir.Invoke(ir.Name("functools.partial"), (inner, *args), keywords)

    def _argument(self, value: Any) -> ir.Expr:
        if isinstance(value, str) and is_path(value):
            return self._shared.file(value)
        return ir.Name(self.callable(value, "function") if callable(value) else self._data(value))

    def callable(self, function: Any, hint: str) -> str:
        """The name under which the port has it."""
        name = getattr(function, "__name__", hint)
        return self._bind(name if name.isidentifier() else hint, function, [])

    def _bind(self, wish: str, value: Any, attributes: list[str | None]) -> str:
        """`attributes`: the dotted attribute that each mention reads, or None for itself."""
        shared = self._shared
        in_part = (
            _is_settings(value, attributes) or inspect.ismodule(value) and _is_own_module(value)
        )
        key = id(value), tuple(sorted(map(str, attributes))) * in_part
        if key in shared.carried_objects:
            return shared.carried_objects[key][0]
        if value is pathlib.Path:
            return "Path"
        if inspect.ismodule(value):
            if own := _OWN_IMPORTS.get(value.__name__):
                return own
        taken = [name for name, _ in shared.carried_objects.values()]
        name = naming.fresh(wish, [*taken, *shared.reserved])
        shared.carried_objects[key] = name, value  # the value, so that its id stays its own
        try:
            text = self._definition(name, value, attributes)
        except ConversionError:
            del shared.carried_objects[key]
            raise
        for other, known in shared.carried.items():
            if known.replace(other, name, 1) == text and other.rstrip("_0123456789") == wish:
                shared.carried_objects[key] = other, value  # as another mode had it
                return other
        shared.carried[name] = text
        return name

    def _definition(self, name: str, value: Any, attributes: list[str | None]) -> str:
        if (
            inspect.ismodule(value)
            and _is_own_module(value)
            and attributes
            and None not in attributes
        ):
            # An import would lose what the script has put into it.
            with contextlib.suppress(ConversionError, AttributeError):
                used = _by_first(attributes).items()
                parts = [f"{k}={self._bind(k, getattr(value, k), rest)}" for k, rest in used]
                return f"{name} = types.SimpleNamespace({', '.join(parts)})"
        if inspect.ismodule(value):
            self._note_import(value.__name__, value.__name__)
            return f"import {value.__name__} as {name}".removesuffix(f" as {value.__name__}")
        if isinstance(value, types.FunctionType) and not authorship.is_installed(
            value.__code__.co_filename
        ):
            return self._function(name, value)
        if isinstance(value, functools.partial):
            inner = self.callable(value.func, f"{name}_with")
            words = [*map(self._data, value.args), f"**{self._written(value.keywords, self._data)}"]
            return f"{name} = functools.partial({inner}, {', '.join(words)})"
        if isinstance(value, np.random.RandomState):
            state = self._written(value.get_state())
            return f"{name} = np.random.RandomState()\n{name}.set_state({state})"
        if isinstance(value, logging.Logger):
            self._shared.carried.setdefault("logging", "import logging")
            return f"{name} = logging.getLogger({value.name!r})"
        if _is_settings(value, attributes):
            return f"{name} = {self._settings(name, value, attributes)}"
        if inspect.ismethod(value) and _is_own_object(value.__self__):
            return f"{name} = {self._bind('owner', value.__self__, [None])}.{value.__name__}"
        if _is_own_object(value):
            kind = self._bind(type(value).__name__, type(value), [None])
            entries = (f"{k!r}: {self._bind(k, v, [None])}" for k, v in vars(value).items())
            filled = f"\nvars({name}).update({{{', '.join(entries)}}})" * bool(vars(value))
            return f"{name} = object.__new__({kind}){filled}"
        if callable(value):
            return self._imported(name, value)
        return f"{name} = {self._data(value, name)}"

    def _settings(self, name: str, value: Any, attributes: list[str | None]) -> str:
        """Only what is read of it, however deep that lies."""
        if not _is_settings(value, attributes):
            return self._data(value, name)
        used = _by_first(attributes).items()
        fields = (f"{k}={self._settings(k, getattr(value, k), rest)}" for k, rest in used)
        return f"types.SimpleNamespace({', '.join(fields)})"

    def _imported(self, name: str, value: Any) -> str:
        module, own = getattr(value, "__module__", None), getattr(value, "__name__", "")
        if (
            not module
            or module == "__main__"
            or getattr(sys.modules.get(module), own, None) is not value
        ):
            raise refusal(self._place, f"Python in the input uses {value!r:.80}", _ADVICE)
        self._note_import(module, f"{own} from {module}")
        return f"from {module} import {own} as {name}".removesuffix(f" as {own}")

    def _note_import(self, module: str, what: str) -> None:
        if module.partition(".")[0] in ("tensorflow", "tf_keras", "tpu_compat", "__main__"):
            raise refusal(self._place, f"Python in the input uses {module}", "Use NumPy there.")
        if module.partition(".")[0] not in (*sys.stdlib_module_names, "numpy"):
            self._shared.leave(self._place, f"the port imports {what}, so keep that on its path")

    def _data(self, value: Any, name: str = "data") -> str:
        """Short data that the author wrote stays in the source, and other data goes into a file."""
        if isinstance(value, str | os.PathLike) and is_path(value, name):
            return self._path(value)
        if type(value) not in (list, tuple, dict, set, frozenset):
            return self._written(value)
        if len(value) <= _LONGEST and self._authors.has(value) and not _holds_arrays(value):
            if len(text := self._written(value)) <= _LONGEST:
                return text
        try:
            return f"load_data({self._shared.data(self._as_json(value), name)!r})"
        except TypeError:  # its parts may each have a way of their own
            return self._written(value, self._data)

    def _path(self, path: str | os.PathLike[str]) -> str:
        """The port runs from another folder."""
        placed = self._shared.file(os.fspath(path))
        if isinstance(placed, ir.Lit):
            text = self._text(str(placed.value) + os.sep * os.fspath(path).endswith(os.sep))
        else:
            text = f"data_file({ir.arguments(placed)[0].value!r})"  # type: ignore[attr-defined]
        return text if isinstance(path, str) else f"Path({text})"

    def _text(self, text: str) -> str:
        parts = self._authors.around_environment(text)
        return " + ".join(repr(e) if type(e) is str else f"os.environ[{e!r}]" for e in parts)

    def _as_json(self, value: Any) -> object:
        """In the form that load_data reads: each dict is one kind of value, under its name."""
        kind = type(value)
        if kind is list:
            return [*map(self._as_json, value)]
        if kind in (tuple, dict, set, frozenset, bytes):
            items = sorted(value, key=repr) if kind in (set, frozenset) else value
            return {kind.__name__: [*map(self._as_json, value.items() if kind is dict else items)]}
        if (
            isinstance(value, np.ndarray | np.generic)
            and (array := np.asarray(value)).dtype != object
        ):
            is_small = array.size <= _MOST_IN_JSON and array.dtype.kind in "biuf"
            if is_small and (array.ndim or isinstance(value, np.generic)):
                return {"array": [array.ravel().tolist(), array.dtype.name, [*array.shape]]}
            if isinstance(value, np.generic):
                return self._as_json(value.item())
            return {"stored": self._shared.array(array, "array")}
        value = os.path.abspath(value) if kind is str and is_path(value) else value
        if kind is str and (parts := self._authors.around_environment(value)) != [value]:
            return {"text": [{"environ": e} if type(e) is not str else e for e in parts]}
        if value is None or kind in (bool, int, float, str):
            return value
        raise TypeError(kind)

    def _written(self, value: Any, write: Callable[[Any], str] | None = None) -> str:
        write = write or self._written
        if isinstance(value, np.ndarray | np.generic) and np.asarray(value).dtype.kind != "O":
            array = np.asarray(value)
            is_small = array.size <= 16 and array.dtype.kind in "biu"
            if is_small and self._authors.has(array.tolist()):
                whole = f"np.array({array.tolist()!r}, {array.dtype.name!r}).reshape({array.shape})"
            else:
                whole = f"load_array({self._shared.array(array, 'array')!r})"
            return whole + "[()]" * isinstance(value, np.generic)
        if type(value) in (list, tuple):
            inner = ", ".join(map(write, value))
            return f"[{inner}]" if type(value) is list else f"({inner}{',' * (len(value) == 1)})"
        if type(value) in (set, frozenset):
            return f"{type(value).__name__}([{', '.join(sorted(map(write, value)))}])"
        if type(value) is dict:
            return "{" + ", ".join(f"{write(k)}: {write(v)}" for k, v in value.items()) + "}"
        if type(value) is str and value:
            return self._text(os.path.abspath(value) if is_path(value) else value)
        if value is None or type(value) in (bool, int, float, str, range):
            return constants.literal(value)
        if type(value) is bytes:
            return repr(value)
        raise refusal(
            self._place, f"Python in the input uses a {type(value).__name__} object", _ADVICE
        )

    def _function(self, name: str, function: types.FunctionType) -> str:
        node = copy.deepcopy(self._source(function))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        outer = {
            n: function.__globals__[n]
            for n in _globals(function.__code__)
            if n in function.__globals__
        }
        outer |= {each: cell.cell_contents for each, cell in cells.items()}
        mentioned = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        outer = {key: value for key, value in outer.items() if key in mentioned}
        if isinstance(node, ast.Lambda):
            node = ast.FunctionDef(name, node.args, [ast.Return(node.body)], [], lineno=0)
        node.name, node.decorator_list, node.returns = name, [], None
        node.args.defaults = [self._parsed(each) for each in function.__defaults__ or ()]
        given = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            self._parsed(given[a.arg]) if a.arg in given else None for a in node.args.kwonlyargs
        ]
        renamed = {each: self._outer_name(each, value, node) for each, value in outer.items()}
        node = _Renaming(renamed, set(cells)).visit(node)
        for call in [each for each in ast.walk(node) if isinstance(each, ast.Call) and each.args]:
            text = getattr(call.args[0], "value", None)
            if (
                _OPENS.search(ast.unparse(call.func))
                and isinstance(text, str)
                and is_path(text, "path")
            ):
                call.args[0] = ast.parse(self._path(text), mode="eval").body
        return ast.unparse(node)

    def _parsed(self, value: Any) -> ast.expr:
        return ast.parse(self._data(value), mode="eval").body

    def _outer_name(self, name: str, value: Any, node: ast.AST) -> str:
        inner = [n.value for n in ast.walk(node) if isinstance(n, ast.Attribute)]
        chains = [
            ast.unparse(n)
            for n in ast.walk(node)
            if isinstance(n, ast.Attribute) and n not in inner
        ]
        if inspect.ismodule(value) and value.__name__.startswith("tensorflow"):
            for chain in (each.split(".") for each in chains if each.startswith(f"{name}.")):
                if not _is_in_tf2(chain[1:]):
                    raise refusal(
                        self._place,
                        f"Python in the input calls TF1's {'.'.join(chain)}",
                        "Use TF2's name there.",
                    )
            return "tf"
        read = [each.partition(".")[2] for each in chains if re.fullmatch(rf"{name}(\.\w+)+", each)]
        mentions = sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(node))
        if type(value) is dict and len(keys := _keys_read(name, node)) == mentions:
            value = {key: item for key, item in value.items() if key in keys}
        return self._bind(name, value, [*read, *[None] * (mentions - len(read))])

    def _source(self, function: types.FunctionType) -> Any:
        code = function.__code__
        # Inside a mapped function it is AutoGraph's copy, which has only the name of the original.
        is_copy = AUTOGRAPH in code.co_filename
        file = function.__globals__.get("__file__", "") if is_copy else code.co_filename
        name = code.co_name.removeprefix("tf__") if is_copy else code.co_name
        found = [
            node
            for node in ast.walk(statements.tree_of(file))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "<lambda>") == name
            and (is_copy or _is_source_of(node, code))
        ]
        if len({ast.dump(node) for node in found}) != 1:
            advice = "Define it with def, on lines of its own, in a file."
            raise refusal(self._place, f"the source of {code.co_name} cannot be found", advice)
        return found[0]


class _Renaming(ast.NodeTransformer):
    """The variables of enclosing functions become the module's."""

    def __init__(self, names: dict[str, str], enclosed: set[str]) -> None:
        self._names, self._enclosed = names, enclosed

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._names.get(node.id, node.id), node.ctx)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(self._names.get(node.arg, node.arg))

    def visit_Global(self, node: ast.Global) -> ast.AST:
        return ast.Global([self._names.get(each, each) for each in node.names])

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        is_outer = self._enclosed.issuperset(node.names)
        return ast.Global([self._names[each] for each in node.names]) if is_outer else node


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: types.CodeType) -> bool:
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return first == code.co_firstlineno and {*_globals(code), *code.co_freevars} <= names


def _holds_arrays(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return any(isinstance(each, np.ndarray) for each in tf2.nest.flatten([*items]))


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (
        each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals(inner)


def _keys_read(name: str, function: ast.AST) -> list[object]:
    """The key of each `name["key"]` and `name.get("key")` that only reads."""
    keys: list[object] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            owner, key = node.value, node.slice
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "get" and node.args:
            owner, key = node.func.value, node.args[0]  # type: ignore[attr-defined]
        else:
            continue
        if getattr(owner, "id", "") == name and isinstance(key, ast.Constant):
            keys.append(key.value)
    return keys


def is_path(text: str | bytes | os.PathLike[str], name: str = "") -> bool:
    """Whether it names a file. A bare word may do so by chance, unless its own `name` says so."""
    word = os.fsdecode(text)
    says_so = re.search(r"\w[/.]\w|\w/$", word) or re.search(
        r"dir|path|file|folder|root", name, re.I
    )
    return bool(says_so or isinstance(text, os.PathLike)) and os.path.exists(word)


def _is_own_module(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return bool(file) and not authorship.is_installed(file or "")


def _is_own_object(value: Any) -> bool:
    """Of a class of the project's, which the port can import, and with all its state in attributes."""
    module = inspect.getmodule(type(value))
    is_plain = hasattr(value, "__dict__") and type(value).__new__ is object.__new__
    return is_plain and bool(module and _is_own_module(module))


def _is_settings(value: Any, attributes: list[str | None]) -> bool:
    """An object of which only data is read, such as parsed flags."""
    is_holder = isinstance(value, flags.FlagValues) or (
        hasattr(value, "__dict__") and not inspect.ismodule(value)
    )
    is_holder |= type(value).__name__ == "_FlagValuesWrapper"
    if not is_holder or not attributes or None in attributes:
        return False
    return not any(callable(getattr(value, each, len)) for each in _by_first(attributes))


def _by_first(attributes: list[str | None]) -> dict[str, list[str | None]]:
    """For each first attribute of the dotted ones: what is read of that in turn."""
    found: dict[str, list[str | None]] = {}
    for first, _, rest in (each.partition(".") for each in sorted(map(str, attributes))):
        found.setdefault(first, []).append(rest or None)
    return found


def _is_in_tf2(path: list[str]) -> bool:
    if not all(each.isidentifier() for each in path) or path[0] in (
        "compat",
        "contrib",
        "estimator",
        "keras",
    ):
        return False
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, tf2) is not None

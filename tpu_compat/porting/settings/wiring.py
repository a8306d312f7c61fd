"""Puts the settings in the place of the literals that they decide, and hands them down to there.

train.py reads them from FLAGS. In the other files each is an argument of the function or the class.
"""

from __future__ import annotations

import ast
import collections
import copy
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tpu_compat.porting.emit import modules
from tpu_compat.porting.ir import naming
from tpu_compat.porting.rehearsal.formulas import settings_in
from tpu_compat.porting.settings.literals import Draft, Module

_LIBRARIES = "import functools\nimport glob\nimport math\nimport os\n"


class Unwireable(Exception):
    """These settings decide something that is made as a module is imported."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names


def wire(
    draft: Draft,
    formulas: Mapping[int, str],
    defaults: Mapping[str, Any],
    constants: Mapping[str, Any],
    unwired: Collection[str],
    model_dir: Sequence[str],
    fixed: Sequence[str],
) -> None:
    """Rewrite the draft's files.

    Args:
      formulas: for some literals, by their numbers. They have settings, and `constants`.
      defaults: of the settings that are offered.
      unwired: settings that Model must not take, since they would change only a part of it.
      model_dir: the script's names for that flag.
      fixed: its flags that train.py refuses.
    """
    wiring = _Wiring(draft, defaults, constants)
    literals = [node for module in draft.modules.values() for node, _ in module.literals]
    left = wiring.take_models_own({literals[at]: each for at, each in formulas.items()}, unwired)
    for node, formula in left.items():
        wiring.replace(node, wiring.written(formula, node))
    flags = next(
        each
        for each in ast.walk(draft.modules["train"].tree)
        if _is_call(each, "argparse.Namespace")
    )
    wiring.pass_to(flags, {name: repr(value) for name, value in defaults.items()})
    parsing = next(
        each for each in ast.walk(draft.modules["train"].tree) if _is_call(each, "loop.parse_flags")
    )
    names = {
        "model_dir": [e for e in model_dir if e != "model_dir"],
        "fixed": [e for e in fixed if e.isidentifier()],
    }
    wiring.pass_to(parsing, {key: _as_list(each) for key, each in names.items() if each})
    for name, text in wiring.texts().items():
        (draft.folder / f"{name}.py").write_text(text, "utf-8")


def _as_list(names: Sequence[str]) -> str:
    """The formatter would give each of many a line."""
    lines = textwrap.wrap(" ".join(names), 80)
    return f"({' '.join(repr(f'{each} ') for each in lines)}).split()" if names[4:] else repr(names)


def _is_call(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == name


class _Wiring:
    """Collects edits of the text, so that its comments stay."""

    def __init__(
        self, draft: Draft, defaults: Mapping[str, Any], constants: Mapping[str, Any]
    ) -> None:
        self._modules, self._defaults, self._constants = draft.modules, defaults, constants
        self._parents: dict[ast.AST, ast.AST] = {}
        self._homes: dict[ast.AST, str] = {}
        for name, module in draft.modules.items():
            for node in ast.walk(module.tree):
                self._homes[node] = name
                self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
        self._replaced: dict[ast.AST, str] = {}
        self._keywords: dict[ast.AST, dict[str, str]] = collections.defaultdict(
            dict
        )  # of a call, or of a function's name
        self._heads: dict[ast.FunctionDef, ast.arguments] = {}
        self._after: dict[ast.stmt, list[str]] = collections.defaultdict(list)
        self._names: dict[tuple[ast.AST, str], str] = {}  # what a definition calls a setting
        self._kept: dict[tuple[ast.AST, str], str] = {}

    def replace(self, node: ast.AST, text: str) -> None:
        self._replaced[node] = (
            f"({text})"
            if isinstance(ast.parse(text, mode="eval").body, ast.BinOp)
            and isinstance(self._parents[node], ast.BinOp | ast.UnaryOp | ast.Attribute)
            else text
        )

    def pass_to(self, node: ast.AST, keywords: Mapping[str, str]) -> None:
        self._keywords[node].update(keywords)

    def written(self, formula: str, place: ast.AST) -> str:
        tree = ast.parse(formula, mode="eval")
        names = settings_in(tree.body)
        for each in (e for e in ast.walk(tree) if isinstance(e, ast.Name) and e.id in names):
            each.id = (
                self._setting(each.id, place)
                if each.id in self._defaults
                else repr(self._constants[each.id])
            )
        return ast.unparse(tree)

    def take_models_own(
        self, formulas: Mapping[ast.AST, str], unwired: Collection[str]
    ) -> dict[ast.AST, str]:
        """Deal with the defaults of Model's arguments, and return the other literals."""
        classes = {
            each.name: each
            for each in self._modules["model"].tree.body
            if isinstance(each, ast.ClassDef)
        }
        root, left = classes["Model"], dict(formulas)
        init, [(_, call)] = _constructor(root), self._uses(root)
        given = init.args.args[-len(init.args.defaults) :] if init.args.defaults else []
        own: list[tuple[str, Any, Any]] = [
            (arg.arg, value, None) for arg, value in zip(given, init.args.defaults)
        ]
        fields = [
            each
            for each in getattr(classes.get("Config"), "body", ())
            if isinstance(each, ast.AnnAssign)
        ]
        own += [(ast.unparse(each.target), each.value, each) for each in fields]
        derived = []
        for name, value, field in sorted(own, key=lambda each: formulas.get(each[1]) != each[0]):
            formula = left.pop(value, None)
            if formula in self._defaults and (root, formula) not in self._names:
                self._names[root, str(formula)] = f"config.{name}" if field else name
            elif formula and not field or name in unwired and not formula:
                derived.append((name, value, field, formula))
                continue
            if formula:
                self.pass_to(call, {name: self.written(formula, call)})
        for name, value, field, formula in derived:
            if field:  # without a type it is no argument
                self._replaced[field] = f"{name} = {ast.unparse(value)}"
                continue
            head = self._head(init)
            at = [arg.arg for arg in head.args].index(name)
            del head.defaults[at - len(head.args)], head.args[at]
            self._after[init.body[0]].insert(
                0,
                f"{name} = {self.written(formula, init.body[0]) if formula else ast.unparse(value)}",
            )
        return left

    def _setting(self, name: str, place: ast.AST) -> str:
        """How it is read there."""
        chain = [place]
        while chain[-1] in self._parents:
            chain.append(self._parents[chain[-1]])
        top, method = chain[-2], chain[max(-3, -len(chain))]
        function = method if isinstance(top, ast.ClassDef) else top
        if not isinstance(function, ast.FunctionDef) or function.args in chain:
            raise Unwireable([name])
        if self._homes[place] == "train":
            return f"FLAGS.{name}"
        assert isinstance(top, ast.FunctionDef | ast.ClassDef)
        own = self._names.get((top, name)) or self._add_argument(top, name)
        if function is top or function.name == "__init__":
            return own
        if (top, name) not in self._kept:
            init, word = _constructor(top), own.removeprefix("config.")
            line = f"self.{word} = {own}"
            if line not in map(ast.unparse, init.body):
                word = naming.fresh(
                    word, {e.attr for e in ast.walk(top) if isinstance(e, ast.Attribute)}
                )
                self._after[init.body[own != word and own.startswith("config.")]].append(
                    f"self.{word} = {own}"
                )
            self._kept[top, name] = f"self.{word}"
        return self._kept[top, name]

    def _add_argument(self, top: ast.FunctionDef | ast.ClassDef, setting: str) -> str:
        taken = {
            getattr(e, "id", None) or getattr(e, "arg", "")
            for e in ast.walk(top)
            if isinstance(e, ast.Name | ast.arg)
        }
        name = self._names[top, setting] = naming.fresh(
            setting, {*taken, "name", "trainable", "dtype"}
        )
        head, uses = self._head(_constructor(top)), self._uses(top)
        is_entry = (
            top.name == "Model" or any(self._homes[use] == "train" for use, _ in uses) or not uses
        )
        head.args.append(ast.arg(name))
        if is_entry or head.defaults:
            head.defaults.append(ast.Constant(self._defaults[setting]))
        for use, call in uses:
            self.pass_to(call or use, {name: self._setting(setting, use)})
        return name

    def _head(self, function: ast.FunctionDef) -> ast.arguments:
        return self._heads.setdefault(function, copy.deepcopy(function.args))

    def _uses(self, top: ast.FunctionDef | ast.ClassDef) -> list[tuple[ast.AST, Any]]:
        """Each mention, with the call of it, unless it is only handed on."""
        home = self._homes[top]
        outside = top.name if home == "model" else f"{home}.{top.name}"
        found: list[ast.AST] = [
            e for e in ast.walk(self._modules[home].tree) if getattr(e, "id", "") == top.name
        ]
        names = (
            e
            for e in ast.walk(self._modules["train"].tree)
            if isinstance(e, ast.Name | ast.Attribute)
        )
        found += [
            each
            for each in names
            if ast.unparse(each) == outside and (home != "model" or outside == "build_model")
        ]
        return [
            (e, self._parents[e] if getattr(self._parents[e], "func", None) is e else None)
            for e in found
        ]

    def texts(self) -> dict[str, str]:
        edits: dict[str, list[tuple[int, int, str]]] = collections.defaultdict(list)

        def edit(node: Any, text: str, start: Any = None, end: Any = None) -> None:
            module = self._modules[self._homes[node]]
            span = (
                start or (node.lineno, node.col_offset),
                end or (node.end_lineno, node.end_col_offset),
            )
            edits[self._homes[node]].append(
                (_offset(module, *span[0]), _offset(module, *span[1]), text)
            )

        node: Any
        for node, text in self._replaced.items():
            edit(node, text)
        for node, keywords in (each for each in self._keywords.items() if each[1]):
            words = ", ".join(f"{key}={text}" for key, text in keywords.items())
            if not isinstance(node, ast.Call):
                edit(node, f"functools.partial({ast.unparse(node)}, {words})")
                continue
            given: list[Any] = [*node.args, *node.keywords]
            ends = [(each.end_lineno, each.end_col_offset) for each in given]
            at: Any = max(ends, default=(node.end_lineno, (node.end_col_offset or 0) - 1))
            edit(node, ", " * bool(ends) + words, at, at)
        for function, head in self._heads.items():
            first = function.body[0]
            text = f"def {function.name}({ast.unparse(head)}):\n{' ' * first.col_offset}"
            edit(function, text, end=(first.lineno, first.col_offset))
        for statement, lines in self._after.items():
            at = statement.end_lineno, statement.end_col_offset
            edit(
                statement,
                "".join(f"\n{' ' * statement.col_offset}{each}" for each in lines),
                at,
                at,
            )
        for module in self._modules.values():
            used = {
                getattr(node, "id", "") for node, _ in module.literals if node not in self._replaced
            }
            for name in module.constants.keys() - used:
                each = module.constants[name]
                edit(each, "", end=((each.end_lineno or 0) + 1, 0))
        return {name: _edited(self._modules[name], own) for name, own in edits.items()}


def _constructor(top: ast.AST) -> ast.FunctionDef:
    inner = (each for each in ast.walk(top) if isinstance(each, ast.FunctionDef))
    return (
        top if isinstance(top, ast.FunctionDef) else next(e for e in inner if e.name == "__init__")
    )


def _offset(module: Module, line: int, column: int) -> int:
    return sum(map(len, module.text.encode().splitlines(keepends=True)[: line - 1])) + column


def _edited(module: Module, edits: list[tuple[int, int, str]]) -> str:
    start = _offset(module, module.tree.body[1].lineno, 0)  # below the docstring
    text = module.text.encode()
    for first, end, new in sorted([(start, start, _LIBRARIES), *edits], reverse=True):
        text = text[:first] + new.encode() + text[end:]
    return modules.formatted(text.decode())

"""Shortens the constructors of a deep model: one Config for its settings, and functions for like layers."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

from tpu_compat.porting.code import naming
from tpu_compat.porting.code.expressions import (
    Code,
    Expr,
    Invoke,
    Lit,
    invoke,
    rewrite,
    rewrite_block,
    walk,
)
from tpu_compat.porting.shaping.classes import Definition

CONFIG = Code("config")
# A class with so many of the model's settings, and no other, takes them in one object.
_MANY_SETTINGS = 3
# So many layers with one kind of initialiser get a function that makes them.
_MANY_LAYERS = 4


def _calls(definition: Definition) -> Iterator[Invoke]:
    made = (expr for each in definition.constructors for expr in walk(each))
    return (expr for expr in made if isinstance(expr, Invoke))


def _passed_down(definitions: Sequence[Definition]) -> dict[str, dict[str, str]]:
    """For each class, the arguments that are always one of the model's own, with that one's name."""
    *inner, root = definitions
    settings = {root.name: {name: name for name in root.arguments}}
    for definition in reversed(inner):
        given = collections.defaultdict(set)
        for owner in definitions:
            for call in (each for each in _calls(owner) if each.callee == Code(definition.name)):
                for name, value in call.keywords:
                    given[name].add(settings[owner.name].get(getattr(value, "template", "")))
        settings[definition.name] = {
            name: first for name, (first, *others) in given.items() if first and not others
        }
    return settings


def gather(definitions: Sequence[Definition]) -> None:
    """Sets `settings` in the definitions that are to take a Config."""
    passed = _passed_down(definitions)
    takers: dict[Expr, Mapping[str, str]] = {}
    for definition in definitions:
        own = passed[definition.name]
        hands_on = any(call.callee in takers for call in _calls(definition))
        has_many = len(own) >= _MANY_SETTINGS and len(own) == len(definition.arguments)
        if hands_on or (has_many and definition is not definitions[-1]):
            definition.settings = takers[Code(definition.name)] = own
            change = functools.partial(_through_config, own, takers)
            definition.constructors = [rewrite(each, change) for each in definition.constructors]
            if len(own.keys() & definition.kept) > 1:
                _keep_whole(definition, own)


def _keep_whole(definition: Definition, own: Mapping[str, str]) -> None:
    fields: dict[Expr, Expr] = {Code(f"self.{a}"): Code(f"self.config.{b}") for a, b in own.items()}

    def change(expr: Expr) -> Expr:
        return fields.get(expr, expr) if isinstance(expr, Code) and not expr.args else expr

    rewrite_block(definition.unit.block, change)
    definition.constructors = [rewrite(each, change) for each in definition.constructors]
    definition.kept = ["config", *(name for name in definition.kept if name not in own)]


def _through_config(
    own: Mapping[str, str], takers: Mapping[Expr, Mapping[str, str]], expr: Expr
) -> Expr:
    if isinstance(expr, Code) and expr.template in own:
        return Code(f"config.{own[expr.template]}")
    if isinstance(expr, Invoke) and expr.callee in takers:
        rest = tuple(pair for pair in expr.keywords if pair[0] not in takers[expr.callee])
        return Invoke(expr.callee, (CONFIG,), rest)
    return expr


@dataclasses.dataclass(frozen=True)
class Factory:
    """A stock layer whose kernel has an initialiser with one argument."""

    layer: str
    initializer: str
    argument: str

    def lines(self, name: str) -> list[str]:
        size = "units" if self.layer.endswith("Dense") else "filters, kernel_size"
        return [
            f"def {name}({size}, {self.argument}, **kwargs):",
            '    """Layers cannot share an initialiser, which would give them all the same values."""',
            f"    initializer = {self.initializer}({self.argument}={self.argument})",
            f"    return {self.layer}({size}, kernel_initializer=initializer, **kwargs)",
        ]


def _factory_of(call: Expr) -> tuple[Factory, Expr] | None:
    if not isinstance(call, Invoke) or not isinstance(call.callee, Code):
        return None
    layer, first = call.callee.template, dict(call.keywords).get("kernel_initializer")
    if len(call.args) != (1 if layer.endswith(".Dense") else 2) or not isinstance(first, Invoke):
        return None
    if first.args or len(first.keywords) != 1 or not layer.startswith("keras.layers."):
        return None
    [(argument, value)] = first.keywords
    assert isinstance(first.callee, Code)
    value = Lit(value.value) if isinstance(value, Lit) else value
    return Factory(layer, first.callee.template, argument), value


def factor(definitions: Sequence[Definition], taken: Collection[str]) -> dict[Factory, str]:
    """The functions that the constructors call from now on, with their names."""
    found = (_factory_of(call) for each in definitions for call in _calls(each))
    counts = collections.Counter(each[0] for each in found if each)
    used = [*taken, *(name for each in definitions for name in (each.name, *each.arguments))]
    names: dict[Factory, str] = {}
    for factory in (each for each, count in counts.items() if count >= _MANY_LAYERS):
        wish = factory.layer.rpartition(".")[2].lower()
        names[factory] = naming.fresh(wish, [*used, *names.values()])

    def shortened(call: Expr) -> Expr:
        if not (made := _factory_of(call)) or made[0] not in names:
            return call
        assert isinstance(call, Invoke)
        rest = {name: value for name, value in call.keywords if name != "kernel_initializer"}
        return invoke(names[made[0]], *call.args, made[1], **rest)

    for definition in definitions:
        definition.constructors = [rewrite(each, shortened) for each in definition.constructors]
    return names

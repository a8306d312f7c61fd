"""Hands the settings of a deep model down in one Config, and not one by one."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Definition
from tpu_compat.porting.ir.program import Program

# A class with so many of the model's settings, and no other, takes them in one object.
_MANY_SETTINGS = 3


def _passed_down(definitions: Sequence[Definition]) -> dict[str, dict[str, str]]:
    """For each class, the arguments that are always one of the model's own, with that one's name."""
    *inner, root = definitions
    settings = {root.name: {name: name for name in root.arguments}}
    for definition in reversed(inner):
        given = collections.defaultdict(set)
        for owner in definitions:
            for call in (each for each in owner.calls() if each.callee == ir.Name(definition.name)):
                for name, value in call.keywords:
                    own = value.name if isinstance(value, ir.Argument) else ""
                    given[name].add(settings[owner.name].get(own))
        settings[definition.name] = {
            name: first for name, (first, *others) in given.items() if first and not others
        }
    return settings


def gather_config(program: Program) -> None:
    """Sets `settings` in the definitions that are to take a Config."""
    definitions = program.classes.definitions
    passed = _passed_down(definitions)
    takers: dict[ir.Expr, Mapping[str, str]] = {}
    for definition in definitions:
        own = passed[definition.name]
        hands_on = any(call.callee in takers for call in definition.calls())
        has_many = len(own) >= _MANY_SETTINGS and len(own) == len(definition.arguments)
        if hands_on or (has_many and definition is not definitions[-1]):
            definition.settings = takers[ir.Name(definition.name)] = own
            change = functools.partial(_through_config, own, takers)
            definition.constructors = [ir.rewrite(each, change) for each in definition.constructors]
            if len(own.keys() & definition.kept) > 1:
                _keep_whole(definition, own)


def _keep_whole(definition: Definition, own: Mapping[str, str]) -> None:
    def change(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Argument) and expr.in_method and expr.name in own:
            return ir.Argument(own[expr.name], in_method=True, in_config=True)
        return expr

    ir.rewrite_block(definition.unit.block, change)
    definition.constructors = [ir.rewrite(each, change) for each in definition.constructors]
    definition.kept = ["config", *(name for name in definition.kept if name not in own)]


def _through_config(
    own: Mapping[str, str], takers: Mapping[ir.Expr, Mapping[str, str]], expr: ir.Expr
) -> ir.Expr:
    if isinstance(expr, ir.Argument) and not expr.in_method and expr.name in own:
        return ir.Argument(own[expr.name], in_config=True)
    if isinstance(expr, ir.Invoke) and expr.callee in takers:
        rest = tuple(pair for pair in expr.keywords if pair[0] not in takers[expr.callee])
        return ir.Invoke(expr.callee, (ir.Name("config"),), rest)
    return expr

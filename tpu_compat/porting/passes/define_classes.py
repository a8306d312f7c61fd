"""Makes one class of all units that differ only in their numbers, which become its arguments."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator

from tpu_compat.porting.ir import modes, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Classes, Definition, Held, Unit, items_of
from tpu_compat.porting.ir.origins import Bound, Extent, Formula, Setting, Source
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.types import is_surely_tensor
from tpu_compat.porting.passes import attributes, repetition

# Keras's defaults, by the attribute that holds a weight.
_INITIALIZERS = {
    "kernel": "glorot_uniform",
    "bias": "zeros",
    "embeddings": "uniform",
    "gamma": "ones",
    "beta": "zeros",
    "moving_mean": "zeros",
    "moving_variance": "ones",
}


@dataclasses.dataclass(frozen=True)
class _Handed(ir.Expr):
    """In a formula: a number that the unit is handed."""

    name: str
    given: ir.Lit = dataclasses.field(compare=False)


def define_classes(program: Program) -> None:
    """Leaves program.classes.definitions. A row of like calls becomes a loop on the way."""
    _Definer(program.classes).define_all()


class _Definer:
    """Goes from the innermost units outward."""

    def __init__(self, classes: Classes) -> None:
        self._classes, self._shared = classes, classes.shared
        self._units, self._root = classes.units, classes.root

    def define_all(self) -> None:
        units = self._units
        levels = collections.defaultdict(list)
        heights: dict[ir.Member, int] = {}
        for member, unit in units.items():
            inner = (e.member for e in ir.walk_block(unit.block) if isinstance(e, ir.MemberRef))
            heights[member] = 1 + max((heights.get(each, 0) for each in inner), default=0)
            levels[heights[member]].append(unit)
        for height in sorted(levels):
            groups = collections.defaultdict(list)
            for unit in levels[height]:
                self._link(unit)
                repetition.roll(unit, {m: each.scope.passes for m, each in units.items()})
                constructors = [self._constructor(each) for each in unit.holds]
                groups[self._form(unit, constructors)].append((unit, constructors))
            for group in groups.values():
                self._define(group)

    def _link(self, unit: Unit) -> None:
        """Call the inner units as their definitions want."""

        def linked(expr: ir.Expr) -> ir.Expr:
            callee = expr.callee if isinstance(expr, ir.Invoke) else None
            if (
                not isinstance(callee, ir.MemberRef)
                or callee.member not in self._classes.definition_of
            ):
                return expr
            assert isinstance(expr, ir.Invoke)
            member, definition = callee.member, self._classes.definition_of[callee.member]
            flags = {name: ir.Flag(name) for name in definition.flags}
            if member.kind is ir.Kind.FUNCTION:
                return ir.invoke(definition.name, *expr.args, **member.options, **flags)
            named = dict([*zip(definition.inputs, expr.args)][definition.positional :])
            return ir.invoke(callee, *expr.args[: definition.positional], **named, **flags)

        ir.rewrite_block(unit.block, linked)

    def _constructor(self, held: Held) -> ir.Expr:
        if isinstance(held, str):
            return self._weight(held)
        if held.kind is ir.Kind.LIST:
            made = [self._constructor(each) for each in items_of(held)]
            if len(set(made)) == 1:
                return ir.invoke(ir.Primitive.REPEAT, made[0], held.args[0])
            return ir.listed(made)
        options = dict(held.options)
        for name, attribute in held.weights.items() if held.kind.is_layer else ():
            facts, word = self._shared.variables[name], attribute
            word = "depthwise" if "Depthwise" in held.callee and word == "kernel" else word
            if attribute in _INITIALIZERS and held.kind is not ir.Kind.CELL:
                first = self._initializer(name)
                options[f"{word}_initializer"] = (
                    dataclasses.replace(first, default=_INITIALIZERS[attribute])
                    if isinstance(first, ir.Lit)
                    else first
                )
            if facts.regularizer:
                options[f"{word}_regularizer"] = facts.regularizer
        return ir.invoke(
            held.callee,
            *held.args,
            **options,
            name=None if held.kind is ir.Kind.TABLE else ir.Primitive.OWN_NAME,
        )

    def _initializer(self, name: str) -> ir.Expr:
        facts = self._shared.variables[name]
        if facts.initializer is None:
            what = f"Keras has no initialiser like that of {name}. It starts from the checkpoint, or else at zero"
            self._shared.leave(facts.place, what)
        return facts.initializer or ir.Lit("zeros", "initializer")

    def _weight(self, name: str) -> ir.Expr:
        facts = self._shared.variables[name]
        return ir.invoke(
            "self.add_weight",
            shape=ir.tupled(facts.sizes),
            initializer=self._initializer(name),
            regularizer=facts.regularizer,
            dtype=None if facts.dtype == "float32" else ir.Const(facts.dtype),
            trainable=None if facts.trainable else ir.Const(False),
            name=ir.Primitive.OWN_NAME,
        )

    def _form(self, unit: Unit, constructors: list[ir.Expr]) -> Hashable:
        numbers: dict[ir.Node, int] = {}

        def form(expr: ir.Expr | None) -> Hashable:
            if isinstance(expr, ir.Lit):
                return isinstance(expr.value, str | bytes)
            if isinstance(expr, ir.Ref):
                return numbers.get(expr.node), expr.path
            if isinstance(expr, ir.Var | ir.MemberRef):
                steps = (
                    self._classes.route(
                        unit, expr.name if isinstance(expr, ir.Var) else expr.member
                    )
                    or []
                )
                return getattr(expr, "raw", None), *((at, more) for _, at, more in steps)
            if expr is None or not (ir.children(expr) or isinstance(expr, ir.Func)):
                return expr
            inner = of_block(expr.block) if isinstance(expr, ir.Func | ir.ForLoop) else None
            blank = None if inner else ir.outline_of(expr)
            return blank, inner, *map(form, ir.children(expr))

        def of_block(block: ir.Block) -> Hashable:
            nodes = [*block.params, *block.nodes]
            numbers.update({node: len(numbers) + at for at, node in enumerate(nodes)})
            return tuple((node.cases, form(node.code)) for node in nodes), form(block.result)

        return (
            unit is self._root,
            unit.scope.key,
            unit.cases,
            of_block(unit.block),
            *map(form, constructors),
        )

    def _formula(self, source: Source, unit: Unit) -> ir.Expr:
        if isinstance(source, Bound):
            is_handed = source.scope in unit.scope.chain()
            if not is_handed or (unit is self._root and type(source.given) is not Source):
                return self._formula(source.given, unit)
            outer = source.given if source.scope is unit.scope else source
            return _Handed(source.name, ir.Lit(source.value, source.name, outer))
        if isinstance(source, Setting):
            return _Handed(source.name, ir.Lit(source.value, source.name, source))
        if isinstance(source, Formula):
            return ir.formula(
                source.operation, [self._formula(each, unit) for each in source.parts]
            )
        behind = self._shared.setting_behind(source) if isinstance(source, Extent) else None
        return self._formula(behind, unit) if behind else ir.Lit(source.value)

    def _define(self, group: list[tuple[Unit, list[ir.Expr]]]) -> None:
        units = [unit for unit, _ in group]
        first, constructors = group[0]
        is_class = first.member.kind is ir.Kind.CLASS
        taken = [*self._shared.reserved, *(each.name for each in self._classes.definitions)]
        inputs: list[str] = []
        for param in first.block.params:
            inputs.append(
                naming.fresh(naming.suggested_name(ir.Ref(param), first.scope), [*taken, *inputs])
            )
        arguments = _Arguments([*taken, *inputs, *attributes.reserved(), "config", "settings"])
        columns = list(zip(*(_literals(unit.block, made) for unit, made in group)))
        formulas = [
            [
                self._formula(lit.source, unit) if lit.source else ir.Lit(lit.value)
                for lit, unit in zip(column, units)
            ]
            for column in columns
        ]
        authors = [arguments.for_formulas(each) for each in formulas]
        chosen = [each or arguments.for_values(column) for each, column in zip(authors, columns)]
        remaining, kept = iter(chosen), []

        def filler(in_method: bool) -> Callable[[ir.Expr], ir.Expr]:
            def spelled(expr: ir.Expr) -> ir.Expr:
                if not isinstance(expr, _Handed):
                    return expr
                kept.extend([expr.name] * in_method)
                return ir.Argument(expr.name, in_method)

            return lambda expr: (
                ir.rewrite(next(remaining), spelled) if isinstance(expr, ir.Lit) else expr
            )

        ir.rewrite_block(first.block, filler(is_class))
        constructors = [
            ir.rewrite(made, filler(isinstance(held, str)))
            for held, made in zip(first.holds, constructors)
        ]
        own = {name for held in first.holds for name in self._variables_of(held)}
        facts = self._shared.variables
        told = [facts[each].telling_name if isinstance(each, str) else each for each in first.holds]
        params = zip(*(unit.block.params for unit in units))
        are_tensors = [all(is_surely_tensor(each.type) for each in column) for column in params]
        definition = Definition(
            self._name(first, taken),
            first,
            {name: column[0] for name, column in arguments.columns.items()},
            [name for name in arguments.columns if name in kept],
            attributes.names_for(told, own, arguments.columns),
            constructors,
            inputs,
            1 + sum(1 for _ in itertools.takewhile(bool, are_tensors[1:])),
            modes.flags_in(first.block, first.cases),
        )
        self._classes.definitions.append(definition)
        for at, unit in enumerate(units):
            self._classes.definition_of[unit.member] = definition
            unit.member.callee = definition.name
            unit.member.options = {
                name: dataclasses.replace(column[at], default=ir.NO_DEFAULT)
                for name, column in arguments.columns.items()
            }

    def _variables_of(self, held: Held) -> Iterator[str]:
        if isinstance(held, str):
            yield held
        elif held in self._units or held.kind is ir.Kind.LIST:
            inner = self._units[held].holds if held in self._units else items_of(held)
            yield from (name for each in inner for name in self._variables_of(each))
        else:
            yield from held.weights

    def _name(self, unit: Unit, taken: list[str]) -> str:
        if unit is self._root:
            return "Model"
        if unit.member.kind is ir.Kind.FUNCTION:
            return naming.fresh(naming.snake(unit.scope.name), taken)
        name = naming.camel(unit.scope.name)
        name = (
            name.removesuffix("Fn").removesuffix("Model") + "Block" if unit.scope.is_pass else name
        )
        return naming.fresh(name, [*taken, "Model"], "")


class _Arguments:
    """A constructor's arguments, each with the value that every unit gives it."""

    def __init__(self, taken: list[str]) -> None:
        self._taken = taken
        self._names: dict[Hashable, str] = {}
        self.columns: dict[str, tuple[ir.Lit, ...]] = {}

    def _named(self, wish: str, column: tuple[ir.Lit, ...]) -> _Handed:
        if (wish, column) not in self._names:
            name = naming.fresh(naming.snake(wish), [*self._taken, *self.columns])
            self._names[wish, column], self.columns[name] = name, column
        return _Handed(self._names[wish, column], column[0])

    def for_formulas(self, formulas: list[ir.Expr]) -> ir.Expr | None:
        """The author's own expression, if it has arguments and is the same in every unit."""
        leaves = [[e for e in ir.walk(each) if isinstance(e, _Handed)] for each in formulas]
        if len(set(formulas)) > 1 or not leaves[0]:
            return None
        columns = iter(zip(*leaves))

        def named(expr: ir.Expr) -> ir.Expr:
            if not isinstance(expr, _Handed):
                return expr
            return self._named(expr.name, tuple(each.given for each in next(columns)))

        return ir.rewrite(formulas[0], named)

    def for_values(self, column: tuple[ir.Lit, ...]) -> ir.Expr:
        if len(set(column)) == 1:
            return column[0]
        known = next((name for name, other in self.columns.items() if other == column), None)
        wish = next((getattr(each.source, "name", "") for each in column if each.source), "")
        return (
            _Handed(known, column[0])
            if known
            else self._named(wish or column[0].hint or "value", column)
        )


def _literals(block: ir.Block, constructors: list[ir.Expr]) -> list[ir.Lit]:
    """Its numbers and texts, in the order in which rewrite() meets them."""
    found: list[ir.Lit] = []

    def note(expr: ir.Expr) -> ir.Expr:
        found.extend([expr] if isinstance(expr, ir.Lit) else ())
        return expr

    ir.rewrite_block(block, note)
    for each in constructors:
        ir.rewrite(each, note)
    return found

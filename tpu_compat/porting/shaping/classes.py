"""Makes one class of all units that differ only in their numbers, which become its arguments."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator

from tpu_compat.porting.code import naming, printing
from tpu_compat.porting.code.expressions import (
    Block,
    Code,
    Each,
    Expr,
    Func,
    Invoke,
    Lit,
    Member,
    Node,
    Part,
    Ref,
    Var,
    children,
    invoke,
    key_literal,
    listed,
    rewrite,
    rewrite_block,
    tupled,
    walk,
    walk_block,
    with_children,
)
from tpu_compat.porting.lifting import variables
from tpu_compat.porting.lifting.holdings import Holdings
from tpu_compat.porting.shaping import attributes, modes, repetition
from tpu_compat.porting.shaping.units import CLASS, FUNCTION, LIST, Held, Unit
from tpu_compat.porting.tracing.records import Bound, Extent, Formula, Setting, Source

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
# Stands in a constructor's call for the layer's name, which is that of its attribute.
NAME = Code("NAME")


@dataclasses.dataclass(frozen=True)
class _Argument(Expr):
    """In a formula: a number that the unit is handed."""

    name: str
    given: Lit = dataclasses.field(compare=False)


@dataclasses.dataclass
class Definition:
    """A class or a function. Its text is that of its first unit."""

    name: str
    unit: Unit
    arguments: dict[str, Lit]  # of the constructor, with the first unit's values
    kept: list[str]  # those that build() or call() needs
    attributes: list[str]  # for each of unit.holds
    constructors: list[Expr]  # likewise
    inputs: list[str]
    positional: int  # so many inputs are tensors, and Keras takes nothing else by position
    flags: list[str]
    # If it takes a Config: the field that stands for each of these arguments.
    settings: dict[str, str] | None = None


class Classes:
    """`definitions` come in an order in which each follows those that it uses."""

    def __init__(self, units: dict[Member, Unit], root: Unit, holdings: Holdings) -> None:
        self._units, self._root, self._holdings = units, root, holdings
        self.definitions: list[Definition] = []
        self._of: dict[Member, Definition] = {}
        levels = collections.defaultdict(list)
        heights: dict[Member, int] = {}
        for member, unit in units.items():
            inner = (e.member for e in walk_block(unit.block) if isinstance(e, Part))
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

    def route(self, unit: Unit, target: Held) -> list[tuple[Unit, int, str]] | None:
        """The way down to a layer or a variable: at each unit, which attribute, and what follows."""
        holder = self._holdings.holders.get(target) if isinstance(target, str) else None
        end = f".{holder.weights[target]}" if holder and isinstance(target, str) else ""
        for at, held in enumerate(unit.holds):
            items = (
                attributes.items_of(held) if isinstance(held, Member) and held.kind == LIST else []
            )
            for step, item in [("", held), *((f"[{i}]", each) for i, each in enumerate(items))]:
                if item == (holder or target):
                    return [(unit, at, step + end)]
                if item in self._units and (rest := self.route(self._units[item], target)):
                    return [(unit, at, step), *rest]
        return None

    def path(self, unit: Unit, target: Held) -> str | None:
        """Such as `.encoder.blocks[0].query.kernel`."""
        steps = self.route(unit, target)
        return (
            steps
            and "".join(f".{self._of[u.member].attributes[at]}{more}" for u, at, more in steps)
            or None
        )

    def _link(self, unit: Unit) -> None:
        """Call the inner units as their definitions want."""

        def linked(expr: Expr) -> Expr:
            callee = expr.callee if isinstance(expr, Invoke) else None
            if not isinstance(callee, Part) or callee.member not in self._of:
                return expr
            assert isinstance(expr, Invoke)
            member, definition = callee.member, self._of[callee.member]
            flags = {name: Code(name) for name in definition.flags}
            if member.kind == FUNCTION:
                return invoke(definition.name, *expr.args, **member.options, **flags)
            named = dict([*zip(definition.inputs, expr.args)][definition.positional :])
            return invoke(callee, *expr.args[: definition.positional], **named, **flags)

        rewrite_block(unit.block, linked)

    def _constructor(self, held: Held) -> Expr:
        if isinstance(held, str):
            return self._weight(held)
        if held.kind == LIST:
            made = [self._constructor(each) for each in attributes.items_of(held)]
            if len(set(made)) == 1:
                return Code("[{} for i in range({})]", (made[0], held.args[0]))
            return listed(made)
        options = dict(held.options)
        for name, attribute in held.weights.items() if held.kind == "layer" else ():
            facts, word = self._holdings.variables[name], attribute
            word = "depthwise" if "Depthwise" in held.callee and word == "kernel" else word
            if attribute in _INITIALIZERS and held.hint != "cell":
                first = self._initializer(name)
                options[f"{word}_initializer"] = (
                    dataclasses.replace(first, default=_INITIALIZERS[attribute])
                    if isinstance(first, Lit)
                    else first
                )
            if facts.regularizer:
                options[f"{word}_regularizer"] = facts.regularizer
        return invoke(
            held.callee, *held.args, **options, name=None if held.kind == "table" else NAME
        )

    def _initializer(self, name: str) -> Expr:
        facts = self._holdings.variables[name]
        if facts.initializer is None:
            what = f"Keras has no initialiser like that of {name}. It starts from the checkpoint, or else at zero"
            self._holdings.leave(facts.place, what)
        return facts.initializer or Lit("zeros", "initializer")

    def _weight(self, name: str) -> Expr:
        facts = self._holdings.variables[name]
        return invoke(
            "self.add_weight",
            shape=tupled(facts.sizes),
            initializer=self._initializer(name),
            regularizer=facts.regularizer,
            dtype=None if facts.dtype == "float32" else key_literal(facts.dtype),
            trainable=None if facts.trainable else key_literal(False),
            name=NAME,
        )

    def _form(self, unit: Unit, constructors: list[Expr]) -> Hashable:
        numbers: dict[Node, int] = {}

        def form(expr: Expr | None) -> Hashable:
            if isinstance(expr, Lit):
                return isinstance(expr.value, str | bytes)
            if isinstance(expr, Ref):
                return numbers.get(expr.node), expr.path
            if isinstance(expr, Var | Part):
                steps = self.route(unit, expr.name if isinstance(expr, Var) else expr.member) or []
                return getattr(expr, "raw", None), *((at, more) for _, at, more in steps)
            if expr is None or not (children(expr) or isinstance(expr, Func)):
                return expr
            inner = of_block(expr.block) if isinstance(expr, Func | Each) else None
            blank = None if inner else with_children(expr, [Lit(None)] * len(children(expr)))
            return blank, inner, *map(form, children(expr))

        def of_block(block: Block) -> Hashable:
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

    def _formula(self, source: Source, unit: Unit) -> Expr:
        if isinstance(source, Bound):
            is_handed = source.scope in unit.scope.chain()
            if not is_handed or (unit is self._root and type(source.given) is not Source):
                return self._formula(source.given, unit)
            outer = source.given if source.scope is unit.scope else source
            return _Argument(source.name, Lit(source.value, source.name, outer))
        if isinstance(source, Setting):
            return _Argument(source.name, Lit(source.value, source.name, source))
        if isinstance(source, Formula):
            return Code(source.template, tuple(self._formula(each, unit) for each in source.parts))
        behind = (
            variables.setting_behind(source, self._holdings) if isinstance(source, Extent) else None
        )
        return self._formula(behind, unit) if behind else Lit(source.value)

    def _define(self, group: list[tuple[Unit, list[Expr]]]) -> None:
        units = [unit for unit, _ in group]
        first, constructors = group[0]
        is_class = first.member.kind == CLASS
        taken = [*self._holdings.reserved, *(each.name for each in self.definitions)]
        inputs: list[str] = []
        for param in first.block.params:
            inputs.append(
                naming.fresh(printing.suggested_name(Ref(param), first.scope), [*taken, *inputs])
            )
        arguments = _Arguments([*taken, *inputs, *attributes.reserved(), "config", "settings"])
        columns = list(zip(*(_literals(unit.block, made) for unit, made in group)))
        formulas = [
            [
                self._formula(lit.source, unit) if lit.source else Lit(lit.value)
                for lit, unit in zip(column, units)
            ]
            for column in columns
        ]
        authors = [arguments.for_formulas(each) for each in formulas]
        chosen = [each or arguments.for_values(column) for each, column in zip(authors, columns)]
        remaining, kept = iter(chosen), []

        def filler(in_method: bool) -> Callable[[Expr], Expr]:
            def spelled(expr: Expr) -> Expr:
                if not isinstance(expr, _Argument):
                    return expr
                kept.extend([expr.name] * in_method)
                return Code(f"self.{expr.name}" if in_method else expr.name)

            return lambda expr: rewrite(next(remaining), spelled) if isinstance(expr, Lit) else expr

        rewrite_block(first.block, filler(is_class))
        constructors = [
            rewrite(made, filler(isinstance(held, str)))
            for held, made in zip(first.holds, constructors)
        ]
        own = {name for held in first.holds for name in self._variables_of(held)}
        params = zip(*(unit.block.params for unit in units))
        are_tensors = [all(each.is_tensor for each in column) for column in params]
        definition = Definition(
            self._name(first, taken),
            first,
            {name: column[0] for name, column in arguments.columns.items()},
            [name for name in arguments.columns if name in kept],
            attributes.names_for(first.holds, own, arguments.columns),
            constructors,
            inputs,
            1 + sum(1 for _ in itertools.takewhile(bool, are_tensors[1:])),
            modes.flags_in(first.block, first.cases),
        )
        self.definitions.append(definition)
        for at, unit in enumerate(units):
            self._of[unit.member] = definition
            unit.member.callee = definition.name
            unit.member.options = {name: column[at] for name, column in arguments.columns.items()}

    def _variables_of(self, held: Held) -> Iterator[str]:
        if isinstance(held, str):
            yield held
        elif held in self._units or held.kind == LIST:
            inner = self._units[held].holds if held in self._units else attributes.items_of(held)
            yield from (name for each in inner for name in self._variables_of(each))
        else:
            yield from held.weights

    def _name(self, unit: Unit, taken: list[str]) -> str:
        if unit is self._root:
            return "Model"
        if unit.member.kind == FUNCTION:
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
        self.columns: dict[str, tuple[Lit, ...]] = {}

    def _named(self, wish: str, column: tuple[Lit, ...]) -> _Argument:
        if (wish, column) not in self._names:
            name = naming.fresh(naming.snake(wish), [*self._taken, *self.columns])
            self._names[wish, column], self.columns[name] = name, column
        return _Argument(self._names[wish, column], column[0])

    def for_formulas(self, formulas: list[Expr]) -> Expr | None:
        """The author's own expression, if it has arguments and is the same in every unit."""
        leaves = [[e for e in walk(formula) if isinstance(e, _Argument)] for formula in formulas]
        if len(set(formulas)) > 1 or not leaves[0]:
            return None
        columns = iter(zip(*leaves))

        def named(expr: Expr) -> Expr:
            if not isinstance(expr, _Argument):
                return expr
            return self._named(expr.name, tuple(each.given for each in next(columns)))

        return rewrite(formulas[0], named)

    def for_values(self, column: tuple[Lit, ...]) -> Expr:
        if len(set(column)) == 1:
            return column[0]
        known = next((name for name, other in self.columns.items() if other == column), None)
        wish = next((getattr(each.source, "name", "") for each in column if each.source), "")
        return (
            _Argument(known, column[0])
            if known
            else self._named(wish or column[0].hint or "value", column)
        )


def _literals(block: Block, constructors: list[Expr]) -> list[Lit]:
    """In the order in which rewrite() meets them."""
    found: list[Lit] = []

    def note(expr: Expr) -> Expr:
        found.extend([expr] if isinstance(expr, Lit) else ())
        return expr

    rewrite_block(block, note)
    for each in constructors:
        rewrite(each, note)
    return found

"""model.py."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import tensorflow as tf

from tpu_compat.porting.code import dataflow, naming, printing
from tpu_compat.porting.code.expressions import (
    Code,
    Expr,
    Member,
    Part,
    Var,
    children,
    is_list,
    rewrite,
    walk,
    with_children,
)
from tpu_compat.porting.code.printing import Context, Printer, indented
from tpu_compat.porting.files import modules
from tpu_compat.porting.lifting.holdings import Holdings, refusal
from tpu_compat.porting.shaping import modes, settings
from tpu_compat.porting.shaping.classes import NAME, Classes, Definition
from tpu_compat.porting.shaping.regions import Regions
from tpu_compat.porting.shaping.units import FUNCTION, LIST, Unit
from tpu_compat.porting.tracing.records import Place
from tpu_compat.types import Nest


def leaf_text(classes: Classes, unit: Unit, owner: str, expr: Expr) -> str | None:
    """A variable or a layer, as it is reached from `owner`."""
    if not isinstance(expr, Var | Part):
        return None
    path = classes.path(unit, expr.name if isinstance(expr, Var) else expr.member)
    if path is None:
        what = f"{getattr(expr, 'name', 'a layer')} is used in two parts that cannot share it"
        raise refusal(Place(unit.scope, unit.scope.file, 0), what)
    return owner + path + ".value" * (isinstance(expr, Var) and expr.raw)


class ModelFile:
    """Also says how the model is called."""

    def __init__(self, classes: Classes, regions: Regions, holdings: Holdings) -> None:
        self._classes, self._regions, self._holdings = classes, regions, holdings
        self.root = classes.definitions[-1]
        self._factories = settings.factor(classes.definitions, holdings.reserved)
        settings.gather(classes.definitions)
        used = dataflow.free_refs(regions.model.nodes, regions.model.result)
        self.takes_labels = any(ref.node is regions.labels for ref in used)
        self._paths = {ref.path for ref in used if ref.node is regions.features}

    def arguments(self, training: bool) -> str:
        """For a call whose outputs go to the loss."""
        words = ["features", *["labels=labels"] * self.takes_labels, f"training={training}"]
        return ", ".join(
            words + ["for_loss=True"] * ("for_loss" in self.root.flags and not training)
        )

    def text(self, features: Nest, labels: Nest) -> str:
        definitions = [line for each, name in self._factories.items() for line in each.lines(name)]
        definitions += self._config() + [
            line for each in self._classes.definitions for line in (*self._definition(each), "")
        ]
        if isinstance(features, Mapping) and () not in self._paths:
            firsts = {path[0] for path in self._paths}
            features = {key: each for key, each in features.items() if f"[{key!r}]" in firsts}
        given = f", labels={_symbolic(labels)}" if self.takes_labels else ""
        builder = [
            "def build_model():",
            '    """The model, with its weights made."""',
            '    model = Model(name="model")',
            *indented(self._first_call(given)),
            "    return model",
        ]
        constants = [
            "# What the model takes, and which of its outputs are the original's predictions.",
            f"FEATURES = {_symbolic(features)}",
            f"PREDICTIONS = {tuple(self._regions.predictions)!r}",
        ]
        return modules.module(
            "The model.", constants, "\n".join([*definitions, *builder]), self._holdings.carried
        )

    def _config(self) -> list[str]:
        fields = [
            f"{name}: {type(lit.value).__name__} = {printing.literal(lit.value)}"
            for name, lit in self.root.arguments.items()
        ]
        summary = '"""The sizes and rates. Model takes each of them as an argument."""'
        head = ["@dataclasses.dataclass(frozen=True)", "class Config:"]
        return [] if self.root.settings is None else [*head, *indented([summary, "", *fields])]

    def _first_call(self, labels: str) -> list[str]:
        """Keras's symbolic call hides its variables, which ops and branches that write them need."""
        blocks = [each.unit.block for each in self._classes.definitions]
        nested = [
            n
            for b in blocks
            for node in b.nodes
            for inner in dataflow.blocks(node.code)
            for n in inner.nodes
        ]
        raw = [
            n
            for b in blocks
            for n in b.nodes
            if n.writes and any(isinstance(e, Var) and e.raw for e in walk(n.code))
        ]
        if not (raw or any(node.writes for node in nested)):
            return [f"model(FEATURES{labels}, training=True)"]
        given = f"{{'features': FEATURES{labels.replace('labels=', repr('labels') + ': ')}}}"
        return [
            f"specs = keras.tree.map_structure(spec_of, {given})",
            "tf.function(lambda given: model(**given, training=True)).get_concrete_function(specs)",
        ]

    def _printer(self, definition: Definition) -> Printer:
        unit = definition.unit
        taken = [
            *self._holdings.reserved,
            *self._holdings.carried,
            *(d.name for d in self._classes.definitions),
        ]
        taken += definition.arguments if unit.member.kind == FUNCTION else ()
        leaf = functools.partial(leaf_text, self._classes, unit, "self")
        return Printer(Context(unit.scope, leaf, modes.condition, taken))

    def _definition(self, definition: Definition) -> list[str]:
        unit, scope = definition.unit, definition.unit.scope
        is_root = definition is self.root
        names = dict(zip(unit.block.params, definition.inputs))
        flags = [f"{flag}=False" for flag in definition.flags]
        if is_root:
            names = {self._regions.features: "features", self._regions.labels: "labels"}
            flags = [
                *["labels=None"] * self.takes_labels,
                "training=False",
                *flags[-1:] * ("for_loss" in definition.flags),
            ]
        body = self._printer(definition).function(unit.block, names, unit.cases)
        origin = f"one pass of the loop in {scope.name}" if scope.is_pass else scope.name
        summary = f'"""From {naming.as_prose(scope.file)}: {naming.as_prose(origin)}."""'
        if unit.member.kind == FUNCTION:
            words = [*definition.inputs, *definition.arguments, *flags]
            return [f"def {definition.name}({', '.join(words)}):", *indented([summary, *body])]
        if is_root and "for_loss" in definition.flags:
            body = [
                "# With for_loss, it also computes what only the loss needs.",
                "for_loss = for_loss or training",
                *body,
            ]
        words = ["self", *(["features"] if is_root else definition.inputs), *flags]
        methods = [*self._making(definition), f"def call({', '.join(words)}):", *indented(body)]
        base = "keras.Model" if is_root else "keras.layers.Layer"
        return [f"class {definition.name}({base}):", *indented([summary, "", *methods])]

    def _making(self, definition: Definition) -> list[str]:
        """__init__ makes the layers. build makes the weights, so that their paths are whole."""
        made: dict[bool, list[str]] = {False: [], True: []}
        printer = self._printer(definition)
        for held, name, constructor in zip(
            definition.unit.holds, definition.attributes, definition.constructors
        ):
            text = printer.expression(_named(constructor, held, name))
            made[isinstance(held, str)].append(f"self.{name} = {text}")
        given, passed, first = self._signature(definition)
        fields = {name: f"config.{field}" for name, field in (definition.settings or {}).items()}
        kept = [f"self.{name} = {fields.get(name, name)}" for name in definition.kept]
        lines = [
            f"def __init__({', '.join(['self', *given])}):",
            f"    super().__init__({'autocast=False, ' * self._holdings.has_other_floats}{passed})",
            *indented(first + kept + made[False]),
            "",
        ]
        return lines + ["def build(self):", *indented(made[True]), ""] * bool(made[True])

    def _signature(self, definition: Definition) -> tuple[list[str], str, list[str]]:
        """Of __init__: what it takes, what it hands to Keras, and its first statements."""
        if definition is not self.root:
            own = [name for name in definition.arguments if name not in (definition.settings or ())]
            return (
                [*["config"] * (definition.settings is not None), *own, "**kwargs"],
                "**kwargs",
                [],
            )
        if definition.settings is None:
            given = [
                f"{n}={printing.literal(lit.value)}" for n, lit in definition.arguments.items()
            ]
            return [*given, "**kwargs"], "**kwargs", []
        given = ["name=None", "trainable=True", "dtype=None", "**settings"]
        return given, "name=name, trainable=trainable, dtype=dtype", ["config = Config(**settings)"]


def _named(constructor: Expr, held: Member | str, name: str) -> Expr:
    def giving(text: str, expr: Expr) -> Expr:
        return rewrite(expr, lambda each: Code(text) if each == NAME else each)

    if isinstance(held, str) or held.kind != LIST:
        return giving(repr(name), constructor)
    stem = naming.singular(name)
    if not is_list(constructor):
        return giving(f"f'{stem}_{{{{i}}}}'", constructor)
    items = (giving(repr(f"{stem}_{at}"), each) for at, each in enumerate(children(constructor)))
    return with_children(constructor, [*items])


def _symbolic(value: Nest) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_symbolic(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "(" + "".join(f"{_symbolic(each)}, " for each in value) + ")"
    if not isinstance(value, tf.Tensor | tf.SparseTensor) or value.shape.rank is None:
        raise refusal(
            None,
            f"the model takes {value!r:.80}, of no known rank or kind",
            "Give it a shape in the input_fn.",
        )
    sparse = ", sparse=True" * isinstance(value, tf.SparseTensor)
    return f"keras.KerasTensor({tuple(value.shape.as_list())}, {value.dtype.name!r}{sparse})"

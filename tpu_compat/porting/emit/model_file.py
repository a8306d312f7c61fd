"""model.py."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import tensorflow as tf

from tpu_compat.porting.emit import modules, primitives
from tpu_compat.porting.emit.printing import Context, Printer, condition_on, indented
from tpu_compat.porting.ir import constants, dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Classes, Definition, Factory, Unit, items_of
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.program import MODEL, Program
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.types import Nest


def leaf_text(classes: Classes, unit: Unit, owner: str, expr: ir.Expr) -> str | None:
    """A variable or a layer, as it is reached from `owner`."""
    if not isinstance(expr, ir.Var | ir.MemberRef):
        return None
    path = classes.path(unit, expr.name if isinstance(expr, ir.Var) else expr.member)
    if not path:
        what = f"{getattr(expr, 'name', 'a layer')} is used in two parts that cannot share it"
        raise refusal(Place(unit.scope, unit.scope.file, 0), what)
    return owner + ir.path_text(path) + ".value" * (isinstance(expr, ir.Var) and expr.raw)


def takes_labels(program: Program) -> bool:
    model = program.functions[MODEL]
    return any(ref.node is model.params[1] for ref in dataflow.refs_in(model))


class ModelFile:
    """Writes the model's classes and functions."""

    def __init__(self, program: Program) -> None:
        self._program, self._classes, self._shared = program, program.classes, program.shared
        self.root = program.classes.definitions[-1]

    def _definitions(self) -> list[str]:
        definitions = [line for pair in self._classes.factories.items() for line in _factory(*pair)]
        classes = (self._definition(each) for each in self._classes.definitions)
        return definitions + self._config() + [line for each in classes for line in (*each, "")]

    @property
    def _has_tables(self) -> bool:
        kinds = {each.kind for each in self._shared.members.values()}
        return not (kinds.isdisjoint((ir.Kind.TABLE, ir.Kind.COLUMNS)) or self._shared.for_jax)

    def text(self, features: Nest, labels: Nest) -> str:
        definitions = self._definitions()
        features = self.features_used(features)
        given = f", labels={_symbolic(labels)}" if takes_labels(self._program) else ""
        ending = modules.render(
            "model.py",
            first_call="\n".join(self._first_call(given)),
            has_tables=self._has_tables,
        )
        top = [
            'keras.config.set_floatx("float32")  # whatever keras.json says',
            *['keras.config.set_x64_mode("explicit_x64")  # int64 stays int64 under JAX']
            * self._shared.for_jax,
            "",
            "# What the model takes, and which of its outputs are the original's predictions.",
            f"FEATURES = {_symbolic(features)}",
            f"PREDICTIONS = {tuple(self._program.predictions)!r}",
        ]
        body = "\n".join([*definitions, ending])
        imports = "import extra_ops\nimport vocabularies"
        return modules.module("The model.", top, body, self._shared.carried, imports)

    def features_used(self, features: Nest, besides: Collection[ir.Path] = ()) -> Nest:
        model = self.root.unit.block
        used = {ref.path[:1] for ref in dataflow.refs_in(model) if ref.node is model.params[0]}
        used.update(besides)
        if isinstance(features, Mapping) and () not in used:
            return {key: each for key, each in features.items() if (key,) in used}
        return features

    def _config(self) -> list[str]:
        fields = [
            f"{name}: {type(lit.value).__name__} = {constants.literal(lit.value)}"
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
            if n.writes and any(isinstance(e, ir.Var) and e.raw for e in ir.walk(n.code))
        ]
        traces = bool(raw or any(node.writes for node in nested))
        if self._shared.for_jax:
            return [
                f"extra_ops.first_call(self, {'traces=True, ' * traces}features=FEATURES{labels})"
            ]
        if not traces:
            return [f"self(FEATURES{labels}, training=True)"]
        given = f"{{'features': FEATURES{labels.replace('labels=', repr('labels') + ': ')}}}"
        return [
            f"specs = keras.tree.map_structure(spec_of, {given})",
            "tf.function(lambda given: self(**given, training=True)).get_concrete_function(specs)",
        ]

    def _printer(self, definition: Definition, own_name: str = "") -> Printer:
        """`own_name` is the text of OWN_NAME."""
        unit = definition.unit
        taken = [
            *self._shared.reserved,
            *self._shared.carried,
            *(d.name for d in self._classes.definitions),
        ]
        taken += definition.arguments if unit.member.kind is ir.Kind.FUNCTION else ()

        def leaf(expr: ir.Expr) -> str | None:
            is_name = expr is ir.Primitive.OWN_NAME
            return own_name if is_name else leaf_text(self._classes, unit, "self", expr)

        template = functools.partial(primitives.template, shared=self._shared)
        return Printer(Context(unit.scope, leaf, condition_on(definition.flags), template, taken))

    def _definition(self, definition: Definition) -> list[str]:
        unit, scope = definition.unit, definition.unit.scope
        is_root = definition is self.root
        names = dict(zip(unit.block.params, definition.inputs))
        flags = [f"{flag}=False" for flag in definition.flags]
        if is_root:
            names = dict(zip(unit.block.params, ("features", "labels")))
            flags = [
                *["labels=None"] * takes_labels(self._program),
                "training=False",
                *flags[-1:] * ("for_loss" in definition.flags),
            ]
        body = self._printer(definition).function(unit.block, names, unit.cases)
        origin = f"one pass of the loop in {scope.name}" if scope.is_pass else scope.name
        source = naming.as_prose(scope.file) or "a library"
        summary = f'"""From {source}: {naming.as_prose(origin)}."""'
        if unit.member.kind is ir.Kind.FUNCTION:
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
        known = ['@keras.saving.register_keras_serializable("port")'] * is_root
        return [*known, f"class {definition.name}({base}):", *indented([summary, "", *methods])]

    def _making(self, definition: Definition) -> list[str]:
        """__init__ makes the layers. build makes the weights, so that their paths are whole."""
        made: dict[bool, list[str]] = {False: [], True: []}
        for held, name, constructor in zip(
            definition.unit.holds, definition.attributes, definition.constructors
        ):
            text = self._constructor(definition, constructor, name, bool(items_of(held)))
            made[isinstance(held, str)].append(f"self.{name} = {text}")
        given, passed, first = self._signature(definition)
        fields = {name: f"config.{field}" for name, field in (definition.settings or {}).items()}
        kept = [f"self.{name} = {fields.get(name, name)}" for name in definition.kept]
        lines = [
            f"def __init__({', '.join(['self', *given])}):",
            f"    super().__init__({'autocast=False, ' * self._shared.has_other_floats}{passed})",
            *indented(first + kept + made[False]),
            "",
        ]
        return lines + ["def build(self):", *indented(made[True]), ""] * bool(made[True])

    def _constructor(self, definition: Definition, made: ir.Expr, name: str, is_list: bool) -> str:
        def text(expr: ir.Expr, own_name: str) -> str:
            return self._printer(definition, own_name).expression(expr)

        stem = naming.singular(name)
        if is_list and isinstance(made, ir.List):
            return f"[{', '.join(text(e, repr(f'{stem}_{at}')) for at, e in enumerate(made.args))}]"
        return text(made, f"f'{stem}_{{i}}'" if is_list else repr(name))

    def _signature(self, definition: Definition) -> tuple[list[str], str, list[str]]:
        """What __init__ takes, what it hands to Keras, and its first statements."""
        if definition is not self.root:
            own = [name for name in definition.arguments if name not in (definition.settings or ())]
            return (
                [*["config"] * (definition.settings is not None), *own, "**kwargs"],
                "**kwargs",
                [],
            )
        if definition.settings is None:
            given = [
                f"{n}={constants.literal(lit.value)}" for n, lit in definition.arguments.items()
            ]
            return [*given, "**kwargs"], "**kwargs", []
        given = ["name=None", "trainable=True", "dtype=None", "**settings"]
        return given, "name=name, trainable=trainable, dtype=dtype", ["config = Config(**settings)"]


def _factory(factory: Factory, name: str) -> list[str]:
    layer, initializer, argument = factory
    size = "units" if layer.endswith("Dense") else "filters, kernel_size"
    return [
        f"def {name}({size}, {argument}, **kwargs):",
        '    """Layers cannot share an initialiser, which would give them all the same values."""',
        f"    initializer = {initializer}({argument}={argument})",
        f"    return {layer}({size}, kernel_initializer=initializer, **kwargs)",
    ]


def _symbolic(value: Nest) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_symbolic(each)}" for key, each in value.items()) + "}"
    if value is None:
        return "None"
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

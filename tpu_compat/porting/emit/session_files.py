"""model.py, train.py and parity.py for a Session program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tpu_compat.porting.emit import modules, primitives
from tpu_compat.porting.emit.model_file import ModelFile
from tpu_compat.porting.emit.printing import indented
from tpu_compat.porting.emit.train_file import Function, TrainFile
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Definition
from tpu_compat.porting.ir.modes import TRAIN
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.program import Part
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.ir.types import SIZE, SWITCH, TensorType, TupleType, Type

_ENDING = '''
def build_model():
    """The model, with its weights made."""
    model = Model(name="model")
    model.build()
    return model
'''


class SessionModelFile(ModelFile):
    """The model has a method for each of program.parts."""

    def whole_text(self) -> str:
        top = ['keras.config.set_floatx("float32")  # whatever keras.json says']
        body = "\n".join([*self._definitions(), _ENDING])
        return modules.module("The model.", top, body, self._shared.carried, "import vocabularies")

    def _definition(self, definition: Definition) -> list[str]:
        if definition is not self.root:
            return super()._definition(definition)
        parts, block = self._program.parts, definition.unit.block
        starts = [*(block.nodes.index(each.start) for each in parts), len(block.nodes)]
        results = (None if each == ir.tupled(()) else each for each in ir.arguments(block.result))
        spans = zip(itertools.pairwise(starts), results)
        blocks = [ir.Block(block.nodes[start + 1 : end], result) for (start, end), result in spans]
        with_layers = [
            part
            for part, own in zip(parts, blocks)
            if any(isinstance(each, ir.MemberRef) for each in ir.walk_block(own))
        ]
        lines = self._making(definition)
        if "def build(self):" in lines:
            lines[-1:] = indented(self._building(with_layers))
        else:
            lines += ["def build(self):", *indented(self._building(with_layers) or ["pass"])]
        lines += ["", "def build_from_config(self, config=None):", "    self.build()"]
        for part, own in zip(parts, blocks):
            body = self._printer(definition).function(own, part.params, definition.unit.cases)
            first = f"def {part.name}({', '.join(['self', *part.params.values()])}):"
            lines += ["", first, *indented(body)]
        summary = f'"""From {naming.as_prose(self._program.plan.origin)}. A method is what some runs share."""'
        head = ['@keras.saving.register_keras_serializable("port")', "class Model(keras.Model):"]
        return [*head, *indented([summary, "", *lines])]

    def _building(self, parts: Sequence[Part]) -> list[str]:
        traced = [
            f"trace(self.{part.name}, {', '.join(_example(p.type, p.place) for p in part.params)})"
            for part in parts
        ]
        printer, facts = self._printer(self.root), self._shared.variables
        held = [name for name in facts if self._classes.path(self._classes.root, name)]
        pairs = ((name, facts[name].copies) for name in held if facts[name].copies in held)
        copies = [
            ir.invoke(ir.Primitive.ASSIGN, ir.Var(name), ir.Var(other)) for name, other in pairs
        ]
        return [*traced, *map(printer.expression, copies)]


def _example(kind: Type, place: Place) -> str:
    """What a method is traced with, for a parameter of this type."""
    if isinstance(kind, TupleType):
        return f"({''.join(f'{_example(each, place)}, ' for each in kind.items)})"
    if kind in (SWITCH, SIZE):
        return "True" if kind == SWITCH else "tf.TensorSpec([], tf.int32)"
    if not isinstance(kind, TensorType):
        raise refusal(place, f"two parts of the model share a {kind}, which is no tensor")
    return f"tf.TensorSpec({None if kind.shape is None else [*kind.shape]}, tf.{kind.dtype})"


class SessionTrainFile(TrainFile):
    """The Trainer has a method for each of program.methods."""

    def whole_text(self, plan: Sequence[str], has_end: bool, replicas: int) -> str:
        program = self.program
        body = modules.render(
            "session_train.py",
            definitions="\n".join(self._optimizers()),
            methods=[self._method(name) for name in program.methods],
            state=self._constructor(),
            plan="\n".join(plan),
            about=f"Makes the runs of {naming.as_prose(program.plan.origin)}, and yields after each that trains.",
            has_end=has_end,
            replicas=replicas,
        )
        top = [*[f"REPLICAS = {replicas}"] * bool(replicas), *self.constants.lines()]
        imports = "\nimport inputs\nimport loop\nfrom model import build_model"
        backend = '\nos.environ["KERAS_BACKEND"] = "tensorflow"  # whatever keras.json says\n'
        return modules.module(
            "Trains the model.", top, body, program.shared.carried, imports, (), backend
        )

    def _method(self, name: str) -> str:
        method, block = self.program.methods[name], self.program.functions[name]
        function = Function(self, self.program.trainer)
        function.uses_model = any(
            isinstance(e, ir.Name) and e.text.partition(".")[0] == "model"
            for e in ir.walk_block(block)
        )
        names = dict(zip(block.params, method.specs))
        body = function.printer.function(primitives.with_tape(block), names, frozenset([TRAIN]))
        specs = ", ".join(f"{k}={function.printer.expression(v)}" for k, v in method.specs.items())
        head = [f"@session_run({specs})"] * (not method.on_replicas)
        head.append(f"def {name}({', '.join(['self', *method.specs])}):")
        lines = [f'"""{naming.as_prose(method.about)}"""', *function.method(body).splitlines()]
        return "\n".join([*head, *indented(lines)])

    def whole_parity(self, runs: str, has_inputs: bool) -> str:
        text = modules.render(
            "parity.py", **self._state(), runs=runs, has_inputs=has_inputs, jax=False
        )
        return modules.formatted(text)

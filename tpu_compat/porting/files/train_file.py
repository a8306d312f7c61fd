"""train.py, and the parity.py that describes it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from tpu_compat.porting.code import dataflow, naming
from tpu_compat.porting.code.expressions import (
    GIVEN,
    Code,
    Expr,
    Member,
    Node,
    Part,
    Ref,
    Var,
    arguments,
    code,
    invoke,
    walk,
    walk_block,
)
from tpu_compat.porting.code.printing import Context, Printer, indented
from tpu_compat.porting.files import modules
from tpu_compat.porting.files.model_file import ModelFile, leaf_text
from tpu_compat.porting.files.training_state import State, pattern_of
from tpu_compat.porting.files.weight_lists import WeightLists
from tpu_compat.porting.program import Program
from tpu_compat.porting.rules.training import APPLY
from tpu_compat.porting.shaping import modes, per_weight, step
from tpu_compat.porting.shaping.regions import EVAL, TRAIN
from tpu_compat.porting.shaping.step import STEP
from tpu_compat.porting.shaping.weight_loop import Weights, case_of


def _members(exprs: Iterable[Expr], kind: str) -> list[Member]:
    return [
        *dict.fromkeys(e.member for e in exprs if isinstance(e, Part) and e.member.kind == kind)
    ]


def _mentions(lines: list[str], name: str) -> bool:
    return bool(re.search(rf"(?<![\w.'\"]){name}\b(?![='\"])", "\n".join(lines)))


class TrainFile:
    """Use it once: it reshapes the program's blocks as it writes them."""

    def __init__(self, program: Program, model: ModelFile, lists: WeightLists) -> None:
        self._program, self._model, self._lists = program, model, lists
        self._regions, self._holdings = program.regions, program.holdings
        self._taken = [*self._holdings.reserved, *self._holdings.carried]
        self._constants = modules.Constants(self._taken)
        held = {
            name for name, member in self._holdings.holders.items() if member.kind == "optimizer"
        }
        own = [
            name
            for name in program.trained_state
            if name not in lists.everything and name not in held
        ]
        touched = {name for node in self._regions.step.nodes for name in dataflow.reads(node.code)}
        owners = (found[0] for name in own if (found := pattern_of(name, lists.everything)))
        written = touched.intersection(lists.everything) - {STEP}
        names, self._attribute = lists.covering(
            [*owners, *(n for n in written if n in lists.trainable)]
        )
        self._optimized = {
            _members(walk(node.code), "optimizer")[0]: [
                e.name for e in walk(arguments(node.code)[1]) if isinstance(e, Var)
            ]
            for node in self._regions.step.nodes
            if node.tag == APPLY
        }
        self._state = State(own, [*self._optimized], names, self._holdings)
        self._weights = Weights(names, Code("weights"), self._state.slots())
        self.sums_by_itself = step.sums_by_itself(self._regions.step)
        self._schedule = step.take_schedule(self._regions.step)

    def _printer(self, state: State | None = None) -> Printer:
        def leaf(expr: Expr) -> str | None:
            if isinstance(expr, Var) and expr.name == STEP and state is self._state:
                return "self.global_step"
            own = self._constants.text(expr) or (state and state.text(expr))
            return own or leaf_text(self._program.classes, self._model.root.unit, "model", expr)

        return Printer(Context(None, leaf, self._lists.condition, self._taken))

    def _test(self, names: Collection[str]) -> str:
        return self._lists.condition(frozenset(map(case_of, names)), self._weights.cases)

    def _with_locals(self, lines: list[str], has_model: bool = False) -> str:
        """Define `weights` and `model` first, if the lines use them."""
        lines = [f"weights = model.{self._attribute}"] * _mentions(lines, "weights") + lines
        return "\n".join(
            ["model = self.model"] * (_mentions(lines, "model") and not has_model) + lines
        )

    def text(self) -> str:
        program = self._program
        loss = self._loss()
        values = dict(
            definitions="\n".join([*self._learning_rate(), "", *loss]),
            step=self._step(),
            state=self._constructor(),
            averages=self._averages(),
            evaluator=self._evaluator(),
            has_schedule=bool(self._schedule),
            tables=self._tables(),
            has_dropout=any(each.hint == "dropout" for each in self._holdings.members.values()),
            unpacked="%s" if program.has_labels else "(%s, None)",
            fixed_batch=program.fixed_batch,
            save_steps="STEPS_BETWEEN_CHECKPOINTS" in program.settings,
            seed=program.settings.get("SEED"),
        )
        body = modules.render("train.py", **values)
        settings = [f"{name} = {value}" for name, value in program.settings.items()]
        imports = "\nimport inputs\nfrom model import FEATURES, PREDICTIONS, build_model"
        summary = "Trains the model, evaluates it and exports it."
        return modules.module(
            summary, [*self._constants.lines(), *settings], body, self._holdings.carried, imports
        )

    def _tables(self) -> list[str]:
        tables = (each for each in self._holdings.members.values() if each.kind == "table")
        paths = (self._program.classes.path(self._model.root.unit, each) for each in tables)
        return [f"model{path}" for path in paths if path]

    def _learning_rate(self) -> list[str]:
        if not self._schedule:
            return []
        printer = Printer(
            Context(None, self._constants.text, modes.condition, {*self._taken} - {"learning_rate"})
        )
        body = printer.function(
            self._schedule, {self._schedule.params[0]: "step"}, frozenset([TRAIN])
        )
        return ["def learning_rate(step):", *indented(body)]

    def _loss(self) -> list[str]:
        regions = self._regions
        block, names = regions.loss, self._inputs()
        read = {name for node in block.nodes for name in dataflow.reads(node.code)}
        listed, attribute = self._lists.covering(read.intersection(self._lists.everything) - {STEP})
        per_weight.roll(block, Weights(listed, Code(f"model.{attribute}")), weights_alone=True)
        cases = self._program.modes & {TRAIN, EVAL}
        body = self._printer().function(block, names, cases)
        self._loss_arguments = [
            name for name in ("model", *names.values(), "training") if _mentions(body, name)
        ]
        return [f"def compute_loss({', '.join(self._loss_arguments)}):", *indented(body)]

    def _inputs(self) -> dict[Node, str]:
        regions = self._regions
        return {regions.features: "features", regions.labels: "labels", regions.outputs: "outputs"}

    def _call_loss(self, training: bool) -> None:
        refs = {name: Ref(node) for node, name in self._inputs().items()}
        given = [
            refs.get(name) or Code(name) for name in self._loss_arguments if name != "training"
        ]
        flag = Code(str(training)) if "training" in self._loss_arguments else None
        self._regions.losses.code = invoke("compute_loss", *given, training=flag)

    def _step(self) -> str:
        regions = self._regions
        self._call_loss(training=True)
        words = (
            self._model.arguments(training=True).replace("features", "{}").replace("=labels", "={}")
        )
        given = [Ref(regions.features), *[Ref(regions.labels)] * self._model.takes_labels]
        regions.outputs.code = code(f"model({words})", *given)
        step.finish(regions, self._weights, self._program.connected)
        names = {regions.features: "features", regions.labels: "labels"}
        return self._with_locals(
            self._printer(self._state).function(regions.step, names, frozenset([TRAIN]))
        )

    def _constructor(self) -> str:
        printer = self._printer(self._state)
        lines = self._state.lines(printer.expression, self._test)
        if STEP in self._lists.everything:
            counter = leaf_text(
                self._program.classes, self._model.root.unit, "model", Var(STEP, True)
            )
            lines.insert(0, f"self.global_step = {counter}")
        for member, names in self._optimized.items():
            some = printer.expression(self._weights.some(names, self._regions.outputs.place))
            lines.append(f"self.{self._state.attributes[member]}.build({some})")
        return self._with_locals(lines, has_model=True)

    def _averages(self) -> str:
        served = {
            weight: name
            for weight, name in self._program.served.items()
            if weight in self._lists.everything
        }
        if not served:
            return ""
        for pattern, slots in self._state.lists.items():
            if slots == served:
                pairs = f"zip(weights, self.{self._state.attributes[pattern]}, strict=True)"
                some = f"[pair for pair in {pairs} if pair[1] is not None]"
                return self._with_locals(
                    [
                        f"pairs = {some if len(slots) < len(self._weights.names) else f'list({pairs})'}"
                    ]
                )
        show = self._printer(self._state).expression
        listed = ", ".join(
            f"({show(Var(weight))}, {show(Var(name))})" for weight, name in served.items()
        )
        return self._with_locals([f"pairs = [{listed}]"])

    def _evaluator(self) -> Mapping[str, str] | None:
        block, results = self._regions.evaluation, self._program.metrics
        if block is None:
            return None
        exprs = [*walk_block(block), *walk_block(results)]
        own = [
            *dict.fromkeys(
                e.name for e in exprs if isinstance(e, Var) and e.name not in self._lists.everything
            )
        ]
        mean = Member("metric", "keras.metrics.Mean", hint="loss")
        for member, name in self._program.metric_names.items():
            member.hint = naming.snake(name)
        state = State(own, [mean, *_members(exprs, "metric")], [], self._holdings)
        self._call_loss(training=False)
        assert block.result is not None and isinstance(results.result, Code)
        place = self._regions.outputs.place
        block.nodes.append(
            Node(code("{}.update_state({})", Part(mean), block.result), place, tag="effect")
        )
        block.result, self._regions.outputs.code = None, GIVEN
        listed = results.result
        results.result = Code(
            "{{'loss': {}.result(), " + listed.template[2:], (Part(mean), *listed.args)
        )
        cases = frozenset([EVAL])
        return {
            "state": self._with_locals(
                state.lines(self._printer(state).expression, self._test), True
            ),
            "forward": f"self.model({self._model.arguments(training=False)})",
            "update": self._with_locals(
                self._printer(state).function(block, self._inputs(), cases)
            ),
            "results": self._with_locals(self._printer(state).function(results, {}, cases)),
        }

    def parity(self) -> str:
        entries = {name: f"trainer.{self._state.attributes[name]}" for name in self._state.singles}
        entries[STEP] = "trainer.global_step"
        for pattern in self._state.lists:
            entries[pattern] = (
                f"zip(weights, trainer.{self._state.attributes[pattern]}, strict=True)"
            )
        for member, names in self._optimized.items():
            for slot, own in member.weights.items():
                if found := pattern_of(slot, names):
                    text = f"slots(trainer.{self._state.attributes[member]}, weights, {own!r})"
                    if text not in entries.setdefault(found[1], text):
                        entries[found[1]] = f"[*{entries[found[1]]}, *{text}]"
        lines = [
            "return {" + "".join(f"{name!r}: {text}, " for name, text in entries.items()) + "}"
        ]
        lines = [f"weights = trainer.model.{self._attribute}"] * _mentions(lines, "weights") + lines
        given = dict(
            has_slots="slots(" in lines[-1],
            state="\n".join(lines),
            has_schedule=bool(self._schedule),
        )
        return modules.formatted(
            modules.render("parity.py", evaluator=bool(self._regions.evaluation), **given)
        )

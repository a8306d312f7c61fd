"""train.py, and the parity.py that describes it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tpu_compat.porting.emit import modules, plan_text, primitives, state
from tpu_compat.porting.emit.model_file import leaf_text, takes_labels
from tpu_compat.porting.emit.printing import Context, Printer, condition_on, indented
from tpu_compat.porting.emit.weight_tests import WeightTests
from tpu_compat.porting.ir import dataflow, modes, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, TRAIN
from tpu_compat.porting.ir.program import EVALUATION, LOSS, METRICS, SCHEDULE, Program
from tpu_compat.porting.ir.weights import STEP, State, pattern_of

_OWN_RATE = re.compile(r"scalar(\(|', )'learning_rate'")
_PARAMETERS = ("features", "labels", "outputs")


class Function:
    """Prints one function of train.py, and notes whether it uses the model and its weights."""

    def __init__(self, file: TrainFile, own: State | None = None) -> None:
        self._file, self._program, self._own = file, file.program, own
        self.uses_model, self._weights = False, ""
        condition = WeightTests(self._program.order).condition
        self.printer = Printer(Context(None, self._leaf, condition, file.template, file.taken))

    def _leaf(self, expr: ir.Expr) -> str | None:
        program, own = self._program, self._own
        if isinstance(expr, ir.Var) and expr.name == STEP and own is program.trainer:
            return "self.global_step"
        kept = own and state.attribute(own, expr, program.weights)
        if text := self._file.constants.text(expr) or kept:
            return text
        if own and isinstance(expr, ir.Var) and (slot := self._slot(expr)):
            return slot + ".value" * expr.raw
        self.uses_model |= isinstance(expr, ir.Var | ir.MemberRef | ir.WeightList | ir.Primitive)
        if isinstance(expr, ir.WeightList):
            whole = f"model.{_attribute(expr)}"
            self._weights = whole if own else ""
            return "weights" if own else whole
        if expr is ir.Primitive.PENALTIES:
            return "model.losses"
        return leaf_text(program.classes, program.classes.root, "model", expr)

    def _slot(self, variable: ir.Var) -> str | None:
        """One that an optimizer keeps."""
        program, holder = self._program, self._program.shared.holders.get(variable.name)
        if holder is None or holder not in program.optimized:
            return None
        optimizer, own = f"self.{program.trainer.attributes[holder]}", holder.weights[variable.name]
        if found := pattern_of(variable.name, program.optimized[holder]):
            return f"slot_of({optimizer}, {self._leaf(ir.Var(found[0]))}, {own!r})"
        return f"{optimizer}.{own}"

    def body(self, block: ir.Block, cases: ir.Cases) -> list[str]:
        return self.printer.function(block, dict(zip(block.params, _PARAMETERS)), cases)

    def method(self, lines: list[str], has_model: bool = False) -> str:
        """The lines, after those that define the `model` and the `weights` that they use."""
        first = ["model = self.model"] * (self.uses_model and not has_model)
        return "\n".join(first + [f"weights = {self._weights}"] * bool(self._weights) + lines)


def _attribute(weights: ir.WeightList) -> str:
    return "weights" if weights.has_all else "trainable_weights"


class TrainFile:
    """Writes the loss, the Trainer, the Evaluator and the plan."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.taken = [*program.shared.reserved, *program.shared.carried]
        self.constants = modules.Constants(self.taken)
        self._loss_takes: list[str] = []

    def template(self, call: ir.Invoke) -> str:
        given = dict(call.keywords)
        if call.callee is ir.Primitive.MODEL:
            return f"model({{0}}, {'labels={labels}, ' * ('labels' in given)}training=True)"
        if call.callee is ir.Primitive.LOSS:
            words = {"model": "model", "training": "training={0}"}
            return f"compute_loss({', '.join(words.get(w, f'{{{w}}}') for w in self._loss_takes)})"
        return primitives.template(call, self.program.shared)

    def lowered(self, expr: ir.Expr) -> ir.Expr:
        """In the target's terms."""
        return expr

    def target_parts(self) -> dict[str, object]:
        """What the template takes beside."""
        return {"jax": False}

    def text(self) -> str:
        program, plan, loss = self.program, self.program.plan, self._loss()
        body = modules.render(
            "train.py",
            definitions="\n".join([*self._learning_rate(), "", *loss, *self._optimizers()]),
            step=(step := self._step(program.step_blocks[-1])),
            earlier={name: self._step(program.functions[name]) for name in program.steps[:-1]},
            order=", ".join(f"self.{each.name}" for each in program.earlier_steps),
            state=self._constructor(),
            averages=self._averages(),
            evaluator=EVALUATION in program.functions and self._evaluator(),
            about=f"The Estimator calls of {naming.as_prose(plan.origin)}."
            if plan.origin
            else "What a run does.",
            plan="\n".join(self._plan()),
            one_replica=program.needs_one_replica,
            seed=plan.seed,
            config=plan_text.value(plan.config),
            options=", ".join(self.options(has_own_rate=bool(_OWN_RATE.search(step)))),
            **self.target_parts(),
        )
        imports = (
            "\nimport extra_ops\nimport inputs\nimport loop\nimport serving"
            "\nfrom loop import training_loop\nfrom model import PREDICTIONS, build_model"
        )
        top = ["FLAGS = argparse.Namespace()", *self.constants.lines()]
        summary = "Trains the model, evaluates it, predicts with it and exports it."
        target = "jax" if program.shared.for_jax else "tensorflow"
        backend = f'\nos.environ["KERAS_BACKEND"] = "{target}"  # whatever keras.json says\n'
        return modules.module(summary, top, body, program.shared.carried, imports, (), backend)

    def _plan(self) -> list[str]:
        plan = self.program.plan
        lines = [*plan_text.shared_hooks(plan.statements), *plan_text.lines(plan.statements)]
        if plan.servings and not any("serving." in each for each in lines):
            lines += [
                'if FLAGS.mode == "export":  # the original has none',
                "    run.export(serving.signatures)",
            ]
        return lines

    @property
    def uneven(self) -> list[str]:
        program = self.program
        word = "refuse" if program.sums_by_itself else "copy" * program.plan.by_cores
        return [f"uneven={word!r}"] * bool(word)

    def options(self, has_own_rate: bool) -> list[str]:
        program, plan = self.program, self.program.plan
        return [
            *["evaluator=Evaluator"] * (EVALUATION in program.functions),
            "predictions=PREDICTIONS",
            *["learning_rate=learning_rate"] * (SCHEDULE in program.functions and not has_own_rate),
            *[f"hooks={plan_text.value(plan.hooks)}"] * bool(plan.hooks),
            *self.uneven * (not program.shared.for_jax),
            *["trains_once=True"] * plan.trains_once,
        ]

    def _learning_rate(self) -> list[str]:
        if not (block := self.program.functions.get(SCHEDULE)):
            return []
        taken = {*self.taken} - {"learning_rate"}
        printer = Printer(Context(None, self.constants.text, condition_on(), self.template, taken))
        body = printer.function(block, {block.params[0]: "step"}, frozenset([TRAIN]))
        return ["def learning_rate(step):", *indented(body)]

    def _loss(self) -> list[str]:
        block, cases = self.program.functions[LOSS], self.program.modes & {TRAIN, EVAL}
        function = Function(self)
        body, used = function.body(block, cases), {ref.node for ref in dataflow.refs_in(block)}
        self._loss_takes = [
            *["model"] * function.uses_model,
            *(name for name, param in zip(_PARAMETERS, block.params) if param in used),
            *modes.flags_in(block, cases),
        ]
        return [f"def compute_loss({', '.join(self._loss_takes)}):", *indented(body)]

    def _optimizers(self) -> Iterator[str]:
        for name, own in self.program.own_optimizers.items():
            words = ["weight", "gradient", "learning_rate", *own.slots]
            body = Function(self).printer.function(
                own.block, dict(zip(own.block.params, words)), own.cases
            )
            source = f"{naming.as_prose(own.scope.file)}: {naming.as_prose(own.scope.owner)}"
            lines = [f'"""From {source}."""', "", f"slots = {own.slots!r}", ""]
            lines += [f"def update(self, {', '.join(words)}):", *indented(body)]
            yield from ("", f"class {name}(WeightwiseOptimizer):", *indented(lines))

    def _step(self, step: ir.Block) -> str:
        function = Function(self, self.program.trainer)
        function.uses_model = True
        return function.method(function.body(primitives.with_tape(step), frozenset([TRAIN])))

    def _constructor(self) -> str:
        program, function = self.program, Function(self, self.program.trainer)
        lines = state.constructor_lines(program.trainer, program, function.printer, self.lowered)
        if STEP in program.order.paths:
            counter = leaf_text(
                program.classes, program.classes.root, "model", self.lowered(ir.Var(STEP, True))
            )
            lines.insert(0, f"self.global_step = {counter}")
        for member, names in program.optimized.items():
            some = program.weights.some(names, program.shared.variables[names[0]].place)
            lines.append(
                function.printer.expression(ir.method(ir.MemberRef(member), "build", some))
            )
        return function.method(lines, has_model=True)

    def _averages(self) -> str:
        program, function = self.program, Function(self, self.program.trainer)
        served = {w: name for w, name in program.served.items() if w in program.order.paths}
        if not served:
            return ""
        show = function.printer.expression
        for pattern, slots in program.trainer.lists.items():
            if slots.by_weight == served:
                pairs = (
                    f"zip({show(program.weights.code)}, {show(ir.SlotList(pattern))}, strict=True)"
                )
                some = f"[pair for pair in {pairs} if pair[1] is not None]"
                has_all = len(served) == len(program.weights.names)
                return function.method([f"pairs = {f'list({pairs})' if has_all else some}"])
        pairs = show(ir.listed(ir.tupled(map(ir.Var, pair)) for pair in served.items()))
        return function.method([f"pairs = {pairs}"])

    def _evaluator(self) -> Mapping[str, str]:
        program, cases = self.program, frozenset([EVAL])
        making, updating, ending = (Function(self, program.evaluator) for _ in range(3))
        updating.uses_model = "model" in self._loss_takes
        made = state.constructor_lines(program.evaluator, program, making.printer, self.lowered)
        words = ["features", *["labels=labels"] * takes_labels(program), "training=False"]
        words += ["for_loss=True"] * ("for_loss" in program.classes.definitions[-1].flags)
        forward = f"self.model({', '.join(words)})"
        update = updating.body(program.functions[EVALUATION], cases)
        blocks = (program.functions[each] for each in (LOSS, EVALUATION))
        if any(ir.Primitive.INNER_GRADIENT in ir.walk_block(each) for each in blocks):
            update.insert(0, f"outputs = {forward}  # a gradient needs the model in this graph")
            forward = "{}"
        return {
            "state": making.method(made, has_model=True),
            "forward": forward,
            "update": updating.method(update),
            "results": ending.method(ending.body(program.functions[METRICS], cases)),
        }

    def _proof_input(self) -> str:
        names = {mode: f"inputs.{name}" for mode, name in self.program.plan.proof_inputs.items()}
        if len({*names.values()}) == 1:
            return f"lambda mode: {names[TRAIN]}()"
        return f"lambda mode: {{{', '.join(f'{mode!r}: {name}' for mode, name in names.items())}}}[mode]()"

    def _state(self) -> dict[str, object]:
        """For parity.py: the body of its `state`, and whether that needs `slots`."""
        program, trainer = self.program, self.program.trainer
        singles = {name: f"trainer.{trainer.attributes[name]}" for name in trainer.singles}
        singles |= {STEP: "trainer.global_step"} if STEP in program.stored else {}
        lists = {
            p: f"zip(weights, trainer.{trainer.attributes[p]}, strict=True)" for p in trainer.lists
        }
        has_slots = False
        for member, names in program.optimized.items():
            for slot, own in member.weights.items():
                if found := pattern_of(slot, names):
                    has_slots = True
                    text = f"slots(trainer.{trainer.attributes[member]}, weights, {own!r})"
                    if text not in lists.setdefault(found[1], text):
                        lists[found[1]] = f"[*{lists[found[1]]}, *{text}]"
                elif own:
                    singles[slot] = f"trainer.{trainer.attributes[member]}.{own}"
        lines = [f"weights = trainer.model.{_attribute(program.weights.code)}"] * bool(lists)
        items = "".join(f"{name!r}: {text}, " for name, text in (singles | lists).items())
        return {"state": "\n".join([*lines, f"return {{{items}}}"]), "has_slots": has_slots}

    def parity(self) -> str:
        program = self.program
        source = modules.render(
            "parity.py",
            **self._state(),
            runs=None,
            jax=program.shared.for_jax,
            has_inputs=True,
            evaluator=EVALUATION in program.functions,
            has_schedule=SCHEDULE in program.functions,
            input_fn=self._proof_input(),
            is_whole_script=program.plan.is_whole_script,
        )
        return modules.formatted(source)

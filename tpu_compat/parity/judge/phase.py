"""Follows one phase of the reference with the candidate: what every mode has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tpu_compat.checkpoints.inventory import PairedVariables
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.optimizers import table
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.production import Production, by_batch
from tpu_compat.parity.candidate.protocol import Candidate, Given
from tpu_compat.parity.judge.draws import Draws
from tpu_compat.parity.judge.inputs import InputCheck
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.outputs import judge_outputs
from tpu_compat.parity.judge.production import ProductionCheck
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.layouts import relaid
from tpu_compat.parity.reference.messages import Arrays, Facts, Message, ReplicaStep
from tpu_compat.parity.tolerance import Gap, measure, other_form

Replicas = Sequence[ReplicaStep]
# How many batches the predictor is tried on. Their predictions are held until then.
_PREDICTED_BATCHES = 3
# Pairing one draw may send a cond another way, and so bring further draws to light.
_PAIRING_ROUNDS = 6
RECORD_AGAIN = "the recording is of version 1, which lacks it. Record again, with `parity --record`"
_DEPEND_ON_DRAWS = {
    "train": ["forward", "loss", "gradients"],
    "eval": ["metrics"],
    "infer": ["predictions"],
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a phase is compared."""

    mapping: WeightMapping | None
    same_streams: bool  # seeded ops draw alike on both sides
    one_model_fn: bool  # both sides build the same graph
    one_input_fn: bool
    needs_survey: bool  # the two inputs are other code, or run on other TensorFlows
    leading: bool  # the first phase, whose inputs and variables are judged too


class Phase:
    """Evaluation and prediction. TrainingPhase adds the stages of a training step."""

    def __init__(
        self,
        ledger: Ledger,
        message: Message,
        make_candidate: Callable[[], Candidate],
        settings: Settings,
    ) -> None:
        self.ledger = ledger
        self.mode, self.facts = message["mode"], message["facts"]
        self._settings = settings
        self._units: dict[int, np.float32] = {}
        self._make_candidate = make_candidate
        self.candidate = make_candidate()
        self.variables = PairedVariables(
            self.facts["variables"],
            self.candidate.facts["variables"],
            settings.mapping,
            {table.VELOCITY: table.ACCUMULATOR},
            self.candidate.structure,
            self.facts.get("forget_biases"),
        )
        message = relaid(message, self.variables.view)
        self.first_values = message["variables"]
        self.before_loading()
        self.start = self.translate(message["variables"])
        self.candidate.load(self.start)
        self.inputs = InputCheck(ledger, self.facts, self.candidate, settings.leading)
        self.draws = Draws(self.facts, by_order=self.candidate.is_graph)
        self._scout: Candidate | None = None
        self._predictions: list[Arrays] = []
        self._losses: list[np.ndarray] = []
        self.steps = 0
        self._replicated = False
        self.draws_pair = True

    def before_loading(self) -> None:
        """The last moment at which the candidate has its own values."""

    @property
    def sides(self) -> tuple[Facts, Candidate]:
        return self.facts, self.candidate

    def translate(self, reference: Arrays) -> Arrays:
        """The reference's values, under the candidate's names and in its units."""
        pairs = self.variables.pairs
        # Asked for now, since finding it sets the candidate's global step for a moment.
        unit = self._unit(reference) if any(map(self._converts, pairs)) else None

        def translated(name: str) -> np.ndarray:
            value = reference[pairs[name]]
            return value * unit if self._converts(name) else value

        return arrays.Computed(pairs, translated)

    def read_back(self, candidate: Candidate, reference: Arrays) -> Arrays:
        """The candidate's values, under its own names and in the reference's units.

        They share its variables' memory, until those are written.
        """

        def read(name: str) -> np.ndarray:
            value = candidate.read(name)
            return value / self._unit(reference) if self._converts(name) else value

        return {name: read(name) for name in self.variables.pairs}

    def _converts(self, name: str) -> bool:
        source = self.variables.pairs[name]
        return name.endswith(f"/{table.VELOCITY}") and source.endswith(f"/{table.ACCUMULATOR}")

    def _unit(self, reference: Arrays) -> np.float32:
        step = int(reference["global_step"])
        if step not in self._units:
            last_rate = self.candidate.rate(max(step - 1, 0))
            self._units = {step: np.float32(table.velocity_scale(last_rate))}
        return self._units[step]

    def step(self, message: Message) -> None:
        replicas = message["replicas"]
        self._replicated = len(replicas) > 1
        self._losses += [each["loss"] for each in replicas if "loss" in each]
        if self._settings.leading:
            self.ledger.step = self.steps
        self.draws.expect(message)
        if self.mode == "eval" and self.draws.expects_any and not self._settings.same_streams:
            self._send_scout(replicas)
        self.candidate.draws.use(self.draws.choices)
        batches = self.inputs.own_batches(replicas)
        if batches is None:
            return
        self.inputs.judge(replicas, batches)
        if self._settings.leading and not self.steps:
            self.judge_variables()
        # An evaluation's step cannot be taken again, since its metrics have counted it.
        undo = None if self.mode == "eval" else lambda: None
        results = self.keyed_step(self.candidate, lambda: [*map(self.given, replicas)], undo)
        self.check_draws(len(replicas))
        self.draws.extend_script(self.candidate.drawn())
        if self.mode == "infer" and self.steps < _PREDICTED_BATCHES:
            self._predictions.append(self.candidate.predictions(results))
        if self.mode == "infer" and self.draws_pair:
            for reference, candidate in zip(replicas, results):
                judge_outputs(self.ledger, "predictions", reference, candidate, self.sides)
        self.steps += 1

    def keyed_step(
        self,
        candidate: Candidate,
        given: Callable[[], Sequence[Given]],
        undo: Callable[[], None] | None,
    ) -> list[ReplicaStep]:
        """Step, and after `undo` again, until each of its draws has had its partner's key."""
        results = candidate.step(given())
        for _ in range(_PAIRING_ROUNDS):
            if not (undo and self.draws.learn(candidate.drawn())):
                break
            del results  # its gradients may be large
            undo()
            candidate.draws.use(self.draws.choices)
            results = candidate.step_again(given(), candidate.xla.tracers.get(candidate.xla.mode))
        return results

    def _send_scout(self, replicas: Replicas) -> None:
        """A second candidate finds out how the draws pair up."""
        if self._scout is None:
            self._scout = self._make_candidate()
            self._scout.load(self.start)
        inputs = InputCheck(self.ledger, self.facts, self._scout, judged=False)

        def given() -> list[Given]:
            return [self.given(each)._replace(inputs=inputs.given(each)) for each in replicas]

        self._scout.draws.use(self.draws.choices)
        if inputs.own_batches(replicas):
            self.keyed_step(self._scout, given, lambda: None)

    def judge_metrics(self, reference: Arrays) -> None:
        if not self.draws_pair or not self.steps:
            return
        candidate = self.candidate.metrics()
        for name, value in reference.items():
            alike = [
                key
                for key in candidate
                if key != "loss" and key.split("_")[-1] == name.split("_")[-1]
            ]
            partner = name if name in candidate else alike[0] if len(alike) == 1 else None
            if name == "global_step" or isinstance(value, bytes):
                continue
            if name == "loss" and self._replicated and not self.candidate.is_graph:
                self._judge_replicated_loss(candidate[name], is_alone=len(reference) <= 2)
            elif partner is not None:
                gap = measure(value, candidate[partner], coarsest="float32")
                is_whole = self.candidate.is_whole and gap.ok
                form = other_form(value, candidate[partner]) if is_whole else None
                self.ledger.enter("metrics", name, form or gap)
            elif self.candidate.is_whole:
                self.ledger.fail("metrics", name, "the candidate has no such metric")
            else:
                self.ledger.skip(f"the metric {name}: the candidate has none of that name")

    def _judge_replicated_loss(self, own: np.ndarray, is_alone: bool) -> None:
        """TPUEstimator reports replica 0's, and a Task the whole batch's."""
        gap = measure(np.float32(np.mean(self._losses or 0)), own, coarsest="float32")
        # A written port takes one weighted mean over the whole batch.
        if self._losses and (gap.ok or not self.candidate.is_whole):
            self.ledger.enter("metrics", "loss", gap)
            return
        self.ledger.skip("the evaluation loss: the replicas' means are not the whole batch's")
        if is_alone:
            self.ledger.waive("metrics", "there is only replica 0's loss")

    def finish(self) -> None:
        """Judge what is left to judge once the reference has ended this phase."""
        self.finish_steps()
        if not self.steps or self.ledger.has_parted:
            return
        candidate = self.candidate
        if self.mode == "infer":
            steps = len(self._predictions)

            def predict(twin: Candidate, nudge: Nudge) -> Arrays:
                nudge(twin)
                return by_batch([twin.predictions(step_alone(twin)) for _ in range(steps)])

            candidate.close()
            self.production_check("the predictor", steps, predict).run(
                lambda: self.production(steps).predict(self.start, steps),
                by_batch(self._predictions),
            )
        elif self._settings.leading:  # after a training, the same loop has been judged already

            def evaluate(twin: Candidate, nudge: Nudge) -> Arrays:
                nudge(twin)
                for _ in range(self.steps):
                    step_alone(twin)
                return _numbers(twin.metrics())

            stepwise = _numbers(candidate.metrics())
            candidate.close()
            self.production_check("the evaluation loop", self.steps, evaluate).run(
                lambda: self.production(self.steps).evaluate(self.start, self.steps), stepwise
            )

    def finish_steps(self) -> None:
        settings, ledger = self._settings, self.ledger
        if not self.steps or ledger.has_parted:
            return
        if self.draws_pair:
            self.draws.judge_unpaired(ledger, _DEPEND_ON_DRAWS[self.mode][0])
        if settings.leading and settings.needs_survey and not self.inputs.were_surveyed:
            ledger.leave_out(["inputs"], RECORD_AGAIN)
        elif settings.leading and not (settings.needs_survey or self.inputs.repeat):
            ledger.skip("the input's values, which vary: both sides run one input_fn")

    def survey(self, message: Message) -> None:
        self.ledger.step, self.ledger.global_step = 0, self.facts["first_step"]
        self.inputs.judge_survey(message, self._settings.one_input_fn)

    def production(self, most_steps: int) -> Production:
        """With the keys of the compared steps."""
        production = self.candidate.production(most_steps)
        production.draws.follow(self.draws.script)
        return production

    def production_check(
        self, path: str, steps: int, restep: Callable[[Candidate, Nudge], Arrays]
    ) -> ProductionCheck:
        doubt = ""
        facts = self.candidate.facts
        is_compiled = (
            facts.get("compiles_draws") and self.draws.script and not self.candidate.is_graph
        )
        if not self.inputs.repeat:
            doubt = "the input is random, so two runs may not see the same batches"
        elif is_compiled or (facts["hidden_draws"] and not self._settings.same_streams):
            doubt = "the model draws numbers that a second run cannot be made to repeat"

        def make_twin() -> Candidate:
            twin = self._make_candidate()
            twin.draws.follow(self.draws.script)
            return twin

        return ProductionCheck(
            self.ledger,
            path,
            steps,
            make_twin,
            self.start,
            restep,
            self.facts.get("coarsest", ""),
            doubt,
            judges_change=self.mode == "train",
        )

    def close(self) -> None:
        self.start = self.first_values = {}
        self.candidate.close()
        if self._scout:
            self._scout.close()

    def given(self, reference: ReplicaStep) -> Given:
        numbers = self.draws.as_arrays() if self.candidate.facts.get("compiles_draws") else {}
        return Given(self.inputs.given(reference), numbers, {})

    def judge_variables(self) -> None:
        """Whether they pair up."""
        pairing = self.variables.pairing
        for name, source in self.variables.view.by_weight.items():
            self.ledger.enter("variables", source, Gap(0, 0))
            row = {"reference": source, "candidate": name, "matched_by": pairing.how[name]}
            self.ledger.report.pairing.append(row)
        if not self.variables.reference.model:
            self.ledger.waive("variables", "the model has none")
        for guess in pairing.assumed:
            self.ledger.note(f"The recording does not say, so it is assumed that {guess}")
        for problem in self.variables.problems(training=self.mode == "train"):
            self.ledger.fail("variables", *problem)

    def check_draws(self, replicas: int) -> None:
        """After a step: decide whether the stages that depend on random draws can be judged."""
        self.draws.note(self.candidate.drawn())
        if why := self.draws.obstacle(self.candidate.facts, self._settings.same_streams, replicas):
            self.draws_pair = False
            self.ledger.leave_out(_DEPEND_ON_DRAWS[self.mode], why)


def step_alone(candidate: Candidate) -> list[ReplicaStep]:
    """One step on the candidate's own batch."""
    return candidate.step([Given(batch, {}, {}) for batch in candidate.next_inputs()])


def _numbers(metrics: Arrays) -> Arrays:
    """Without serialised summaries, whose bytes show every rounding."""
    return {name: value for name, value in metrics.items() if not isinstance(value, bytes)}

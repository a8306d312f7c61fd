"""Follows one phase of the reference with the candidate: what every mode has in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat.checkpoints.inventory import PairedVariables
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.errors import ComparisonError
from tpu_compat.optimizers import table
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.production import by_batch
from tpu_compat.parity.candidate.protocol import Candidate, Given
from tpu_compat.parity.judge import causes
from tpu_compat.parity.judge.inputs import pair_inputs
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.outputs import judge_outputs
from tpu_compat.parity.judge.production import ProductionCheck
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.layouts import relaid
from tpu_compat.parity.reference.messages import Arrays, Facts, Message, ReplicaStep
from tpu_compat.parity.tolerance import Gap, measure

Replicas = Sequence[ReplicaStep]
# How many batches the predictor is tried on. Their predictions are held until then.
_PREDICTED_BATCHES = 3


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a phase is compared."""

    mapping: WeightMapping | None
    same_streams: bool  # seeded ops draw alike on both sides
    one_model_fn: bool  # both sides build the same graph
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
        self._note_starting_slots(message["variables"])
        self.start = self.translate(message["variables"])
        self.candidate.load(self.start)
        self.inputs_repeat = True
        self._predictions: list[Arrays] = []
        self.steps = 0
        self._replicated = False
        self.draws_pair = True
        # Each maps the candidate's paths to the reference's.
        self._input_pairs: dict[str, str] = {}
        self._usable: dict[str, str] = {}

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
        """The candidate's values, under its own names and in the reference's units."""

        def read(name: str) -> np.ndarray:
            value = candidate.read(name)
            return value / self._unit(reference) if self._converts(name) else value

        return arrays.stored(arrays.Computed(self.variables.pairs, read))

    def _converts(self, name: str) -> bool:
        source = self.variables.pairs[name]
        return name.endswith(f"/{table.VELOCITY}") and source.endswith(f"/{table.ACCUMULATOR}")

    def _unit(self, reference: Arrays) -> np.float32:
        step = int(reference["global_step"])
        if step not in self._units:
            last_rate = self.candidate.rate(max(step - 1, 0))
            self._units = {step: np.float32(table.velocity_scale(last_rate))}
        return self._units[step]

    def _note_starting_slots(self, reference: Arrays) -> None:
        """Copying the state across would hide that TF1's RMSProp starts at 1 and Keras's at 0."""
        slots = self.variables.reference.slots
        for name, source in self.variables.pairs.items() if not self.facts["first_step"] else ():
            if source in slots and "Average" not in source:
                expected, actual = (
                    np.ravel(reference[source])[:1],
                    np.ravel(self.candidate.read(name))[:1],
                )
                if not np.array_equal(expected, actual):
                    self.ledger.skip(
                        f"the start of the {slots[source].slot} slots, which was copied across: {expected[0]:g} "
                        f"in the reference, but {actual[0]:g} when the candidate runs alone"
                    )

    def step(self, message: Message) -> None:
        replicas = message["replicas"]
        self._replicated = len(replicas) > 1
        if self._settings.leading:
            self.ledger.step = self.steps
        batches = self.candidate_inputs(replicas)
        if batches is None:
            return
        if self._settings.leading:
            self.judge_inputs(replicas, batches)
        results = self.candidate.step([self.given(replica) for replica in replicas])
        self.check_draws(replicas[0], results[0])
        if self.mode == "infer" and self.steps < _PREDICTED_BATCHES:
            self._predictions.append(self.candidate.predictions(results))
        if self.mode == "infer" and self.draws_pair:
            for reference, candidate in zip(replicas, results):
                judge_outputs(self.ledger, "predictions", reference, candidate, self.sides)
        self.steps += 1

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
                self.ledger.skip(
                    "the evaluation loss: TPUEstimator reports replica 0's, a Task the whole batch's"
                )
            elif partner is not None:
                self.ledger.enter(
                    "metrics", name, measure(value, candidate[partner], coarsest="float32")
                )
            elif self.candidate.is_graph:
                self.ledger.fail("metrics", name, "the candidate has no such metric")
            else:
                self.ledger.skip(f"the metric {name}: the candidate has none of that name")

    def finish(self) -> None:
        """Judge what is left to judge once the reference has ended this phase."""
        if not self.steps or self.ledger.report.first_difference:
            return
        candidate = self.candidate
        if self.mode == "infer":
            steps = len(self._predictions)

            def predict(twin: Candidate, nudge: Nudge) -> Arrays:
                nudge(twin)
                return by_batch([twin.predictions(step_alone(twin)) for _ in range(steps)])

            candidate.close()
            self.production_check("the predictor", steps, predict).run(
                lambda: candidate.production(steps).predict(self.start, steps),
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
                lambda: candidate.production(self.steps).evaluate(self.start, self.steps), stepwise
            )

    def production_check(
        self, path: str, steps: int, restep: Callable[[Candidate, Nudge], Arrays]
    ) -> ProductionCheck:
        doubt = ""
        if not self.inputs_repeat:
            doubt = "the input is random, so two runs may not see the same batches"
        elif not self.candidate.draws_repeat:
            doubt = "the model draws numbers that a second run cannot be made to repeat"
        return ProductionCheck(
            self.ledger,
            path,
            steps,
            self._make_candidate,
            self.start,
            restep,
            self.facts.get("coarsest", ""),
            doubt,
            judges_change=self.mode == "train",
        )

    def close(self) -> None:
        self.start = self.first_values = {}
        self.candidate.close()

    def candidate_inputs(self, replicas: Replicas) -> list[Arrays] | None:
        try:
            batches = self.candidate.next_inputs()
        except (tf.errors.OutOfRangeError, StopIteration):
            if self._settings.leading:
                detail = "the candidate's input ends here, and the reference's goes on"
                self.ledger.fail("inputs", "batch", detail, "a missing repeat(), or fewer examples")
            return None
        if len(batches) != len(replicas):
            raise ComparisonError(
                f"The reference ran on {len(replicas)} replicas and the candidate on {len(batches)}. "
                "Give both the same number."
            )
        reference, candidate = replicas[0]["inputs"], batches[0]
        if not self.steps:
            self._input_pairs = pair_inputs(reference, candidate)
        # What the reference cannot supply, or supplies in another shape, stays the candidate's own.
        self._usable = {
            path: source
            for path, source in self._input_pairs.items()
            if np.ndim(candidate[path]) == np.ndim(reference[source])
        }
        self.inputs_repeat &= all(
            measure(replica["inputs"][source], batch[path]).ok
            for replica, batch in zip(replicas, batches)
            for path, source in self._input_pairs.items()
        )
        return batches

    def given(self, reference: ReplicaStep) -> Given:
        inputs = {path: reference["inputs"][source] for path, source in self._usable.items()}
        return Given(inputs, reference["draws"], {})

    def judge_inputs(
        self, replicas: Replicas, batches: Sequence[Arrays], repeatable: bool = True
    ) -> None:
        """Judge the candidate's own batch, and at the first step whether the variables pair up."""
        ledger = self.ledger
        pairs = [
            (source, replica["inputs"][source], batch[path])
            for replica, batch in zip(replicas, batches)
            for path, source in self._input_pairs.items()
        ]
        gaps = [measure(reference, candidate) for _, reference, candidate in pairs]
        sizes_only = (self.facts["random_input"] or not repeatable) and not all(
            gap.ok for gap in gaps
        )
        if sizes_only:
            why = "the pipeline is random, so both ran on the reference's batches"
            ledger.skip_stages(["inputs"], why)
        for (name, reference, candidate), gap in zip(pairs, gaps):
            if not sizes_only or np.shape(reference)[:1] != np.shape(candidate)[:1]:
                ledger.enter(
                    "inputs", name, gap, functools.partial(causes.of_inputs, reference, candidate)
                )
        if self.steps:
            return
        shuffles = bool(self.facts["shuffles"])
        if (
            self.mode == "train"
            and shuffles != bool(self.candidate.facts["shuffles"])
            and repeatable
            and (shuffles or not self.facts["random_input"])  # a queue may do the shuffling
        ):
            side = "reference" if shuffles else "candidate"
            ledger.fail("inputs", "shuffle", "the order of examples", f"only the {side} shuffles")
        for path in batches[0].keys() - self._input_pairs.keys():
            ledger.skip(f"the candidate's input {path}: the reference has nothing like it")
        self._judge_variables()

    def _judge_variables(self) -> None:
        pairing = self.variables.pairing
        for name, source in self.variables.view.by_weight.items():
            self.ledger.enter("variables", source, Gap(0, 0))
            row = {"reference": source, "candidate": name, "matched_by": pairing.how[name]}
            self.ledger.report.pairing.append(row)
        for guess in pairing.assumed:
            self.ledger.note(f"The recording does not say, so it is assumed that {guess}")
        for problem in self.variables.problems(training=self.mode == "train"):
            self.ledger.fail("variables", *problem)

    def check_draws(self, reference: ReplicaStep, candidate: ReplicaStep) -> None:
        """Decide whether the stages that depend on random draws can be judged."""
        hidden = self.facts["hidden_draws"] + self.candidate.facts["hidden_draws"]
        expected, actual = reference["draws"], candidate["draws"]
        taken = all(np.array_equal(np.ravel(a), np.ravel(b)) for a, b in zip(expected, actual))
        if hidden and not self._settings.same_streams:
            why = f"{hidden[0]} draws numbers that cannot be handed to the other side"
        elif (
            expected
            and actual
            and not (taken and self.facts["draws"] == self.candidate.facts["draws"])
        ):
            if taken and len(expected) != len(actual):
                return  # one side has a dropout that the other lacks, which is a difference
            why = "the two sides' random draws differ in kind or shape"
        else:
            return
        self.draws_pair = False
        stages = {"train": ["forward", "loss", "gradients", "state"], "eval": ["metrics"]}
        self.ledger.skip_stages(stages.get(self.mode, ["predictions"]), why)


def step_alone(candidate: Candidate) -> list[ReplicaStep]:
    """One step on the candidate's own batch, with its own draws."""
    return candidate.step([Given({}, [], {}) for _ in candidate.next_inputs()])


def _numbers(metrics: Arrays) -> Arrays:
    """Without serialised summaries, whose bytes show every rounding."""
    return {name: value for name, value in metrics.items() if not isinstance(value, bytes)}

"""Follows one phase of the reference with the candidate: what every mode has in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.errors import ComparisonError
from tpu_compat.parity import alignment, causes
from tpu_compat.parity.candidate import Candidate
from tpu_compat.parity.ledger import Explain, Ledger
from tpu_compat.parity.tolerance import Gap, measure

Replicas = Sequence[Mapping[str, Any]]


class Phase:
    """Evaluation and prediction. TrainingPhase adds the stages of a training step."""

    def __init__(
        self,
        ledger: Ledger,
        message: Mapping[str, Any],
        make_candidate: Callable[[], Candidate],
        mapping: Any,
        same_streams: bool,
        leading: bool,
    ) -> None:
        """`same_streams`: seeded ops draw alike on both sides. `leading`: the first phase."""
        self.ledger = ledger
        self.mode, self.facts = message["mode"], message["facts"]
        self._units: dict[int, np.float32] = {}
        self.candidate = make_candidate()
        self.variables = alignment.Variables(
            self.facts["variables"], self.candidate.facts["variables"], mapping
        )
        self._note_starting_slots(message["variables"])
        self.candidate.load(self.translate(message["variables"]))
        self.steps = 0
        self._replicated = False
        self.draws_pair = True
        self._same_streams = same_streams
        self._leading = leading
        self._input_pairs: dict[str, str] = {}

    def translate(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The reference's values, under the candidate's names and in its units."""
        pairs = self.variables.pairs.items()
        return {
            t: values[o] * self._unit(values) if self._converts(t) else values[o] for t, o in pairs
        }

    def read_back(self, candidate: Candidate, reference: Mapping[str, Any]) -> dict[str, Any]:
        """The candidate's values, under its own names and in the reference's units."""
        found = {name: candidate.read(name) for name in self.variables.pairs}
        return {n: v / self._unit(reference) if self._converts(n) else v for n, v in found.items()}

    def _converts(self, name: str) -> bool:
        return name.endswith("/velocity") and self.variables.pairs[name].endswith("/Momentum")

    def _unit(self, values: Mapping[str, Any]) -> np.float32:
        """Keras's velocity is TF1's accumulator times minus the last step's rate."""
        step = int(values["global_step"])
        if step not in self._units:
            self._units = {step: np.float32(-(self.candidate.rate(max(step - 1, 0)) or 1e-30))}
        return self._units[step]

    def _note_starting_slots(self, values: Mapping[str, Any]) -> None:
        """Copying the state across would hide that TF1's RMSProp starts at 1 and Keras's at 0."""
        for theirs, ours in self.variables.pairs.items() if not self.facts["first_step"] else ():
            if ours in self.variables.reference.slots and "Average" not in ours:
                starts = np.ravel(values[ours])[:1], np.ravel(self.candidate.read(theirs))[:1]
                if not np.array_equal(*starts):
                    slot = self.variables.reference.slots[ours][1]
                    self.ledger.skip(
                        f"the start of the {slot} slots, which was copied across: {starts[0][0]:g} "
                        f"in the reference, but {starts[1][0]:g} when the candidate runs alone"
                    )

    def step(self, message: Mapping[str, Any]) -> None:
        replicas = message["replicas"]
        self._replicated = len(replicas) > 1
        if self._leading:
            self.ledger.step = self.steps
        own = self.own_inputs(replicas)
        if own is None:
            return
        if self._leading:
            self.judge_inputs(replicas, own)
        results = self.candidate.step([self.given(replica) for replica in replicas])
        self.check_draws(replicas[0], results[0])
        if self.mode == "infer" and self.draws_pair:
            for ours, theirs in zip(replicas, results):
                self.judge_outputs("predictions", ours, theirs)
        self.steps += 1

    def judge_metrics(self, reference: Mapping[str, Any]) -> None:
        if not self.draws_pair or not self.steps:
            return
        found = self.candidate.metrics()
        for name, value in reference.items():
            alike = [
                key for key in found if key != "loss" and key.split("_")[-1] == name.split("_")[-1]
            ]
            partner = name if name in found else alike[0] if len(alike) == 1 else None
            if name == "global_step" or isinstance(value, bytes):
                continue
            if name == "loss" and self._replicated and not self.candidate.is_graph:
                self.ledger.skip(
                    "the evaluation loss: TPUEstimator reports replica 0's, a Task the whole batch's"
                )
            elif partner is not None:
                self.ledger.enter(
                    "metrics", name, measure(value, found[partner], coarsest="float32")
                )
            elif self.candidate.is_graph:
                self.ledger.fail("metrics", name, "the candidate has no such metric")
            else:
                self.ledger.skip(f"the metric {name}: the candidate has none of that name")

    def close(self) -> None:
        self.candidate.close()

    def own_inputs(self, replicas: Replicas) -> Replicas | None:
        try:
            own = self.candidate.next_inputs()
        except (tf.errors.OutOfRangeError, StopIteration):
            if self._leading:
                detail = "the candidate's input ends here, and the reference's goes on"
                self.ledger.fail("inputs", "batch", detail, "a missing repeat(), or fewer examples")
            return None
        if len(own) != len(replicas):
            raise ComparisonError(
                f"The reference ran on {len(replicas)} replicas and the candidate on {len(own)}. "
                "Give both the same number."
            )
        if not self.steps:
            self._input_pairs = alignment.pair_inputs(replicas[0]["inputs"], own[0])
        # What the reference cannot supply, or supplies in another shape, stays the candidate's own.
        self._usable = {
            theirs: ours
            for theirs, ours in self._input_pairs.items()
            if np.ndim(own[0][theirs]) == np.ndim(replicas[0]["inputs"][ours])
        }
        return own

    def given(self, replica: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {theirs: replica["inputs"][ours] for theirs, ours in self._usable.items()}
        return {"inputs": inputs, "draws": replica["draws"], "gradients": {}}

    def judge_inputs(self, replicas: Replicas, own: Replicas, repeatable: bool = True) -> None:
        """Judge the candidate's own batch, and at the first step whether the variables pair up."""
        ledger = self.ledger
        gaps = [
            (
                ours,
                measure(replica["inputs"][ours], batch[theirs]),
                replica["inputs"][ours],
                batch[theirs],
            )
            for replica, batch in zip(replicas, own)
            for theirs, ours in self._input_pairs.items()
        ]
        if (self.facts["random_input"] or not repeatable) and not all(gap[1].ok for gap in gaps):
            ledger.skip(
                "the inputs' values: the pipeline is random, so both ran on the reference's batches"
            )
            gaps = [gap for gap in gaps if np.shape(gap[2])[:1] != np.shape(gap[3])[:1]]
        for name, gap, *values in gaps:
            ledger.enter("inputs", name, gap, lambda values=values: causes.of_inputs(*values))  # type: ignore[misc]
        if self.steps:
            return
        shuffled = [bool(facts["shuffles"]) for facts in (self.facts, self.candidate.facts)]
        if self.mode == "train" and shuffled[0] != shuffled[1] and repeatable:
            side = "reference" if shuffled[0] else "candidate"
            ledger.fail("inputs", "shuffle", "the order of examples", f"only the {side} shuffles")
        for path in own[0].keys() - self._input_pairs.keys():
            ledger.skip(f"the candidate's input {path}: the reference has nothing like it")
        self._judge_variables()

    def _judge_variables(self) -> None:
        pairing = self.variables.pairing
        for theirs, ours in pairing.pairs.items():
            self.ledger.enter("variables", ours, Gap(0, 0))
            row = {"reference": ours, "candidate": theirs, "matched_by": pairing.how[theirs]}
            self.ledger.report.pairing.append(row)
        for problem in self.variables.problems(training=self.mode == "train"):
            self.ledger.fail("variables", *problem)

    def check_draws(self, reference: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        """Decide whether the stages that depend on random draws can be judged."""
        hidden = self.facts["hidden_draws"] + self.candidate.facts["hidden_draws"]
        ours, theirs = reference["draws"], result["draws"]
        taken = all(np.array_equal(np.ravel(a), np.ravel(b)) for a, b in zip(ours, theirs))
        if hidden and not self._same_streams:
            why = f"{hidden[0]} draws numbers that cannot be handed to the other side"
        elif (
            ours and theirs and not (taken and self.facts["draws"] == self.candidate.facts["draws"])
        ):
            if taken and len(ours) != len(theirs):
                return  # one side has a dropout that the other lacks, which is a difference
            why = "the two sides' random draws differ in kind or shape"
        else:
            return
        self.draws_pair = False
        stages = {"train": "forward, loss, gradients and state", "eval": "metrics"}
        self.ledger.skip(f"{stages.get(self.mode, 'predictions')}: {why}")

    def judge_outputs(
        self,
        stage: str,
        ours: Mapping[str, Any],
        theirs: Mapping[str, Any],
        explain: Explain | None = None,
    ) -> None:
        """A port may end where the loss begins (the logits) or where PREDICT ends."""
        expected = {**ours.get("outputs", {}), **ours.get("tail", {})}
        found = {**theirs.get("outputs", {}), **theirs.get("tail", {})}
        coarsest = self.facts.get("coarsest", "")
        if not expected or not found:
            self.ledger.skip(f"{stage}: without a PREDICT branch, the model's end cannot be found")
            return
        judged = 0
        for name, value in found.items():
            alike = {
                key: measure(other, value, coarsest=coarsest)
                for key, other in expected.items()
                if key == name or (name not in expected and np.size(other) == np.size(value))
            }
            if alike:
                best = min(alike, key=lambda key: alike[key].largest)
                self.ledger.enter(stage, best, alike[best], explain)
                judged += 1
            else:
                self.ledger.skip(
                    f"the candidate's output {name}: the reference has none of that size"
                )
        lacking = (
            [name for name in ours["tail"] if name not in found] if stage == "predictions" else []
        )
        if not judged or (lacking and self.candidate.is_graph):
            name = (lacking or list(expected))[0]
            detail = f"shape {np.shape(expected[name])}, and the candidate has no such output"
            self.ledger.fail(stage, name, detail)

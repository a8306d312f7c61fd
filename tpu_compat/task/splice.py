"""A TF1 model_fn with its model, its loss or its optimizer swapped for a native one.

The original is built whole, so that its variables, initialisers, hooks and metrics stay. Then what
lies downstream of the swapped part is rebuilt on the native part's tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import log
from tpu_compat.capture import modes
from tpu_compat.capture.model_fn import ModelFnCall, capture_model_fn
from tpu_compat.checkpoints import mappings, transfer
from tpu_compat.checkpoints.inventory import Described, PairedVariables
from tpu_compat.checkpoints.pairing import forget_bias
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.checkpoints.pairing.matching import Pairing
from tpu_compat.errors import ConversionError, PairingError
from tpu_compat.graph import gradients, model_boundary, walk
from tpu_compat.graph.lineage import Lineage, input_leaves
from tpu_compat.graph.replay import rewired
from tpu_compat.internals import estimator_lib
from tpu_compat.task import in_graph, keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_model_fn, source_of
from tpu_compat.types import EstimatorSpec, Nest, Op, Params, RunConfig, Scaffold, Tensor, Variable


class SplicedModelFn:
    """Offers `model_fn`: the Task's original one, with the swapped parts in their places."""

    def __init__(self, task: Task, compared: bool = False) -> None:
        """`compared`: a parity run is about to confirm how the weights were paired."""
        assert task.model_fn is not None
        self._task, self._compared = task, compared
        self._original = as_model_fn(task.model_fn)
        self._others: dict[str, ModelFnCall] = {}

    def model_fn(
        self, features: Nest, labels: Nest, mode: str, params: Params, config: RunConfig
    ) -> EstimatorSpec:
        task = self._task
        original = functools.partial(self._original, mode=mode, params=params, config=config)
        call = capture_model_fn(original, features, labels, mode)
        graph = _SplicedGraph(task, call)
        if not (task.keeps("model") and task.keeps("loss") and task.metrics is None):
            graph.find_boundary(self._other_mode("train" if mode == "infer" else "infer"))
        if not task.keeps("model"):
            graph.swap_model(config.tf_random_seed, self._compared)
        if mode == "infer":
            return graph.rebuilt(predictions=call.spec.predictions)
        graph.swap_loss()
        if mode == "train":
            return graph.training_spec(params["use_tpu"], config)
        return graph.evaluation_spec()

    def _other_mode(self, mode: str) -> ModelFnCall:
        if mode not in self._others:
            self._others[mode] = modes.capture_for_conversion(source_of(self._task), mode)
        return self._others[mode]


class _SplicedGraph:
    """One mode's graph, and the tensors in it that have been replaced so far."""

    def __init__(self, task: Task, call: ModelFnCall) -> None:
        mode, spec = call.mode, call.spec
        self._task, self._features, self._labels = task, call.features, call.labels
        self._mode, self._spec = mode, spec
        self._inputs = call.inputs
        self._replaced: dict[str, Tensor] = {}
        self._boundary: list[Tensor] = []
        self._outputs: Nest = None
        self._native_losses: list[Tensor] | None = None
        self._updates: list[Op] = []
        self._skipped: list[Op] = []
        self._total = self._loss = spec.loss
        if mode == "train":
            self._step = Lineage.trace(walk.elements([spec.loss, spec.train_op]), self._inputs)
            self._calls = gradients.used_by(call.gradient_calls, self._step.order)
            if len(self._calls) != 1 or len(self._calls[0].objectives) != 1:
                raise ConversionError(
                    f"This model_fn takes gradients {len(self._calls)} times, so its model, loss and "
                    "optimizer cannot be swapped one at a time. Port it as a whole."
                )
            self._total = model_boundary.unscaled(self._calls[0].objectives[0])
        roots = walk.elements(spec.predictions if mode == "infer" else [self._total])
        self._lineage = Lineage.trace(roots, self._inputs)
        self._model_variables = set().union(*(self._lineage.variables[t.name] for t in roots))
        if mode == "train":
            self._updates = model_boundary.find_state_updates(
                self._step, self._calls, self._model_variables
            )
            self._model_variables |= {
                name
                for op in self._updates
                for v, _ in walk.accesses(op)
                if (name := walk.variable_name(v))
            }

    def find_boundary(self, other: ModelFnCall) -> None:
        self._other = other.lineage()
        if self._mode == "infer":
            outputs = walk.elements(self._spec.predictions)
            pairs = model_boundary.find_boundary(outputs, self._lineage, self._other)
        else:
            pairs = model_boundary.find_boundary(other.ends, self._other, self._lineage)
        self._boundary = [p.in_predict if self._mode == "infer" else p.in_loss for p in pairs]
        if not self._boundary:
            raise ConversionError(
                "The loss and the predictions of this model_fn share no tensor, so there is no "
                "place where its model ends. Port the model and the loss together."
            )
        self._outputs = self._boundary[0] if len(self._boundary) == 1 else tuple(self._boundary)

    def swap_model(self, seed: int | None, compared: bool) -> None:
        twin = in_graph.EagerModelTwin(self._task, self._features, seed)
        pairing, known = self._pair(twin)
        variables = in_graph.laid_out(pairing.layouts, known)
        log.once(
            "the swapped-in model takes its variables, and their initial values, from the model_fn"
        )
        training = self._mode == "train"
        self._outputs, self._native_losses, updates = twin.call(self._features, training, variables)
        self._skipped, self._updates = self._updates, updates
        outputs = tf.nest.flatten(self._outputs)
        if pairing.ambiguous and not compared:
            self._confirm_by_depth(pairing, known)
            transfer.refuse_guesses(pairing, "the model_fn", transfer.GET_A_MAPPING)
        for tensor in self._boundary:
            fits = [t for t in outputs if t.shape.is_compatible_with(tensor.shape)]
            if not fits:
                raise ConversionError(
                    f"The model must return what the model_fn's loss is computed from: {tensor.op.name} "
                    f"of shape {tensor.shape}. It returns {[t.shape for t in tf.nest.flatten(self._outputs)]}."
                )
            outputs = [t for t in outputs if t is not fits[0]]
            self._replaced[tensor.name] = tf.cast(fits[0], tensor.dtype)

    def swap_loss(self) -> None:
        """The regularisers belong to the model, and go or stay with it."""
        task, total = self._task, self._total
        penalties = model_boundary.find_penalties(total, self._lineage)
        added = penalties if self._native_losses is None else self._native_losses
        if not task.keeps("loss"):
            labels = keras_parts.labels_of(task, self._features, self._labels)
            if labels is None and not keras_parts.takes_features(task.require("loss")):
                raise ValueError("The new loss needs labels: pass label_key= to replace() as well.")
            new = in_graph.mean_loss(task, self._features, labels, self._outputs, added)
        elif self._native_losses is not None:
            zeros = {term.name: tf.zeros_like(term) for term in penalties}
            [data] = rewired([total], {**self._replaced, **zeros}, self._skipped)
            new = in_graph.plus(data, added)
        else:
            return
        self._replaced[total.name] = new
        self._loss = (
            rewired([self._spec.loss], self._replaced, self._skipped)[0]
            if task.keeps("loss")
            else new
        )

    def evaluation_spec(self) -> EstimatorSpec:
        spec = self._spec
        metrics = getattr(spec, "eval_metrics", None)
        if self._task.metrics is not None:
            labels = keras_parts.labels_of(self._task, self._features, self._labels)
            metrics = in_graph.metric_ops(self._task, self._features, labels, self._outputs)
        elif hasattr(spec, "eval_metric_ops"):
            return self.rebuilt(eval_metric_ops=spec.eval_metric_ops)._replace(loss=self._loss)
        elif metrics:
            metrics = (metrics[0], self._rebuild([metrics[1]])[0])
        return self._tpu_spec(
            loss=self._loss, eval_metrics=metrics, evaluation_hooks=spec.evaluation_hooks
        )

    def training_spec(self, on_tpu: bool, config: RunConfig) -> EstimatorSpec:
        spec, [call] = self._spec, self._calls
        hooks = [*spec.training_hooks, *getattr(spec, "training_chief_hooks", ())]
        if self._task.keeps("optimizer"):
            if self._replaced:
                objective = rewired(call.objectives, self._replaced, self._skipped)
                for old, new, weight in zip(
                    call.gradients, tf.gradients(objective, call.variables), call.variables
                ):
                    self._replaced.update(
                        gradients.substitutions(old, tf.zeros_like(weight) if new is None else new)
                    )
            train_op = tf.group(*self._rebuild([spec.train_op]), *self._updates)
            return self._tpu_spec(loss=self._loss, train_op=train_op, training_hooks=hooks)
        written = set(map(walk.variable_name, walk.written_by(self._step.order)))
        for variable in tf.global_variables():
            if variable.op.name in written - self._model_variables - {"global_step"}:
                in_graph.forget(variable)
        saved = {variable.op.name: variable for variable in tf.global_variables()}
        weights = {variable.op.name: variable for variable in call.variables}
        total = self._replaced.get(self._total.name, self._total)
        update, state = in_graph.minimize(self._task, total, weights, on_tpu)
        scaffold_fn = self._scaffold_fn()
        return self._tpu_spec(
            loss=self._loss,
            train_op=tf.group(update, *self._updates),
            training_hooks=hooks,
            scaffold_fn=lambda: in_graph.saving_scaffold({**saved, **state}, config, scaffold_fn()),
        )

    def rebuilt(self, **fields: Nest) -> EstimatorSpec:
        return self._spec._replace(**dict(zip(fields, self._rebuild(list(fields.values())))))

    def _rebuild(self, structures: Sequence[Nest]) -> list[Nest]:
        flat = tf.nest.flatten(structures)
        elements = [walk.elements(leaf) for leaf in flat]
        rebuilt = iter(
            rewired([each[0] for each in elements if each], self._replaced, self._skipped)
        )
        return tf.nest.pack_sequence_as(
            structures, [next(rebuilt) if e else leaf for leaf, e in zip(flat, elements)]
        )

    def _scaffold_fn(self) -> Callable[[], Scaffold]:
        spec = self._spec
        return getattr(spec, "scaffold_fn", None) or (
            lambda: getattr(spec, "scaffold", tf.train.Scaffold())
        )

    def _tpu_spec(self, **fields: Nest) -> EstimatorSpec:
        host_call = getattr(self._spec, "host_call", None)
        if host_call:
            fields["host_call"] = (host_call[0], self._rebuild([host_call[1]])[0])
        return estimator_lib.tpu_estimator.TPUEstimatorSpec(
            self._mode, **{"scaffold_fn": self._scaffold_fn(), **fields}
        )

    def _pair(self, twin: in_graph.EagerModelTwin) -> tuple[Pairing, dict[str, Variable]]:
        """The native model's weights against the model_fn's variables, and those by name."""
        used = set().union(*(self._lineage.variables[t.name] for t in self._boundary))
        other = self._other.variables.values()
        trainable = {id(variable) for variable in tf.trainable_variables()}
        known = {v.op.name: v for v in tf.global_variables()}
        original: list[Described] = [
            {"name": name, "shape": v.shape.as_list(), "trainable": id(v) in trainable}
            for name, v in known.items()
            if name in used or (id(v) not in trainable and any(name in each for each in other))
        ]
        swapped: list[Described] = [
            {"name": name, "shape": list(weight.shape), "trainable": name in twin.trainable}
            for name, weight in twin.weights.items()
        ]
        paired = PairedVariables(
            original,
            swapped,
            mappings.read(self._task.mapping),
            structure=Structure.of(twin.model, twin.weights),
            forget_biases=forget_bias.in_ops(self._lineage.order, walk.inner_nodes),
        )
        for problem in paired.problems(training=True):
            raise PairingError(*problem)
        transfer.trust_converted(paired.pairing, twin.weights)
        return paired.pairing, known

    def _confirm_by_depth(self, pairing: Pairing, known: Mapping[str, Variable]) -> None:
        """An order is right where each weight follows the same kernels in both models."""
        kernels = {name for name, variable in known.items() if variable.shape.rank > 1}
        inputs = input_leaves(self._features, self._labels)
        old, new = (
            Lineage.trace(walk.elements(ends), inputs).applied_before(kernels)
            for ends in (self._boundary, self._outputs)
        )
        for name, options in [*pairing.ambiguous.items()]:
            own = pairing.layouts[name].names[0]
            rivals = [old.get(each) for each in options if each != own]
            is_statistic = own not in self._lineage.trainable  # it goes where its layer went
            if is_statistic or (old.get(own) == new.get(own) and old.get(own) not in rivals):
                del pairing.ambiguous[name]

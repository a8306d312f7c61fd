"""Cuts a model_fn's graphs into the slices of a Bundle."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tpu_compat import log, scopes
from tpu_compat.adapter import serialization
from tpu_compat.adapter.bundle import Bundle, Slice, WeightSpec
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.errors import ConversionError, abbreviate, brief
from tpu_compat.graph import gradients, model_boundary, random_ops, walk
from tpu_compat.graph.blame import origin
from tpu_compat.graph.lineage import Lineage
from tpu_compat.graph.model_boundary import SharedTensor
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.types import Element, Graph, Op, Tensor, Variable

# Prediction keys or tensor names, as to_keras takes them.
Outputs = str | Sequence[str] | Mapping[str, str] | None


class Splitter:
    """Cuts one slice after another, and collects what each graph must keep for them."""

    def __init__(self, graphs: Mapping[str, ModelFnCall], outputs: Outputs) -> None:
        self._graphs = graphs
        self._slices: dict[str, Slice] = {}
        self._roots: dict[str, list[Element]] = collections.defaultdict(list)
        self._named = False
        self._outputs, self._single = self._choose_outputs(outputs)

    def bundle(self, why_not_trainable: str) -> Bundle:
        """Its weights and tables have no values yet."""
        predict = self._graphs["infer"]
        self._cut("predict", "infer", predict.inputs, self._outputs)
        if "train" in self._graphs:
            self._cut_training()
        if "eval" in self._graphs:
            graph = self._graphs["eval"]
            self._cut("eval_loss", "eval", graph.inputs, {"loss": graph.spec.loss}, backward=False)
        used = {name for each in self._slices.values() for name in each.weights}
        variables = {
            k: v for graph in [*self._graphs.values()][::-1] for k, v in graph.variables.items()
        }
        if "train" in self._graphs:
            self._cut_constraints(used)
        weights = [
            WeightSpec(
                name=name, shape=v.shape.as_list(), dtype=v.dtype.name, trainable=bool(v.trainable)
            )
            for name, v in variables.items()
            if name in used
        ]
        packed = {
            mode: serialization.pack_graph(self._graphs[mode].graph, r)
            for mode, r in self._roots.items()
        }
        return Bundle(
            packed, self._slices, weights, {}, self._single, why_not_trainable, self._graphs
        )

    def tables(self, mode: str) -> list[Op]:
        """The lookup tables that a mode's slices use. Refuses any other resource."""
        tables = []
        for op in walk.ancestors(self._roots[mode]):
            if op.type == "HashTableV2":
                tables.append(op)
            elif op.type != "VarHandleOp" and "shared_name" in op.node_def.attr:
                raise ConversionError(
                    f"{op.name} (built at {origin(op)}) is a {op.type}, a kind of state that a Keras "
                    "model cannot hold. Move it into the input_fn, or stay on the modern backend."
                )
        return tables

    def _choose_outputs(self, wanted: Outputs) -> tuple[dict[str, Tensor], bool]:
        predict = self._graphs["infer"]
        predictions = predict.spec.predictions
        offered = (
            dict(predictions) if isinstance(predictions, dict) else {"predictions": predictions}
        )
        if predict.mode != "infer" and not walk.elements(predictions):
            offered = {}
        if wanted is None:
            return offered, not isinstance(predictions, dict)
        keys = [wanted] if isinstance(wanted, str) else list(wanted)
        names = list(wanted.values()) if isinstance(wanted, Mapping) else keys
        chosen = {}
        for key, name in zip(keys, names):
            try:
                chosen[key] = offered[name] if name in offered else _tensor(predict.graph, name)
            except (KeyError, ValueError):
                raise ConversionError(
                    f"outputs names {name!r}, which is neither a prediction ({abbreviate(offered)}) nor a "
                    "tensor of the graph. Give the tensor a name with tf.identity."
                ) from None
        lineage = Lineage.trace(chosen.values(), predict.inputs)
        for key, tensor in chosen.items():
            if lineage.needs_labels(tensor):
                raise ConversionError(f"{key} is computed from the labels. Choose other outputs=.")
        self._named = offered.keys().isdisjoint(names)
        return chosen, isinstance(wanted, str)

    def _cut_training(self) -> None:
        predict, train = self._graphs["infer"], self._graphs["train"]
        spec = train.spec
        step = Lineage.trace(walk.elements([spec.loss, spec.train_op]), train.inputs)
        calls = gradients.used_by(train.gradient_calls, step.order)
        one_call = len(calls) == 1 and len(calls[0].objectives) == 1
        total = model_boundary.unscaled(calls[0].objectives[0]) if one_call else spec.loss
        forward = Lineage.trace([total], train.inputs)
        outputs = list(self._outputs.values())
        predicted = Lineage.trace(outputs, predict.inputs)
        pairs = self._boundary(outputs, predicted, forward, total)
        read = set().union(
            *(predicted.variables[t.name] for t in outputs), forward.variables[total.name]
        )
        updates = model_boundary.find_state_updates(step, calls, read)
        with scopes.building(train.graph):
            order_accesses([total, *updates])
        available = set().union(*(predicted.inputs[t.name] for t in outputs))
        own = [op for op in updates if all(step.inputs[t.name] <= available for t in op.inputs)]
        if len(own) < len(updates):
            log.logger.warning(
                "some state updates need the labels, so they run only with the model_fn's own loss."
            )
        ends = {f"boundary/{i}": pair for i, pair in enumerate(pairs)}
        self._cut(
            "train", "train", train.inputs, {key: pair.in_loss for key, pair in ends.items()}, own
        )
        self._cut(
            "tail",
            "infer",
            {**predict.inputs, **{k: p.in_predict for k, p in ends.items()}},
            self._outputs,
        )
        self._cut("train_loss", "train", train.inputs, {"loss": total}, updates)
        terms = train.graph.get_collection(tf.GraphKeys.REGULARIZATION_LOSSES)
        penalties = model_boundary.find_penalties(total, forward)
        if terms and not penalties:
            log.logger.warning(
                "the model_fn never adds its regularisers to the loss; model.losses leaves them out too."
            )
        if penalties:
            self._cut("penalties", "train", {}, {str(i): term for i, term in enumerate(penalties)})

    def _cut_constraints(self, weights: Collection[str]) -> None:
        train = self._graphs["train"]
        for name, variable in train.variables.items():
            if name in weights and variable.constraint:
                with scopes.building(train.graph):
                    value = tf.placeholder(variable.dtype, variable.shape, "unconstrained")
                    ends = {"value": variable.constraint(value)}
                self._cut(
                    f"constraint/{name}", "train", {"boundary/0": value}, ends, backward=False
                )

    def _boundary(
        self, outputs: Sequence[Tensor], predicted: Lineage, forward: Lineage, total: Tensor
    ) -> list[SharedTensor]:
        train = self._graphs["train"].graph
        if self._named:
            try:
                return [SharedTensor(tensor, _tensor(train, tensor.name)) for tensor in outputs]
            except (KeyError, ValueError):
                pass
        pairs = model_boundary.find_boundary(outputs, predicted, forward)
        # Past the boundary, training=True runs PREDICT's ops. That is wrong where TRAIN's differ.
        tail = walk.ancestors(outputs, {pair.in_predict.name for pair in pairs})
        rest = walk.ancestors([total], {pair.in_loss.name for pair in pairs})
        weighted = [op for op in tail if predicted.applies_weights(op)]
        modal = [
            op
            for op in rest
            if random_ops.has_stream(op.node_def) and not random_ops.is_candidate_sampler(op.type)
        ]
        modal += [op for op in rest if "is_training" in op.node_def.attr or "moments" in op.name]
        if weighted and (modal or not pairs):
            raise ConversionError(
                f"It is ambiguous where the model ends: {weighted[-1].name} is computed differently in "
                "TRAIN and PREDICT, and no later tensor has one name in both. Name the model's "
                "result with tf.identity(logits, 'logits') and pass outputs='logits', or pass "
                "inference_only=True."
            )
        return pairs

    def _cut(
        self,
        name: str,
        mode: str,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        updates: Sequence[Op] = (),
        backward: bool = True,
    ) -> None:
        source = self._graphs[mode]
        roots = [*outputs.values(), *updates]
        order = walk.ancestors(roots, {tensor.name for tensor in inputs.values()})
        if merge := next((op for op in order if op.type == "Merge"), None):
            raise ConversionError(
                f"{merge.name} (built at {origin(merge)}) is part of TF1's control flow, which a "
                "Keras model cannot hold. Rebuild the imported graph with tf.cond and "
                "tf.while_loop, or stay on the modern backend."
            )
        used = {key: tensor for key, tensor in inputs.items() if walk.uses(order, roots, [tensor])}
        weights = {op.name: source.variables[op.name] for op in order if op.type == "VarHandleOp"}
        if backward and any(op.type == "TensorArrayV3" for op in order):
            log.logger.warning("the model passes no gradient: it holds a loop that TF1 stored.")
            backward = False
        with scopes.building(source.graph):
            seeds, *by_source = (
                _backward(outputs, used, weights) if backward else _Backward({}, {}, {})
            )
        self._roots[mode] += [*roots, *used.values(), *seeds.values()]
        self._roots[mode] += [
            part for group in by_source for parts in group.values() for part in parts
        ]
        names = [
            {key: [part.name for part in parts] for key, parts in group.items()}
            for group in by_source
        ]
        self._slices[name] = Slice(
            mode,
            {key: tensor.name for key, tensor in used.items()},
            {key: tensor.name for key, tensor in outputs.items()},
            [op.name for op in updates],
            list(weights),
            {key: seed.name for key, seed in seeds.items()},
            *names,
        )


class _Backward(NamedTuple):
    """A slice's backward pass: a placeholder for each output, and the parts of each gradient."""

    seeds: dict[str, Tensor]
    of_inputs: dict[str, list[Tensor]]
    of_weights: dict[str, list[Tensor]]


def _backward(
    outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor], weights: Mapping[str, Variable]
) -> _Backward:
    """Build the gradients in the TF1 graph, the only place where its custom ones are known."""
    floats = {key: tensor for key, tensor in inputs.items() if tensor.dtype.is_floating}
    trainable = {key: variable for key, variable in weights.items() if variable.trainable}
    ends = {key: tensor for key, tensor in outputs.items() if tensor.dtype.is_floating}
    seeds = {key: tf.placeholder(end.dtype, end.shape, "upstream") for key, end in ends.items()}
    # An input may pass through an op without a gradient, such as an image decoder.
    for sources in (floats, {}):
        try:
            computed = iter(
                tf.gradients(
                    list(ends.values()),
                    [*sources.values(), *trainable.values()],
                    list(seeds.values()),
                    stop_gradients=list(floats.values()),
                )
            )
        except LookupError as error:
            if not sources:
                log.logger.warning(f"a part of the model passes no gradient ({brief(error)}).")
            continue
        groups = [dict(zip(group, computed)) for group in (sources, trainable)]
        return _Backward(
            seeds,
            *({k: gradients.parts(g) for k, g in each.items() if g is not None} for each in groups),
        )
    return _Backward({}, {}, {})


def _tensor(graph: Graph, name: str) -> Tensor:
    return graph.get_tensor_by_name(name if ":" in name else name + ":0")

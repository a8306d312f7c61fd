"""load_tf1_weights and resume."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np

from tpu_compat import log, scopes
from tpu_compat.checkpoints import state, transfer
from tpu_compat.checkpoints.keras_weights import LoadReport, assign, named_weights
from tpu_compat.checkpoints.mappings import LoadedNames
from tpu_compat.checkpoints.transfer import Match
from tpu_compat.errors import CheckpointError, abbreviate
from tpu_compat.graph import walk
from tpu_compat.internals.keras import tf_variable
from tpu_compat.task.definition import Task
from tpu_compat.types import KerasModel, KerasOptimizer, NameMapping, StrPath, Weight


def load_tf1_weights(
    model: KerasModel,
    checkpoint: StrPath,
    mapping: NameMapping | None = None,
    *,
    allow_partial: bool = False,
    allow_ambiguous: bool = False,
    original: Task | None = None,
    averaged: bool | None = None,
) -> LoadReport:
    """Load a name-based checkpoint into a built Keras model, or change nothing and raise.

    Weights are matched by `mapping`, then by names and their parts, then by order and shape.

    Args:
      checkpoint: a folder, a prefix, or one of a checkpoint's files.
      mapping: {checkpoint name: weight name}, a report's `mapping`, or the JSON file of either.
      allow_partial: accept weights that the checkpoint lacks, and model variables left over in it.
      allow_ambiguous: accept a guess: a match by order among variables of one shape, or an LSTM's
        default forget_bias.
      original: the Task that wrote the checkpoint. Both models are run to confirm a match by order.
      averaged: whether to load moving averages in place of the raw weights. Default: what the
        `original` serves. Without one, the averages if the .meta file shows that training never
        reads them, and otherwise you must choose.
    """
    prefix, weights, call = state.locate(checkpoint), named_weights(model), None
    if original is not None:
        # Importing these loads Estimator, which a checkpoint alone does without.
        from tpu_compat.adapter.resuming import averages
        from tpu_compat.adapter.resuming import original as both
        from tpu_compat.frontend.install import ensure_installed

        ensure_installed()
        call = both.serving_graph(original)
    graph = None if call is None else call.graph.as_graph_def()
    match = transfer.match_checkpoint(model, prefix, mapping, allow_partial, graph)
    pairing, sources = match.pairing, dict(match.view.by_weight)
    remedy = "Pass original= to confirm it by running both"
    if original is not None and call is not None and pairing.ambiguous:
        before = _values_of(weights)
        _assign(weights, _read(match, sources))
        doubtful = match.view.sources([sources[name] for name in pairing.ambiguous])
        left = both.unconfirmed(original, call, prefix, model, doubtful)
        _assign(weights, before)
        remedy = _settle(match, left, allow_ambiguous)
    if not allow_ambiguous:
        advice = f"{remedy}, or pass allow_ambiguous=True to accept the guess."
        transfer.refuse_guesses(pairing, prefix, advice)

    kept = match.averages()
    kept = {name: kept[source] for name, source in sources.items() if source in kept}
    if averaged and not kept:
        raise CheckpointError(f"{prefix} has no moving averages. Drop averaged=True.")
    if averaged is None and call is not None:
        served = averages.served(call)
        kept = {n: each for n, each in kept.items() if served & {*match.view.sources([each])}}
    elif averaged is None and kept:
        _require_only_served(match, kept.values())
    elif not averaged:
        kept = {}
    sources.update(kept)
    _assign(weights, _read(match, sources))
    skipped = sorted(match.view.stored.keys() - {*match.view.sources(sources.values())})
    report = LoadReport(
        LoadedNames(match.mapping),
        skipped,
        pairing.missing,
        match.mapping,
        pairing.how,
        list(pairing.ambiguous),
        list(kept),
    )
    log.logger.info(f"{prefix}: {report}")
    return report


def resume(
    original: Task,
    model: KerasModel,
    checkpoint: StrPath,
    mapping: NameMapping | None = None,
    *,
    averaged: bool = False,
) -> KerasOptimizer:
    """Load the weights into `model`, and return the optimizer that takes the original's next step.

    It has the slots, step, schedule, clipping, constraints and moving averages. Training goes on
    from the raw weights, as TF1's did; inside `optimizer.averaged_weights()` the model has the
    averages. With `averaged=True` it goes on from those instead.

    Raises:
      CheckpointError, ConversionError: as load_tf1_weights and to_keras_optimizer. The model's
        weights are then unchanged.
    """
    from tpu_compat.adapter.resuming.optimizer import build_optimizer

    weights = named_weights(model)
    before = _values_of(weights)
    report = load_tf1_weights(model, checkpoint, mapping, original=original, averaged=averaged)
    try:
        return build_optimizer(original, model, checkpoint, report.mapping, needs_averages=True)
    except BaseException:
        _assign(weights, before)
        raise


def _require_only_served(match: Match, averages: Collection[str]) -> None:
    """Averages that training never reads have no use but to be served."""
    shadows, example = {*match.view.sources(averages)}, next(iter(averages))
    nodes = {node.name: node for node in transfer.graph_beside(match.prefix).node}
    weights = {*match.view.sources(match.view.by_weight.values())}
    writes = [
        node.name
        for node in nodes.values()
        if node.input and node.input[0] in weights and re.search("Apply|Assign|Scatter", node.op)
    ]

    def sources(name: str) -> list[str]:
        return [ref.partition(":")[0] for ref in nodes[name].input if ref[0] != "^"]

    read = set(walk.in_order(writes, sources))
    if not read or not shadows <= nodes.keys() or shadows & read:
        raise CheckpointError(
            f"{match.prefix} also has moving averages, such as {example}, and nothing shows whether the "
            "original served them. Pass averaged=True or False to choose, or original= to follow it."
        )
    log.logger.info(
        f"{match.prefix} keeps moving averages only to serve them, such as {example}, so they are "
        "loaded. To go on training, use resume, or pass averaged=False."
    )


def _read(match: Match, sources: Mapping[str, str]) -> dict[str, np.ndarray]:
    values = match.read(sources.values())
    return {name: values[source] for name, source in sources.items()}


def _values_of(weights: Mapping[str, Weight]) -> dict[str, np.ndarray]:
    with scopes.eager():
        return {name: weight.numpy() for name, weight in weights.items()}


def _assign(weights: Mapping[str, Weight], values: Mapping[str, np.ndarray]) -> None:
    for name, value in values.items():
        assign(tf_variable(weights[name]), value)


def _settle(match: Match, left: list[str] | str, allowed: bool) -> str:
    """Act on what running both showed. Returns the advice for what stays in doubt."""
    pairing = match.pairing
    if isinstance(left, str):
        return f"The two models could not be run on the original's batch to confirm it ({left}). Check it"
    if left and not allowed:
        raise CheckpointError(
            f"The match is ambiguous: {abbreviate(left, 4)} were paired by order alone, and with them "
            "the model's outputs are not the original's. Either that order is wrong, or the model "
            "differs; tpu_compat.compare names the layer. Name the layers as TF1 did, pass mapping=, "
            "or allow_ambiguous=True."
        )
    for name in list(pairing.ambiguous):
        if not {*pairing.layouts[name].names} & {*left}:
            del pairing.ambiguous[name]
            pairing.how[name] = "order, confirmed by running both models"
    return "Running both models does not confirm it. Check it"

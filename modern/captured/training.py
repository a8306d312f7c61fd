"""A captured graph's own share in a training: its summaries, its Saver and its listeners."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Sequence

import tensorflow as tf

from tpu_compat import internals, patching, scopes
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern.callbacks.summaries import Events
from tpu_compat.modern.captured.state import GraphState
from tpu_compat.modern.config import TrainConfig
from tpu_compat.modern.run import TrainingPlan
from tpu_compat.types import Graph, Hook, Listener, Tensor

tf1 = tf.compat.v1
_BYTES_OF_A_NODE = 5000


def plan(
    graph_state: GraphState,
    config: TrainConfig,
    hooks: Sequence[Hook],
    listeners: Sequence[Listener],
) -> TrainingPlan:
    """Honours the user's Saver or CheckpointSaverHook."""
    captured, session = graph_state.captured, graph_state.session
    with scopes.building(captured.graph):
        only_loss = _add_loss_summary(captured)
        config = _with_savers_limits(captured, config)
    every_hook = [*hooks, *captured.hooks, *captured.chief_hooks]
    saver_hook = next((h for h in every_hook if isinstance(h, tf1.train.CheckpointSaverHook)), None)
    if saver_hook is not None:
        known = internals.sessions.listeners_of(saver_hook)
        known.extend(each for each in listeners if each not in known)
        config = dataclasses.replace(
            config, save_checkpoints_steps=None, save_checkpoints_secs=None
        )
    elif listeners and not config.saves:
        raise ValueError(
            "There should be a CheckpointSaverHook to use saving_listeners. Set "
            "save_checkpoints_steps or save_checkpoints_secs in the RunConfig."
        )

    def find_summary_op() -> Tensor | None:
        alone = only_loss and len(captured.graph.get_collection(tf1.GraphKeys.SUMMARIES)) == 1
        return None if alone else captured.scaffold.summary_op

    def tell_listeners(event: str, *step: int) -> list[object]:
        arguments = (session, *step) if step else ()
        with scopes.building(captured.graph):
            return [getattr(listener, event)(*arguments) for listener in listeners]

    def save_by_hook(step: int) -> None:
        assert saver_hook is not None
        with scopes.building(captured.graph):
            saver_hook.end(session)

    return TrainingPlan(
        config,
        find_summary_op,
        tell_listeners,
        None if saver_hook is None else save_by_hook,
        functools.partial(_write_graph, captured.graph, config),
    )


def _add_loss_summary(captured: CapturedGraph) -> bool:
    """Returns whether the summary is ours, so that the loop's own loss value can serve."""
    tf1.add_to_collection(tf1.GraphKeys.LOSSES, captured.loss)
    if any(summary.op.name == "loss" for summary in tf1.get_collection(tf1.GraphKeys.SUMMARIES)):
        return False
    tf1.summary.scalar("loss", captured.loss)
    return captured.scaffold.summary_op is None


def _with_savers_limits(captured: CapturedGraph, config: TrainConfig) -> TrainConfig:
    """Adds the default Saver, if the graph has none."""
    savers = [captured.scaffold.saver, *tf1.get_collection(tf1.GraphKeys.SAVERS)]
    if (saver := next(filter(None, savers), None)) is None:
        saver = tf1.train.Saver(
            sharded=True,
            max_to_keep=config.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
            defer_build=True,
            save_relative_paths=True,
        )
        tf1.add_to_collection(tf1.GraphKeys.SAVERS, saver)
    if not isinstance(saver, tf1.train.Saver):
        return config
    keep, hours = internals.sessions.limits_of(saver)
    return dataclasses.replace(
        config, keep_checkpoint_max=keep, keep_checkpoint_every_n_hours=hours
    )


def _write_graph(graph: Graph, config: TrainConfig) -> None:
    """For TensorBoard, and for tools that expect graph.pbtxt."""
    graph_def = graph.as_graph_def(add_shapes=True)
    if config.save_graph:
        # write_graph prints in Python, which is slow for many nodes, and faster only for long constants.
        is_mostly_data = graph_def.ByteSize() > _BYTES_OF_A_NODE * len(graph_def.node)
        printer = types.SimpleNamespace(MessageToString=lambda message, **unused: str(message))
        in_c = patching.scoped(internals.graph_io, "text_format", printer)
        with contextlib.nullcontext() if is_mostly_data else in_c:
            internals.graph_io.write_graph(graph_def, config.model_dir, "graph.pbtxt")
    event = tf1.Event(graph_def=graph_def.SerializeToString())
    Events(config.model_dir).writer.add_event(event)

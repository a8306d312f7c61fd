"""train, evaluate and predict for a captured model_fn."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import internals, log, scopes
from tpu_compat.checkpoints import state
from tpu_compat.graph.blame import blaming
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern import hooks as hook_services
from tpu_compat.modern import services, strategies
from tpu_compat.modern.controller import Call, Pace, Service, closing, drive
from tpu_compat.modern.graph_run import GraphRun
from tpu_compat.modern.training import Schedule, training_services

tf1 = tf.compat.v1
_TRANSIENT = (tf.errors.AbortedError, tf.errors.UnavailableError)
_MAX_RETRIES = 5


def train(
    captured: CapturedGraph,
    strategy: Any,
    jit: bool | str,
    schedule: Schedule,
    hooks: Sequence[Any],
    listeners: Sequence[Any],
) -> None:
    run = GraphRun(
        captured, strategy, jit, training=True, most_steps=schedule.steps or schedule.max_steps
    )
    with scopes.building(captured.graph):
        only_loss = _add_loss_summary(captured)
        schedule, listeners, own_saver = _arrange_saving(captured, schedule, hooks, listeners)

    def summary_op() -> Any:
        alone = only_loss and len(captured.graph.get_collection(tf1.GraphKeys.SUMMARIES)) == 1
        return None if alone else captured.scaffold.summary_op

    all_services = training_services(
        run,
        schedule,
        summary_op=summary_op,
        listeners=listeners,
        chief_hooks=hook_services.wrap(captured.chief_hooks, run),
        hooks=hook_services.wrap(hooks, run),
        spec_hooks=hook_services.wrap(captured.hooks, run),
        save_otherwise=own_saver and (lambda step: _save_by_hook(own_saver, run)),
    )
    with _opened(run, all_services, state.latest(schedule.model_dir)):
        if schedule.saves and strategies.is_chief(strategy):
            _write_graph(captured.graph, schedule)
        ended = _drive_with_recovery(run, all_services, schedule)
    if ended and captured.for_tpu:
        raise _input_ended("training", "The steps taken so far are saved.")


def evaluate(
    captured: CapturedGraph,
    strategy: Any,
    jit: bool | str,
    checkpoint: str | None,
    steps: int | None,
    hooks: Sequence[Any],
) -> dict[str, Any]:
    run = GraphRun(captured, strategy, jit, most_steps=steps)
    all_services = [
        *hook_services.wrap(hooks, run),
        services.StopAfterCount(steps),
        *hook_services.wrap(captured.hooks, run),
    ]
    with _opened(run, all_services, checkpoint):
        ended = drive(run, all_services, Pace(steps, fixed=True) if captured.for_tpu else Pace())
        if ended and captured.for_tpu:
            raise _input_ended("evaluation", "")
        return run.session.run(captured.metrics)


def predict(
    captured: CapturedGraph,
    strategy: Any,
    jit: bool | str,
    checkpoint: str | None,
    hooks: Sequence[Any],
) -> Iterator[Any]:
    """Yield the predictions of one batch after another, as NumPy values."""
    run = GraphRun(captured, strategy, jit)
    all_services = hook_services.wrap([*hooks, *captured.hooks], run)
    with _opened(run, all_services, checkpoint):
        for service in all_services:
            service.start(0)
        while True:
            call = Call(first_step=0, count=1)
            try:
                for service in all_services:
                    service.before(call)
                batch = predict_batch(run, call)
                for service in all_services:
                    service.after(call)
            except (tf.errors.OutOfRangeError, StopIteration):
                break
            yield batch
            if call.stop_requested:
                break
        for service in all_services:
            service.end(0)


def predict_from(run: GraphRun, batches: Iterator[Any]) -> Iterator[Any]:
    """Predict with an open run that has no hooks, and leave it open."""
    predictor, assemble = run.predictor
    with blaming(run.captured.graph):
        for found in predictor.over(batches):
            yield assemble([value.numpy() for value in found])


def predict_batch(run: GraphRun, call: Call) -> Any:
    captured = run.captured
    real_rows = captured.inputs.real_rows
    wanted = {"predictions": captured.predictions, "hooks": call.fetches}

    def compute(elements: Sequence[Any], feeds: Any) -> Sequence[Any]:
        if not captured.for_tpu:
            return run.step_once(elements, [feeds])[0][2]
        replicas = [found for *_, found in run.step_once([real_rows, *elements], [feeds])]
        replicas = replicas[:1] if captured.host.first_replica_only else replicas
        predicted = {tensor.name for tensor in captured.predictions.values()}
        with scopes.eager():
            return [
                tf.concat([found[index][: found[0]] for found in replicas], 0)
                if element.name in predicted
                else value
                for index, (element, value) in enumerate(zip(elements, replicas[0][1:]), 1)
            ]

    found = run.session.run_with(compute, wanted, call.feeds)
    call.results = found["hooks"]
    return found["predictions"]


@contextlib.contextmanager
def _opened(run: GraphRun, all_services: Sequence[Service], checkpoint: str | None) -> Any:
    with contextlib.closing(run), closing(all_services):
        for service in all_services:
            service.begin()
        run.open(checkpoint)
        yield


def _drive_with_recovery(run: GraphRun, all_services: list[Service], schedule: Schedule) -> bool:
    """As under Estimator, a transient error sends training back to the last checkpoint."""
    failures, reached = 0, -1
    while True:
        try:
            return drive(run, all_services, schedule.pace)
        except _TRANSIENT as error:
            checkpoint = state.latest(schedule.model_dir)
            failures = 1 if run.global_step() > reached else failures + 1
            reached = max(reached, run.global_step())
            if failures > _MAX_RETRIES or strategies.is_multi_worker(run.strategy):
                # TPUEstimator would swallow the original type, and return as if all were well.
                raise RuntimeError(
                    f"Training cannot go on: {error.message}\nRun again to resume from {checkpoint}."
                ) from error
            log.logger.warning(f"{type(error).__name__}; going back to {checkpoint or 'step 0'}.")
            run.restart(checkpoint)


def _input_ended(activity: str, kept: str) -> Exception:
    message = (
        f"The input ended during {activity}, which is an error with use_tpu=True. "
        f"Repeat the dataset, or ask for fewer steps. {kept}"
    )
    return tf.errors.OutOfRangeError(None, None, message.strip())


def _add_loss_summary(captured: CapturedGraph) -> bool:
    """Returns whether the summary is ours, so that the loop's own loss value can serve."""
    tf1.add_to_collection(tf1.GraphKeys.LOSSES, captured.loss)
    if any(summary.op.name == "loss" for summary in tf1.get_collection(tf1.GraphKeys.SUMMARIES)):
        return False
    tf1.summary.scalar("loss", captured.loss)
    return captured.scaffold.summary_op is None


def _arrange_saving(
    captured: CapturedGraph, schedule: Schedule, hooks: Sequence[Any], listeners: Sequence[Any]
) -> tuple[Schedule, Sequence[Any], Any]:
    """Honour the user's Saver or CheckpointSaverHook. Returns the latter too, if there is one."""
    savers = [captured.scaffold.saver, *tf1.get_collection(tf1.GraphKeys.SAVERS)]
    if (saver := next(filter(None, savers), None)) is None:
        saver = tf1.train.Saver(
            sharded=True,
            max_to_keep=schedule.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=schedule.keep_checkpoint_every_n_hours,
            defer_build=True,
            save_relative_paths=True,
        )
        tf1.add_to_collection(tf1.GraphKeys.SAVERS, saver)
    limits = saver.saver_def if getattr(saver, "saver_def", None) else None
    if limits is not None:
        schedule = dataclasses.replace(
            schedule,
            keep_checkpoint_max=limits.max_to_keep,
            keep_checkpoint_every_n_hours=limits.keep_checkpoint_every_n_hours,
        )
    every_hook = [*hooks, *captured.hooks, *captured.chief_hooks]
    own = next((h for h in every_hook if isinstance(h, tf1.train.CheckpointSaverHook)), None)
    if own is not None:
        own._listeners.extend(each for each in listeners if each not in own._listeners)
        off = dataclasses.replace(schedule, save_checkpoints_steps=None, save_checkpoints_secs=None)
        return off, (), own
    if listeners and not schedule.saves:
        raise ValueError(
            "saving_listeners need checkpoints to listen to. Set save_checkpoints_steps or "
            "save_checkpoints_secs in the RunConfig."
        )
    return schedule, listeners, None


def _save_by_hook(hook: Any, run: GraphRun) -> None:
    with scopes.building(run.captured.graph):
        hook.end(run.session)


def _write_graph(graph: Any, schedule: Schedule) -> None:
    """For TensorBoard, and for tools that expect graph.pbtxt."""
    graph_def = graph.as_graph_def(add_shapes=True)
    if schedule.save_graph:
        internals.graph_io.write_graph(graph_def, schedule.model_dir, "graph.pbtxt")
    event = tf1.Event(graph_def=graph_def.SerializeToString())
    services.Events(schedule.model_dir).writer.add_event(event)

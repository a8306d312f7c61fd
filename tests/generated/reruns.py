"""Has TF 1.15 repeat a program's training, to see whether it agrees with itself.

Building the graph is most of a run's cost, so the reruns use the graph that Estimator built.
"""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf

# Inter-op threads, and how many reruns get them. A race may show in one run of many.
THREADS = {1: 2, 4: 24}
# Two units in the last place of a float32.
NUDGE = 2.0**-22


class Training(tf.train.SessionRunHook):
    """Notes one train call. It adds no fetch to a step, so it leaves the races as they are."""

    def __init__(self, spec):
        self.spec, self.runs, self.losses = spec, 0, []
        self.variables = tf.global_variables()

    def begin(self):
        self.graph = tf.get_default_graph()
        iterators = [op for op in self.graph.get_operations() if op.type == "MakeIterator"]
        self.restart = [*iterators, tf.local_variables_initializer()]
        self.tables = tf.tables_initializer()

    def after_create_session(self, session, coordinator):
        self.start = session.run(self.variables)

    def before_run(self, context):
        self.runs += 1
        return tf.train.SessionRunArgs(self.spec.loss)

    def after_run(self, context, values):
        self.losses.append(values.results)

    def end(self, session):
        self.finish = session.run(self.variables)


@contextlib.contextmanager
def recording():
    """Gives a list, which gets a Training for each train call."""
    assert tf.__version__.startswith("1.15."), "The judge is TF 1.15, not " + tf.__version__
    trainings, train = [], tf.estimator.Estimator._train_with_estimator_spec

    def noted(estimator, spec, worker_hooks, *others):
        trainings.append(Training(spec))
        return train(estimator, spec, [*worker_hooks, trainings[-1]], *others)

    with mock.patch.object(tf.estimator.Estimator, "_train_with_estimator_spec", noted):
        yield trainings


def rerun(trainings):
    """The start, and the end of Estimator's own run and of each rerun that ends elsewhere."""
    first = trainings[0]
    names = [variable.op.name for variable in first.variables] + ["loss"]
    ends = {"own": [*trainings[-1].finish, [loss for each in trainings for loss in each.losses]]}
    for threads, count in THREADS.items():
        config = tf.ConfigProto(inter_op_parallelism_threads=threads, use_per_session_threads=True)
        with tf.Session(graph=first.graph, config=config) as session:
            session.run(first.tables)
            for number in range(count):
                try:
                    end = _train(session, trainings, first.start)
                except tf.errors.OpError as error:
                    if threads == 1:
                        raise
                    # A race can trip an assert, as when piecewise_constant reads a moving step.
                    return {"rerun raised|error": error.message}
                if not any(all(map(np.array_equal, end, known)) for known in ends.values()):
                    ends[f"{threads} threads, run {number}"] = end
            if threads == 1:
                nudged = _train(session, trainings, _nudged(first))
                whole = _train(session, trainings, first.start, whole_steps=True)
    sections = {"start": first.start, **ends, "nudged": nudged, "whole steps": whole}
    return {
        f"rerun {section}|{name}": value
        for section, values in sections.items()
        for name, value in zip(names, values)
    }


def _nudged(training):
    rng = np.random.RandomState(0)
    weights = training.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    names = {weight.name for weight in weights}
    return [
        value * (1 + NUDGE * rng.uniform(-1, 1, value.shape)) if variable.name in names else value
        for variable, value in zip(training.variables, training.start)
    ]


def _train(session, trainings, start, whole_steps=False):
    """`whole_steps` leaves out the step that finds the input at its end."""
    first, losses = trainings[0], []
    initializers = [variable.initializer for variable in first.variables]
    session.run(initializers, {op.inputs[1]: value for op, value in zip(initializers, start)})
    for training in trainings:
        session.run(first.restart)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            for _ in range(len(training.losses) if whole_steps else training.runs):
                losses.append(session.run([first.spec.train_op, first.spec.loss])[1])
    return [*session.run(first.variables), losses]

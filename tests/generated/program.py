"""Turns a seed into the source of a plain TF1 program."""

from . import models, updates
from .draws import Draws, under

FEATURES = {
    "x": 'rng.randn(22, 4).astype("float32")',
    "ids": 'rng.randint(0, 9, (22, 3)).astype("int64")',
    "series": 'rng.randn(22, 3, 2).astype("float32")',
    "length": 'rng.randint(1, 4, 22).astype("int32")',
    "image": 'rng.randn(22, 4, 4, 1).astype("float32")',
    "word": 'np.array([b"ant", b"bee", b"cat", b"dog", b"eel"])[rng.randint(0, 5, 22)]',
    "spike": 'np.where(np.arange(22) == 9, np.inf, 1).astype("float32")',
}
# Neither batch size divides the 22 rows. The last pipeline ends before the training would.
BATCHES = {
    "fixed_batch": 'rows.repeat().batch(params["batch_size"], drop_remainder=True)',
    "open_batch": 'rows.repeat().batch(params["batch_size"])',
    "short_batch": 'rows.batch(params["batch_size"]).repeat()',
    "input_ends": 'rows.repeat(2).take(28).batch(params["batch_size"]<<|, drop_remainder=True>>)',
}
TRAININGS = {
    "steps": "estimator.train(train_input, HOOKS<<steps|max_steps>>=<<5|6|7>>)",
    "resumed": """
        estimator.train(train_input, HOOKSsteps=3)
        estimator.train(train_input, HOOKS<<steps=3|max_steps=7>>)
    """,
}
START = '''\
"""Seed {seed}: {parts}."""
import json
import sys

import numpy as np
import tensorflow as tf

rng = np.random.RandomState({seed})
FEATURES = {{
{features}
}}
LABELS = {labels}
results = {{}}


def seeded(seed):
    def initializer(shape, dtype=tf.float32, partition_info=None):
        return tf.constant(np.random.RandomState(seed).uniform(-0.6, 0.6, [int(n) for n in shape]), dtype)
    return initializer


def train_input(params):
    rows = tf.data.Dataset.from_tensor_slices((FEATURES, LABELS))
    return {batches}


def test_input(params):
    return tf.data.Dataset.from_tensor_slices((FEATURES, LABELS)).batch(8, drop_remainder={fixed})
'''
LOSS_HOOK = """\
class Losses(tf.train.SessionRunHook):
    def before_run(self, context):
        return tf.train.SessionRunArgs(tf.get_collection("objective")[0])

    def after_run(self, context, values):
        results.setdefault("losses", []).append(float(values.results))
"""
EVALUATE = """\
for name, value in estimator.evaluate(test_input).items():
    results["metrics/" + name] = float(value)"""
PREDICT = """\
for row in estimator.predict(test_input):
    for name, value in row.items():
        results.setdefault("predictions/%s:%s" % (name, value.dtype), []).append(value.tolist())"""


def source(seed):
    """The program takes a model_dir, and prints its results as one line of JSON."""
    draws = Draws(seed)
    tpu = draws.chance(0.3) and draws.one_of(["tf.contrib.tpu", "tf.estimator.tpu"])
    hooked = draws.chance(0.12)
    head = draws.one_of(list(models.HEADS))
    model_fn = _model_fn(draws, head, tpu, hooked)
    batches = draws.part(BATCHES, [*BATCHES, "fixed_batch", "fixed_batch", "open_batch"])
    calls = [
        _estimator(draws, tpu),
        draws.part(TRAININGS, ["steps"] * 4 + ["resumed"]).replace(
            "HOOKS", "[Losses()], " * hooked
        ),
        *draws.one_of([[EVALUATE], [EVALUATE], [PREDICT], [PREDICT], [EVALUATE, PREDICT]]),
        "print(json.dumps(results))\n",
    ]
    used = [name for name in FEATURES if name == "x" or f'features["{name}"]' in model_fn]
    start = START.format(
        seed=seed,
        parts=", ".join(draws.parts),
        features="\n".join(f'    "{name}": {FEATURES[name]},' for name in used),
        labels=models.HEADS[head][0],
        batches=batches,
        fixed="drop_remainder" in batches,
    )
    return "\n\n".join([start, model_fn + "\n", *[LOSS_HOOK] * hooked, "\n".join(calls)])


def _model_fn(draws, head, tpu, hooked):
    _, outputs, loss, metric = map(draws.text, models.HEADS[head])
    spec = f"{tpu}.TPUEstimatorSpec" if tpu else "tf.estimator.EstimatorSpec"
    if tpu:
        metrics = f'eval_metrics=(lambda labels, output: {{"score": {metric}}}, [labels, output])'
    else:
        metrics = f'eval_metric_ops={{"score": {metric}}}'
    resources = draws.chance(0.4)
    lines = [
        "training, step = mode == tf.estimator.ModeKeys.TRAIN, tf.train.get_global_step()",
        models.body(draws),
        outputs,
        under("if mode == tf.estimator.ModeKeys.PREDICT:", f"return {spec}(mode, predictions)"),
        f"loss = {loss}",
    ]
    if {"regularizer", "keras_dense"} & set(draws.parts):
        lines.append("loss += tf.losses.get_regularization_loss()")
    lines += [
        under("if not training:", f"return {spec}(\n    mode, loss=loss, {metrics})"),
        *['tf.add_to_collection("objective", loss)'] * hooked,
        updates.train_op(draws),
        f"return {spec}(mode, loss=loss, train_op=train_op)",
    ]
    if resources or "keras_optimizer" in draws.parts:  # which takes no reference variable
        lines.insert(0, "tf.get_variable_scope().set_use_resource(True)")
    return under("def model_fn(features, labels, mode, params):", "\n".join(lines))


def _estimator(draws, tpu):
    # A step that writes a summary takes another path on modern, which costs a second trace.
    quiet = "save_summary_steps=0, log_step_count_steps=None"
    cadence = f"<<|{quiet}|{quiet}|{quiet}|{quiet}, save_checkpoints_steps=4>>"
    if not tpu:
        template = f"""
            config = tf.estimator.RunConfig({cadence})
            estimator = tf.estimator.Estimator(model_fn, sys.argv[1], config, {{"batch_size": <<6|8>>}})
        """
    else:
        template = f"""
            loop = {tpu}.TPUConfig(iterations_per_loop=<<2|100>>)
            config = {tpu}.RunConfig(loop, {cadence})
            estimator = {tpu}.TPUEstimator(
                model_fn, sys.argv[1], config, use_tpu=False, train_batch_size=<<6|8>>)
        """
    return draws.text(template).replace(", )", ")")

"""Runs one probe in a fresh graph, and reduces what it built to a few numbers and names.

This module also runs on Python 3.7 with TF 1.15.
"""

import numpy as np
import tensorflow as tf

# Optimising graphs this small takes longer than running them.
_CONFIG = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
_CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True


def numbers(*shape, seed=0, low=-1.0, high=1.0, dtype="float32"):
    return np.random.RandomState(seed).uniform(low, high, shape).astype(dtype)


def tensor(*shape, dtype="float32", **keywords):
    return tf.cast(tf.constant(numbers(*shape, **keywords)), dtype)


class Later:
    """A value that is fetched only after `steps` have run, one after another."""

    def __init__(self, value, *steps):
        self.value, self.steps = value, steps


def observe(probe, keep_initial_values=False):
    """{what: a digest, or a plain value}. A probe that fails is recorded as such."""
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        try:
            built = probe()
            built = built if isinstance(built, dict) else {"value": built}
            with tf.Session(config=_CONFIG) as session:
                return _run(session, built, keep_initial_values)
        except Exception as error:
            return {"fails": f"{type(error).__name__}: {error}"[:120]}


def _run(session, built, keep_initial_values):
    variables = tf.global_variables() + tf.local_variables()
    if variables or tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
        session.run([v.initializer for v in variables] + [tf.tables_initializer()])
    found = {}
    if variables:
        trainable = {v.name for v in tf.trainable_variables()}
        found["variables"] = " ".join(
            f"{v.op.name}{v.shape.as_list()}".replace(" ", "")
            + ("" if v.dtype.base_dtype == tf.float32 else v.dtype.base_dtype.name)
            + ("" if v.name in trainable else "-")
            for v in variables
        )
    if not keep_initial_values and tf.trainable_variables():
        loads = [variable.initializer for variable in tf.trainable_variables()]
        values = {
            load.inputs[1]: numbers(*variable.shape.as_list(), seed=seed)
            for seed, (load, variable) in enumerate(zip(loads, tf.trainable_variables()), 10)
        }
        session.run(loads, values)
    for key, value in built.items():
        if isinstance(value, Later):
            for step in value.steps:
                session.run(step)
            value = value.value
        found[key] = _digest(session, value() if callable(value) else value)
    return found


def _digest(session, value):
    leaves = tf.nest.flatten(value)
    if not any(map(tf.is_tensor, leaves)) and not any(isinstance(v, np.ndarray) for v in leaves):
        return repr(value.item() if isinstance(value, np.generic) else value)
    leaves = [tf.convert_to_tensor(leaf) for leaf in leaves if leaf is not None]
    kinds = [leaf.dtype.base_dtype.name for leaf in leaves]
    arrays = session.run([tf.cast(v, tf.float32) if v.dtype == tf.bfloat16 else v for v in leaves])
    form = " ".join(f"{k}{list(np.shape(a))}".replace(" ", "") for k, a in zip(kinds, arrays))
    form = f"({form})" if tf.nest.is_nested(value) else form
    if "string" in kinds:
        return f"{form} {[np.asarray(a).tolist() for a in arrays]}"
    flat = np.concatenate([np.ravel(a).astype("float64") for a in arrays])
    if not np.isfinite(flat).all():
        form += f" not finite at {np.flatnonzero(~np.isfinite(flat)).tolist()[:8]}"
        flat = np.where(np.isfinite(flat), flat, 0)
    # The size of the values, and two sums that change when one is altered or two change places.
    sums = [np.abs(flat).sum(), *(flat @ numbers(flat.size, seed=seed) for seed in (1, 2))]
    return [form, *(float(f"{each:.7g}") for each in sums)]


def differences(found, recorded):
    """The keys under which two observations of one probe disagree."""
    if "fails" in recorded:
        return []  # no program that ran on 1.15 does this
    if "fails" in found:
        return ["fails"]
    return [key for key in {**recorded, **found} if not _same(found.get(key), recorded.get(key))]


def _same(found, recorded):
    if not (isinstance(found, list) and isinstance(recorded, list)):
        return found == recorded
    # Rounding: a few units in the last place of the narrowest type.
    tolerance = 1e-2 if "bfloat16" in recorded[0] else 2e-3 if "float16" in recorded[0] else 1e-5
    close = np.allclose(found[1:], recorded[1:], rtol=0, atol=tolerance * recorded[1] + 1e-12)
    return found[0] == recorded[0] and close

"""The train_op: a schedule, an optimizer, a way to apply it, and what else a step changes."""

from .draws import under
from .models import EMBEDDINGS

SCHEDULES = {
    "constant_rate": "rate = <<0.05|0.1>>",
    "exponential_decay": "rate = tf.train.<<exponential|natural_exp|inverse_time>>_decay(0.1, step, 2, 0.6<<|, staircase=True>>)",
    "piecewise_rate": "rate = tf.train.piecewise_constant(step, [1, 3], [0.1, 0.05, 0.02])",
    "polynomial_decay": "rate = tf.train.polynomial_decay(0.1, step, 4, 0.01<<|, power=2.0|, cycle=True>>)",
    "cosine_decay": "rate = tf.train.<<cosine_decay(0.1, step, 6, 0.1)|cosine_decay_restarts(0.1, step, 4)|linear_cosine_decay(0.1, step, 8)>>",
    "warm_up": """
        done = tf.cast(step + 1, tf.float32)
        rate = <<0.1 * tf.minimum(done / 3, tf.rsqrt(done / 3))|tf.cond(step < 2, lambda: 0.03 * done, lambda: 0.2 / done)>>
    """,
    "rate_variable": 'rate = tf.get_variable("rate", initializer=0.1, trainable=False)',
}
# A large epsilon keeps an adaptive optimizer from blowing a gradient's round-off up to a full step.
OPTIMIZERS = {
    "descent": "tf.train.GradientDescentOptimizer(rate)",
    "momentum": "tf.train.MomentumOptimizer(rate, 0.8<<|, use_nesterov=True>>)",
    "adam": "tf.train.AdamOptimizer(0.3 * rate, <<|beta1=0.5, beta2=0.9, >>epsilon=1e-3)",
    "adagrad": "tf.train.<<AdagradOptimizer(rate)|ProximalAdagradOptimizer(rate, l2_regularization_strength=0.1)>>",
    "rmsprop": "tf.train.RMSPropOptimizer(rate, 0.7<<|, momentum=0.5|, centered=True>>, epsilon=1e-3)",
    "adadelta": "tf.train.AdadeltaOptimizer(10 * rate, 0.8, 1e-3)",
    "ftrl": "tf.train.FtrlOptimizer(rate<<|, l2_regularization_strength=0.1>>)",
    "decoupled_decay": "tf.contrib.opt.<<AdamWOptimizer(0.02, 0.3 * rate, epsilon=1e-3)|MomentumWOptimizer(0.02, rate, 0.8)>>",
    "lazy_adam": "tf.contrib.opt.LazyAdamOptimizer(0.3 * rate, epsilon=1e-3)",
    "nadam": "tf.contrib.opt.NadamOptimizer(0.3 * rate, epsilon=1e-3)",
}
# Drawn only for models with dense gradients. Changing this changes the program of each seed.
DENSE_ONLY = {"nadam"}
# TF 1.15 decays a weight without waiting for the forward pass. Only these rules make it wait, and
# under any other the program would be discarded.
GATED = {"gated_update", "loss_scale", "overflow", "accumulation"}
GRADIENTS = {
    "compute_gradients": "gradients = [g for g, _ in optimizer.compute_gradients(loss, weights)]",
    "gradients": "gradients = tf.gradients(loss, weights<<|, gate_gradients=True>>)",
    "global_norm": "gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), <<0.3|5.0>>)",
    "clipped_gradients": """
        pairs = optimizer.compute_gradients(loss, weights)
        gradients = [tf.<<clip_by_norm(g, 0.2)|clip_by_value(g, -0.1, 0.1)>> for g, _ in pairs]
    """,
    "scaled_loss": """
        gradients = tf.gradients(128.0 * loss, weights, gate_gradients=True)
        gradients = [tf.scalar_mul(1 / 128.0, g) for g in gradients]
    """,
}
SUMS = """sums = [
            tf.get_variable(w.op.name + "/sum", w.shape, initializer=tf.zeros_initializer(), trainable=False)
            for w in weights]"""
RULES = {
    "minimize": """
        optimizer = OPTIMIZER
        train_op = optimizer.minimize(loss, step)
    """,
    "apply_gradients": """
        optimizer = OPTIMIZER
        GRADIENTS
        train_op = optimizer.apply_gradients(zip(gradients, weights), step)
    """,
    "gated_update": """
        optimizer = OPTIMIZER
        GRADIENTS
        with tf.control_dependencies([loss] + gradients):
            train_op = optimizer.apply_gradients(zip(gradients, weights), step)
    """,
    "own_increment": """
        optimizer = OPTIMIZER
        GRADIENTS
        train_op = optimizer.apply_gradients(zip(gradients, weights))
        <<train_op = tf.group(train_op, step.assign(step + 1))|with tf.control_dependencies([train_op]):
            train_op = tf.assign_add(step, 1)>>
    """,
    "loss_scale": """
        scale = <<64.0|"dynamic"|tf.train.experimental.DynamicLossScale(8.0, increment_period=2)>>
        optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(OPTIMIZER, scale)
        train_op = optimizer.minimize(loss, step)
    """,
    "overflow": """
        scale = tf.train.experimental.DynamicLossScale(8.0, increment_period=2)
        optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(OPTIMIZER, scale)
        train_op = optimizer.minimize(loss * tf.reduce_max(features["spike"]), step)
    """,
    "two_optimizers": """
        optimizer = OPTIMIZER
        other = OPTIMIZER
        GRADIENTS
        pairs = list(zip(tf.tuple(gradients), weights))
        train_op = tf.group(optimizer.apply_gradients(pairs[:-1], step), other.apply_gradients(pairs[-1:]))
    """,
    "two_losses": """
        first = OPTIMIZER.minimize(loss, var_list=weights[:-1])
        with tf.control_dependencies(<<[first]|[]>>):
            second = OPTIMIZER.minimize(tf.reduce_mean(tf.square(output - 1)), step, weights[-1:])
        train_op = tf.group(first, second)
    """,
    "alternation": """
        optimizer = OPTIMIZER
        other = OPTIMIZER
        GRADIENTS
        pairs = list(zip(tf.tuple(gradients), weights))
        train_op = tf.cond(
            tf.equal(step % 2, 0),
            lambda: tf.group(optimizer.apply_gradients(pairs[:-1], step)),
            lambda: tf.group(other.apply_gradients(pairs[-1:], step)))
    """,
    "accumulation": f"""
        optimizer = OPTIMIZER
        GRADIENTS
        {SUMS}
        added = [s.assign_add(tf.convert_to_tensor(g)) for s, g in zip(sums, gradients)]

        def apply_and_clear():
            applied = optimizer.apply_gradients([(s / 2, w) for s, w in zip(<<sums|added>>, weights)])
            with tf.control_dependencies([applied]):
                return tf.group([s.assign(tf.zeros_like(s)) for s in sums])

        with tf.control_dependencies(added):
            train_op = tf.cond(tf.equal(step % 2, 1), apply_and_clear, tf.no_op)
        with tf.control_dependencies([train_op]):
            train_op = tf.assign_add(step, 1)
    """,
    "own_momentum": f"""
        gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 1.0)
        {SUMS}
        assigns = []
        for w, s, g in zip(weights, sums, gradients):
            velocity = 0.8 * s + tf.convert_to_tensor(g)
            assigns += [w.assign(w - rate * (velocity + 0.01 * w)), s.assign(velocity)]
        with tf.control_dependencies(assigns):
            train_op = step.assign(step + 1)
    """,
    "keras_optimizer": """
        optimizer = tf.keras.optimizers.<<SGD(rate, 0.8)|Adam(0.3 * rate, epsilon=1e-3)|RMSprop(0.2 * rate, epsilon=1e-2)|Adagrad(rate)|Adamax(0.3 * rate, epsilon=1e-2)>>
        with tf.control_dependencies(optimizer.get_updates(loss, weights)):
            train_op = tf.assign_add(step, 1)
    """,
}
# Each makes `extra`, which runs after the update or is grouped with it.
EXTRAS = {
    "moving_average": """
        average = tf.train.ExponentialMovingAverage(0.7<<||, num_updates=step>>)
        extra = average.apply(weights)
    """,
    "loss_average": """
        average = tf.train.ExponentialMovingAverage(0.7<<|, zero_debias=True>>)
        extra = average.apply([tf.identity(loss, "total")])
    """,
    "weight_clip": "extra = [w.assign(tf.clip_by_value(w, <<-0.45, 0.45|-5.0, 5.0>>)) for w in weights]",
    "weight_decay": "extra = [<<w.assign_sub(0.02 * w)|tf.assign(w, 0.98 * w)>> for w in weights]",
    "rows_seen": """
        seen = tf.get_variable("seen", initializer=0, trainable=False)
        extra = seen.assign_add(tf.shape(labels)[0])
    """,
    "class_counts": """
        counts = tf.get_variable("counts", [9], initializer=tf.zeros_initializer(), trainable=False)
        extra = tf.scatter_add(counts, features["ids"][:, 0], features["x"][:, 0])
    """,
    "best_loss": """
        best = tf.get_variable("best", initializer=2.0, trainable=False)
        extra = <<best.assign(tf.minimum(best, loss))|tf.cond(loss < best, lambda: tf.group(best.assign(loss)), tf.no_op)>>
    """,
    "target_copy": """
        with tf.control_dependencies(None):
            target = tf.Variable(weights[0].<<initialized_value()|initial_value>>, trainable=False, name="target")
        extra = tf.cond(tf.equal(step % 3, 0), lambda: tf.group(target.assign(weights[0])), tf.no_op)
    """,
    "loop_of_assigns": """
        trace = tf.get_variable("trace", initializer=0.0, trainable=False, use_resource=True)

        def once(i):
            with tf.control_dependencies([trace.assign(0.5 * trace + loss)]):
                return i + 1

        extra = tf.while_loop(lambda i: i < 2, once, [0], parallel_iterations=1)
    """,
    "weight_norm": """
        norm = tf.get_variable("norm", initializer=0.0, trainable=False)
        extra = norm.assign_add(tf.global_norm(weights))
    """,
}
UPDATE_OPS = "tf.get_collection(tf.GraphKeys.UPDATE_OPS)"
AFTERWARDS = "with tf.control_dependencies([train_op]):"


def train_op(draws):
    """The code that makes `train_op` from `loss`."""
    lines = ["weights = tf.trainable_variables()", draws.part(SCHEDULES)]
    rule = _rule(draws)
    if not any("batch_norm" in name or name == "conv2d" for name in draws.parts):
        lines.append(rule)
    elif draws.chance(0.6):
        lines.append(under(f"with tf.control_dependencies({UPDATE_OPS}):", rule))
    else:
        lines += [rule, f"train_op = tf.group(train_op, {UPDATE_OPS})"]
    if "rate_variable" in draws.parts:
        lines.append(under(AFTERWARDS, "train_op = tf.group(rate.assign(0.8 * rate))"))
    for _ in range(draws.one_of([0, 1, 1, 2])):
        extra = draws.part(EXTRAS, [name for name in EXTRAS if name not in draws.parts])
        if draws.chance(0.25):
            draws.parts.append("grouped")
            lines += [extra, "train_op = tf.group(train_op, extra)"]
        else:
            lines.append(under(AFTERWARDS, extra + "\ntrain_op = tf.group(extra)"))
    return "\n".join(lines)


def _rule(draws):
    text = draws.part(RULES, [*RULES, "minimize", "minimize", "minimize", "gated_update"])
    drawn = set(draws.parts)
    unusable = DENSE_ONLY if drawn & set(EMBEDDINGS) else set()
    usable = [name for name in OPTIMIZERS if name not in {*unusable, "decoupled_decay"}]
    usable += ["decoupled_decay"] * 2 if drawn & GATED else []
    while "OPTIMIZER" in text:
        text = text.replace("OPTIMIZER", draws.part(OPTIMIZERS, usable), 1)
    return text.replace("GRADIENTS", draws.part(GRADIENTS)) if "GRADIENTS" in text else text

"""A probe or more for each loss, metric, initializer, regularizer, constraint and optimizer.

The names come from 1.15's listing, so none can be forgotten. This module also runs on Python 3.7.
"""

import functools

import numpy as np
import tensorflow as tf

from sweep.layer_probes import padded
from sweep.observe import Later, numbers, tensor
from tpu_compat.tf1.api import signatures

K, L = tf.keras, tf.keras.layers
PROBES = {}
INITIALIZERS = {}  # probes whose variables keep their initial values
_HELPERS = {"get", "serialize", "deserialize", "Reduction"}
_ABSTRACT = {"Loss", "Metric", "Initializer", "Optimizer", "Regularizer", "Constraint", "LearningRateSchedule"}  # fmt: skip


def members(module):
    for name, signature in signatures.in_1_15().items():
        owner, _, last = name.rpartition(".")
        if owner == module and last not in _HELPERS | _ABSTRACT:
            yield name, last, signature


def find(name):
    return functools.reduce(getattr, name.split("."), tf)


def add(name, probe, *args, into=PROBES, **keywords):
    assert name not in into, name
    into[name] = functools.partial(probe, *args, **keywords)


def pair(name, shape=(4, 3), dtype="float32"):
    """Labels and probabilities."""
    guess = tensor(*shape, low=0.05, high=0.95, dtype=dtype)
    classes = numbers(*shape, seed=3).argmax(-1)
    if "sparse" in name.lower():
        return tf.constant(classes), guess
    return tf.constant(np.eye(shape[-1], dtype=dtype)[classes]), guess


def loss_class(name, **keywords):
    found = {"name": find(name)().name}
    for reduction in ("auto", "sum", "none"):
        found[reduction] = find(name)(reduction=reduction, **keywords)(*pair(name))
    found["weighted"] = find(name)(**keywords)(*pair(name), tensor(4, 1, low=0))
    found["sequence"] = find(name)(**keywords)(*pair(name, (2, 4, 3)), tensor(2, 4, 1, low=0))
    labels, guess = pair(name)
    found["gradient"] = tf.gradients(find(name)(**keywords)(labels, 3 * guess), guess)
    return found


def under_a_mask(name):
    return find(name)()(pair(name, (2, 4, 3))[0], padded(2, 4, 3))


def metric_under_a_mask(name):
    metric = find(name)()
    update = metric.update_state(pair(name, (2, 4, 3))[0], padded(2, 4, 3))
    return {"result": Later(metric.result(), [v.initializer for v in metric.weights], update)}


def loss_function(name):
    shapes = [(4, 3)] if "top_k" in name else [(4, 3), (2, 4, 3)]
    return {f"rank {len(shape)}": find(name)(*pair(name, shape)) for shape in shapes}


def saturated(name, activation, shape):
    """Keras goes back to the logits of some activations, and clips the others' results."""
    logits = 30 * tensor(*shape)
    return find(name)(pair(name, shape)[0], L.Activation(activation)(logits))


for name, last, signature in members("keras.losses"):
    if "y_true" not in signature.names:
        add(name, loss_class, name)
        add(f"{name} under a mask", under_a_mask, name)
        add(f"{name} float64", lambda n: find(n)()(*pair(n, dtype="float64")), name)
        add(f"{name} flat", lambda n: find(n)()(*pair(n, (4,))), name)
        add(f"{name} column", lambda n: find(n)()(pair(n, (4,))[0], pair(n, (4, 1))[1]), name)
        for keyword, value in {"from_logits": True, "label_smoothing": 0.2, "delta": 0.3}.items():
            if keyword in signature.names:
                add(f"{name} {keyword}", loss_class, name, **{keyword: value})
    else:
        add(name, loss_function, name)
        add(f"{name} by name", lambda n: K.losses.get(n)(*pair(n)), last)
for last, activation in [
    ("binary_crossentropy", "sigmoid"),
    ("categorical_crossentropy", "softmax"),
    ("sparse_categorical_crossentropy", "softmax"),
]:
    for shape in [(4, 3), (2, 4, 3)]:
        name = f"keras.losses.{last}"
        add(f"{name} saturated rank {len(shape)}", saturated, name, activation, shape)
add("keras.losses.BinaryCrossentropy by position", lambda: K.losses.BinaryCrossentropy(True, 0.1, "sum")(*pair("")))  # fmt: skip
add("keras.losses.BinaryCrossentropy logits of a sigmoid", lambda: K.losses.BinaryCrossentropy(True)(pair("")[0], L.Activation("sigmoid")(tensor(4, 3))))  # fmt: skip
add("keras.losses.CategoricalCrossentropy logits of a softmax", lambda: K.losses.CategoricalCrossentropy(True)(pair("")[0], tf.nn.softmax(tensor(4, 3))))  # fmt: skip

_ARGUMENTS = {
    "num_classes": 3,
    "sensitivity": 0.5,
    "specificity": 0.5,
    "k": 2,
    "thresholds": [0.3, 0.6],
    "class_id": 1,
}


def required(signature, **more):
    wanted = [name for name in signature.names if name not in signature.defaults]
    return {name: {**_ARGUMENTS, **more}[name] for name in wanted if name in {**_ARGUMENTS, **more}}


def keras_metric(name, signature, weighted=False, **keywords):
    metric = find(name)(**required(signature, normalizer=numbers(4, 3, low=1, high=2)), **keywords)
    inputs = pair(name)
    if name.endswith((".Mean", ".Sum", ".MeanTensor")):
        inputs = inputs[1:]
    elif name.endswith((".MeanIoU", ".Accuracy")):
        inputs = inputs[0], tf.round(inputs[1])
    weights = tensor(4, 3 if name.endswith("IoU") else 1, low=0) if weighted else None
    update = metric.update_state(*inputs, sample_weight=weights)
    result = metric.result()
    weights = " ".join(f"{v.op.name}{v.shape.as_list()}" for v in metric.weights)
    start = [v.initializer for v in metric.weights]
    return {"name": metric.name, "weights": weights, "result": Later(result, start, update, update)}  # fmt: skip


for name, _, signature in members("keras.metrics"):
    if "y_true" not in signature.names:
        add(name, keras_metric, name, signature)
        add(f"{name} weighted", keras_metric, name, signature, True)
        for keyword, value in {"k": 2, "top_k": 2, "curve": "PR", "from_logits": True, "thresholds": [0.3, 0.6]}.items():  # fmt: skip
            if keyword in signature.defaults:
                add(f"{name} {keyword}", keras_metric, name, signature, **{keyword: value})
    else:
        add(name, loss_function, name)


for last in ("MeanSquaredError", "SparseCategoricalAccuracy", "SparseCategoricalCrossentropy"):
    add(f"keras.metrics.{last} under a mask", metric_under_a_mask, f"keras.metrics.{last}")


def tf1_loss_or_metric(name, signature):
    labels, guess = pair("sparse" if "sparse" in name or name.endswith("_k") else "")
    if "iou" in name or "accuracy" in name:
        guess = tf.round(guess)
    given = dict.fromkeys(["labels", "onehot_labels", "multi_class_labels"], labels)
    given.update(dict.fromkeys(["predictions", "logits", "values", "losses", "normalizer"], guess))
    given.update(predictions_idx=tf.nn.top_k(guess, 2).indices, threshold=0.5)
    more = {"dim": 1} if name == "metrics.mean_cosine_distance" else {}
    more = {"axis": 1} if name == "losses.cosine_distance" else more
    result = find(name)(**required(signature, **given), **more)
    return {"result": Later(result[0], result[1])} if name.startswith("metrics") else result


for module in ("losses", "metrics"):
    for name, last, signature in members(module):
        if not last.startswith(("get_", "add_")):
            add(name, tf1_loss_or_metric, name, signature)


def drawn(make):
    """The spread of an initializer's values, and whether a second use repeats them."""
    initializer = make()
    first, second = (L.Dense(300, kernel_initializer=initializer) for _ in range(2))
    first(tf.zeros([1, 200])), second(tf.zeros([1, 200]))

    def describe():
        a, b = first.kernel.eval(), second.kernel.eval()
        spread = [float(f"{each:.1g}") for each in (a.std(), np.abs(a).max() / 4 + a.std())]
        return [*spread, round(float(a.mean()), 1) + 0.0, bool((a == b).all())]

    return {"draws": describe}


for module in ("keras.initializers", "initializers"):
    for name, last, signature in members(module):
        if not last.endswith(("variables", "tables_initializer")):
            add(name, drawn, lambda n=name: find(n)(), into=INITIALIZERS)
            if "seed" in signature.names:
                add(f"{name} seeded", lambda n: find(n)(seed=3)([4, 5]), name, into=INITIALIZERS)
            if module == "keras.initializers":
                add(f"{name} by name", drawn, lambda n=last: K.initializers.get(n), into=INITIALIZERS)  # fmt: skip


def starts(make, shape):
    make()(tf.zeros(shape))
    values = [v.eval for v in tf.global_variables()]
    return {"spread": lambda: [round(float(np.log2(v().std() + abs(v().mean()) + 1e-9))) for v in values]}  # fmt: skip


for name, make, shape in [
    ("keras.layers.Dense", lambda: L.Dense(90), (1, 90)),
    ("keras.layers.Embedding", lambda: L.Embedding(90, 90), (1, 2)),
    ("keras.layers.LSTM", lambda: L.LSTM(60, unroll=True), (1, 2, 60)),
    ("keras.layers.SeparableConv2D", lambda: L.SeparableConv2D(90, 3), (1, 3, 3, 60)),
    ("keras.layers.DepthwiseConv2D", lambda: L.DepthwiseConv2D(3), (1, 3, 3, 60)),
    ("keras.experimental.LinearModel", lambda: K.experimental.LinearModel(90), (1, 90)),
    ("layers.Conv2D", lambda: tf.layers.Conv2D(30, 3), (1, 3, 3, 30)),
]:
    add(f"{name} at the start", starts, make, shape, into=INITIALIZERS)

for module in ("keras.regularizers", "keras.constraints"):
    for name, _, _ in members(module):
        shape = (3, 3, 2, 2) if "adial" in name else (4, 3)
        add(name, lambda n, s: find(n)()(3 * tensor(*s)), name, shape)
for name, _, _ in members("keras.activations"):
    add(name, lambda n: find(n)(4 * tensor(2, 4, 3)), name)


def descent(make, keras):
    """Three steps on a dense and a gathered variable."""
    dense = tf.get_variable("dense", [3], use_resource=True)
    table = tf.get_variable("table", [4, 3], use_resource=True)
    # The gradients use a copy of `dense`, since on 1.15 a read would race with its update.
    loss = tf.reduce_sum(tf.square(tf.gather(table, [0, 2, 2]) * (2 * dense) - 1))
    optimizer = make()
    step = optimizer.get_updates(loss, [dense, table]) if keras else optimizer.minimize(loss)
    return {"weights": Later([dense, table], step, step, step)}


for name, _, signature in members("keras.optimizers"):
    for label, keywords in {
        "": {},
        " lr": {"lr": 0.1, "decay": 0.5},
        " clipnorm": {"learning_rate": 0.1, "clipnorm": 0.5},
        " clipvalue": {"learning_rate": 0.1, "clipvalue": 0.5},
        " momentum": {"momentum": 0.9},
        " centered": {"centered": True},
        " amsgrad": {"amsgrad": True},
    }.items():
        if label.strip() in ("", "lr", "clipnorm", "clipvalue", *signature.names):
            add(name + label, descent, lambda n=name, k=keywords: find(n)(**k), True)
    add(f"{name} by name", descent, lambda n=name: K.optimizers.get(n.split(".")[-1]), True)


def clipped_outside_keras():
    weight = tf.get_variable("weight", [3], use_resource=True)
    step = K.optimizers.SGD(1.0, clipvalue=0.1).apply_gradients([(tf.ones([3]), weight)])
    return {"weights": Later(weight, step)}


add("keras.optimizers.SGD clipvalue in apply_gradients", clipped_outside_keras)
for name, last, signature in members("train"):
    if last.endswith("Optimizer") and not last.startswith("Sync"):

        def make(name=name, signature=signature):
            step = tf.constant(1, tf.int64)
            return find(name)(**{"learning_rate": 0.1, **required(signature, momentum=0.9, global_step=step)})  # fmt: skip

        add(name, descent, make, False)
for name, _, signature in [*members("keras.optimizers.schedules"), *members("keras.experimental")]:
    if "Decay" in name and "Noisy" not in name:
        given = required(signature, initial_learning_rate=0.1, decay_steps=4, first_decay_steps=4, decay_rate=0.5, boundaries=[2], values=[0.1, 0.2])  # fmt: skip
        add(name, lambda n, g: [find(n)(**g)(tf.constant(step)) for step in (0, 3, 9)], name, given)


def fitted_with_a_mask(loss):
    start = K.initializers.Constant(numbers(4, 3))
    model = K.Sequential([L.Embedding(4, 3, start, mask_zero=True), L.Activation("softmax")])
    model.compile("sgd", loss, ["accuracy"])
    words = np.array([[1, 2, 0, 0], [3, 1, 2, 0]])
    return {
        "logs": lambda: [
            round(float(x), 4) for x in model.evaluate(words, np.eye(3)[words % 3], verbose=0)
        ]
    }


for label, loss in {
    "by name": "categorical_crossentropy",
    "object": K.losses.MeanSquaredError(),
}.items():
    add(f"keras.Model.evaluate under a mask {label}", fitted_with_a_mask, loss, into=INITIALIZERS)


def fitted(loss, metrics, activation="softmax", outputs=1, **fit):
    """The keys and values that compile, fit and evaluate report."""
    inputs = L.Input([3])
    start = K.initializers.Constant(numbers(3, 3, seed=5))
    heads = [L.Dense(3, activation, kernel_initializer=start)(inputs) for _ in range(outputs)]
    model = K.Model(inputs, heads)
    model.compile("sgd", loss, metrics)
    labels = pair(str(loss))[0]

    def history():
        data = numbers(4, 3), [labels.eval()] * outputs
        logs = model.fit(*data, 2, 1, 0, shuffle=False, validation_data=data, **fit).history
        return {key: round(float(value[0]), 4) for key, value in sorted(logs.items())}

    return {"history": history, "keys": lambda: list(model.metrics_names)}


for label, arguments in {
    "accuracy": ("categorical_crossentropy", ["accuracy", "ce", "mae"]),
    "sparse": ("sparse_categorical_crossentropy", ["acc"]),
    "binary": ("binary_crossentropy", ["accuracy"], "sigmoid"),
    "two outputs": ("mse", ["accuracy", "mse"], None, 2),
    "cosine": ("cosine_similarity", ["cosine_similarity"]),
    "old names": ("huber_loss", ["logcosh", "kullback_leibler_divergence", "cosine_proximity"]),
}.items():
    add(f"keras.Model.fit {label}", fitted, *arguments, into=INITIALIZERS)
add("keras.Model.fit class weights", fitted, "categorical_crossentropy", [], class_weight={0: 1.0, 1: 2.0, 2: 3.0}, into=INITIALIZERS)  # fmt: skip

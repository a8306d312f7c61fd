"""A probe or more for each layer of tf.keras.layers, tf.layers and tf.nn.rnn_cell.

This module also runs on Python 3.7 with TF 1.15.
"""

import functools
import re

import numpy as np
import tensorflow as tf

from sweep.observe import Later, tensor

K, L = tf.keras, tf.keras.layers
PROBES = {}
FLAT, SEQUENCE, IMAGE, VOLUME = (2, 4), (2, 4, 3), (2, 4, 4, 2), (2, 4, 4, 4, 2)
BY_RANK = {"1": SEQUENCE, "2": IMAGE, "3": VOLUME}


def applied(make, shapes, dtype="float32", **call):
    """A layer's output, gradients, penalties and updates."""
    if isinstance(shapes, list):
        inputs = [tensor(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    else:
        inputs = shapes() if callable(shapes) else tensor(*shapes, dtype=dtype)
    layer = make()
    outputs = layer(inputs, **call)
    found = {"output": outputs}
    first = tf.nest.flatten(outputs)[0]
    sources = [x for x in tf.nest.flatten(inputs) if x.dtype.is_floating] + tf.trainable_variables()
    if dtype == "float32" and first.dtype.is_floating and sources:
        found["gradients"] = tf.gradients(tf.reduce_sum(tf.sin(first)), sources)
    if getattr(layer, "losses", None):
        found["penalties"] = list(layer.losses)
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    found["collected updates"] = len(updates)
    updates = updates or list(getattr(layer, "updates", ()))
    if updates:
        found["updated"] = Later(tf.global_variables(), updates)
    return {key: value for key, value in found.items() if not isinstance(value, int) or value}


def add(name, shapes, *args, call=None, dtypes=(), **keywords):
    """`name` is the class below `tf.`, then a space and whatever tells its probes apart."""

    def make():
        cls = functools.reduce(getattr, name.split()[0].split("."), tf)
        made = [arg.make() if isinstance(arg, New) else arg for arg in args]
        return cls(*made, **keywords)

    assert name not in PROBES, name
    PROBES[name] = functools.partial(applied, make, shapes, **call or {})
    if not callable(shapes) and not re.search("by position| rank [14]|strided|same", name):
        PROBES[f"{name} under a mask"] = functools.partial(under_a_mask, make, shapes, **call or {})
    for dtype in dtypes:
        PROBES[f"{name} {dtype}"] = functools.partial(applied, make, shapes, dtype, **call or {})


def padded(*shape, seed=0):
    """An input with a mask, which hides the end of the first row."""
    keep = np.ones([*shape[:-1], 1], "float32")
    keep[0, -1] = 0
    return L.Masking()(tensor(*shape, seed=seed) * keep)


def under_a_mask(make, shapes, **call):
    several = isinstance(shapes, list)
    inputs = (
        [padded(*each, seed=i) for i, each in enumerate(shapes)] if several else padded(*shapes)
    )
    output = tf.nest.flatten(make()(inputs, **call))[0]
    return {"output": output, "mask": getattr(output, "_keras_mask", None)}


class New:
    """An argument that must be made inside the probe's graph."""

    def __init__(self, make):
        self.make = make


def keras(name, *args, **keywords):
    add(f"keras.layers.{name}", *args, **keywords)


def both(name, *args, **keywords):
    keras(name, *args, **keywords)
    add(f"layers.{name}", *args, **keywords)


def function(name, shape, *args, **keywords):
    def make():
        return lambda x: getattr(tf.layers, name.split()[0])(x, *args, **keywords)

    PROBES[f"layers.{name}"] = functools.partial(applied, make, shape)


def ids():
    return tf.constant([[1, 2, 0, 0], [3, 1, 2, 0]])


WIDE, TYPES, TRAIN = ["float64"], ["float64", "float16", "bfloat16"], {"training": True}
both("Dense", FLAT, 3, dtypes=["float64", "float16"])
both("Dense rank 3", SEQUENCE, 3, tf.nn.softmax)
both("Dense penalties", FLAT, 3, kernel_regularizer=K.regularizers.l2(), activity_regularizer=K.regularizers.l1())  # fmt: skip
both("Flatten", IMAGE, dtypes=TYPES)
both("Flatten channels first", IMAGE, data_format="channels_first")
both("Flatten rank 1", (3,))
both("Dropout", FLAT, 0.5, dtypes=TYPES)
function("dense", FLAT, 3, tf.tanh)
function("flatten", IMAGE)
function("dropout", FLAT, 0.5)
keras("Layer", FLAT, dtypes=TYPES)
add("layers.Layer", FLAT, dtypes=WIDE)
keras("Activation", FLAT, "relu", dtypes=TYPES)
for (
    each
) in "elu exponential hard_sigmoid linear selu sigmoid softmax softplus softsign tanh".split():
    keras(f"Activation {each}", lambda: 4 * tensor(*SEQUENCE), each)
for each in "ELU LeakyReLU PReLU ReLU Softmax ThresholdedReLU Masking".split():
    keras(each, lambda: 4 * tensor(*SEQUENCE))
    keras(f"{each} types", SEQUENCE, dtypes=WIDE)
keras("ReLU bounded", SEQUENCE, 0.5, 0.1, 0.2)
keras("Softmax axis", SEQUENCE, 1)
keras("PReLU shared", IMAGE, shared_axes=[1, 2])
keras("ActivityRegularization", FLAT, 0.1, 0.2)
keras("Lambda", FLAT, tf.square, dtypes=TYPES)
keras("Permute", SEQUENCE, (2, 1))
keras("RepeatVector", FLAT, 2)
keras("Reshape", SEQUENCE, (-1, 2), dtypes=WIDE)
keras("Embedding", ids, 4, 3)
keras("Embedding float ids", lambda: tf.cast(ids(), tf.float64), 4, 3, mask_zero=True)
for each in "AlphaDropout GaussianDropout GaussianNoise".split():
    keras(each, FLAT, 0.3, call={"training": False})
for each in "Add Average Concatenate Maximum Minimum Multiply Subtract".split():
    keras(each, [SEQUENCE, SEQUENCE], dtypes=WIDE)
    PROBES[f"keras.layers.{each.lower()}"] = functools.partial(
        applied, functools.partial(getattr, L, each.lower()), [FLAT, FLAT]
    )
keras("Add broadcast", [SEQUENCE, (2, 3)])
keras("Dot", [SEQUENCE, SEQUENCE], 2, True)
PROBES["keras.layers.dot"] = lambda: L.dot([tensor(*FLAT), tensor(*FLAT, seed=1)], 1)
for each in ("Attention", "AdditiveAttention"):
    keras(each, [SEQUENCE, SEQUENCE], dtypes=WIDE)
    keras(f"{each} causal", [SEQUENCE] * 3, use_scale=True, causal=True)

for rank, shape in BY_RANK.items():
    both(f"Conv{rank}D", shape, 2, 3, dtypes=WIDE)
    both(f"Conv{rank}D strided", shape, 2, 3, 2, "same")
    both(f"Conv{rank}D by position", shape, 2, 2, 1, "same", "channels_last", 1, tf.tanh, False)
    function(f"conv{rank}d", shape, 2, 2, dilation_rate=2)
    for kind in ("Max", "Average"):
        both(f"{kind}Pooling{rank}D", shape, 3, 2, "same")
        function(f"{kind.lower()}_pooling{rank}d", shape, 2, 2)
        keras(f"Global{kind}Pooling{rank}D", shape)
    keras(f"Cropping{rank}D", shape, 1)
    keras(f"ZeroPadding{rank}D", shape)
    keras(f"UpSampling{rank}D", shape)
    keras(f"SpatialDropout{rank}D", shape, 0.5, call={"training": False})
    if rank != "1":
        both(f"Conv{rank}DTranspose", shape, 2, 3, 2)
        both(f"Conv{rank}DTranspose same", shape, 2, 3, 2, "same")
        function(f"conv{rank}d_transpose", shape, 2, 3)
    if rank != "3":
        both(f"SeparableConv{rank}D", shape, 2, 3, depth_multiplier=2)
        function(f"separable_conv{rank}d", shape, 2, 3)
        keras(f"LocallyConnected{rank}D", shape, 2, 3)
        keras(f"LocallyConnected{rank}D dense", shape, 2, 3, implementation=2)
keras("Conv1D causal", SEQUENCE, 2, 2, padding="causal", dilation_rate=2)
keras("Conv2DTranspose padded", IMAGE, 2, 3, 2, "valid", 1)
keras("Conv3DTranspose by position", VOLUME, 2, 2, 1, "valid", None, None, "tanh")
keras("SeparableConv1D causal", SEQUENCE, 2, 2, padding="causal")
keras("DepthwiseConv2D", IMAGE, 3)
keras("DepthwiseConv2D dilated", IMAGE, 2, dilation_rate=2)
keras("DepthwiseConv2D by position", IMAGE, 3, 1, "same", 2, None, "tanh")
keras("UpSampling2D bilinear", IMAGE, interpolation="bilinear")
keras("UpSampling2D thrice", IMAGE, 3)

for shape in (FLAT, SEQUENCE, IMAGE, VOLUME):
    rank = f"rank {len(shape)}"
    both(f"BatchNormalization {rank}", shape, -1, 0.5, call=TRAIN, dtypes=["float16"])
    both(f"BatchNormalization {rank} at rest", shape, epsilon=1e-8)
    function(f"batch_normalization {rank}", shape, momentum=0.5, training=True)
    keras(f"LayerNormalization {rank}", shape, dtypes=WIDE)
for label, keywords in {
    "tiny epsilon": {"epsilon": 1e-8},
    "tiny epsilon unfused": {"epsilon": 1e-8, "fused": False},
    "renorm": {"renorm": True},
    "virtual": {"virtual_batch_size": 1},
}.items():
    small = functools.partial(tensor, *IMAGE, low=-1e-3, high=1e-3)
    both(f"BatchNormalization {label}", small, momentum=0.5, call=TRAIN, **keywords)
both("BatchNormalization frozen", SEQUENCE, momentum=0.5, trainable=False, call=TRAIN)
both("BatchNormalization bare", SEQUENCE, center=False, scale=False, call=TRAIN)
both("BatchNormalization rank 5 fused", VOLUME, momentum=0.5, fused=True, call=TRAIN)
keras("BatchNormalization wide", FLAT, call=TRAIN, dtypes=WIDE)
keras("LayerNormalization tiny epsilon", lambda: 1e-3 * tensor(*SEQUENCE), epsilon=1e-12)
keras("LayerNormalization small variance", lambda: 1e-2 * tensor(*SEQUENCE), epsilon=2e-5)
keras("LayerNormalization two axes", IMAGE, [1, 3])
keras("LayerNormalization last axes", IMAGE, [2, 3])
keras("LayerNormalization half", SEQUENCE, dtypes=["float16"])

for each in ("SimpleRNN", "GRU", "LSTM"):
    keras(each, SEQUENCE, 2, dtypes=WIDE)
    keras(f"{each} unrolled", SEQUENCE, 2, return_sequences=True, return_state=True, go_backwards=True, unroll=True)  # fmt: skip
    keras(f"{each} stateful", SEQUENCE, 2, stateful=True, unroll=True)
    keras(f"RNN {each}Cell", SEQUENCE, New(functools.partial(getattr(L, f"{each}Cell"), 2)), unroll=True)  # fmt: skip
keras("GRU reset after", SEQUENCE, 2, reset_after=True, implementation=2, unroll=True)
keras("RNN StackedRNNCells", SEQUENCE, New(lambda: [L.LSTMCell(2), L.GRUCell(3)]), unroll=True)
keras("RNN peephole", SEQUENCE, New(lambda: K.experimental.PeepholeLSTMCell(2)), unroll=True)
keras("RNN of a TF1 cell", SEQUENCE, New(lambda: tf.nn.rnn_cell.GRUCell(2)), unroll=True)
keras("Bidirectional", SEQUENCE, New(lambda: L.LSTM(2, unroll=True)))
keras("Bidirectional sum", SEQUENCE, New(lambda: L.GRU(2, return_sequences=True, unroll=True)), "sum")  # fmt: skip
keras("TimeDistributed", SEQUENCE, New(lambda: L.Dense(2)), dtypes=WIDE)
keras("TimeDistributed LSTM", IMAGE, New(lambda: L.LSTM(2, unroll=True)))
keras("ConvLSTM2D", (2, 2, 3, 3, 2), 2, 2)
keras("ConvLSTM2D by position", (2, 2, 3, 3, 2), 2, 2, 1, "same", None, 1, "tanh", "sigmoid", True, "zeros", "zeros", "zeros", True, None, None, None, None, None, None, None, True, True)  # fmt: skip


class Accumulator(L.AbstractRNNCell):
    state_size = output_size = 3

    def build(self, shape):
        self.decay = self.add_weight("decay", [3])

    def call(self, inputs, states):
        state = states[0] * self.decay + inputs
        return state, [state]


class Twice(L.Wrapper):
    def call(self, inputs):
        return self.layer.call(inputs) * 2


class Block(K.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.norm, self.rnn = L.Dense(3), L.BatchNormalization(), L.GRU(2, unroll=True)

    def call(self, inputs, training=False):
        return self.rnn(self.norm(self.dense(inputs), training=training))


def functional():
    inputs = L.Input(SEQUENCE[1:])
    return K.Model(inputs, L.Dense(2)(L.BatchNormalization(trainable=False)(inputs)))


def masked():
    rnn = L.Bidirectional(L.LSTM(2, return_sequences=True))
    return K.Sequential([L.Embedding(4, 3, mask_zero=True), rnn, L.GRU(2)])


def columns():
    column = tf.feature_column
    word = column.categorical_column_with_identity("word", 4)
    layer = L.DenseFeatures([column.embedding_column(word, 2), column.numeric_column("x", [4])])
    return layer({"word": ids(), "x": tensor(*FLAT)})


keras("RNN AbstractRNNCell", SEQUENCE, New(Accumulator), unroll=True)
for name, make, shapes in [
    ("keras.layers.Wrapper", lambda: Twice(L.Dense(2)), FLAT),
    ("keras.Model subclass", Block, SEQUENCE),
    ("keras.layers.Input", functional, SEQUENCE),
    ("keras.models.clone_model", lambda: K.models.clone_model(functional()), SEQUENCE),
    (
        "keras.models.model_from_json",
        lambda: K.models.model_from_json(functional().to_json()),
        SEQUENCE,
    ),  # fmt: skip
    ("keras.Sequential", lambda: K.Sequential([L.Dense(2), L.Dense(2)]), FLAT),
    ("keras.layers.InputLayer", lambda: K.Sequential([L.InputLayer([4]), L.Dense(2)]), FLAT),
    ("keras.Sequential masked", masked, ids),
    ("keras.experimental.LinearModel", lambda: K.experimental.LinearModel(), FLAT),
]:
    PROBES[name] = functools.partial(applied, make, shapes, training=True)
PROBES["keras.layers.Wrapper"] = functools.partial(applied, lambda: Twice(L.Dense(2)), FLAT)
PROBES["keras.layers.DenseFeatures"] = columns


def recurrent(make):
    return applied(lambda: lambda x: tf.nn.dynamic_rnn(make(), x, [4, 2], dtype=x.dtype), SEQUENCE)


cells = tf.nn.rnn_cell
for name, make in {
    "nn.rnn_cell.BasicRNNCell": lambda: cells.BasicRNNCell(2),
    "nn.rnn_cell.BasicLSTMCell": lambda: cells.BasicLSTMCell(2),
    "nn.rnn_cell.GRUCell": lambda: cells.GRUCell(2),
    "nn.rnn_cell.LSTMCell": lambda: cells.LSTMCell(3, True, 0.5, num_proj=2),
    "nn.rnn_cell.MultiRNNCell": lambda: cells.MultiRNNCell([cells.GRUCell(2), cells.GRUCell(2)]),
    "nn.rnn_cell.ResidualWrapper": lambda: cells.ResidualWrapper(cells.GRUCell(3)),
    "nn.rnn_cell.DropoutWrapper": lambda: cells.DropoutWrapper(cells.GRUCell(3)),
    "keras.layers.LSTMCell": lambda: L.LSTMCell(2),
    "keras.layers.GRUCell": lambda: L.GRUCell(2),
    "keras.layers.SimpleRNNCell": lambda: L.SimpleRNNCell(2),
    "keras.layers.StackedRNNCells": lambda: L.StackedRNNCells([L.GRUCell(2), L.GRUCell(2)]),
}.items():
    PROBES[name] = functools.partial(recurrent, make)


class MixU2Net3D(L.Layer):
    def build(self, shape):
        self.scale = self.add_weight("scale", [])
        self.built = True

    def call(self, inputs):
        return inputs * self.scale + 1

    def compute_output_shape(self, shape):
        return shape


class NeverBuilt(MixU2Net3D):
    def build(self, shape):
        self.scale = self.add_weight("scale", [])


def in_branch(inputs):
    with tf.name_scope("outer"):
        return tf.cond(inputs[0, 0] > 0, lambda: L.Dense(4)(inputs), lambda: inputs)


def in_loops(inputs):
    dense = L.Dense(2)
    return tf.map_fn(lambda rows: tf.map_fn(dense, rows), inputs)


keras("TimeDistributed never built", SEQUENCE, New(NeverBuilt))
keras("TimeDistributed custom", SEQUENCE, New(MixU2Net3D))
PROBES["keras.layers.Layer named with digits"] = functools.partial(applied, MixU2Net3D, FLAT)
PROBES["keras.layers.Dense in a cond"] = functools.partial(applied, lambda: in_branch, FLAT)
PROBES["keras.layers.Dense in two loops"] = functools.partial(applied, lambda: in_loops, IMAGE)


def noise(make, shape):
    """The draws differ, so this keeps their mean and spread to one decimal."""
    outputs = make()(tf.ones(shape), training=True)

    def spread():
        drawn = outputs.eval()
        return [round(float(each), 1) + 0.0 for each in (np.mean(drawn), np.std(drawn))]

    return {"mean and spread": spread}


for name, rate, shape in [
    ("Dropout", 0.2, (200, 200)),
    ("GaussianDropout", 0.2, (200, 200)),
    ("GaussianNoise", 0.2, (200, 200)),
    ("AlphaDropout", 0.2, (200, 200)),
    ("SpatialDropout1D", 0.2, (200, 2, 200)),
]:
    make = functools.partial(getattr(L, name), rate)
    PROBES[f"keras.layers.{name} in training"] = functools.partial(noise, make, shape)

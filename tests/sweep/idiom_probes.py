"""Probes of what TF1 models do around their layers: input, columns, schedules, masks and kinks.

This module also runs on Python 3.7 with TF 1.15.
"""

import functools

import numpy as np
import tensorflow as tf

from sweep.layer_probes import IMAGE, SEQUENCE, applied, ids
from sweep.observe import Later, numbers, tensor

K, L, columns, cells = tf.keras, tf.keras.layers, tf.feature_column, tf.nn.rnn_cell
PROBES = {}


def at_kinks(function):
    x = tf.constant([-1.0, 0.0, 0.0, 1.0, 6.0, 6.0])
    return {"value": function(x), "gradient": tf.gradients(function(x), x)}


for name, function in {
    "abs": tf.abs,
    "clip_by_norm": lambda x: tf.clip_by_norm(0 * x, 1),
    "clip_by_value": lambda x: tf.clip_by_value(x, 0, 1),
    "cumprod": tf.cumprod,
    "div_no_nan": lambda x: tf.div_no_nan(1.0, x),
    "keras.backend.clip": lambda x: K.backend.clip(x, 0, 1),
    "keras.backend.hard_sigmoid": lambda x: K.backend.hard_sigmoid(2.5 * x),
    "keras.backend.relu": lambda x: K.backend.relu(x, 0.1, 6.0),
    "keras.backend.std": K.backend.std,
    "losses.huber_loss": lambda x: tf.losses.huber_loss(tf.zeros([6]), x),
    "math.maximum": lambda x: tf.maximum(x, 0.0),
    "math.reduce_std": tf.math.reduce_std,
    "math.xlogy": lambda x: tf.math.xlogy(x, tf.abs(x)),
    "nn.elu": tf.nn.elu,
    "nn.l2_normalize": lambda x: tf.nn.l2_normalize(0 * x),
    "nn.leaky_relu": tf.nn.leaky_relu,
    "nn.relu6": tf.nn.relu6,
    "nn.selu": tf.nn.selu,
    "nn.sigmoid_cross_entropy_with_logits": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(
        labels=tf.ones([6]), logits=x
    ),
    "nn.swish": tf.nn.swish,
    "nn.top_k": lambda x: tf.nn.top_k(x, 1).values,
    "norm": tf.norm,
    "pow": lambda x: tf.pow(x, x),
    "reduce_logsumexp": tf.reduce_logsumexp,
    "reduce_prod": tf.reduce_prod,
    "round": lambda x: x * tf.round(x + 0.5),
    "sort": lambda x: tf.sort(x) * tf.range(6.0),
    "unsorted_segment_max": lambda x: tf.unsorted_segment_max(x, [0, 0, 0, 1, 1, 1], 2),
    "unsorted_segment_mean": lambda x: tf.unsorted_segment_mean(x, [0, 0, 0, 2, 2, 2], 3),
}.items():
    PROBES[f"{name} at kinks"] = functools.partial(at_kinks, function)


def doubled(x):
    [chosen] = tf.cond(x > 2, lambda: [x], lambda: [-x])
    return 2 * chosen


def elements(transform):
    dataset = transform(tf.data.Dataset.range(7)).map(lambda x: tf.reshape(x, [-1]))
    return (
        dataset.flat_map(tf.data.Dataset.from_tensor_slices)
        .batch(99)
        .make_one_shot_iterator()
        .get_next()
    )


for name, transform in {
    "shuffle": lambda d: d.shuffle(4, seed=3).repeat(2),
    "interleave": lambda d: d.interleave(tf.data.Dataset.range, 2),
    "padded_batch": lambda d: d.map(tf.range).padded_batch(3, [None]),
    "window": lambda d: d.window(3, 2).flat_map(lambda window: window),
    "map with a cond": lambda d: d.map(doubled),
}.items():
    PROBES[f"data.Dataset.{name}"] = functools.partial(elements, transform)


def through(layer):
    words = columns.categorical_column_with_hash_bucket("word", 5)
    known = columns.categorical_column_with_vocabulary_list("other", ["a"], num_oov_buckets=2)
    size = columns.bucketized_column(columns.numeric_column("size"), [0.0, 1.0])
    crossed = columns.crossed_column([size, "word"], 7)
    shared = columns.shared_embedding_columns([known], 2, "sqrtn")
    dense = [size, columns.embedding_column(words, 2), columns.indicator_column(crossed), *shared]
    text = tf.constant([["a", "b"], ["c", ""]])
    return layer({"word": text, "other": text, "size": tf.constant([[0.0], [2.0]])}, dense)


def averaged():
    weight = tf.get_variable("weight", initializer=[1.0, 2.0])
    average = tf.train.ExponentialMovingAverage(0.9, zero_debias=True)
    twice = 2 * weight
    update = average.apply([weight, twice])
    return {"averages": Later([average.average(weight), average.average(twice)], update, update)}


def attended(cls):
    mask = tf.not_equal(ids(), 0)
    return applied(cls, [SEQUENCE, SEQUENCE], mask=[mask, mask])


class Legacy(L.Layer):
    """A layer as Keras's guides wrote them in 2018."""

    def build(self, shape):
        self.count = self.add_variable("count", [], initializer="zeros", trainable=False)
        self.inner = L.Conv1D(int(shape[-1]), 1, 1, "same", None, 1, "tanh")

    def call(self, inputs):
        self.add_update(K.backend.update_add(self.count, 1.0), inputs)
        self.add_loss(tf.reduce_sum(inputs), inputs)
        return tf.cond(inputs[0, 0, 0] > 9, lambda: [inputs], lambda: [-inputs]) + self.inner.apply(
            inputs
        )


def classes():
    model = K.Sequential([L.Dense(3, input_shape=[3])])
    return {"classes": lambda: model.predict_classes(numbers(4, 3)).tolist()}


def step():
    return tf.constant(5, tf.int64)


def sparse():
    return tf.SparseTensor([[0, 0], [0, 1], [2, 0]], tf.constant([1, -1, 2], tf.int64), [3, 2])


def both_ways():
    pair = cells.LSTMCell(2), cells.GRUCell(2)
    return tf.nn.bidirectional_dynamic_rnn(*pair, tensor(*SEQUENCE), [4, 1], dtype=tf.float32)


def picture():
    return tensor(2, 6, 6, 3, low=0)


BOXES = [[0.0, 0.0, 0.6, 0.6], [0.1, 0.1, 0.6, 0.7], [0.5, 0.5, 1.0, 1.0]]
PROBES.update(
    {
        "feature_column.input_layer": lambda: through(columns.input_layer),
        "feature_column.linear_model": lambda: through(columns.linear_model),
        "train.ExponentialMovingAverage": averaged,
        "train.exponential_decay": lambda: tf.train.exponential_decay(0.1, step(), 2, 0.5, True),
        "train.natural_exp_decay": lambda: tf.train.natural_exp_decay(0.1, step(), 2, 0.5),
        "train.polynomial_decay": lambda: tf.train.polynomial_decay(0.1, step(), 2, cycle=True),
        "train.cosine_decay": lambda: tf.train.cosine_decay(0.1, step(), 8, 0.1),
        "train.linear_cosine_decay": lambda: tf.train.linear_cosine_decay(0.1, step(), 8),
        "train.piecewise_constant": lambda: tf.train.piecewise_constant(step(), [5], [0.1, 0.2]),
        "keras.layers.Attention masked": lambda: attended(L.Attention),
        "keras.layers.AdditiveAttention masked": lambda: attended(L.AdditiveAttention),
        "keras.layers.Layer of 2018": lambda: applied(Legacy, SEQUENCE),
        "keras.layers.Dense in a variable scope": lambda: tf.make_template("shared", L.Dense(2))(
            tensor(2, 2)
        ),
        "keras.layers.Dense of integers": lambda: L.Dense(2, dtype="float32")(ids()),
        "keras.layers.Dot rank 4": lambda: L.Dot(3)([tensor(*IMAGE), tensor(*IMAGE, seed=1)]),
        "keras.Sequential.predict_classes": classes,
        "keras.utils.to_categorical": lambda: K.utils.to_categorical(np.array([[0], [2]])),
        "keras.utils.normalize": lambda: K.utils.normalize(numbers(2, 3)),
        "keras.preprocessing.sequence.pad_sequences": lambda: (
            K.preprocessing.sequence.pad_sequences([[1], [2, 3, 4]], 2)
        ),
        "keras.preprocessing.text.text_to_word_sequence": lambda: (
            K.preprocessing.text.text_to_word_sequence(text="A b, c")
        ),
        "keras.regularizers.l2 by keyword": lambda: K.regularizers.l2(l=0.3)(tensor(3)),
        "keras.applications.vgg16.preprocess_input": lambda: K.applications.vgg16.preprocess_input(
            255 * picture()
        ),
        "nn.bidirectional_dynamic_rnn": both_ways,
        "nn.static_rnn": lambda: tf.nn.static_rnn(
            cells.BasicLSTMCell(2), tf.unstack(tensor(*SEQUENCE)), dtype=tf.float32
        ),
        "nn.safe_embedding_lookup_sparse": lambda: tf.nn.safe_embedding_lookup_sparse(
            tensor(3, 2), sparse()
        ),
        "nn.weighted_moments": lambda: tf.nn.weighted_moments(
            tensor(3, 2), [0], tensor(3, 1, low=0)
        ),
        "nn.lrn": lambda: tf.nn.lrn(picture()),
        "nn.atrous_conv2d": lambda: tf.nn.atrous_conv2d(picture(), tensor(2, 2, 3, 1), 2, "SAME"),
        "nn.conv1d": lambda: tf.nn.conv1d(tensor(*SEQUENCE), tensor(2, 3, 1), 2, "SAME"),
        "nn.pool": lambda: tf.nn.pool(picture(), [2, 2], "AVG", "VALID", [2, 2]),
        "nn.sampled_softmax_loss": lambda: tf.nn.sampled_softmax_loss(
            tensor(9, 2), tensor(9), tf.constant([[1], [2]]), tensor(2, 2), 3, 9, seed=1
        ),
        "nn.ctc_loss": lambda: tf.nn.ctc_loss(
            tf.SparseTensor([[0, 0]], [1], [1, 1]), tensor(4, 1, 3), [4]
        ),
        "image.crop_and_resize": lambda: tf.image.crop_and_resize(
            picture(), BOXES, [0, 1, 1], [3, 3]
        ),
        "image.non_max_suppression": lambda: tf.image.non_max_suppression(
            BOXES, [0.5, 0.5, 0.1], 3
        ),
        "image.extract_glimpse": lambda: tf.image.extract_glimpse(
            picture(), [2, 2], [[1.0, 1], [2, 2]], False, False
        ),
        "image.resize_image_with_pad": lambda: tf.image.resize_image_with_pad(picture(), 4, 7),
        "image.adjust_brightness": lambda: tf.image.adjust_brightness(picture(), 0.6),
        "image.adjust_contrast": lambda: tf.image.adjust_contrast(picture(), 1.7),
        "image.adjust_hue": lambda: tf.image.adjust_hue(picture(), 0.2),
        "image.adjust_saturation": lambda: tf.image.adjust_saturation(picture(), 1.5),
        "image.psnr": lambda: tf.image.psnr(picture(), picture() / 2, 1.0),
        "signal.stft": lambda: tf.abs(tf.signal.stft(tensor(20), 8, 4)),
        "signal.hann_window": lambda: tf.signal.hann_window(5),
        "signal.linear_to_mel_weight_matrix": lambda: tf.signal.linear_to_mel_weight_matrix(4, 9),
        "distributions.Normal": lambda: tf.distributions.Normal(0.0, 2.0).log_prob(tensor(3)),
        "histogram_fixed_width": lambda: tf.histogram_fixed_width(tensor(9), [-0.5, 0.5], 3),
        "sequence_mask": lambda: tf.sequence_mask([1, 3]),
        "batch_gather": lambda: tf.batch_gather(tensor(2, 3), [[1], [2]]),
        "as_string": lambda: tf.as_string(tf.constant([0.1, 1e9])),
    }
)

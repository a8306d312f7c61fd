"""Small models from all over tf.contrib, each trained for two steps under an Estimator.

`python contrib_steps.py FILE`, on a real TF 1.15, records where their variables end.
"""

import json
import sys
import tempfile
import zlib

import numpy as np
import tensorflow as tf

contrib = tf.contrib
rnn, s2s, opt, layers = contrib.rnn, contrib.seq2seq, contrib.opt, contrib.layers
BATCH, TIME, WIDTH, WORDS = 3, 4, 4, 5
LENGTHS = [4, 2, 3]
IDS = np.int32([[1, 4, 0, 2], [3, 3, 1, 0], [2, 0, 4, 4]])


def drawn(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.6, 0.6, shape).astype("f")


def over_time(*cells):
    def build(x):
        return [
            tf.nn.dynamic_rnn(make(), x, LENGTHS, dtype=tf.float32, scope="rnn%d" % index)[0]
            for index, make in enumerate(cells)
        ]

    return build


def fused(x):
    x = tf.transpose(x, [1, 0, 2])
    cells = [
        rnn.LSTMBlockFusedCell(2, use_peephole=True, cell_clip=0.3),
        rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(2)),
        rnn.FusedRNNCellAdaptor(rnn.GRUCell(2)),
    ]
    return [cell(x, dtype=tf.float32, sequence_length=LENGTHS)[0] for cell in cells]


def convolutional_cell(x):
    cell = rnn.Conv1DLSTMCell(input_shape=[2, 2], output_channels=2, kernel_shape=[2])
    return tf.nn.dynamic_rnn(cell, tf.reshape(x, [BATCH, TIME, 2, 2]), dtype=tf.float32)[0]


def crf(x):
    scores = tf.layers.dense(x, WORDS)
    likelihood, moves = contrib.crf.crf_log_likelihood(scores, *map(tf.constant, (IDS, LENGTHS)))
    return likelihood, contrib.crf.crf_decode(scores, moves, tf.constant(LENGTHS))


def attention(mechanism, memory, lengths, **options):
    attend = mechanism(2, memory, lengths, **options)
    cell = s2s.AttentionWrapper(rnn.GRUCell(2), attend, 2, alignment_history=True)
    return cell, cell.zero_state(tf.shape(memory)[0], tf.float32)


def taught_decoder(mechanism, **options):
    def build(x):
        cell, state = attention(mechanism, x, LENGTHS, **options)
        helper = s2s.TrainingHelper(x, LENGTHS)
        decoder = s2s.BasicDecoder(cell, helper, state, tf.layers.Dense(WORDS))
        logits = s2s.dynamic_decode(decoder, impute_finished=True)[0].rnn_output
        return s2s.sequence_loss(logits, tf.constant(IDS), tf.sequence_mask(LENGTHS, TIME, tf.float32))

    return build


def greedy_decoder(x):
    cell, state = attention(s2s.LuongAttention, x, LENGTHS, scale=True)
    helper = s2s.GreedyEmbeddingHelper(tf.get_variable("words", [WORDS, 2]), [1] * BATCH, 0)
    decoder = s2s.BasicDecoder(cell, helper, state, tf.layers.Dense(WORDS))
    return s2s.dynamic_decode(decoder, maximum_iterations=3)[0]


def beam_search(x):
    tiled = s2s.tile_batch((x, tf.constant(LENGTHS)), 2)
    cell, state = attention(s2s.LuongAttention, *tiled)
    words, head = tf.get_variable("words", [WORDS, 2]), tf.layers.Dense(WORDS)
    search = s2s.BeamSearchDecoder(cell, words, [1] * BATCH, 2, state, 2, head, 0.7, 0.2)
    found, _, lengths = s2s.dynamic_decode(search, maximum_iterations=4)
    return found.predicted_ids, lengths


def legacy_seq2seq(x):
    ids = tf.unstack(IDS[:, :2], axis=1)
    legacy = contrib.legacy_seq2seq
    logits, _ = legacy.embedding_attention_seq2seq(ids, ids, rnn.GRUCell(2), WORDS, WORDS, 2)
    return legacy.sequence_loss(logits, ids, [tf.ones([BATCH])] * 2)


def slim_network(x):
    slim = contrib.slim
    norm = dict(normalizer_fn=slim.batch_norm, normalizer_params=dict(decay=0.8, scale=True))
    with slim.arg_scope([slim.conv2d], weights_regularizer=slim.l2_regularizer(0.1), **norm):
        y = slim.repeat(x[..., None], 2, slim.conv2d, 2, 2)
    y = slim.separable_conv2d(y, 4, 2, 1, normalizer_fn=layers.instance_norm)
    y = layers.conv2d_transpose(layers.group_norm(slim.avg_pool2d(y, 2), 2), 1, 2, 2)
    return layers.layer_norm(slim.fully_connected(slim.flatten(y), 3)), tf.losses.get_losses(
        loss_collection=tf.GraphKeys.REGULARIZATION_LOSSES
    )


def columns(x):
    words = tf.constant([["a", "b"], ["c", "a"], ["b", "d"]])
    features = {"word": tf.sparse.from_dense(tf.constant(IDS + 1, tf.int64)), "size": x[:, 0, :1]}
    features["text"] = tf.SparseTensor(np.argwhere(np.ones([3, 2])), tf.reshape(words, [6]), [3, 2])
    text = layers.sparse_column_with_hash_bucket("text", 7)
    word = layers.sparse_column_with_integerized_feature("word", 6)
    size = layers.bucketized_column(layers.real_valued_column("size"), [0.0])
    wide = [layers.crossed_column([text, word], 11), layers.crossed_column([text, size], 5, hash_key=9)]
    return (
        layers.input_from_feature_columns(features, [layers.embedding_column(text, 2), size]),
        layers.weighted_sum_from_feature_columns(features, wide, 1)[0],
        layers.bow_encoder(tf.constant(IDS), WORDS, 2),
        layers.embed_sequence(tf.constant(IDS), WORDS, 2, unique=True),
    )


def several_heads(x):
    heads = contrib.estimator
    parts = [heads.multi_class_head(WORDS, name="word"), heads.regression_head(name="size")]
    head, logits = heads.multi_head(parts, [1.0, 0.3]), tf.layers.dense(x[:, 0], WORDS + 1)
    labels = {"word": tf.constant(IDS[:, :1]), "size": x[:, 1, :1]}
    scored, served = (head.create_estimator_spec({}, m, logits, labels) for m in ("eval", "infer"))
    names = [*scored.eval_metric_ops, *served.export_outputs, *served.export_outputs["predict"].outputs]
    digest = zlib.crc32(" ".join(sorted(names)).encode()) % 97 / 97
    own = head.create_loss({}, "train", logits, labels)
    return scored.loss, served.predictions["word", "probabilities"], own[:2], digest


def distributions(x):
    tfd = contrib.distributions
    mean, spread = tf.layers.dense(x, 2), tf.layers.dense(x, 2, tf.nn.softplus)
    normal, unit = tfd.MultivariateNormalDiag(mean, spread), tfd.MultivariateNormalDiag([0.0] * 2)
    parts = [tfd.Normal(mean[..., i], spread[..., i]) for i in range(2)]
    squashed = tfd.TransformedDistribution(parts[0], tfd.bijectors.Sigmoid())
    return (
        tfd.kl_divergence(normal, unit),
        tfd.Mixture(tfd.Categorical(mean), parts).log_prob(x[..., 0]),
        tfd.MultivariateNormalTriL(mean[0, 0], tfd.fill_triangular(spread[0, :3, 0])).entropy(),
        squashed.log_prob(0.3),
        tfd.percentile(x, 40.0),
    )


def losses(x):
    points = tf.nn.l2_normalize(tf.layers.dense(tf.reshape(x, [-1, WIDTH]), 3), 1)
    labels, learning = tf.constant(IDS.ravel()), contrib.losses.metric_learning
    return (
        learning.triplet_semihard_loss(labels, points),
        learning.lifted_struct_loss(labels, points),
        learning.npairs_loss(labels[:6], points[:6], points[6:]),
        contrib.losses.mean_pairwise_squared_error(points, points[::-1] ** 2),
        contrib.sparsemax.sparsemax(points),
    )


def warped(x):
    images = tf.layers.dense(x[..., None], 2)
    return (
        contrib.image.dense_image_warp(images, images * 0.8),
        contrib.image.rotate(images, 0.4, "BILINEAR"),
        contrib.resampler.resampler(images, images * 9 + 1),
    )


def quantized(x):
    y = contrib.slim.conv2d(x[..., None], 2, 2, normalizer_fn=contrib.slim.batch_norm)
    y = contrib.slim.fully_connected(contrib.slim.flatten(y), 2, tf.nn.relu6)
    y = tf.identity(y)
    contrib.quantize.create_training_graph()
    return y


def pruned(x):
    pruning = contrib.model_pruning
    y = pruning.masked_fully_connected(x, 3)
    settings = pruning.get_pruning_hparams().parse(
        "pruning_frequency=1,initial_sparsity=0.5,target_sparsity=0.5"
    )
    with tf.control_dependencies([y]):
        update = pruning.Pruning(settings).conditional_mask_update_op()
    tf.add_to_collection("afterwards", update)
    return y


def edited(x):
    shift = tf.constant(0.0)
    y = tf.tanh(tf.layers.dense(x, 2) + shift)
    return contrib.graph_editor.graph_replace(y, {shift: tf.constant(0.5)})


def recomputed(x):
    block = layers.recompute_grad(lambda y: tf.layers.dense(y, 2, tf.tanh, name="inner"))
    with tf.variable_scope("block", use_resource=True):
        return block(tf.layers.dense(x, 3))


def private_names(x):
    from tensorflow.python.layers import core
    from tensorflow.python.ops import array_ops, control_flow_ops, rnn_cell_impl

    pair = array_ops.stack([core.Dense(2)(x), -x[..., :2]])
    y = control_flow_ops.cond(x[0, 0, 0] > 9, lambda: pair[1], lambda: pair[0])
    cell = tf.nn.rnn_cell.MultiRNNCell([rnn_cell_impl.BasicRNNCell(2)])
    return tf.nn.dynamic_rnn(cell, y, dtype=tf.float32)[0]


class SparseSigns(tf.train.AdamOptimizer):
    """A project's own optimizer, written for reference variables alone."""

    def _apply_sparse(self, grad, var):
        return tf.scatter_mul(var, grad.indices, 1 - 0.1 * tf.sign(grad.values))


def loss_scaled(manager):
    return contrib.mixed_precision.LossScaleOptimizer(tf.train.MomentumOptimizer(0.1, 0.9), manager)


MODELS = {
    "block cells": over_time(
        lambda: rnn.LSTMBlockCell(2, cell_clip=0.3, use_peephole=True),
        lambda: rnn.GRUBlockCellV2(2),
    ),
    "cudnn cells": over_time(
        lambda: contrib.cudnn_rnn.CudnnCompatibleLSTMCell(2),
        lambda: contrib.cudnn_rnn.CudnnCompatibleGRUCell(2),
    ),
    "research cells": over_time(
        lambda: rnn.NASCell(1), lambda: rnn.SRUCell(2), lambda: rnn.IndyLSTMCell(2)
    ),
    "normalized cells": over_time(
        lambda: rnn.LayerNormBasicLSTMCell(3), lambda: rnn.CoupledInputForgetGateLSTMCell(2)
    ),
    "cell wrappers": over_time(
        lambda: rnn.OutputProjectionWrapper(
            rnn.AttentionCellWrapper(rnn.HighwayWrapper(rnn.BasicLSTMCell(WIDTH)), 2), 2
        )
    ),
    "bahdanau": taught_decoder(s2s.BahdanauAttention, normalize=True),
    "monotonic": taught_decoder(s2s.LuongMonotonicAttention),
    "adamax": lambda x: opt.AdaMaxOptimizer(0.05),
    "adamw": lambda x: opt.AdamWOptimizer(0.1, 0.05),
    "add sign": lambda x: opt.AddSignOptimizer(0.05),
    "power sign": lambda x: opt.PowerSignOptimizer(0.05),
    "decayed power sign": lambda x: opt.extend_with_decoupled_weight_decay(opt.PowerSignOptimizer)(0.1),
    "lars": lambda x: opt.LARSOptimizer(0.5, eeta=0.1),
    "lazy adam": lambda x: opt.LazyAdamOptimizer(0.05),
    "nadam": lambda x: opt.NadamOptimizer(0.05),
    "moving average": lambda x: opt.MovingAverageOptimizer(tf.train.AdagradOptimizer(0.1), 0.5),
    "own optimizer": lambda x: SparseSigns(0.05),
    "towers": lambda x: contrib.estimator.TowerOptimizer(
        contrib.estimator.clip_gradients_by_norm(tf.train.AdamOptimizer(0.1), 0.01)
    ),
    "fixed loss scale": lambda x: loss_scaled(contrib.mixed_precision.FixedLossScaleManager(64.0)),
    "moving loss scale": lambda x: loss_scaled(
        contrib.mixed_precision.ExponentialUpdateLossScaleManager(64.0, 1)
    ),
}
for each in (
    fused, convolutional_cell, crf, greedy_decoder, beam_search, legacy_seq2seq, slim_network,
    columns, several_heads, distributions, losses, warped, quantized, pruned, edited, recomputed, private_names,
):  # fmt: skip
    MODELS[each.__name__.replace("_", " ")] = each


def result(name):
    def model_fn(features, mode):
        outputs, optimizer = MODELS[name](features), tf.train.GradientDescentOptimizer(0.2)
        if isinstance(outputs, tf.train.Optimizer):
            rows = tf.gather(tf.get_variable("table", [WORDS + 1, WIDTH]), IDS)
            outputs, optimizer = tf.layers.dense(features * rows, 2), outputs
        # Each number counts with a weight of its own, and reaches `scale` even if it is an integer.
        flat = tf.concat([tf.reshape(tf.to_float(y), [-1]) for y in tf.nest.flatten(outputs)], 0)
        weights = tf.cos(tf.to_float(tf.range(tf.size(flat))))
        loss = tf.reduce_sum(tf.tanh(flat) * weights) * (1 + tf.get_variable("scale", [])) / 4
        pairs = [pair for pair in optimizer.compute_gradients(loss) if pair[0] is not None]
        first = [getattr(gradient, "values", gradient) for gradient, _ in pairs]
        first += tf.get_collection(tf.GraphKeys.UPDATE_OPS) + tf.get_collection("afterwards")
        with tf.control_dependencies(first):
            train_op = optimizer.apply_gradients(pairs, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def started_by_name(getter, name, *args, **kwargs):
        if kwargs.get("trainable") is not False and kwargs.get("shape") is not None:
            kwargs["initializer"] = lambda shape, **_: drawn(name, tf.TensorShape(shape).as_list())
        return getter(name, *args, **kwargs)

    def scoped_model_fn(features, mode):
        scope = tf.get_variable_scope()
        with tf.variable_scope(scope, custom_getter=started_by_name, auxiliary_name_scope=False):
            return model_fn(features, mode)

    with tempfile.TemporaryDirectory() as folder:
        config = tf.estimator.RunConfig(folder, save_summary_steps=0, log_step_count_steps=None)
        estimator = tf.estimator.Estimator(scoped_model_fn, config=config)
        batch = 2 * drawn("x", [BATCH, TIME, WIDTH])
        estimator.train(lambda: tf.data.Dataset.from_tensors(batch).repeat(), max_steps=2)
        found = {key: estimator.get_variable_value(key) for key in estimator.get_variable_names()}
        tf.summary.FileWriterCache.clear()
    return {key: np.round(np.float64(value), 6).tolist() for key, value in found.items()}


if __name__ == "__main__":
    lines = ["%s:%s" % (json.dumps(n), json.dumps(result(n), separators=",:")) for n in MODELS]
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")

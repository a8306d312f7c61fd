"""The rules that write layers, and the functions that take their weights."""

import numpy as np
import tensorflow.compat.v1 as tf
import tf_slim as slim
from hypothesis import strategies as st
from tensorflow import contrib

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.rules import (
    columns,
    decoding,
    layers,
    neural,
    normalization,
    recurrent,
    sequences,
)

from .harness import Piece, arrays, noise, one_of, rule_test, same

cells, fc = tf.nn.rnn_cell, tf.feature_column
ACTIVATIONS = one_of(None, tf.nn.relu, tf.tanh, tf.nn.elu, tf.nn.softplus, tf.nn.relu6)


def lengths_of(draw, rows, least=0):
    return draw(arrays((rows,), "int32", [*range(least, 4)]))


@rule_test(layers._dense_on_rows, layers._dense_on_last_axis)
def test_dense(draw):
    shape = (draw(one_of(2, 0)), *draw(one_of((), (2,))), 3)
    given = draw(one_of(1, 4)), draw(ACTIVATIONS), draw(st.booleans())
    assert "layers.Dense" in same(lambda a: tf.layers.dense(a, *given), draw(arrays(shape)))


@rule_test(
    layers._convolution,
    layers._dilated_convolution,
    layers._transposed_convolution,
    layers._convolution_1d,
    examples=6,
)
def test_convolutions(draw):
    size, stride, pads = draw(one_of(1, 2, 3)), draw(one_of(1, 2)), draw(one_of("same", "valid"))
    options = {"padding": pads, "activation": draw(ACTIVATIONS), "use_bias": draw(st.booleans())}

    def build(a):
        return [
            tf.layers.conv2d(a, 2, (size, 2), stride, **options),
            tf.layers.conv2d(a, 2, size, dilation_rate=2, **options),
            tf.layers.conv2d_transpose(a, 3, size, stride, **options),
            tf.layers.conv1d(a[:, 0], 2, size, stride, **options),
            tf.keras.layers.DepthwiseConv2D(size, stride, depth_multiplier=2, **options)(a),
        ]

    assert (
        same(build, noise(2, 5, 6, 2)).count('data_format="channels_last"'.replace('"', "'")) == 5
    )


@rule_test(layers._embedding, neural._sparse_embedding)
def test_embeddings_raise_on_an_id_out_of_range(draw):
    ids = draw(
        arrays((2, 3), draw(one_of("int32", "int64")), draw(one_of([0, 3], [1, -1], [2, 4])))
    )
    same(lambda a: tf.nn.embedding_lookup(tf.get_variable("table", [4, 2]), a), ids, may_raise=True)
    combiner = draw(one_of("mean", "sum", "sqrtn"))

    def build(a):
        given = tf.sparse.from_dense(tf.cast(a, tf.int64) % 4)
        return tf.nn.safe_embedding_lookup_sparse(
            tf.get_variable("table", [4, 2]), given, None, combiner
        )

    same(build, ids)


@rule_test(layers._dropout, examples=4)
def test_dropout_keeps_its_share_and_its_scale(draw):
    kept, ones = draw(one_of(0.8, 0.5, 0.9)), np.ones([4000], "float32")
    piece = Piece(lambda a: tf.nn.dropout(a, keep_prob=kept), [ones])
    piece.write(lambda lift: [piece.result], lambda lift: lift.value(piece.result))
    with piece.loaded() as (function, _):
        found = function(ones).numpy()
    assert f"Dropout({round(1 - kept, 1)})" in piece.text and abs(np.mean(found > 0) - kept) < 0.04
    np.testing.assert_allclose(found.max(), 1 / kept, 1e-6)


@rule_test(normalization._batch_norm_layer, normalization._slim_batch_norm)
def test_batch_norm_and_its_statistics(draw):
    training, fused, scale = (draw(st.booleans()) for _ in range(3))
    x = noise(3, 2, 2, 2) if draw(st.booleans()) else noise(4, 2)

    def build(a):
        ends = [
            tf.layers.batch_normalization(a, -1, 0.8, scale=scale, training=training, fused=fused)
        ]
        if x.ndim == 4:
            ends.append(
                slim.batch_norm(a, 0.7, scale=scale, is_training=training, updates_collections=None)
            )
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return [tf.identity(each) for each in ends]

    same(build, x)


@rule_test(
    normalization._layer_norm_layer, normalization._layer_norm_by_moments, normalization._normalize
)
def test_layer_norm(draw):
    x, center = noise(2, *draw(one_of((), (2,))), 3), draw(st.booleans())

    def build(a):
        own = tf.nn.batch_normalization(
            a, a[:1], a[:1] * a[:1], 0.5 if center else None, None, 1e-2
        )
        theirs = tf.keras.layers.LayerNormalization(epsilon=1e-3, center=center)(a)
        return own, theirs, slim.layer_norm(a, begin_norm_axis=-1)

    same(build, x)


def cell_of(draw):
    def plain():
        options = {"use_peepholes": draw(st.booleans()), "cell_clip": draw(one_of(None, 0.3))}
        options |= draw(one_of({}, {"num_proj": 2, "proj_clip": 0.4}, {"activation": tf.nn.relu}))
        return draw(
            one_of(
                lambda: cells.LSTMCell(2, forget_bias=0.5, **options),
                lambda: cells.GRUCell(2),
                lambda: cells.BasicRNNCell(2, tf.nn.relu),
                lambda: cells.BasicLSTMCell(2),
                lambda: contrib.rnn.LSTMBlockCell(2, use_peephole=True),
            )
        )()

    kind = draw(one_of("plain", "stack", "wrapped"))
    if kind == "stack":
        return cells.MultiRNNCell([plain(), cells.ResidualWrapper(plain())])
    return cells.DropoutWrapper(plain()) if kind == "wrapped" else plain()


@rule_test(recurrent._dynamic_rnn, recurrent._bidirectional, examples=6)
def test_rnns(draw):
    has_lengths, both = draw(st.booleans()), draw(st.booleans())

    def build(a, lengths):
        given = a, lengths if has_lengths else None
        if both:
            return tf.nn.bidirectional_dynamic_rnn(
                cell_of(draw), cell_of(draw), *given, dtype="float32"
            )
        return tf.nn.dynamic_rnn(cell_of(draw), *given, dtype="float32")

    assert "while_loop" not in same(build, noise(3, 3, 2), lengths_of(draw, 3))


@rule_test(recurrent._fused, recurrent._fused_backward, recurrent._one_step, examples=2)
def test_fused_and_static_rnns(draw):
    peepholes = draw(st.booleans())

    def build(a, lengths):
        rnn, steps = contrib.rnn, tf.transpose(a, [1, 0, 2])
        first, second = (rnn.LSTMBlockFusedCell(2, use_peephole=peepholes, name=n) for n in "ab")
        given = {"dtype": tf.float32, "sequence_length": lengths}
        static = tf.nn.static_rnn(cells.GRUCell(2), tf.unstack(steps), dtype=tf.float32)
        return first(steps, **given), rnn.TimeReversedFusedRNN(second)(steps, **given), static

    assert "raw_ops" not in same(build, noise(3, 3, 2), lengths_of(draw, 3))


@rule_test(recurrent._keras_rnn, examples=4)
def test_kerass_own_rnns_with_masks(draw):
    old = tf.keras.layers
    kind, both = draw(one_of(old.LSTM, old.GRU, old.SimpleRNN)), draw(st.booleans())
    options = {
        name: draw(st.booleans()) for name in ("return_sequences", "return_state", "go_backwards")
    }

    def build(ids):
        layer = kind(2, **options)
        return (old.Bidirectional(layer) if both else layer)(
            old.Embedding(4, 2, mask_zero=True)(ids)
        )

    assert "while_loop" not in same(build, draw(arrays((2, 3), "int32", [0, 1, 3])))


@rule_test(sequences._crf_likelihood, sequences._crf_decode, examples=4)
def test_crf(draw):
    steps, dtype = draw(one_of(3, 1)), draw(one_of("int32", "int64"))

    def build(logits, tags, lengths):
        likelihood, transitions = contrib.crf.crf_log_likelihood(logits, tags, lengths)
        best, score = contrib.crf.crf_decode(logits, transitions, lengths)
        return likelihood, best, tf.stop_gradient(score)

    tags, lengths = (
        draw(arrays((4, steps), dtype, [0, 1, 2])),
        np.minimum(lengths_of(draw, 4), steps),
    )
    same(build, draw(arrays((4, steps, 3))), tags, lengths)


@rule_test(sequences._ctc_loss, sequences._ctc_beam_search, examples=3)
def test_ctc(draw):
    def build(logits, labels):
        lengths, steps = tf.fill(tf.shape(logits)[:1], 5), tf.transpose(logits, [1, 0, 2])
        [best], _ = tf.nn.ctc_beam_search_decoder(steps, lengths, 3, merge_repeated=False)
        return tf.nn.ctc_loss(tf.sparse.from_dense(labels), steps, lengths), tf.sparse.to_dense(
            best
        )

    assert "raw_ops" not in same(build, noise(2, 5, 4), draw(arrays((2, 2), "int32", [1, 2])))


def attending(draw, memory, lengths):
    seq2seq = contrib.seq2seq
    kind = draw(one_of(seq2seq.LuongAttention, seq2seq.BahdanauAttention))
    attention = kind(2, memory, lengths, draw(st.booleans()))
    cell = seq2seq.AttentionWrapper(cells.LSTMCell(2), attention, draw(one_of(None, 3)))
    return cell, cell.zero_state(tf.shape(memory)[0], tf.float32)


@rule_test(
    decoding._decoded,
    decoding._memory,
    decoding._masked,
    decoding._luong,
    decoding._bahdanau,
    examples=5,
)
def test_decoders(draw):
    kind, given = (
        draw(one_of("true", "greedy", "never sampled")),
        [draw(st.booleans()) for _ in "ab"],
    )

    def build(memory, lengths):
        seq2seq, table = contrib.seq2seq, tf.get_variable("table", [5, 2])
        helper = {
            "true": lambda: seq2seq.TrainingHelper(memory, lengths),
            "greedy": lambda: seq2seq.GreedyEmbeddingHelper(table, lengths, 2),
            "never sampled": lambda: seq2seq.ScheduledEmbeddingTrainingHelper(
                memory, lengths, table, 0.0
            ),
        }[kind]()
        cell, start = attending(draw, memory, lengths)
        decoder = seq2seq.BasicDecoder(cell, helper, start, tf.layers.Dense(5))
        outputs, state, ends = seq2seq.dynamic_decode(decoder, *given, maximum_iterations=4)
        return outputs, state.cell_state, ends

    assert "while_loop" not in same(build, noise(3, 3, 2), lengths_of(draw, 3, 1))


@rule_test(decoding._decoded, decoding._tiled, examples=3)
def test_beam_search(draw):
    width, end, penalty = draw(one_of(3, 1)), draw(one_of(1, 3)), draw(one_of(0.0, 0.7))

    def build(memory, lengths):
        seq2seq, table = contrib.seq2seq, tf.get_variable("table", [5, 2])
        cell, start = attending(draw, *seq2seq.tile_batch((memory, lengths), width))
        given = cell, table, lengths, end, start, width, tf.layers.Dense(5), penalty
        outputs, state, _ = seq2seq.dynamic_decode(
            seq2seq.BeamSearchDecoder(*given), maximum_iterations=5
        )
        return outputs.predicted_ids, outputs.beam_search_decoder_output.scores, state.lengths

    assert "while_loop" not in same(build, noise(4, 3, 2), lengths_of(draw, 4, 1), gradients=False)


def categorical(draw):
    buckets = fc.bucketized_column(fc.numeric_column("number", [2]), [-1.0, 0.0, 0.25])
    unknown = draw(one_of({}, {"default_value": 1}, {"num_oov_buckets": 2}))
    known = fc.categorical_column_with_vocabulary_list("word", ["a", "b"], **unknown)
    hashed = fc.categorical_column_with_hash_bucket("word", 5)
    return [
        buckets,
        draw(one_of(known, hashed)),
        fc.categorical_column_with_identity("id", 4, 0),
        fc.crossed_column([buckets, known, "id"], 7, draw(one_of(None, 3))),
        fc.weighted_categorical_column(
            fc.categorical_column_with_hash_bucket("whole", 3, tf.int64), "weight"
        ),
    ]


@rule_test(columns._dense_features, columns._linear_model, examples=3)
def test_feature_columns(draw):
    rows, combiner, is_new = (
        draw(one_of(3, 1)),
        draw(one_of("sum", "mean", "sqrtn")),
        draw(st.booleans()),
    )

    def build(number, word, ids):
        features = {
            "number": number,
            "word": word,
            "id": ids,
            "whole": tf.abs(ids),
            "weight": number**2 + 1,
        }
        listed = categorical(draw)
        dense = [fc.numeric_column("number", [2], normalizer_fn=lambda x: x * 2), listed[0]]
        dense += [
            fc.indicator_column(listed[1]),
            *(fc.embedding_column(e, 2, combiner) for e in listed[1:]),
        ]
        if is_new:
            linear = tf.estimator.experimental.linear_logit_fn_builder(2, listed, combiner)
            return tf.keras.layers.DenseFeatures(dense)(features), linear(features)
        return fc.input_layer(features, dense), fc.linear_model(
            features, [dense[0], *listed], 2, combiner
        )

    given = draw(arrays((rows, 2))), draw(arrays((rows, *draw(one_of((), (2,)))), "O"))
    text = same(build, *given, draw(arrays((rows, 2), "int64", [-1, 0, 3, 9])))
    assert "DenseFeatures(" in text and "LinearModel(" in text


@rule_test(examples=15)
def test_initialisers_keep_their_arguments(draw):
    scale = draw(one_of(0.01, 1.0, 2.0))
    spread = (
        draw(one_of("fan_in", "fan_out", "fan_avg")),
        draw(one_of("uniform", "truncated_normal")),
    )
    old = draw(
        one_of(
            tf.orthogonal_initializer(scale),
            tf.variance_scaling_initializer(scale, *spread),
            tf.truncated_normal_initializer(0.5, scale),
            tf.random_normal_initializer(-1.0, scale),
            tf.random_uniform_initializer(0.0, scale),
            tf.constant_initializer(scale),
        )
    )
    piece = Piece(lambda: tf.get_variable("w", [60, 90], initializer=old), [])
    piece.write(lambda lift: [], lambda lift: None)
    with piece.session() as session:
        expected = session.run(piece.result.initial_value)
    with piece.loaded() as (_, evaluated):
        new = ir.invoke("keras.initializers.get", piece.shared.variables["w"].initializer)
        found = np.asarray(evaluated(new)((60, 90)))
    quantiles = (np.quantile(each, [0.05, 0.3, 0.5, 0.7, 0.95]) for each in (found, expected))
    np.testing.assert_allclose(*quantiles, rtol=1e-6, atol=0.25 * expected.std())

"""The rules for ops that hold no weights."""

import operator

import numpy as np
import tensorflow.compat.v1 as tf
from hypothesis import strategies as st
from tensorflow import contrib

from tpu_compat.porting.rules import arithmetic, fallbacks, flow, losses, neural, state
from tpu_compat.porting.rules import arrays as moving

from .harness import arrays, noise, one_of, rule_test, same, shapes

NUMBERS = one_of("float32", "int32", "int64", "float64")
ANY = one_of("float32", "int32", "int64", "bool", "O")
POSITIVE = [0.25, 1.0, 3.0]


def axes(draw, rank):
    return draw(st.integers(-rank, rank - 1))


@rule_test(arithmetic._operator, arithmetic._negative, examples=25)
def test_operators(draw):
    shape, dtype = draw(shapes()), draw(NUMBERS)
    names = "add sub mul floordiv mod lt le gt ge truediv".split()
    sign, x = getattr(operator, draw(one_of(*names))), draw(arrays(shape, dtype))
    y = draw(arrays(draw(one_of(shape, shape[1:], ())), dtype, [-2, 1, 3]))
    number = draw(one_of(1, 2, -3))
    same(lambda a, b: [sign(-a, b), sign(a, number)], x, y, gradients=sign is not operator.mod)


@rule_test(arithmetic._function, examples=3)
def test_every_function(draw):
    shape = draw(shapes())
    x, y = draw(arrays(shape)), draw(arrays(shape))
    logical = {name for name in arithmetic._FUNCTIONS if name.startswith("Logical")}

    def build(a, b):
        for name in arithmetic._FUNCTIONS:
            given = (a > 0, b > 0) if name in logical else (a, b)
            if name in ("Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Div"):
                given = (a * a + 0.5, b * b + 0.5)
            function = getattr(tf.raw_ops, name)
            words = [each for each in function.__signature__.parameters if each != "name"]
            yield function(**dict(zip([each for each in words if "error" not in each], given)))

    same(lambda a, b: [*build(a, b)], x, y)


@rule_test(arithmetic._function, arithmetic._cast, arithmetic._sum_of_many)
def test_integers_keep_their_types(draw):
    shape, dtype = draw(shapes()), draw(NUMBERS)
    target, count = draw(one_of("float32", "int32", "int64", "bool")), draw(st.integers(2, 5))

    def build(a, b):
        parts = [tf.abs(a), tf.square(a), tf.sign(a), tf.maximum(a, 1), tf.minimum(a, b)]
        return [
            *parts,
            tf.add_n(parts[:count]),
            tf.cast(b, target),
            tf.zeros_like(a),
            tf.equal(a, 1),
        ]

    same(build, draw(arrays(shape, dtype)), draw(arrays(shape, dtype)))


@rule_test(arithmetic._reduction, examples=25)
def test_reductions(draw):
    shape, name = draw(shapes()), draw(one_of("sum", "mean", "max", "min", "prod", "all", "any"))
    dtype = "bool" if name in ("all", "any") else draw(one_of("float32", "int32"))
    shape = shape if shape[0] or dtype != "int32" or name != "mean" else (1, *shape[1:])
    given = draw(one_of(None, axes(draw, len(shape)))), draw(st.booleans())
    same(lambda a: getattr(tf, f"reduce_{name}")(a, *given), draw(arrays(shape, dtype)))


@rule_test(arithmetic._place_of_extreme, arithmetic._cast)
def test_the_first_of_equal_extremes_wins(draw):
    x = draw(arrays((*draw(shapes(1, 2)), 4), "float32", [-0.0, 0.0, -1.0, 1.0]))
    kind = draw(one_of(tf.int32, tf.int64))
    same(
        lambda a: [
            tf.argmax(a, -1, output_type=kind),
            tf.argmin(a, 1),
            tf.to_int32(tf.argmax(a, 1)),
        ],
        x,
    )


@rule_test(arithmetic._product, arithmetic._einsum, arithmetic._tensordot)
def test_products(draw):
    rows, flips = draw(one_of(2, 0)), (draw(st.booleans()), draw(st.booleans()))
    x = draw(arrays((rows, 3, 3), draw(one_of("float32", "int32", "float64"))))

    def build(a):
        matrix = tf.reduce_sum(a, 0) + 1
        products = tf.matmul(a, a + 1, *flips), tf.matmul(matrix, matrix * 2, *flips)
        return [*products, tf.einsum("bij,jk->bki", a, matrix), tf.tensordot(a, matrix, [[1], [0]])]

    same(build, x)


@rule_test(arithmetic._clip, arithmetic._where)
def test_choices(draw):
    shape = draw(shapes(2, 3))
    test = draw(arrays(draw(one_of(shape, shape[:1])), "bool"))

    def build(a, b, chosen):
        return tf.clip_by_value(a, -1.0, 1.0), tf.where(chosen, a, b), tf.where_v2(a > 0, b, 2.0)

    same(build, draw(arrays(shape)), draw(arrays(shape)), test)


@rule_test(
    *(moving._same, moving._all_the_same, moving._reshape, moving._transpose, moving._expand),
    *(
        moving._squeeze,
        moving._concatenate,
        moving._stack,
        moving._unstack,
        moving._split,
        moving._tile,
    ),
)
def test_moving_elements(draw):
    shape = (*draw(shapes(1, 2)), 4)
    axis, order = axes(draw, len(shape)), draw(st.permutations(range(len(shape))))

    def build(a):
        wide = tf.expand_dims(tf.identity(a), axis)
        return [
            *tf.identity_n(
                [tf.reshape(a, [-1, 2]), tf.transpose(a, order), tf.squeeze(wide, [axis])]
            ),
            *(tf.concat([a, a], axis), tf.stack([a, a], axis), tf.tile(a, [2] * len(shape))),
            *tf.unstack(a, axis=-1),
            *tf.split(a, 2, -1),
        ]

    same(build, draw(arrays(shape, draw(ANY))))


@rule_test(moving._pad, moving._fill, moving._range, moving._shape, moving._sequence_mask)
def test_made_tensors(draw):
    shape, fill = draw(shapes(2, 2)), draw(one_of(7, 0, 1, 2.5, True, "a", np.int64(4)))
    step, kind = draw(one_of(1, 2)), draw(one_of(tf.bool, tf.float32))

    def build(a):
        size = tf.shape(a)[0]
        made = tf.fill([size, 2], fill), tf.range(1, size + 1, step), tf.shape(a, out_type=tf.int64)
        return [*made, tf.pad(a, [[0, 1], [2, 0]]), tf.sequence_mask(a, 3, kind)]

    same(build, draw(arrays(shape, "int32")))


@rule_test(moving._one_hot, moving._gather, examples=20)
def test_ids_out_of_range_do_what_they_did(draw):
    """one_hot gives zeros for them, and gather raises."""
    allowed = draw(one_of([0, 1, 2], [0, -1], [1, 3]))
    ids = draw(arrays(draw(shapes(1, 2)), draw(one_of("int32", "int64")), allowed))
    given = draw(one_of({}, {"axis": 0}, {"on_value": 3.0, "off_value": -1.0}, {"dtype": tf.int32}))
    same(lambda a: tf.one_hot(a, 3, **given), ids)
    axis = draw(one_of(0, 1))
    same(lambda table, a: tf.gather(table, a, axis=axis), noise(3, 3), ids, may_raise=True)


@rule_test(moving._slice, moving._subscript, examples=20)
def test_slices(draw):
    ends = one_of(None, 0, 1, -1, 5, -5)
    pieces = st.one_of(one_of(None, 0, -1), st.builds(slice, ends, ends, one_of(None, 2, -1)))
    index = (slice(None), *draw(st.lists(pieces, max_size=2)), *draw(one_of((), (...,))))
    size = draw(one_of(-1, 1))
    x = draw(arrays((draw(one_of(2, 0)), 3, 2), draw(ANY)))
    same(lambda a: [a[index], a[: tf.shape(a)[0] - 1], tf.slice(a, [0, 1, 0], [-1, size, 2])], x)


@rule_test(
    fallbacks._function, fallbacks._bucket, fallbacks._checked, fallbacks._public, fallbacks._raw
)
def test_ops_without_a_form_in_keras(draw):
    x, flag = draw(arrays((draw(one_of(2, 1)), 3))), draw(st.booleans())
    raw = tf.raw_ops

    def build(a):
        lengths, size = tf.ones_like(a[:, 0], tf.int32) * 2, tf.shape(a)[0]
        return [
            raw.Cumsum(x=a, axis=1, exclusive=flag),
            raw.Cumprod(x=a * a + 1, axis=0, reverse=flag),
            raw.GatherNd(params=a, indices=tf.where(a > 0)),
            raw.PadV2(input=a, paddings=[[0, 0], [1, 2]], constant_values=4.0),
            raw.ReverseSequence(input=a, seq_lengths=lengths, seq_dim=1),
            raw.Slice(input=a, begin=[size - 1, 0], size=[1, -1]),
            raw.SplitV(value=a, size_splits=[1, -1], axis=1, num_split=2),
            raw.TopKV2(input=a, k=2),
            raw.Size(input=a, out_type=tf.int64),
            raw.StringLength(input=tf.as_string(a)),
            raw.Bucketize(input=a, boundaries=[-1.0, 0.0, 0.1]),
            raw.Inv(x=a * a + 1),
            tf.check_numerics(tf.math.l2_normalize(a + 5, 1), "a"),
        ]

    assert same(build, x).count("raw_ops") == 1


@rule_test(neural._pool, neural._convolution, neural._leaky_relu, neural._swish)
def test_windows(draw):
    size, stride, pads = draw(one_of(1, 2, 3)), draw(one_of(1, 2)), draw(one_of("SAME", "VALID"))
    x, strides = draw(arrays((2, 4, 5, 2))), [1, stride, stride, 1]

    def build(a, kernel):
        kernel = tf.reshape(kernel, [size, size, 2, 3])
        pools = [f(a, [1, size, size, 1], strides, pads) for f in (tf.nn.max_pool, tf.nn.avg_pool)]
        convolved = [
            f(a, kernel, strides, pads) for f in (tf.nn.conv2d, tf.nn.depthwise_conv2d_native)
        ]
        return [*pools, *convolved, tf.nn.leaky_relu(a, 0.3), tf.nn.swish(a)]

    assert "channels_last" in same(build, x, noise(size, size, 2, 3))


@rule_test(neural._softmax, neural._moments, neural._renamed)
def test_softmax_and_cross_entropies(draw):
    shape = (draw(one_of(2, 1)), *draw(one_of((), (2,))), 3)
    axis, keeps = axes(draw, len(shape)), draw(st.booleans())

    def build(a, labels):
        marks = tf.one_hot(labels, 3)
        return [
            *(tf.nn.softmax(a, axis), tf.nn.log_softmax(a, axis)),
            *tf.nn.moments(a, [axis], keep_dims=keeps),
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=a),
            tf.nn.softmax_cross_entropy_with_logits_v2(labels=marks, logits=a),
            tf.nn.sigmoid_cross_entropy_with_logits(labels=marks, logits=a),
        ]

    same(build, draw(arrays(shape)), draw(arrays(shape[:-1], "int32", [0, 1, 2])))


@rule_test(losses._weighted_loss, losses._keras_loss, examples=25)
def test_losses_also_of_nothing(draw):
    shape = draw(shapes(2, 2))
    weights = draw(arrays(draw(one_of(shape, (shape[0], 1), ())), "float32", [0.0, 1.0, 3.0]))
    reduction = draw(one_of(*tf.losses.Reduction.all()))

    def build(a, w):
        own = [tf.losses.compute_weighted_loss(a, e, reduction=reduction) for e in (w, 1.0, 0.5)]
        return [*own, tf.keras.losses.MeanSquaredError()(a + 1, a * a)]

    same(build, draw(arrays(shape)), weights)


@rule_test(flow._cond, flow._case, flow._called, flow._custom_gradient)
def test_branches(draw):
    @tf.custom_gradient
    def doubling(a):
        return tf.round(a), lambda upstream: 2 * upstream

    def build(a, index):
        chosen = tf.cond(index > 0, lambda: (a * 2, index), lambda: (tf.exp(a), index - 1))
        picked = tf.switch_case(index, [lambda: a + 1, lambda: a * a])
        return [*chosen, picked, tf.function(lambda b: tf.tanh(b))(a), doubling(a)]

    same(build, draw(arrays(draw(shapes()))), np.int32(draw(one_of(0, 1, 7))))


@rule_test(flow._loop, flow._tensor_array, flow._array_method, examples=5)
def test_loops(draw):
    most = draw(one_of(None, 2))

    def build(a):
        rows = tf.TensorArray(a.dtype, tf.shape(a)[0]).unstack(a)
        start = 0, tf.zeros([2]), tf.TensorArray(a.dtype, 0, dynamic_size=True)

        def body(at, total, written):
            return at + 1, total * 0.5 + rows.read(at), written.write(at, total)

        ends = tf.while_loop(
            lambda at, *_: at < tf.shape(a)[0], body, start, maximum_iterations=most
        )
        return ends[1], ends[2].stack()

    same(build, draw(arrays((draw(one_of(3, 1)), 2))))


@rule_test(state._read, state._assignment, state._scatter, state._rows)
def test_variables(draw):
    assign = draw(one_of(tf.assign, tf.assign_add, tf.assign_sub))
    scatter, dtype = draw(one_of(tf.scatter_add, tf.scatter_sub)), draw(one_of("float32", "int32"))

    def build(a, ids):
        kept = tf.get_variable("kept", [3], dtype, tf.ones_initializer(), trainable=False)
        with tf.control_dependencies([before := kept.read_value()]):
            written = assign(kept, tf.reduce_sum(a, 0))
        with tf.control_dependencies([written]):
            written = scatter(kept, ids, tf.ones_like(ids, dtype))
        with tf.control_dependencies([written]):
            return before, tf.gather(kept, ids), kept.read_value()

    ids = draw(arrays(draw(shapes(1, 1)), "int32", [0, 2]))
    same(build, draw(arrays((2, 3), dtype)), ids, gradients=False)


@rule_test(state._find, state._size, state._find_or_hash)
def test_tables(draw, tmp_path):
    (words := tmp_path / "words.txt").write_text("b\na\n")
    buckets, default = draw(one_of(0, 3)), draw(one_of(-1, 7))

    def build(a):
        lookup = contrib.lookup
        known = lookup.index_table_from_tensor(["a", "zz"], default_value=default)
        ids = lookup.index_table_from_file(str(words), buckets).lookup(a)
        return (
            known.lookup(a),
            known.size(),
            ids,
            lookup.index_to_string_table_from_file(str(words)).lookup(ids),
        )

    same(build, draw(arrays(draw(shapes()), "O")))

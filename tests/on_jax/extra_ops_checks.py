"""A JAX port's extra_ops against TensorFlow's own functions. test_port_jax.py runs this under JAX."""

import inspect
import operator

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import checkify
from keras import ops

from tpu_compat.porting.ir.naming import snake
from tpu_compat.porting.runtime import crf
from tpu_compat.porting.runtime.on_jax import (
    arrays,
    flow,
    gradients,
    images,
    layers,
    neural,
    preparing,
    updates,
)
from tpu_compat.porting.runtime.on_jax.scopes import purely

keras.config.set_x64_mode("explicit_x64")
RNG = np.random.RandomState(0)
X, Y = RNG.randn(2, 3, 4).astype("float32")
TIED = np.array([[0.0, 1.0, -1.0, 0.5]] * 3, "float32")
IDS, PLACES = np.array([2, 0, 2], "int32"), np.array([[2, 1], [0, 3]], "int32")
IMAGES, FILTERS = RNG.randn(2, 3, 3, 4).astype("float32"), RNG.randn(3, 3, 2, 4).astype("float32")
# Ours, TensorFlow's, and a call of either. The gradient is that of the call's first argument.
CALLS = [
    (arrays.ensure_shape, "ensure_shape", X, lambda f, x: f(x, [None, 4])),
    (arrays.reshape, "reshape", X, lambda f, x: f(x, np.array([2, -1]))),
    (arrays.broadcast_to, "broadcast_to", X, lambda f, x: f(x, [2, 3, 4])),
    (arrays.transpose, "transpose", X, lambda f, x: f(x, np.array([1, 0]))),
    (arrays.tile, "tile", X, lambda f, x: f(x, [2, 1])),
    (arrays.pad, "pad", X, lambda f, x: f(x, [[1, 0], [2, 1]], mode="REFLECT")),
    (arrays.pad, "pad", X, lambda f, x: f(x, [[1, 0], [2, 1]], constant_values=3.0)),
    (arrays.concat, "concat", X, lambda f, x: f([x, Y], -1)),
    (arrays.stack, "stack", X, lambda f, x: f([x, Y], axis=1)),
    (arrays.split, "split", X, lambda f, x: f(x, [1, -1, 1], axis=1)),
    (arrays.slice_of, "slice", X, lambda f, x: f(x, [1, 1], [-1, 2])),
    (arrays.reverse, "reverse", X, lambda f, x: f(x, [1])),
    (arrays.reverse_sequence, "reverse_sequence", X, lambda f, x: f(x, IDS + 1, seq_axis=1)),
    (arrays.gather, "gather", X, lambda f, x: f(x, IDS, axis=1)),
    (arrays.gather, "gather", X, lambda f, x: f(x, IDS, batch_dims=1)),
    (arrays.gather_nd, "gather_nd", X, lambda f, x: f(x, PLACES)),
    (arrays.gather_nd, "gather_nd", X, lambda f, x: f(x, IDS[:, None], batch_dims=1)),
    (arrays.scatter_nd, "scatter_nd", X, lambda f, x: f(IDS[:, None], x, [5, 4])),
    (arrays.tensor_scatter_nd_update, "tensor_scatter_nd_update", X, lambda f, x: f(x, PLACES, Y[0, :2])),
    (arrays.tensor_scatter_nd_add, "tensor_scatter_nd_add", X, lambda f, x: f(x, IDS[:, None], Y)),
    (arrays.unsorted_segment_sum, "math.unsorted_segment_sum", X, lambda f, x: f(x, IDS - 1, 3)),
    (arrays.band_part, "linalg.band_part", X, lambda f, x: f(x, -1, 1)),
    (arrays.one_hot, "one_hot", IDS, lambda f, x: f(x - 1, 3, 0.9, 0.1, axis=0)),
    (arrays.sequence_mask, "sequence_mask", IDS, lambda f, x: f(x, 4, dtype="float32")),
    (arrays.arange, "range", IDS, lambda f, x: (f(4), f(1, 7, 2, dtype="int64"), f(0.5, 2.0, 0.5))),
    (arrays.eye, "eye", IDS, lambda f, x: f(2, 3, batch_shape=[2])),
    (arrays.fill, "fill", IDS, lambda f, x: f([2, 1], 7)),
    (arrays.size_of, "size", IDS, lambda f, x: f(x)),
    (arrays.shape_of, "shape", IDS, lambda f, x: f(x)),
    (arrays.tensor_diag_part, "linalg.tensor_diag_part", X[:, :3], lambda f, x: f(x)),
    (arrays.diag_part, "linalg.diag_part", X, lambda f, x: f(x)),
    (arrays.diag, "linalg.diag", X, lambda f, x: f(x)),
    *(
        (ours, f"raw_ops.{name}", IMAGES, lambda f, x, way=way: f(images=x, size=[7, 2], **way))
        for ours, name in [(images.resize_bilinear, "ResizeBilinear"), (images.resize_nearest, "ResizeNearestNeighbor")]
        for way in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ),
    (images.conv2d, "raw_ops.Conv2D", IMAGES, lambda f, x: f(input=x, filter=FILTERS.swapaxes(2, 3), strides=[1, 2, 1, 1], padding="SAME")),
    (images.depthwise_conv2d, "raw_ops.DepthwiseConv2dNative", IMAGES, lambda f, x: f(input=x, filter=FILTERS.swapaxes(2, 3), strides=[1, 2, 2, 1], padding="SAME")),
    (images.bias_add, "raw_ops.BiasAdd", IMAGES, lambda f, x: f(value=x, bias=X[:, 0], data_format="NCHW")),
    (images.max_pool, "raw_ops.MaxPool", IMAGES, lambda f, x: f(input=x, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME")),
    (images.avg_pool, "raw_ops.AvgPool", IMAGES, lambda f, x: f(value=x, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME")),
    (images.depth_to_space, "nn.depth_to_space", IMAGES, lambda f, x: f(x, 2)),
    (images.space_to_depth, "nn.space_to_depth", IMAGES, lambda f, x: f(x[:, :2, :2], 2)),
    (images.local_response_normalization, "nn.local_response_normalization", IMAGES, lambda f, x: f(x, 1, 2.0, 0.5, 0.75)),
    (neural.maximum, "maximum", TIED, lambda f, x: (f(x, 0.0), f(0.5, x))),
    (neural.minimum, "minimum", TIED, lambda f, x: (f(x, 0.0), f(0.5, x))),
    (neural.absolute, "abs", TIED, lambda f, x: f(x)),
    (neural.leaky_relu, "nn.leaky_relu", TIED, lambda f, x: f(x, 0.1)),
    (gradients.clip_by_value, "clip_by_value", TIED, lambda f, x: f(x, 0.0, 0.5)),
    (gradients.clip_by_norm, "clip_by_norm", X, lambda f, x: f(x, 1.5, axes=[1])),
    (gradients.clip_by_global_norm, "clip_by_global_norm", X, lambda f, x: f([x, Y], 1.0)),
    (neural.add_n, "add_n", X, lambda f, x: f([x, Y, x])),
    (neural.squared_difference, "math.squared_difference", X, lambda f, x: f(x, Y)),
    (neural.truncatediv, "truncatediv", IDS, lambda f, x: f(x - 7, 2)),
    (neural.matmul, "matmul", X, lambda f, x: f(x, Y, transpose_a=True)),
    (neural.reduce_mean, "reduce_mean", IDS, lambda f, x: f(x - 3)),
    (neural.reduce_logsumexp, "reduce_logsumexp", X, lambda f, x: f(x, [1], keepdims=True)),
    (neural.count_nonzero, "math.count_nonzero", IDS, lambda f, x: f(x)),
    (neural.argmax, "argmax", IDS, lambda f, x: f(x)),
    (neural.argmin, "argmin", IDS, lambda f, x: f(x, 0, output_type="int32")),
    (neural.cumsum, "cumsum", X, lambda f, x: f(x, 1, exclusive=True, reverse=True)),
    (neural.cumprod, "math.cumprod", X, lambda f, x: f(x, 1, exclusive=True)),
    (neural.top_k, "math.top_k", TIED * TIED, lambda f, x: tuple(f(x, 3))),
    (neural.in_top_k, "math.in_top_k", IDS, lambda f, x: f(x, TIED * TIED, 1)),
    (neural.zero_fraction, "nn.zero_fraction", IDS, lambda f, x: f(x)),
    (neural.l2_loss, "nn.l2_loss", X, lambda f, x: f(x)),
    (neural.l2_normalize, "nn.l2_normalize", X, lambda f, x: f(x, 1)),
    (neural.norm, "norm", X, lambda f, x: f(x, axis=1)),
    (neural.batch_normalization, "nn.batch_normalization", X, lambda f, x: f(x, Y[0], Y[1] ** 2, None, Y[2], 0.01)),
    (neural.moments, "nn.moments", X, lambda f, x: f(x, [0])),
    (neural.sigmoid_cross_entropy_with_logits, "nn.sigmoid_cross_entropy_with_logits", 40 * TIED, lambda f, x: f(Y, x)),
    (neural.weighted_cross_entropy_with_logits, "nn.weighted_cross_entropy_with_logits", X, lambda f, x: f(Y, x, 2.0)),
    (neural.softmax_cross_entropy_with_logits, "nn.softmax_cross_entropy_with_logits", X, lambda f, x: f(Y * Y, x)),
    (neural.sparse_softmax_cross_entropy_with_logits, "nn.sparse_softmax_cross_entropy_with_logits", X, lambda f, x: f(IDS, x)),
    (neural.conv2d_transpose, "nn.conv2d_transpose", IMAGES, lambda f, x: f(x, FILTERS, [2, 6, 6, 2], [1, 2, 2, 1])),
    (neural.fused_batch_norm, "raw_ops.FusedBatchNormV3", IMAGES, lambda f, x: f(x=x, scale=Y[0], offset=Y[1], mean=Y[0, :0], variance=Y[0, :0], epsilon=0.01)[:3]),
]  # fmt: skip
OPTIONS = dict(
    lr=0.1, alpha=0.1, momentum=0.8, beta1=0.9, beta2=0.99, beta1_power=0.81, beta2_power=0.98, epsilon=0.01,
    l1=0.05, l2=0.1, l2_shrinkage=0.02, lr_power=-0.5, rho=0.9, use_nesterov=True,
)  # fmt: skip
UPDATES = (
    "GradientDescent Momentum KerasMomentum Adam AdaMax Adagrad AdagradV2 ProximalGradientDescent "
    "ProximalAdagrad Adadelta RMSProp CenteredRMSProp Ftrl FtrlV2"
).split()
RAW_UPDATES = [f"Resource{sparse}Apply{kind}" for kind in UPDATES for sparse in ("", "Sparse")]


def assert_same(ours, theirs):
    for one, other in zip(jax.tree.leaves(ours), tf.nest.flatten(theirs), strict=True):
        assert np.asarray(one).dtype == np.asarray(other).dtype
        np.testing.assert_allclose(one, other, 1e-5, 1e-5)


def weighted(results, library):
    floats = [each for each in jax.tree.leaves(results) if "float" in str(each.dtype)]
    return sum(library(each * np.cos(np.arange(np.prod(each.shape), dtype="float32")).reshape(each.shape)) for each in floats)  # fmt: skip


@pytest.mark.parametrize("ours, name, x, call", CALLS, ids=[each[1] for each in CALLS])
def test_values_and_gradients(ours, name, x, call):
    given = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(given) if x.dtype == "float32" else None
        expected = call(operator.attrgetter(name)(tf), given)
        total = weighted(expected, tf.reduce_sum)
    assert_same(jax.jit(lambda x: call(ours, x))(x), expected)
    if x.dtype == "float32":
        found = jax.jit(jax.grad(lambda x: weighted(call(ours, x), jnp.sum)))(x)
        assert_same(found, tf.convert_to_tensor(tape.gradient(total, given)))


@pytest.mark.parametrize("name", [name for name in RAW_UPDATES if hasattr(tf.raw_ops, name)])
def test_an_update(name):
    theirs, sparse = getattr(tf.raw_ops, name), "Sparse" in name
    ours = getattr(updates, snake(name[name.index("Apply") :]))
    names = [*inspect.signature(ours).parameters]
    starts = {
        n: X if n == "var" else Y * Y + (n == "ms") * 9
        for n in names
        if n not in (*OPTIONS, "grad")
    }
    given = {name: OPTIONS[name] for name in names if name in OPTIONS}
    given |= {"grad": Y[:2], "indices": IDS[:2]} if sparse else {"grad": Y}
    old, new = ({n: make(v) for n, v in starts.items()} for make in (tf.Variable, keras.Variable))
    word = "grad" if "grad" in inspect.signature(theirs).parameters else "delta"
    handles = {name: each.handle for name, each in old.items()}
    theirs(**handles, **{word if name == "grad" else name: each for name, each in given.items()})
    updates.on_rows(ours, **new, **given) if sparse else ours(**new, **given)
    assert_same([each.value for each in new.values()], [each.numpy() for each in old.values()])


def gradients_of(forward, *weights):
    def step():
        loss, backward = gradients.vjp(forward, weights)
        return backward(loss, weights)

    return jax.jit(purely(step, list(weights)))([each.value for each in weights])[1]


def test_an_embeddings_gradient_lists_each_use():
    table, tied, unused = (keras.Variable(X) for _ in range(3))

    def forward():
        rows = (
            arrays.gather(table, IDS) * Y + arrays.gather(table, IDS[:1]) + arrays.gather(tied, IDS)
        )
        return ops.sum(rows) + ops.sum(tied)

    listed, dense, none = gradients_of(forward, table, tied, unused)
    assert sorted(listed.indices.tolist()) == [0, 2, 2, 2] and none is None
    assert_same(jnp.asarray(listed), np.stack([Y[1], 0 * Y[1], Y[0] + Y[2] + 3]))
    assert_same(gradients.global_norm([listed]), np.float32(np.sqrt((Y * Y).sum() + 36)))
    assert_same(dense, np.float32([[2] * 4, [1] * 4, [3] * 4]))


@pytest.mark.parametrize("taken, rows", [(1.0, [0, 2]), (-1.0, [0, 1, 2])])
def test_a_branch_that_takes_no_row_lists_them_all(taken, rows):
    table, sign = keras.Variable(X), keras.Variable(taken)

    def forward():
        return flow.cond(sign > 0, lambda: ops.sum(arrays.gather(table, IDS)), lambda: sign * 1)

    assert np.flatnonzero(gradients_of(forward, table, sign)[0].used()).tolist() == rows


def test_a_loop_is_differentiated_and_its_writes_are_kept():
    weight, turns = keras.Variable(2.0), keras.Variable(0)

    def body(at, product, rows):
        flow.cond(at > 0, lambda: turns.assign_add(1), lambda: turns)
        return at + 1, product * weight, rows.write(at, product)

    def step():
        def forward():
            start = 0, 1.0, flow.tensor_array("float32", 3)
            return ops.sum(flow.while_loop(lambda at, *_: at < 3, body, start)[2].stack())

        loss, backward = gradients.vjp(forward, [weight])
        return loss, backward(loss, [weight])[0]

    state, results = jax.jit(purely(step, [weight, turns]))([weight.value, turns.value])
    assert [*map(float, results), int(state[1])] == [1 + 2 + 4, 1 + 2 * 2, 2]


@pytest.mark.parametrize(
    "wrong, said",
    [
        (lambda at: arrays.gather(X, IDS + at), "the id 3 is out of range, for a size of 3"),
        (lambda at: arrays.gather_nd(X, PLACES - at), "the id -1 is"),
        (lambda at: neural.sparse_softmax_cross_entropy_with_logits(IDS + 2 * at, X), "the id 4 is"),
        (lambda at: jnp.asarray(X)[arrays.checked_index(-4 * at, X, 0)], "the id -4 is"),
        (lambda at: flow.while_loop(lambda i, j: j < 4, lambda i, j: (i + 1, j + 1 + i // 2), (0, 0)), "a loop ends earlier"),
    ],
)  # fmt: skip
def test_what_jax_would_pass_over_is_an_error(wrong, said):
    error, _ = jax.jit(checkify.checkify(wrong))(1)
    assert said in error.get()


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_a_sparse_lookup(combiner):
    ids = tf.SparseTensor(
        [[0, 0], [0, 1], [0, 2], [2, 0], [2, 1]], np.int64([2, 1, 2, -1, 1]), [3, 3]
    )
    weights = ids.with_values([1.0, 2.0, -0.5, 1.0, 3.0])
    listed = [each.numpy() for each in preparing.padded_ids(ids, weights, True, combiner)]
    expected = tf.nn.safe_embedding_lookup_sparse(
        tf.constant(X), ids, weights, combiner, max_norm=1.5
    )
    assert_same(layers.combined_rows(X, listed, combiner, 1.5), expected)


def test_a_crf():
    logits, lengths, moves = RNG.randn(3, 4, 3).astype("float32"), np.int32([4, 1, 3]), X[:, :3]
    tags = RNG.randint(0, 3, (3, 4)).astype("int32")
    for name, given in (
        ("crf_log_likelihood", (logits, tags, lengths, moves)),
        ("crf_decode", (logits, moves, lengths)),
    ):
        assert_same(
            jax.jit(getattr(layers, name))(*given), getattr(crf, name)(*map(tf.constant, given))
        )

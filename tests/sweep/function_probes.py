"""Probes of plain functions: each that takes one or two arrays, and some with more to say.

This module also runs on Python 3.7 with TF 1.15.
"""

import numpy as np
import tensorflow as tf

from sweep.observe import tensor
from sweep.training_probes import add, find, members

PROBES = {}
_ARRAYS = {"x", "y", "a", "b", "input", "input_tensor", "features", "logits", "image", "images", "labels", "tensor", "target", "output", "img1", "img2"}  # fmt: skip
# These draw numbers, print, or return something that is not fixed, such as an eigenvector's sign.
_SKIPPED = ("random", "dropout", "print", "summary", "svd", "eig", "qr", "encode", "is_", "value", "eval", "dtype", "update", "name_scope", "lu", "verify", "assert")  # fmt: skip


def arrays(name, count, dtype):
    shape = (2, 4, 4, 3) if name.startswith("image") else (3, 3)
    top = 200 if dtype == "uint8" else 0.9
    return [tensor(*shape, seed=seed, low=0.1, high=top, dtype=dtype) for seed in range(count)]


for module in ("math", "nn", "image", "linalg", "keras.backend"):
    for name, last, signature in members(module):
        wanted = [each for each in signature.names if each not in signature.defaults]
        skipped = last != "relu" and any(word in last for word in _SKIPPED if word != "lu" or last == "lu")  # fmt: skip
        if wanted and set(wanted) <= _ARRAYS and last.islower() and not skipped:
            for dtype in ["float32", "uint8"] if module == "image" else ["float32"]:
                add(f"{name} {dtype}", lambda n, c, d: find(n)(*arrays(n, c, d)), name, len(wanted), dtype, into=PROBES)  # fmt: skip


def one(value):
    return lambda: [tf.fill([3], value)]


def true():
    return tf.placeholder_with_default(True, [])


def with_nan():
    return tf.constant([1.0, np.nan, -1.0])


def small():
    return tensor(2, 2, 2, 2, low=-1e-3, high=1e-3)


backend = tf.keras.backend
PROBES.update(
    {
        "cond list": lambda: tf.cond(true(), one(1.0), one(2.0)),
        "cond tuple": lambda: tf.cond(true(), lambda: (tf.ones([3]),), lambda: (tf.ones([3]),)),
        "cond mixed": lambda: tf.cond(true(), one(1.0), lambda: tf.zeros([3])),
        "cond strict": lambda: tf.cond(true(), one(1.0), one(2.0), strict=True),
        "cond old keywords": lambda: tf.cond(true(), fn1=one(1.0), fn2=one(2.0)),
        "contrib.framework.smart_cond list": lambda: tf.contrib.framework.smart_cond(
            true(), one(1.0), one(2.0)
        ),
        "case list": lambda: tf.case([(true(), one(1.0))], one(2.0)),
        "case strict": lambda: tf.case([(true(), one(1.0))], one(2.0), strict=True),
        "switch_case list": lambda: tf.switch_case(tf.constant(1), [one(1.0), one(2.0)]),
        "while_loop list": lambda: tf.while_loop(lambda i: i < 3, lambda i: [i + 1], [0]),
        "while_loop bounded": lambda: tf.while_loop(
            lambda i: i < 3, lambda i: i + 1, [0], maximum_iterations=2
        ),  # fmt: skip
        "map_fn": lambda: tf.map_fn(tf.square, tensor(3, 2), None, 2, True, False, True, "rows"),
        "scan": lambda: tf.scan(tf.add, tensor(3, 2), reverse=True),
        "nn.fused_batch_norm": lambda: tf.nn.fused_batch_norm(
            small(), [1.0, 1], [0.0, 0], epsilon=1e-8
        )[0],  # fmt: skip
        "nn.moments": lambda: tf.nn.moments(tensor(3, 4), [0], keep_dims=True),
        "nn.conv2d": lambda: tf.nn.conv2d(small(), tensor(2, 2, 2, 2), [1, 1, 1, 1], "SAME"),
        "nn.depthwise_conv2d": lambda: tf.nn.depthwise_conv2d(
            small(), tensor(2, 2, 2, 2), [1, 1, 1, 1], "SAME"
        ),  # fmt: skip
        "nn.embedding_lookup": lambda: tf.nn.embedding_lookup(
            [tensor(2, 2), tensor(2, 2, seed=1)], [1, 2], max_norm=0.5
        ),  # fmt: skip
        "nn.in_top_k": lambda: tf.nn.in_top_k(tensor(3, 4), [0, 1, 2], 2),
        "clip_by_norm": lambda: tf.clip_by_norm(tensor(3, 3), 0.5),
        "clip_by_global_norm": lambda: tf.clip_by_global_norm([tensor(3), tensor(2)], 0.5),
        "clip_by_global_norm of zeros": lambda: tf.clip_by_global_norm([tf.zeros([2])], 0.5),
        "linspace": lambda: tf.linspace(0.0, 1.0, 7),
        "range": lambda: tf.range(0.0, 1.0, 0.1),
        "where rows": lambda: tf.where([True, False], tensor(2, 2), tf.zeros([2, 2])),
        "div": lambda: tf.div([7, -7], 2),
        "one_hot": lambda: tf.one_hot([0, 3, -1], 3),
        "argmax ties": lambda: tf.argmax(tf.ones([2, 40]), 1),
        "image.resize_images": lambda: [
            tf.image.resize_images(tensor(1, 3, 3, 1), [5, 4], m) for m in range(4)
        ],  # fmt: skip
        "image.central_crop": lambda: tf.image.central_crop(tensor(7, 7, 1), 0.5),
        "image.ssim": lambda: tf.image.ssim(tensor(12, 12, 1), tensor(12, 12, 1, seed=1), 2.0),
        "image.convert_image_dtype": lambda: tf.image.convert_image_dtype(
            tensor(3, 3, 1, low=0), tf.uint8
        ),  # fmt: skip
        "strings.to_hash_bucket_fast": lambda: tf.strings.to_hash_bucket_fast(["a", "b"], 1000),
        "strings.split": lambda: tf.strings.split(["a b", "c"]).values,
        "keras.backend.batch_dot": lambda: backend.batch_dot(tensor(2, 3, 4), tensor(2, 4, 3)),
        "keras.backend.batch_dot rank 4": lambda: backend.batch_dot(
            tensor(2, 2, 3, 4), tensor(2, 2, 4, 3)
        ),  # fmt: skip
        "keras.backend.batch_dot axes": lambda: backend.batch_dot(
            tensor(2, 2, 3, 4), tensor(2, 2, 3, 4), [3, 3]
        ),  # fmt: skip
        "keras.backend.batch_dot vectors": lambda: backend.batch_dot(
            tensor(2, 3), tensor(2, 3, 4), 1
        ),  # fmt: skip
        "keras.backend.sqrt negative": lambda: backend.sqrt(tensor(3, 3)),
        "keras.backend.resize_images": lambda: backend.resize_images(
            tensor(1, 2, 2, 1), 2, 3, "channels_last", "bilinear"
        ),  # fmt: skip
        "keras.backend.batch_normalization": lambda: backend.batch_normalization(
            small(), tf.zeros([2]), tf.zeros([2]), tf.zeros([2]), tf.ones([2]), epsilon=1e-8
        ),  # fmt: skip
        "reduce_max of NaN": lambda: tf.reduce_max(with_nan()),
        "reduce_min of NaN": lambda: tf.reduce_min(with_nan()),
        "maximum of NaN": lambda: tf.maximum(0.0, with_nan()),
        "minimum of NaN": lambda: tf.minimum(0.0, with_nan()),
        "sign of NaN": lambda: tf.sign(with_nan()),
        "nn.relu of NaN": lambda: tf.nn.relu(with_nan()),
        "clip_by_value of NaN": lambda: tf.clip_by_value(with_nan(), 0, 1),
    }
)

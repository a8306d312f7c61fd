"""Plain `import tensorflow` means TF1 in one module and TF2 in the next."""

import importlib

import numpy as np
import pytest

import tpu_compat
from tpu_compat.errors import AmbiguousDialectError

DROPOUT = """
import tensorflow as tf
def kept():
    return float(tf.math.count_nonzero(tf.nn.dropout(tf.ones([4000]), 0.9))) / 4000
"""


@pytest.mark.parametrize(
    ("evidence", "share"),
    [
        ("tf.get_variable", 0.9),
        ("tf.contrib.layers.layer_norm", 0.9),
        ("tf.nn.dropout(x, keep_prob=0.5)", 0.9),
        ("x.shape[0].value", 0.9),
        ("x.make_one_shot_iterator()", 0.9),
        ("tf.log, tf.data.AUTOTUNE", 0.9),
        ("tf.random.set_seed", 0.1),
        ("tf.data.AUTOTUNE", 0.1),
        ("tf.optimizers, tf.log if tf.__version__ < '2' else 0", 0.1),
    ],
)
def test_dropout_keeps_its_meaning(load, evidence, share):
    module = load(f"{DROPOUT}\ndef unused(x):\n    return {evidence}\n")
    assert module.kept() == pytest.approx(share, abs=0.05)
    assert module.tf.__version__.startswith("1.15" if share == 0.9 else "2.")


def test_without_evidence_only_calls_that_differ_are_refused(load):
    tf = (module := load(DROPOUT)).tf
    with pytest.raises(AmbiguousDialectError, match="keep_prob.*subject.py.*--api"):
        module.kept()
    with pytest.raises(AmbiguousDialectError, match="half-pixel"):
        tf.image.resize(np.ones((1, 2, 2, 1)), [4, 4])
    with pytest.raises(AmbiguousDialectError, match="selects rows"):
        tf.where([True, False], np.ones((2, 2)), np.zeros((2, 2)))
    with pytest.raises(AmbiguousDialectError, match="sums the loss"):
        tf.estimator.LinearRegressor([])
    assert float(tf.reduce_sum(tf.nn.dropout(tf.ones([3]), rate=0.0), 0)) == 3
    assert int(tf.argmax(tf.nn.softmax([[1.0, 2.0]], 1), 1)[0]) == 1


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("tf.random_normal_initializer()", "`stddev` defaults to 1.0 in TF1 and 0.05"),
        ("tf.initializers.random_uniform(maxval=1)", "`minval` defaults to 0 in TF1"),
        ("tf.keras.optimizers.Adam(lr=0.25)", "ignores `lr`"),
        ("tf.keras.layers.BatchNormalization(trainable=False)", "frozen"),
        ("tf.keras.layers.Conv1D(1, 1, 1, 'same', None, 1, 'relu')", "argument 7 is `activation`"),
        ("tf.keras.losses.CosineSimilarity()", "sign"),
        ("tf.keras.losses.Huber(reduction='sum')", "last axis"),
        ("tf.keras.preprocessing.image.apply_affine_transform(0)", "`row_axis` defaults to 0"),
        ("tf.cond(tf.constant(True), lambda: [1], lambda: [2])", "list of one"),
        ("type('Mine', (tf.random_normal_initializer,), {})()", "`stddev`"),
    ],
)
def test_without_evidence_each_default_that_differs_is_refused(load, call, reason):
    with pytest.raises(AmbiguousDialectError, match=f"{reason}.*--api"):
        load(f"import tensorflow as tf\n{call}")


def test_a_class_that_may_be_refused_is_otherwise_itself(load):
    module = load(
        """
        import tensorflow as tf
        class Mine(tf.keras.layers.Conv1D):
            pass
        made = [Mine(1, 1), tf.keras.layers.Conv1D(1, 1)]
        """
    )
    tf, (mine, plain) = module.tf, module.made
    assert type(plain) is tf.compat.v2.keras.layers.Conv1D and not isinstance(plain, module.Mine)
    assert isinstance(mine, tf.keras.layers.Conv1D) and isinstance(plain, tf.keras.layers.Conv1D)
    assert mine(tf.ones([1, 2, 3])).shape == [1, 2, 1]
    assert isinstance(tf.Variable(1.0), tf.Variable)
    assert isinstance(tf.RaggedTensor.from_row_lengths([1], [1]), tf.RaggedTensor)
    assert tf.random_normal_initializer(stddev=2.0).stddev == 2
    assert float(tf.keras.optimizers.Adam(0.25).learning_rate) == 0.25


@pytest.mark.parametrize("recent", ["tpu_compat", "keras"])
def test_a_new_file_does_not_take_tf1_from_the_old_one_that_it_imports(load, recent):
    load("import tensorflow as tf\nlog = tf.log", "original")
    assert load(f"import original\n{DROPOUT}", "helper").kept() > 0.8
    port = load(f"import original, {recent}\n{DROPOUT}", "port")
    with pytest.raises(AmbiguousDialectError, match=f"port.py.*imports {recent}"):
        port.kept()


def test_a_module_without_evidence_follows_its_package(load):
    load("", "old.__init__")
    load("import tensorflow as tf\nlog = tf.log", "old.model")
    assert load(DROPOUT, "old.helper").kept() > 0.8


def test_api_overrides_the_evidence(load):
    module = load(
        f"import tpu_compat\ntpu_compat.install(api='tf2')\n{DROPOUT}\nf = lambda: tf.log"
    )
    try:
        assert module.kept() < 0.2
    finally:
        from tpu_compat.tf1.dialect import import_hook

        import_hook._project.api = "auto"


def test_dimensions_have_a_value_in_tf1_modules_only(load):
    size = "def size(x):\n    return x.shape[0]\n"
    old = load(f"import tensorflow as tf\nlog = tf.log\n{size}", "old")
    new = load(f"import tensorflow as tf\nseed = tf.random.set_seed\n{size}", "new")
    assert old.size(old.tf.TensorSpec([3])).value == 3
    assert old.size(old.tf.TensorSpec([None])).value is None
    assert type(new.size(old.tf.TensorSpec([3]))) is int


@pytest.mark.parametrize(
    "statement",
    [
        "from tensorflow import estimator; x = estimator.Estimator",
        "import tensorflow.estimator as e; x = e.Estimator",
        "from tensorflow.estimator import Estimator as x",
        "from tensorflow.compat.v1 import estimator; x = estimator.tpu.TPUEstimator",
        "from tensorflow.compat.v1.estimator.tpu import TPUEstimator as x",
        "import tensorflow.compat.v2 as tf; x = tf.estimator.Estimator",
        "from tensorflow.python.estimator import estimator; x = estimator.Estimator",
        "from tensorflow.python.estimator.canned.dnn import DNNClassifier as x",
        "from tensorflow.python.tpu import tpu_estimator; x = tpu_estimator.TPUEstimator",
        "from tensorflow.contrib import tpu; x = tpu.TPUEstimator",
        "from tensorflow.contrib.tpu import *; x = TPUEstimator",
        "from tensorflow.contrib.tpu.python.tpu import tpu_estimator; x = tpu_estimator.TPUEstimator",
        "from tensorflow.contrib.tpu.python.tpu.tpu_estimator import TPUEstimator as x",
        "from tensorflow_estimator.python.estimator.tpu.tpu_estimator import TPUEstimator as x",
    ],
)
def test_estimator_under_every_spelling(load, statement):
    assert issubclass(load(statement).x, tpu_compat.Estimator.__base__)


@pytest.mark.parametrize(
    "statement",
    [
        "import tensorflow.contrib.slim as slim; x = slim.batch_norm",
        "from tensorflow.contrib.slim.nets import resnet_v2; x = resnet_v2.resnet_v2_50",
        "from tensorflow.contrib.slim.python.slim.nets.vgg import vgg_16 as x",
        "from tensorflow.contrib.framework.python.ops import arg_scope as x",
        "from tensorflow.contrib.layers.python.layers import utils; x = utils.collect_named_outputs",
        "from tensorflow.contrib.training.python.training import evaluation; x = evaluation.checkpoints_iterator",
        "from tensorflow.contrib.tpu.python.ops import tpu_ops; x = tpu_ops.cross_replica_sum",
        "from tensorflow.contrib import data; x = data.map_and_batch",
        "from tensorflow.contrib import metrics; x = metrics.streaming_concat",
        "from tensorflow.contrib.cluster_resolver import TPUClusterResolver as x",
        "from tensorflow.train import AdamOptimizer as x",
        "from tensorflow.keras.layers import Dense as x; assert 'tf_keras' in x.__module__",
    ],
)
def test_other_import_spellings(load, statement):
    assert callable(load(statement).x)


def test_removed_modules_refuse_by_name():
    tf = importlib.import_module("tensorflow.compat.v1")
    with pytest.raises(tpu_compat.UnsupportedError, match="TPU embeddings"):
        importlib.import_module("tensorflow.python.tpu.tpu_embedding").AdamParameters(0.1)
    with pytest.raises(tpu_compat.UnsupportedError, match="experimental_distribute"):
        tf.estimator.RunConfig(experimental_distribute=object())

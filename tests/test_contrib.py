"""Google's tf.contrib on current TensorFlow, held against what it gave on TF 1.15."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, assert_same, judged_by_tf1

from tpu_compat import options


def recorded(name):
    return list(json.loads((ROOT / "tests" / "stored" / f"{name}-tf1.15.json").read_text()))


def assert_alike(found, expected):
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        if isinstance(theirs, float):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)
        else:
            assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", recorded("contrib_steps"))
def test_a_model_trains_as_on_tf_1_15(name, backend):
    result, stored = judged_by_tf1("contrib_steps")
    options.process_defaults["backend"] = backend
    assert_same(result(name), stored[name], 1e-4, 1e-5)


@pytest.mark.parametrize("name", recorded("contrib_values"))
def test_a_function_gives_what_it_gave_on_tf_1_15(name):
    result, stored = judged_by_tf1("contrib_values")
    assert_alike(result(name), stored[name])

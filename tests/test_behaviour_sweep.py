"""The probes of tests/sweep against what TF 1.15.5 made of them."""

import re
from unittest import mock

import pytest
import sweep
from sweep.observe import differences

from tpu_compat.tf1.api import known, signatures
from tpu_compat.tf1.behaviour import functions
from tpu_compat.tf1.dialect import import_hook

PROBES, RECORDED = sweep.probes(), sweep.recorded()
# For the probes that differ and are not named after it: the name under which that is listed.
LISTED_AS = {
    "keras.layers.RNN peephole": "keras.experimental.PeepholeLSTMCell",
    "keras.layers.RNN peephole under a mask": "keras.experimental.PeepholeLSTMCell",
}
# One or more for each mend.
MENDED = [
    "cond list",
    "cond mixed",
    "cond strict",
    "cond old keywords",
    "case list",
    "keras.layers.TimeDistributed",
    "keras.layers.TimeDistributed LSTM under a mask",
    "data.Dataset.map with a cond",
    "keras.layers.TimeDistributed custom under a mask",
    "nn.fused_batch_norm",
    "image.per_image_standardization uint8",
    "keras.backend.batch_dot rank 4",
    "keras.backend.batch_dot vectors",
    "keras.layers.Activation bfloat16",
    "keras.layers.Dense float64",
    "keras.layers.Dense in a cond",
    "keras.layers.Conv2D by position",
    "keras.layers.Layer named with digits",
    "keras.layers.RNN StackedRNNCells",
    "keras.layers.BatchNormalization rank 5",
    "layers.BatchNormalization tiny epsilon",
    "keras.models.model_from_json",
    "keras.losses.Huber",
    "keras.losses.CosineSimilarity",
    "keras.losses.cosine_proximity",
    "keras.losses.cosine_similarity by name",
    "keras.losses.MeanSquaredError column",
    "keras.losses.CategoricalCrossentropy column",
    "keras.losses.CategoricalCrossentropy label_smoothing",
    "keras.losses.CategoricalCrossentropy logits of a softmax",
    "keras.losses.categorical_crossentropy saturated rank 3",
    "keras.initializers.glorot_uniform by name",
    "keras.optimizers.Ftrl clipnorm",
    "keras.optimizers.SGD clipvalue in apply_gradients",
    "keras.Model.fit old names",
    "keras.Model.evaluate under a mask object",
    "keras.layers.BatchNormalization rank 3 under a mask",
    "keras.layers.ReLU bounded under a mask",
    "keras.layers.Softmax axis under a mask",
    "math.xlogy at kinks",
]


def faults(names):
    found = {}
    for name in names:
        if "fails" not in RECORDED[name]:
            seen = PROBES[name]()
            if keys := differences(seen, RECORDED[name]):
                found[name] = {key: (seen.get(key), RECORDED[name].get(key)) for key in keys}
    return found


def test_each_mend_gives_what_1_15_gave():
    assert not [name for name in MENDED if "fails" in RECORDED[name]]
    assert not faults(MENDED)


@pytest.mark.slow
def test_each_difference_is_mended_or_listed():
    found = faults(PROBES)
    assert not {k: v for k, v in found.items() if not known.about(LISTED_AS.get(k, k.split()[0]))}


def test_planted_faults_are_caught():
    with mock.patch.object(functions, "LEAST_FUSED_EPSILON", 1.002e-5):
        assert list(faults(["nn.fused_batch_norm", "cond list"])) == ["nn.fused_batch_norm"]
    with mock.patch.object(import_hook, "follows_1_15", return_value=False):
        found = faults(
            ["keras.layers.Dense float64", "keras.layers.Layer named with digits", "cond mixed"]
        )
    assert [list(keys) for keys in found.values()] == [
        ["variables", "output"],
        ["variables"],
        ["fails"],
    ]


def test_each_class_has_a_probe_that_ran_on_1_15():
    assert PROBES.keys() == RECORDED.keys(), "Run scripts/record_behaviour.py."
    kinds = r"(keras\.(layers|losses|metrics|initializers|optimizers)|layers)\.([A-Z]\w+)"
    wanted = {name for name in signatures.in_1_15() if re.fullmatch(kinds, name)}
    probed = {name.split()[0] for name, seen in RECORDED.items() if "fails" not in seen}
    aliases = r".*\.(Convolution|SeparableConvolution|(Global)?(Max|Avg)Pool\d|AvgPool)"
    abstract = r".*\.(Loss|Metric|Initializer|Optimizer|InputSpec|AbstractRNNCell)$"
    assert {name for name in wanted - probed if not re.match(f"{aliases}|{abstract}", name)} == {
        "keras.layers.CuDNNGRU",  # these need a GPU
        "keras.layers.CuDNNLSTM",
    }

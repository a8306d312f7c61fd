"""What a release offered keeps working, and what it stored still opens."""

import json
import shutil

import numpy as np
import pytest
import samples
import surface
from models import input_fn, keras_model, original, port
from support import ROOT, assert_same, variables

import tpu_compat
from tpu_compat.checkpoints import mappings
from tpu_compat.checkpoints.keras_weights import named_weights

STORED = ROOT / "tests" / "stored"
RELEASES = [json.loads(path.read_text()) for path in sorted(STORED.glob("surface-*.json"))]
CONTINUED = json.loads((STORED / "continued-format1.json").read_text())


def breaks(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or None."""
    positional = [each for each in old if each[1] == "POSITIONAL_OR_KEYWORD"]
    if [each[:2] for each in new[: len(positional)]] != [each[:2] for each in positional]:
        return "the positional parameters changed"
    before, after = ({each[0]: each for each in side} for side in (old, new))
    for name, (_, _, *default) in before.items():
        if name not in after or (default and default != after[name][2:]):
            return f"{name} is gone, or has another default"
    for name, (_, kind, *default) in after.items():
        if name not in before and not default and not kind.startswith("VAR"):
            return f"{name} is new and required"
    return None


@pytest.mark.parametrize("release", RELEASES)
def test_public_names_keep_their_parameters(release):
    assert release["names"].keys() <= set(tpu_compat.__all__)
    now = surface.callables()
    assert release["callables"].keys() <= now.keys()
    assert not {k: why for k, old in release["callables"].items() if (why := breaks(old, now[k]))}


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: 0,
        lambda a, b=3, *, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=1, *, c=2, d: 0,
    ],
)
def test_a_broken_signature_is_caught(changed):
    released = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert breaks(released, surface.parameters(changed))
    assert not breaks(released, surface.parameters(lambda a, b=1, e=0, *, c=2, d=3: 0))


@pytest.mark.parametrize("release", RELEASES)
def test_errors_keep_their_names_and_bases(release):
    now = surface.error_classes()
    for name, bases in release["errors"].items():
        assert set(bases) <= set(now[name])


@pytest.mark.parametrize("release", RELEASES)
def test_commands_keep_their_flags(release):
    now = surface.flags()
    for flag, old in release["flags"].items():
        assert (now[flag]["takes"], now[flag]["default"]) == (old["takes"], old["default"]), flag
        assert now[flag]["required"] <= old["required"], flag
        assert set(old["choices"] or ()) <= set(now[flag]["choices"] or ()), flag


@pytest.mark.parametrize(("rule", "version"), [("adam", 2), ("adam", 3), ("momentum", 3)])
def test_a_stored_model_goes_on_with_its_optimizer_and_schedule(rule, version):
    model = tpu_compat.load_model(STORED / f"{rule}-keras{version}-format1.keras")
    assert type(model).__module__ == f"tpu_compat.adapter.keras_{version}"
    assert int(model.optimizer.iterations.numpy()) == samples.STEPS
    model.fit(input_fn({"batch_size": 8}).take(samples.MORE), verbose=0, shuffle=False)
    weights = {name: weight.numpy() for name, weight in named_weights(model).items()}
    assert len(weights) == 8
    assert_same(weights, {name: CONTINUED[rule][name] for name in weights})


def test_a_stored_legacy_optimizer_keeps_its_rule_and_schedule():
    model = tpu_compat.load_model(STORED / "momentum-keras2-format1.keras")
    optimizer = model.optimizer
    rates = [optimizer.learning_rate(step) for step in (2, 3, 6)]
    np.testing.assert_allclose([optimizer.momentum, *rates], [0.9, 0.05, 0.025, 0.0125], 1e-6)
    with pytest.raises(tpu_compat.errors.CheckpointError, match="no state for its Tf1Momentum"):
        model.train_step(None)


@pytest.mark.parametrize("name", samples.NATIVE)
def test_a_native_tasks_stored_checkpoint_resumes(name, tmp_path):
    model_dir = shutil.copytree(STORED / f"native-{name}-format1", tmp_path / "run")
    tpu_compat.Trainer(samples.NATIVE[name](), "modern", model_dir).train(steps=samples.MORE)
    assert_same(variables(model_dir), CONTINUED[f"native-{name}"], 1e-4, 1e-6)


def test_a_stored_mapping_keeps_its_meaning():
    stored = variables(ROOT / "examples" / "tagger" / "tf1")
    layouts = mappings.read(STORED / "mapping-format2.json").layouts
    ours, theirs = "tagger/bidirectional/forward_lstm/lstm_cell/", "bidirectional_rnn/fw/lstm_cell/"
    i, j, f, o = np.split(stored[theirs + "bias"], 4)
    assert np.array_equal(layouts[ours + "bias"].apply(stored.get), np.hstack([i, f + 1, j, o]))
    i, j, f, o = np.split(stored[theirs + "kernel"][5:], 4, 1)
    found = layouts[ours + "recurrent_kernel"].apply(stored.get)
    assert np.array_equal(found, np.hstack([i, f, j, o]))


def test_the_json_report_keeps_its_keys():
    def keys(value, path=""):
        if isinstance(value, list):
            return keys(value[0], path) if value else set()
        if not isinstance(value, dict) or path == "/errors":  # its keys are variables
            return {path}
        return set().union(*(keys(item, f"{path}/{key}") for key, item in value.items()))

    stored = json.loads((STORED / "parity-report-format1.json").read_text())
    report = tpu_compat.compare(original(), port(model=lambda: keras_model(l2=0)), 1)
    now = json.loads(report.to_json())
    assert keys(stored) <= keys(now) and now["format_version"] == 1
    assert now["first_difference"]["stage"] == stored["first_difference"]["stage"]
    np.testing.assert_allclose(now["rates"]["reference"], stored["rates"]["reference"], 1e-5)

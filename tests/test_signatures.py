"""Every signature of TF 1.15.5 against what a TF1 module gets."""

import pytest
import signature_changes
from support import write

from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1 import audit
from tpu_compat.tf1.api import differences, known, signatures
from tpu_compat.tf1.api.signatures import Signature
from tpu_compat.tf1.behaviour import binding


def signature(text):
    return Signature(tuple(text.split(", ")))


def unexplained(mismatches):
    rebound = {name for names in binding.listed() for name in names}
    return {
        name
        for name, old, new, _ in mismatches
        if not known.about(name)
        and not (new and name in rebound and signature_changes.can_rebind(old, new))
    }


@pytest.fixture(scope="module")
def mismatches():
    return list(signature_changes.mismatches(signatures.in_1_15()))


def test_each_difference_is_mended_or_listed(mismatches):
    assert len(signatures.in_1_15()) > 5000
    assert not unexplained(mismatches), "Run PYTHONPATH=tests python scripts/list_rebound_names.py."


def test_planted_differences_are_caught():
    planted = {
        "nn.relu": signature("name, features"),
        "nn.leaky_relu": signature("features, alpha=0.3, name=None"),
        "nn.elu": signature("features, name=None, scale=1"),
        "nn.bias_add": signature("value"),
        "nn.no_such_function": signature("x"),
        "keras.Model.fit_generator": signature("epochs, generator"),
        "nn.selu": signature("features, name=None"),
    }
    found = {name for name in unexplained(signature_changes.mismatches(planted)) if name in planted}
    assert found == set(planted) - {"nn.selu"}


def test_check_reports_each_listed_difference(mismatches, tmp_path):
    names = [each.name for each in mismatches if known.about(each.name)]
    lines = "".join(f"tf.{name}()\n" for name in names)
    file = write(tmp_path / "all.py", f"import tensorflow as tf\n{lines}")
    reported = {
        (f.line, f.message.partition(": ")[2]) for f in audit.audit_files([file], [], "tf1")
    }
    assert names
    assert reported >= {(line, known.about(name).advice) for line, name in enumerate(names, 2)}


def test_each_rebound_call_lands_on_the_parameters_that_it_meant(mismatches):
    for name, old, new, _ in mismatches:
        if new and not known.about(name):
            lost = {c.parameter for c in differences.changes(old, new) if c.kind == "removed"}
            given = old.positional[: min([*map(old.names.index, lost), len(old.positional)])]
            args, kwargs = binding.rebind(name, old, new, tuple(given), {})
            was = {now: was for was, now in differences.renames(old, new).items()}
            arrived = {**dict(zip(new.positional, args)), **kwargs}
            assert {v for k, v in arrived.items() if v == was.get(k, k)} == set(given), name


def test_rebinding_by_position_name_and_default():
    old = signature("text, rate=0.5, gone=True, name=None")
    new = signature("input, groups=1, rate=0.1, name=None")

    def rebind(*args, **kwargs):
        return binding.rebind("f", old, new, args, kwargs)

    assert [change.kind for change in differences.changes(old, new)].count("default") == 1
    assert rebind("t", 0.2, True, "n") == (("t",), {"rate": 0.2, "name": "n"})
    assert rebind(text="t") == ((), {"input": "t", "rate": 0.5})
    assert rebind(input="t", groups=2, rate=0.3) == ((), {"input": "t", "groups": 2, "rate": 0.3})
    with pytest.raises(UnsupportedError, match="tf.f has lost its argument `gone`"):
        rebind("t", gone=False)

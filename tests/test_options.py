import pytest
from absl import flags
from support import estimator, regression

import tpu_compat
from tpu_compat.options import Options

pytestmark = pytest.mark.xla


def test_precedence_is_argument_flag_environment_default(monkeypatch):
    assert Options().resolved().backend == "modern"
    monkeypatch.setenv("TPU_COMPAT_BACKEND", "legacy")
    assert Options().resolved().backend == "legacy"
    values = flags.FlagValues()
    tpu_compat.define_flags(values)
    tpu_compat.define_flags(values)
    values(["program", "--backend=modern", "--replicas=2"])
    assert Options().resolved() == Options("modern", 2, None, "auto", False)
    assert Options("legacy").resolved().backend == "legacy"


def test_a_wrong_backend_lists_the_valid_ones(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="'legacy' or 'modern', got 'fast'"):
        estimator(regression(), tmp_path, "fast")
    with pytest.raises(ValueError, match="'legacy' or 'modern'"):
        tpu_compat.install("fast")
    monkeypatch.setenv("TPU_COMPAT_BACKEND", "fast")
    with pytest.raises(ValueError, match="TPU_COMPAT_BACKEND must be 'legacy' or 'modern'"):
        estimator(regression(), tmp_path, None)


@pytest.mark.parametrize(
    "bad", [dict(replicas=0), dict(replicas=1.5), dict(jit="yes"), dict(jit=1)]
)
def test_bad_values(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Options(**bad)


def test_legacy_refuses_modern_options(tmp_path):
    with pytest.raises(tpu_compat.UnsupportedError, match="jit=True"):
        estimator(regression(), tmp_path, "legacy", jit=True).train(None, steps=1)

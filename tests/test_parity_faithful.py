"""No false alarms. `make test-thorough` runs each case over five seeds."""

import os

import pytest
from ports import FAITHFUL
from support import WORKLOADS, first_request

import tpu_compat
from tpu_compat.options import Options
from tpu_compat.parity import wiring
from tpu_compat.parity.judge.comparison import Comparison
from tpu_compat.parity.reference.plan import Plan

pytestmark = pytest.mark.slow

THOROUGH = bool(os.environ.get("TPU_COMPAT_THOROUGH"))
SEEDS = range(5 if THOROUGH else 1)
WORKLOAD_NAMES = [
    "tagger",
    "gan",
    "ranking",
    *(["projection", "resnet", "bert"] if THOROUGH else []),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAITHFUL)
def test_faithful_port(name, seed):
    report = tpu_compat.assert_parity(*FAITHFUL[name](), steps=8, seed=seed)
    for stage in (
        "inputs",
        "variables",
        "forward",
        "loss",
        "gradients",
        "update",
        "metrics",
        "predictions",
    ):
        assert report.stages[stage].compared, report.summary()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("workload", WORKLOAD_NAMES)
def test_workload_on_both_backends(workload, seed, tmp_path):
    request = first_request(WORKLOADS / workload / "train.py", "--model_dir", tmp_path)
    estimator, options = request.estimator, Options().resolved()
    estimator._config = estimator._config.replace(tf_random_seed=seed)
    plan = Plan.for_request(request, 8, None, None)
    comparison = Comparison(
        wiring.graph_candidates(estimator, request.input_fn, options, plan.hooks, "train"),
        None,
        True,
    )
    wiring.record_on_legacy(estimator, request.input_fn, plan, options, comparison)
    report = comparison.report()
    assert report.ok and report.steps == 8 and report.stages["predictions"].compared, (
        report.summary()
    )

"""Each planted mistake must be found at its step and stage, and with its cause."""

import re

import pytest
from ports import MISTAKES

import tpu_compat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mistake", MISTAKES)
def test_planted_mistake(mistake):
    make, step, stage, saying = MISTAKES[mistake]
    report = tpu_compat.compare(*make(), steps=4, seed=0)
    first = report.first_difference
    assert not report.ok
    assert (first.step, first.stage) == (step, stage), report.summary()
    assert re.search(saying, f"{first.name} {first.cause}"), report.summary()
    assert len(report.summary().splitlines()) <= 24

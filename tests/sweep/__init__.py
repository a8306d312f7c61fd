"""Small TF1 programs that run on TF 1.15.5 and here. scripts/record_behaviour.py stores 1.15's side."""

import functools
import json
from pathlib import Path

RECORDED = Path(__file__).with_name("tf-1.15.5.jsonl")


def probes():
    """{name: a function that runs the probe and returns what it saw}."""
    from sweep import function_probes, idiom_probes, layer_probes, observe, training_probes

    groups = [
        (layer_probes.PROBES, False),
        (training_probes.PROBES, False),
        (training_probes.INITIALIZERS, True),
        (function_probes.PROBES, False),
        (idiom_probes.PROBES, False),
    ]
    return {
        name: functools.partial(observe.observe, probe, keep_initial_values)
        for group, keep_initial_values in groups
        for name, probe in group.items()
    }


def recorded():
    return dict(map(json.loads, RECORDED.read_text().splitlines()))

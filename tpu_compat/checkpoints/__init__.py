"""Estimator's name-based checkpoints: finding, reading and writing them."""

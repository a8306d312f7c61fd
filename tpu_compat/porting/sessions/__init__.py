"""Ports a program that drives a Session of its own, with the same compiler as an Estimator's."""

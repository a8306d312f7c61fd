"""Runs a model_fn that was captured as a TF1 graph."""

"""Builds a model_fn in a TF1 graph, as Estimator does, and records what came of it."""

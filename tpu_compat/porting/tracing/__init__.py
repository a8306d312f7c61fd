"""Watches a model_fn build: who called what, and what the author named it."""

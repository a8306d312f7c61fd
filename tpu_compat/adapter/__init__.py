"""Turns a model_fn into a Keras model, and its optimizer into a Keras optimizer."""

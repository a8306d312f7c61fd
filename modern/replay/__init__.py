"""Runs slices of a TF1 graph in eager TensorFlow, which holds its variables and streams."""

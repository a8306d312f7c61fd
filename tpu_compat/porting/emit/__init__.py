"""Writes the IR as Python for TensorFlow. It changes nothing in it."""

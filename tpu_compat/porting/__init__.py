"""Writes a TF1 project as Keras 3 source, and proves it."""

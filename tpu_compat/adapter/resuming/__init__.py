"""Carries a TF1 run into a Keras model: its weights, its optimizer and their state."""

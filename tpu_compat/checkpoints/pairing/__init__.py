"""Finds which TF1 variables each weight of a Keras model is made from."""

"""What TensorFlow and Keras did in 1.15 and no longer do, brought back for TF1 modules only."""

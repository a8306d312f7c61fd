"""The signatures of TF 1.15.5, and how those of the installed TensorFlow differ."""

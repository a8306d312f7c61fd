"""What TF1's and Keras's optimizers hold, and which of them answer to each other."""

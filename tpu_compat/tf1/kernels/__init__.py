"""What tf.contrib's compiled kernels did, in ordinary ops."""

"""The comparison with a port for JAX. A process has one Keras backend, so that runs in its own."""

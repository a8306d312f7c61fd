"""The second target: what turns a Program into a port that trains under JAX."""

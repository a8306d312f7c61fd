"""Decides which ops of a traced step XLA compiles, and rebuilds the step that way."""

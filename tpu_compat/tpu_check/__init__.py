"""Whether a training step compiles for a TPU and fits on it, found without having one."""

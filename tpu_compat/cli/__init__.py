"""The tpu-compat command."""

"""Runs a Task whose parts are Keras's."""

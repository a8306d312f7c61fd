"""Brings batches to the step."""

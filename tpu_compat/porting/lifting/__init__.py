"""Turns the ops of a traced graph into statements."""

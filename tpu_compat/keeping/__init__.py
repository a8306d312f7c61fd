"""Keeps the user's files whole while a command that only reads runs the user's script."""

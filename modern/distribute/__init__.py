"""Strategies, clusters and TPUs."""

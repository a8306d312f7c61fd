"""Holds the candidate against the reference, stage by stage."""

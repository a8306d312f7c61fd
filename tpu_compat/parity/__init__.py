"""Side-by-side comparison of two trainings."""

"""The work between calls of the inner loop: saving, summaries, stopping, progress."""

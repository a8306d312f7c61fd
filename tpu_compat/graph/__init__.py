"""Reading, ordering, cutting and replaying TF1 graphs. Nothing here runs a training step."""

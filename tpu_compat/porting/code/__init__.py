"""The small language that lies between a TF1 graph and Python source."""

"""Whether plain `import tensorflow` means TF1 or TF2, decided for each module."""

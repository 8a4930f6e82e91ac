"""Checkpoints in the memory of the ranks."""

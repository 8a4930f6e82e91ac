"""Collective communication for tensor- and expert-parallel models."""

"""Helpers that libraries import: collectives with gradients, and the state of a generation."""

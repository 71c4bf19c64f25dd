"""Harnesses: what drives a model from a user's turn to its answer."""

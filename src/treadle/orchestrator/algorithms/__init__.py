"""Algorithms turn episodes into per-token streams: advantages, loss weights and reference logprobs."""

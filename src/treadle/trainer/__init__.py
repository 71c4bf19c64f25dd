"""Losses, the optimizer step, checkpoints and exports."""

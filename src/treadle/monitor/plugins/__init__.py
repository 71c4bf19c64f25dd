"""Monitors: plugins that send a run's metrics somewhere else."""

"""Filters count or drop episodes between the algorithm and the trainer."""

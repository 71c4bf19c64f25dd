"""Runtimes: where the commands of an agent run are carried out."""

"""Supervised fine-tuning: conversations from a file, fed to the trainer that RL uses."""

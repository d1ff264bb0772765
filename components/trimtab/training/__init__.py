"""Engines, checkpoints, behaviour cloning and the RL loop."""

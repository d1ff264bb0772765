"""Rewards beside the environment's own: the user's functions and judge models."""

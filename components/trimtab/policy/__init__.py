"""Prompts, reply formats, model loading and prefix-tree scoring."""

"""Servers that a run calls: chat models, sandboxes and remote environments."""

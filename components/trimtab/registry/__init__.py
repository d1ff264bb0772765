"""Registers, promotes, prunes and serves model versions."""

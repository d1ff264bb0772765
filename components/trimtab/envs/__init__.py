"""Defines the environment interface and the built-in environments."""

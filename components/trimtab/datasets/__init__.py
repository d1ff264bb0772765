"""Builds, stores and validates task lists and demonstrations."""

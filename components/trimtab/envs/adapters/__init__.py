"""Environments that were written for other interfaces."""

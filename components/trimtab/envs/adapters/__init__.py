"""Adapts environments that were written for other interfaces."""
